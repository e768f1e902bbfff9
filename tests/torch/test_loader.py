"""`grainmix.torch.DataLoader` with real PyTorch. scripts/test_torch.sh runs these."""

import itertools

import numpy as np
import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import grainmix.torch  # noqa: E402
from tests.support import lengths, plain, take  # noqa: E402
from tests.torch import jobs  # noqa: E402
from tests.torch.launch import assert_each_once, torchrun  # noqa: E402

SHAPE = {"global_batch_size": 6, "seq_len": 32}


@pytest.fixture
def file(corpus):
    corpus.add("a", lengths(90, seed=1)).add("b", lengths(60, seed=2)).add("c", lengths(30, seed=3))
    return corpus.write({"a": 1, "b": 1}, max_epochs=1)


def rows_of(batches):
    return [batch["input_ids"].tolist() for batch in batches]


def global_batches(notes):
    return [[row for line in step for row in line["rows"]] for step in zip(*notes, strict=True)]


def run(*args, **options):
    code, output, notes = torchrun(*args, **options)
    assert code == 0, output[-4000:]
    return notes


@pytest.mark.parametrize(
    ("kind", "attention"),
    [
        ("Llama", "sdpa"),
        ("Llama", "eager"),
        ("Qwen3", "sdpa"),
        ("Gemma2", "eager"),
        ("GPT2", "sdpa"),
    ],
)
def test_a_packed_batch_has_the_loss_of_its_documents_run_one_by_one(kind, attention):
    rng = np.random.default_rng(0)
    documents = [rng.integers(1, jobs.VOCABULARY, size) for size in rng.integers(2, 14, 12)]
    mixture = {"sources": {"a": {"data": [{"text": d} for d in documents]}}, "max_epochs": 1}
    (batch,) = grainmix.torch.DataLoader(mixture, global_batch_size=4, seq_len=32)
    torch.manual_seed(0)
    config = jobs.tiny_config(getattr(transformers, f"{kind}Config"), initializer_range=0.3)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    with torch.no_grad():
        model.eval()
        alone = [torch.tensor(document)[None] for document in documents]
        total = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in alone)
        one_by_one = pytest.approx(total.item() / sum(ids.numel() - 1 for ids in alone), rel=1e-5)
        assert model(**batch.to("cpu")).loss.item() == one_by_one
        unshifted = {name: value for name, value in batch.items() if name != "shift_labels"}
        assert model(**unshifted).loss.item() == one_by_one
        # With a mask of ones, attention does cross boundaries, and this comparison notices.
        leaking = model(**batch, attention_mask=torch.ones(4, 32))
        assert leaking.loss.item() != one_by_one


def test_a_second_loop_goes_on_and_only_reset_repeats(file, caplog):
    expected = [b["inputs"].tolist() for b in grainmix.Loader(file, **SHAPE)]
    with grainmix.torch.DataLoader(file, **SHAPE) as loader:
        assert rows_of(take(loader, 3) + list(loader)) == expected
        assert "call reset()" not in caplog.text
        assert list(loader) == []
        assert "call reset()" in caplog.text
        loader.reset()
        assert rows_of(loader) == expected


def test_a_state_resumes_at_every_step_and_loads_safely(file, tmp_path):
    loader = grainmix.torch.DataLoader(file, **SHAPE)
    assert isinstance(loader, torch.distributed.checkpoint.stateful.Stateful)
    states, batches = [], []
    for _ in range(4):
        states.append(loader.state_dict())
        batches += rows_of(take(loader, 1))
    torch.save(states, tmp_path / "states.pt")
    for step, state in enumerate(torch.load(tmp_path / "states.pt", weights_only=True)):
        loader.load_state_dict(state)
        assert rows_of(take(loader, 4 - step)) == batches[step:]
    with pytest.raises(grainmix.GrainmixError, match="damaged"):
        loader.load_state_dict(dict.fromkeys(states[1], "{"))


def test_a_jax_jobs_state_and_a_saved_folder_resume(file, tmp_path):
    batches = iter(grainmix.Loader(file, **SHAPE))
    take(batches, 2)
    loader = grainmix.torch.DataLoader(file, **SHAPE)
    loader.load_state_dict(batches.get_state())
    loader.extra = {"best": 1.5}
    loader.save(tmp_path / "new/data")
    again = grainmix.torch.DataLoader(file, **SHAPE)
    again.restore(tmp_path / "new/data")
    assert (again.step, again.extra) == (2, {"best": 1.5})
    assert rows_of(again) == [batch["inputs"].tolist() for batch in batches]


def test_each_loop_over_the_validation_set_is_one_pass(file, corpus):
    corpus.write({"a": 1, "b": 1}, holdout=5)
    validation = grainmix.torch.DataLoader(file, **SHAPE).validation()
    first = list(validation)
    assert plain(list(validation)) == plain(first)
    tokens = {token for batch in first for token in batch["input_ids"].ravel().tolist()}
    assert [sum(ids[0] in tokens for ids in corpus.records[name]) for name in "ab"] == [5, 5]


def test_pinning_follows_the_accelerator(file, caplog):
    batch = next(grainmix.torch.DataLoader(file, **SHAPE, pin_memory=True))
    assert batch["input_ids"].is_pinned() == torch.accelerator.is_available()
    assert ("no accelerator" in caplog.text) != torch.accelerator.is_available()


@pytest.mark.parametrize(
    ("size", "rank"), [("WORLD_SIZE", "RANK"), ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID")]
)
def test_what_would_give_every_rank_the_same_batches_is_refused(file, monkeypatch, size, rank):
    with pytest.raises(grainmix.GrainmixError, match="host_index is not an argument"):
        grainmix.torch.DataLoader(file, **SHAPE, host_index=0, host_count=2)
    monkeypatch.setenv(size, "2")
    monkeypatch.setenv(rank, "1")
    assert (
        len(next(grainmix.torch.DataLoader(file, **SHAPE, host_index=0, host_count=1))["labels"])
        == 6
    )
    with pytest.raises(grainmix.GrainmixError, match="init_process_group"):
        grainmix.torch.DataLoader(file, **SHAPE)


def test_pytorchs_workers_are_refused(file):
    def first_batches(dataset):
        options = {"batch_size": None, "num_workers": 2, "multiprocessing_context": "spawn"}
        return take(torch.utils.data.DataLoader(dataset, **options), 2)

    with pytest.raises(grainmix.GrainmixError, match="workers=N"):
        first_batches(jobs.Wrapped(file, plain=False))
    with pytest.raises(grainmix.GrainmixError, match="workers=2"):
        first_batches(jobs.Wrapped(file, plain=True))


def test_a_distributed_checkpoint_resumes_on_other_ranks_and_an_edited_mixture(file, corpus):
    first = run(2, jobs.loop, corpus.folder, steps=4, save="4")
    alone = grainmix.Loader(file, **SHAPE, lanes=2)
    assert global_batches(first) == [batch["inputs"].tolist() for batch in take(iter(alone), 4)]
    corpus.write({"a": 1, "b": 5, "c": 2}, max_epochs=1)
    rest = run(3, jobs.loop, corpus.folder, steps=100, load="4")
    assert_each_once([*itertools.chain(*first, *rest)], corpus.ids("a", "b", "c"))


def test_all_ranks_of_a_mesh_switch_together_and_tensor_ranks_share_rows(file, corpus):
    edit = corpus.mixture({"a": 1, "b": 1, "c": 9}, max_epochs=1)
    notes = run(4, jobs.loop, corpus.folder, steps=100, mesh=[2, 2], watch=3, edit=edit, save="end")
    assert (notes[0], notes[2]) == (notes[1], notes[3])
    assert {lines[-1]["changed"] for lines in notes} == {3}
    assert_each_once(notes[0] + notes[2], corpus.ids("a", "b", "c"))


def test_ranks_are_placed_by_a_subgroup_or_by_integers_and_records_end_together(file, corpus):
    zero, one, two = run(3, jobs.among_groups, corpus.folder)
    whole = next(iter(grainmix.Loader(file, global_batch_size=2, seq_len=32, lanes=2)))["inputs"]
    assert zero[0]["rows"] + one[0]["rows"] == zero[2]["rows"] + one[2]["rows"] == whole.tolist()
    assert (two[0], zero[1]) == (zero[2], {"seconds": 20})
    steps = [lines[-1]["steps"] for lines in (zero, one, two)]
    assert len(set(map(len, steps))) == 1
    records = [tuple(record) for step in itertools.chain(*steps) for record in step]
    assert len(records) == len(set(records)) == 150


def test_micro_batches_make_one_step_which_is_saved_only_when_it_is_whole(file):
    whole = rows_of(take(grainmix.torch.DataLoader(file, **SHAPE), 2))
    loader = grainmix.torch.DataLoader(file, **SHAPE, micro_batches=3)
    parts = take(loader, 4)
    assert [part.to("cpu").ends_step for part in parts] == [False, False, True, False]
    assert [*itertools.chain(*rows_of(parts[:3]))] == whole[0]
    loader.load_state_dict(loader.state_dict())
    assert (loader.step, rows_of(take(loader, 1))) == (1, [whole[1][:2]])


@pytest.mark.parametrize("accumulated", [1, 2])
def test_lightning_trains_on_every_batch_through_resumes_and_short_epochs(
    file, tmp_path, accumulated
):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.seen = torch.nn.Linear(1, 1), []

        def training_step(self, batch, _):
            self.seen += rows_of([batch])
            return self.layer(torch.ones(1)).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(step=None, loader=None, **options):
        every = {"every_n_train_steps": 1, "save_top_k": -1, "enable_version_counter": False}
        save = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", **every)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        options |= {"accumulate_grad_batches": accumulated, "callbacks": [save], **quiet}
        loader = loader or grainmix.torch.DataLoader(file, **SHAPE, micro_batches=accumulated)
        trainer = lightning.Trainer(accelerator="cpu", **options)
        trainer.fit(model := Model(), loader, ckpt_path=step and tmp_path / f"step={step}.ckpt")
        return model.seen

    whole = rows_of(grainmix.torch.DataLoader(file, **SHAPE, micro_batches=accumulated))
    assert fit(max_epochs=1) == whole
    for step in (3, len(whole) // accumulated - 1):
        assert fit(step, max_epochs=1) == whole[step * accumulated :]
    assert fit(max_epochs=3, limit_train_batches=2) == whole[:6]
    loader = grainmix.torch.DataLoader(file, **SHAPE, micro_batches=accumulated)
    assert fit(loader=loader, max_steps=2) + fit(loader=loader, max_epochs=1) == whole


def test_accelerate_saves_and_restores_a_prepared_loader(file, tmp_path):
    accelerate = pytest.importorskip("accelerate")

    def prepared():
        accelerator, loader = accelerate.Accelerator(), grainmix.torch.DataLoader(file, **SHAPE)
        return accelerator, accelerator.prepare(torch.nn.Linear(1, 1), loader)[1]

    accelerator, loader = prepared()
    take(loader, 3)
    accelerator.save_state(tmp_path / "state")
    accelerator, again = prepared()
    accelerator.load_state(tmp_path / "state")
    with pytest.raises(grainmix.GrainmixError, match="needs no skip_first_batches"):
        list(accelerator.skip_first_batches(again, 3))
    assert rows_of(again) == rows_of(loader) != []


def test_watch_is_refused_for_a_part_of_the_mesh(file, corpus):
    code, output, _ = torchrun(
        2, jobs.loop, corpus.folder, steps=1, mesh=[1, 2], part="dp", watch=3
    )
    assert code != 0
    assert "Give the whole DeviceMesh" in output
