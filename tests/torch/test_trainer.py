"""The trainers of Transformers and TRL, fed from a mixture. scripts/test_torch.sh runs these."""

import json
import shutil
import subprocess
import sys
from collections import Counter, defaultdict

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import grainmix.torch  # noqa: E402
from tests.support import ROOT, lengths, run_cli, tokens_of  # noqa: E402
from tests.test_docs import BLOCK  # noqa: E402
from tests.torch import jobs  # noqa: E402
from tests.torch.launch import assert_each_once, torchrun  # noqa: E402

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def folder(corpus):
    corpus.add("a", lengths(200, seed=1)).add("b", lengths(150, seed=2)).add("c", lengths(50))
    return corpus.write({"a": 1, "b": 1}).parent


def trained(trainer, resume=None):
    """Trains, and returns the tokens that reached the model at each step."""
    steps = defaultdict(list)
    trainer.model.note = lambda training, tokens, _: (
        training and steps[trainer.state.global_step].extend(tokens)
    )
    trainer.train(resume_from_checkpoint=resume)
    return dict(steps)


def noted(trainer, resume=None):
    """Trains, and returns what `jobs.assert_each_once` takes."""
    lines = []
    trainer.model.note = lambda training, tokens, targets: (
        training and lines.append({"tokens": tokens, "targets": targets})
    )
    trainer.train(resume_from_checkpoint=resume)
    return lines


def weights(trainer):
    return torch.cat([parameter.detach().ravel() for parameter in trainer.model.parameters()])


def test_a_resume_replays_nothing_and_ends_with_the_weights_of_the_unbroken_run(folder):
    options = {"save_steps": 3, "gradient_accumulation_steps": 2}
    unbroken, again = jobs.make_trainer(folder, **options), jobs.make_trainer(folder, **options)
    steps = trained(unbroken)
    assert trained(again, str(folder / "run/checkpoint-3")) == {k: steps[k] for k in (3, 4, 5)}
    assert again.loader.step == 6
    assert torch.equal(weights(again), weights(unbroken))
    assert "step 6" in run_cli("inspect", folder / "run/checkpoint-6/grainmix").stdout.lower()


def test_accumulated_micro_batches_train_as_one_batch(folder):
    sgd = {"optim": "sgd", "learning_rate": 0.1, "max_steps": 3}
    whole = jobs.make_trainer(folder, per_device_train_batch_size=6, **sgd)
    parts = jobs.make_trainer(folder, gradient_accumulation_steps=3, **sgd)
    before = weights(whole)
    assert trained(parts) == trained(whole)
    assert torch.allclose(weights(parts), weights(whole), atol=1e-6)
    assert not torch.allclose(weights(whole), before, atol=1e-4)


def test_a_schedule_of_batch_size_keeps_one_loader_step_for_each_optimizer_step(folder, corpus):
    corpus.write({"a": 1}, schedule=[{"step": 2, "global_batch_size": 10}])
    trainer = jobs.make_trainer(
        folder,
        {"loader_options": {"packing": "concat"}},
        max_steps=4,
        gradient_accumulation_steps=2,
    )
    assert [len(tokens) // 32 for tokens in trained(trainer).values()] == [4, 4, 10, 10]


def test_a_checkpoint_in_mid_step_does_not_lose_that_steps_batch(folder):
    trainer = jobs.make_trainer(folder, enable_jit_checkpoint=True, save_strategy="no")
    (saver,) = (
        c.jit_manager for c in trainer.callback_handler.callbacks if hasattr(c, "jit_manager")
    )

    class Preempt(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            saver.is_checkpoint_requested = state.global_step == 2

    trainer.add_callback(Preempt)
    steps = trained(trainer)
    assert trained(jobs.make_trainer(folder), str(folder / "run/checkpoint-2"))[2] == steps[2]


def test_a_checkpoint_without_the_datas_state_is_refused_unless_data_is_to_start_afresh(folder):
    steps = trained(jobs.make_trainer(folder, max_steps=2))
    shutil.rmtree(folder / "run/checkpoint-2/grainmix")
    with pytest.raises(grainmix.GrainmixError, match="ignore_data_skip=True"):
        jobs.make_trainer(folder).train(resume_from_checkpoint=True)
    assert trained(jobs.make_trainer(folder, ignore_data_skip=True), True)[2] == steps[0]


def test_evaluation_loss_is_the_mean_over_tokens_for_each_source(folder, corpus):
    corpus.add("few", [5, 30, 9]).add("many", [3, 20, 8, 25, 11, 30, 2])
    held_out = {"eval_mixture": corpus.mixture({"few": 1, "many": 1})}
    trainer = jobs.make_trainer(folder, held_out, per_device_eval_batch_size=2)
    trainer.train()
    metrics, sums, counts = trainer.evaluate(), {}, {}
    for name in ("few", "many"):
        alone = [torch.tensor(ids).long()[None] for ids in corpus.records[name]]
        sums[name] = sum(trainer.model(i, labels=i).loss.item() * (i.numel() - 1) for i in alone)
        counts[name] = sum(ids.numel() - 1 for ids in alone)
        assert metrics[f"eval_{name}_loss"] == pytest.approx(sums[name] / counts[name], rel=1e-5)
    assert metrics["eval_loss"] == pytest.approx(
        sum(sums.values()) / sum(counts.values()), rel=1e-5
    )


def test_the_files_of_eval_mixture_are_not_trained_on(folder, corpus):
    corpus.write({"a": {"path": [corpus.pattern("a"), corpus.pattern("c")]}}, max_epochs=1)
    held_out = {"eval_mixture": corpus.mixture({"c": 1})}
    trainer = jobs.make_trainer(folder, held_out, max_steps=99, per_device_train_batch_size=32)
    assert_each_once(noted(trainer), corpus.ids("a"))


@pytest.mark.parametrize("keys", [{}, {"max_epochs": 2}])
def test_without_max_steps_the_data_ends_the_run_and_its_epochs(folder, corpus, keys):
    corpus.write({"a": None, "c": None}, holdout=2, **keys)
    by_epoch = dict.fromkeys(("save_strategy", "eval_strategy", "logging_strategy"), "epoch")
    options = {"max_steps": -1, "num_train_epochs": 2, "per_device_train_batch_size": 16}
    trainer = jobs.make_trainer(folder, **options, **by_epoch)
    lines = noted(trainer)
    assert set(Counter(token for line in lines for token in line["targets"]).values()) == {2}
    history = trainer.state.log_history
    assert [entry["epoch"] for entry in history if "eval_loss" in entry] == [
        pytest.approx(1.05, abs=0.05),
        2,
    ]
    assert [e["learning_rate"] for e in history if "loss" in e][-1] == pytest.approx(1e-3, abs=9e-4)
    middle, end = sorted(folder.glob("run/checkpoint-*"), key=lambda path: int(path.name[11:]))
    assert end.name == f"checkpoint-{len(lines)}"
    again = jobs.make_trainer(folder, **options, **by_epoch)
    assert noted(again, str(middle)) == lines[int(middle.name[11:]) :]
    assert torch.equal(weights(again), weights(trainer))


def test_tokens_are_counted_without_padding(folder):
    trainer = jobs.make_trainer(folder, include_num_input_tokens_seen="non_padding")
    assert sum(map(len, trained(trainer).values())) == trainer.state.num_input_tokens_seen < 384


def test_an_id_beyond_the_models_vocabulary_is_refused(folder, corpus):
    made = jobs.make_trainer(folder)
    mixture = corpus.mixture({"a": 1})
    trainer = grainmix.torch.Trainer(made.model, made.args, mixture=mixture, seq_len=32)
    with pytest.raises(grainmix.GrainmixError, match="vocab"):
        trainer.train()


def test_compute_metrics_and_an_ordinary_eval_dataset_still_work(folder, corpus):
    shapes = {"compute_metrics": lambda p: {"width": p.predictions.shape[-1]}}
    trainer = jobs.make_trainer(folder, {"eval_mixture": corpus.mixture({"c": 1}), **shapes})
    assert trainer.evaluate()["eval_width"] == jobs.VOCABULARY
    examples = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}]
    assert jobs.make_trainer(folder, {"eval_dataset": examples}).evaluate()["eval_loss"] > 0


@pytest.mark.parametrize(
    ("trainer_options", "options", "message"),
    [
        ({}, {"max_steps": -1}, "needs max_steps"),
        (
            {"mixture": {"a": {"data": [[1]], "max_epochs": 2}}},
            {"max_steps": -1, "num_train_epochs": 5},
            "its own end",
        ),
        ({"mixture": {"a": {"data": [{}], "chosen": "a", "rejected": "b"}}}, {}, "DPOTrainer"),
        ({"train_dataset": []}, {}, "takes the place of train_dataset"),
        ({"data_collator": list}, {}, "never be called"),
        ({}, {"eval_strategy": "steps", "eval_steps": 99}, "holdout"),
        ({"loader_options": {"global_batch_size": 1}}, {"gradient_accumulation_steps": 2}, "micro"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_a_step(
    folder, trainer_options, options, message
):
    with pytest.raises(grainmix.GrainmixError, match=message):
        jobs.make_trainer(folder, trainer_options, **options).train()
    assert not list(folder.glob("run/checkpoint-*"))


def test_a_llama_trains_through_a_kill_an_edit_and_a_resize_on_every_token_once(folder, corpus):
    options = {
        **{"max_steps": 200, "gradient_accumulation_steps": 2, "logging_steps": 2},
        **{"save_steps": 4, "eval_strategy": "steps", "eval_steps": 4},
    }
    corpus.write({"a": 3, "b": 1}, max_epochs=1, holdout=6)
    code, output, killed = torchrun(2, jobs.train, folder, kill_at=10, **options)
    assert code != 0
    assert {line["step"] for line in killed[1]} == set(range(11)), output[-4000:]

    corpus.write({"a": 1, "b": 3, "c": 1}, max_epochs=1, holdout=6)
    code, output, resumed = torchrun(3, jobs.train, folder, resume=True, **options)
    assert code == 0, output[-4000:]
    assert [lines[0]["step"] for lines in resumed] == [8, 8, 8]

    # The model of checkpoint 8 never saw the killed run's later steps.
    lines = [line for rank in killed for line in rank if line["step"] < 8]
    lines += [line for rank in resumed for line in rank]
    tokens = [token for line in lines if line["training"] for token in line["tokens"]]
    checks = (line["tokens"] + line["targets"] for line in lines if not line["training"])
    held_out = {token for tokens in checks for token in tokens if token >= jobs.VOCABULARY}
    expected = set(corpus.ids("a", "b", "c")) - held_out
    assert_each_once([line for line in lines if line["training"]], expected)
    assert [sum(ids[0] in held_out for ids in corpus.records[name]) for name in "abc"] == [6] * 3

    last = max(line["step"] for line in lines if line["training"]) + 1
    history = json.loads((folder / f"run/checkpoint-{last}/trainer_state.json").read_text())
    logs = [entry for entry in history["log_history"] if "loss" in entry]
    evaluations = [entry for entry in history["log_history"] if "eval_loss" in entry]
    assert logs[-1]["loss"] < logs[0]["loss"] / 2
    assert evaluations[-1]["eval_a_loss"] < evaluations[0]["eval_a_loss"] / 2
    assert "eval_c_loss" in evaluations[-1].keys() - evaluations[0].keys()
    assert any(key.startswith("data/") and "padding" in key for key in logs[0])
    print(f"\n{len(tokens):,} tokens in {last} steps: none lost, none repeated")


def test_trl_fine_tunes_a_public_chat_model_on_its_answers_and_resumes(tmp_path):
    trl = pytest.importorskip("trl")
    chats = [
        [
            {"role": "user", "content": f"What is the code word for {number}?"},
            {"role": "assistant", "content": f"Grain {number}, of course."},
        ]
        for number in range(60)
    ]
    (tmp_path / "chats.jsonl").write_text(
        "".join(f"{json.dumps({'messages': c})}\n" for c in chats)
    )
    source = {"path": str(tmp_path / "chats.jsonl"), "messages": "messages"}

    def fine_tune(steps, resume):
        args = trl.SFTConfig(
            **{"output_dir": str(tmp_path / "run"), "report_to": "none", "disable_tqdm": True},
            **{"use_cpu": True, "bf16": False, "gradient_checkpointing": False},
            **{"max_steps": steps, "learning_rate": 1e-4, "lr_scheduler_type": "constant"},
            **{"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1},
            **{"max_length": 128, "logging_steps": 1, "assistant_only_loss": True},
        )
        mixture = {"sources": {"chats": source}, "holdout": 2}
        trainer, answers = grainmix.torch.SFTTrainer(CHAT_MODEL, args, mixture=mixture), []

        def note(model, args, inputs):
            if model.training:
                labels = inputs["labels"][inputs["labels"] >= 0]
                answers.extend(trainer.processing_class.decode(labels).split("<|im_end|>")[:-1])

        trainer.model.register_forward_pre_hook(note, with_kwargs=True)
        before = None if resume else trainer.evaluate()["eval_chats_loss"]
        trainer.train(resume_from_checkpoint=resume)
        return trainer, before, [answer.strip() for answer in answers]

    _, before, first = fine_tune(3, resume=False)
    trainer, _, second = fine_tune(4, resume=True)
    assert len({*first, *second}) == len(first + second) == 8
    assert {*first, *second} <= {chat[1]["content"] for chat in chats}
    after = trainer.evaluate()["eval_chats_loss"]
    assert after < before / 2
    assert "mean_token_accuracy" in trainer.state.log_history[1]
    print(f"\nheld-out loss of {CHAT_MODEL}: {before:.2f} before, {after:.2f} after 4 steps")


@pytest.mark.parametrize(
    ("config", "options", "keys", "expected"),
    [
        ({"max_length": 64}, {}, {}, 64),
        ({}, {}, {"prompt": "q", "completion": "text"}, 1024),
        ({}, {}, {}, 1100),
        ({"max_length": 64}, {"seq_len": 64}, {}, 1100),
        ({"max_length": 64, "packing": True, "packing_strategy": "wrapped"}, {}, {}, 1100),
    ],
)
def test_trls_max_length_truncates_where_the_user_has_asked(
    tmp_path, config, options, keys, expected
):
    trl = pytest.importorskip("trl")
    args = trl.SFTConfig(str(tmp_path), max_steps=1, use_cpu=True, bf16=False, **config)
    source = {"data": [{"q": [5], "text": [7] * 1100}], "max_epochs": 1, "field": "text"}
    source |= keys and {"field": None, **keys}
    trainer = grainmix.torch.SFTTrainer(CHAT_MODEL, args, mixture={"a": source}, **options)
    assert len(tokens_of(trainer.loader.arrays)) == expected


def test_the_manuals_examples_run(tmp_path):
    pytest.importorskip("trl")
    blocks = BLOCK.findall((ROOT / "docs/how-to/pytorch.md").read_text())
    code = "\n".join(code for reason, _, code in blocks if "needs PyTorch" in reason)
    assert "SFTTrainer" in code
    assert run_cli("demo", "--dir", tmp_path, "--data-only").returncode == 0
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()[-3000:]
