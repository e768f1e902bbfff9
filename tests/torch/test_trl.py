"""TRL's trainers, compared with TRL itself. scripts/test_torch.sh runs these."""

import json
from collections import Counter, defaultdict

import pytest

torch = pytest.importorskip("torch")
trl = pytest.importorskip("trl")

import datasets  # noqa: E402

import grainmix.torch  # noqa: E402
from tests.torch import trl_jobs  # noqa: E402
from tests.torch.launch import torchrun  # noqa: E402
from tests.torch.trl_jobs import QUIET, model, tokenizer  # noqa: E402

FACTS = [{"prompt": f"Number {k} is" + " very" * k, "completion": " odd."} for k in range(8)]
VOTES = [
    {"prompt": "Say" + " more" * k, "chosen": " yes" * (9 - k), "rejected": " no"} for k in range(9)
]


def test_sft_has_trls_tokens_loss_and_counts_and_evaluates_without_all_logits(tmp_path):
    def run(kind, **options):
        args = trl.SFTConfig(str(tmp_path), max_steps=1, logging_steps=1, max_length=32, **QUIET)
        trainer, calls = kind(model(), args, processing_class=tokenizer(), **options), []
        trainer.model.lm_head.register_forward_hook(lambda *_: calls.append(1))
        loss = trainer.evaluate()["eval_loss"]
        trainer.train()
        (log,) = (entry for entry in trainer.state.log_history if "loss" in entry)
        return loss, log["loss"], log["num_tokens"], len(calls)

    rows = datasets.Dataset.from_list(FACTS)
    source = {"data": FACTS, "prompt": "prompt", "completion": "completion", "max_epochs": 1}
    other = source | {"data": list(FACTS)}
    ours = run(grainmix.torch.SFTTrainer, mixture={"a": source}, eval_mixture={"b": other})
    assert ours == pytest.approx(run(trl.SFTTrainer, train_dataset=rows, eval_dataset=rows), 1e-6)


def test_a_run_that_began_with_a_bos_keeps_it_and_a_lone_chat_column_needs_no_name(tmp_path):
    def trainer_of(mixture, steps, **options):
        args = trl.SFTConfig(str(tmp_path), max_steps=steps, max_length=64, **QUIET)
        return grainmix.torch.SFTTrainer(
            model(), args, mixture=mixture, processing_class=tokenizer(), loader_options=options
        )

    texts = {"a": {"data": ["Snow is white."] * 500}}
    trainer_of(texts, 1, add_bos=True).train()
    (trainer := trainer_of(texts, 2)).train(resume_from_checkpoint=True)
    assert next(trainer.loader)["input_ids"][0, 0] == tokenizer().bos_token_id
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]
    labels = next(trainer_of({"a": {"data": [{"messages": turns}]}}, 1).loader)["labels"][0]
    assert tokenizer().decode(labels[labels >= 0]).startswith("Ho<|im_end|>")


TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]


def sft(kind, folder, config=None, **options):
    args = trl.SFTConfig(str(folder), max_steps=1, **QUIET | (config or {}))
    return kind(model(), args, processing_class=tokenizer(), **options)


@pytest.mark.parametrize("row", [{"messages": TURNS}, FACTS[1]])
def test_a_source_that_names_no_field_has_trls_columns(tmp_path, row):
    rows = datasets.Dataset.from_list([row | {"text": "A page of the web."}])
    theirs = sft(trl.SFTTrainer, tmp_path, train_dataset=rows).train_dataset[0]["input_ids"]
    ours = next(sft(grainmix.torch.SFTTrainer, tmp_path, mixture={"a": rows}).loader)["input_ids"]
    assert ours[0, : len(theirs) - 2].tolist() == theirs[:-2]


def test_columns_are_found_beside_files_that_are_excluded_or_gone(tmp_path):
    for name in "ab":
        line = json.dumps({"messages": TURNS, "text": f"Page {name}."}) + "\n"
        (tmp_path / f"{name}.jsonl").write_text(line * 50)
    chats = {"path": str(tmp_path / "*.jsonl"), "weight": 1}
    others = {
        "gone": {"path": str(tmp_path / "gone.jsonl"), "weight": 0},
        "none": {"path": str(tmp_path / "a.jsonl"), "weight": 1, "exclude": {"files": ["a.jsonl"]}},
    }
    loader = sft(grainmix.torch.SFTTrainer, tmp_path, mixture={"chats": chats, **others}).loader
    next(loader)
    without_b = {"chats": chats | {"exclude": {"files": ["b.jsonl"]}}}
    loader.update(without_b)
    (tmp_path / "b.jsonl").unlink()
    loader.update(without_b)
    assert loader.arrays.mixture.leaves["chats"].messages == "messages"


@pytest.mark.parametrize(
    ("row", "config"), [({"messages": TURNS}, {"assistant_only_loss": True}), (FACTS[1], {})]
)
def test_an_eval_dataset_is_scored_on_the_tokens_that_trl_scores(tmp_path, row, config):
    rows = datasets.Dataset.from_list([row])
    theirs = sft(trl.SFTTrainer, tmp_path, config, train_dataset=rows, eval_dataset=rows)
    ours = sft(grainmix.torch.SFTTrainer, tmp_path, config, mixture={"a": rows}, eval_dataset=rows)
    assert ours.evaluate()["eval_loss"] == theirs.evaluate()["eval_loss"]


def test_a_dict_of_splits_is_no_mixture():
    rows = datasets.Dataset.from_list(FACTS)
    splits = datasets.DatasetDict(train=rows, test=rows)
    for mixture in (splits, {"sources": splits}):
        with pytest.raises(grainmix.GrainmixError, match=r'Pick one, as in dataset\["train"\]'):
            grainmix.load_mixture(mixture)


def dpo(kind, folder, votes=VOTES, **options):
    config = {"max_length": 12, "per_device_train_batch_size": 9, "num_train_epochs": 1}
    config |= {"optim": "sgd", "learning_rate": 1, "save_steps": 1} | options.pop("config", {})
    if kind is trl.DPOTrainer:
        options["train_dataset"] = datasets.Dataset.from_list(votes)
    else:
        options["mixture"] = {"sources": {"a": {"data": votes}}} | options.pop("keys", {})
    args = trl.DPOConfig(str(folder), lr_scheduler_type="constant", **QUIET | config)
    return kind(model(), args=args, ref_model=model(), processing_class=tokenizer(), **options)


@pytest.mark.parametrize("max_length", [12, 8])
def test_dpo_makes_the_update_that_trl_makes(tmp_path, max_length):
    votes = VOTES if max_length == 12 else VOTES[:7]
    config = {"max_length": max_length}
    both = [
        dpo(k, tmp_path, votes, config=config) for k in (trl.DPOTrainer, grainmix.torch.DPOTrainer)
    ]
    assert [trainer.train().global_step for trainer in both] == [1, 1]
    theirs, ours = (trainer.model.lm_head.weight for trainer in both)
    assert torch.allclose(theirs, ours, atol=1e-7)
    assert not torch.allclose(ours, model().lm_head.weight, atol=1e-4)
    assert both[1].loader.stats()["a"]["truncated_records"] == 7 * (max_length == 8)


def test_the_fillers_of_dpos_last_step_count_for_nothing(tmp_path):
    def first_log(kind):
        config = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
        trainer = dpo(kind, tmp_path, VOTES[:1], config=config | {"logging_steps": 1})
        trainer.train()
        return [trainer.state.log_history[0][key] for key in ("grad_norm", "loss", "logps/chosen")]

    assert first_log(grainmix.torch.DPOTrainer) == pytest.approx(first_log(trl.DPOTrainer))


def test_grpo_plans_for_the_prompts_that_are_left_and_evaluates_at_the_end(tmp_path):
    rows = datasets.Dataset.from_list([{"prompt": f"{k} is"} for k in range(8)])
    sizes = {"num_generations": 2, "max_completion_length": 2, "per_device_train_batch_size": 2}
    config = {"num_train_epochs": 1, "shuffle_dataset": False, "logging_steps": 1}
    config |= {"eval_strategy": "steps", "eval_steps": 3, "per_device_eval_batch_size": 2}
    trainer = grainmix.torch.GRPOTrainer(
        model(),
        lambda completions, **_: [float(len(text)) for text in completions],
        trl.GRPOConfig(str(tmp_path), learning_rate=1e-3, **QUIET | sizes | config),
        mixture={"a": {"data": rows, "exclude": {"records": [0, 1, 6, 7]}}},
        eval_dataset=rows.select([0]),
        processing_class=tokenizer(),
    )
    trainer.train()
    logs = trainer.state.log_history
    rates = [1e3 * log["learning_rate"] for log in logs if "learning_rate" in log]
    assert rates == pytest.approx([1, 0.75, 0.5, 0.25])
    assert [log["step"] for log in logs if "eval_loss" in log] == [3, 4]


def test_dpo_resumes_evaluates_and_refuses_a_long_pair_if_nobody_asked_for_a_cut(tmp_path):
    config = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    options = {"config": config | {"eval_strategy": "epoch"}, "keys": {"holdout": 3}}
    whole, again = (dpo(grainmix.torch.DPOTrainer, tmp_path, **options) for _ in range(2))
    assert whole.evaluate()["eval_loss"] == pytest.approx(0.693147, abs=1e-5)
    assert whole.train().global_step == 2
    again.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert torch.equal(whole.model.lm_head.weight, again.model.lm_head.weight)
    assert again.loader.stats()["a"]["records"] == 6
    with pytest.raises(grainmix.GrainmixError, match="does not fit 8 tokens"):
        dpo(grainmix.torch.DPOTrainer, tmp_path, seq_len=8).train()


def test_grpo_trains_on_every_prompt_once_through_a_kill_and_a_resize(tmp_path):
    trl_jobs.write_sums(tmp_path)
    first = {"kill_at": 5, "solve_at": 3, "gradient_accumulation_steps": 2}
    code, output, killed = torchrun(2, trl_jobs.grpo, tmp_path, **first)
    assert code != 0
    assert {line["step"] for rank in killed for line in rank} == set(range(6)), output[-4000:]
    second = {"resume": True, "gradient_accumulation_steps": 3}
    code, output, resumed = torchrun(1, trl_jobs.grpo, tmp_path, **second)
    assert code == 0, output[-4000:]

    lines = [line for rank in killed for line in rank if line["step"] < 4] + resumed[0]
    steps, rows = defaultdict(set), Counter()
    for line in lines:
        rows.update(line["numbers"])
        for number in line["numbers"]:
            steps[number].add(line["step"])
    assert all(len(found) == 1 for found in steps.values())
    early = {number for number, (step,) in steps.items() if step < 3}
    assert set(steps) == {k for k in range(41) if k % 5} | early != set(range(41))
    assert {rows[k] for k, (step,) in steps.items() if step < lines[-1]["step"]} == {2}
