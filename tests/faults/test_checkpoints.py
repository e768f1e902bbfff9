"""A save that fails harms no other, and a damaged checkpoint is refused whole."""

import contextlib
import json
import resource
import shutil
from unittest import mock

import orbax.checkpoint as ocp
import pytest

import grainmix
from grainmix import GrainmixError, MixtureRestore, MixtureSave
from tests.support import lengths, plain, take

LANE = "lane-00001.json"
HANDLER = grainmix.MixtureCheckpointHandler()


@pytest.fixture
def at_step(corpus):
    corpus.add("a", lengths(50, seed=1)).add("b", lengths(50, seed=2))

    def make(step, seed=0):
        mixture = corpus.mixture({"a": 2, "b": 1})
        batches = iter(
            grainmix.Loader(mixture, global_batch_size=4, seq_len=32, lanes=2, seed=seed)
        )
        take(batches, step)
        return batches

    return make


@contextlib.contextmanager
def room_for(size):
    """The system writes this much of a file, and then fails."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        with mock.patch("sys.dont_write_bytecode", True):  # or Python may cache half a module
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("in_background", [True, False])
def test_a_save_without_room_leaves_the_earlier_checkpoint(at_step, tmp_path, in_background):
    batches = at_step(2)
    options = ocp.CheckpointManagerOptions(max_to_keep=1, enable_async_checkpointing=in_background)
    manager = ocp.CheckpointManager(tmp_path / "run", options=options)

    def save():
        manager.save(batches.step, args=ocp.args.Composite(data=MixtureSave(batches)))
        manager.wait_until_finished()

    save()
    expected = plain(take(batches, 3))
    with pytest.raises(GrainmixError, match=r"lane-0000.\.json cannot be written"), room_for(800):
        save()

    again = at_step(0)
    with ocp.CheckpointManager(tmp_path / "run") as later:
        assert later.all_steps() == [2]
        later.restore(2, args=ocp.args.Composite(data=MixtureRestore(again)))
        assert plain(take(again, 3)) == expected
        assert later.save(5, args=ocp.args.Composite(data=MixtureSave(batches)))
        later.wait_until_finished()
        later.restore(5, args=ocp.args.Composite(data=MixtureRestore(again)))
    assert plain(next(again)) == plain(next(batches))


def test_a_full_disk_is_named(at_step, tmp_path):
    args = MixtureSave(at_step(1))
    with pytest.raises(GrainmixError, match=r"json cannot be written .File too large"), room_for(9):
        HANDLER.save(tmp_path, args)


def edit(change):
    def damage(path, _):
        content = json.loads(path.read_text())
        change(content)
        path.write_text(json.dumps(content))

    return damage


def swap(step, seed):
    return lambda path, save: shutil.copy(save(step, seed) / path.name, path)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        (LANE, lambda path, _: path.unlink(), "is missing"),
        (LANE, lambda path, _: path.write_text(""), "is cut short"),
        (LANE, lambda path, _: path.write_text(path.read_text()[:-2]), "is cut short"),
        (LANE, lambda path, _: path.write_bytes(b"\xff\0" * 9), "is not JSON"),
        (LANE, lambda path, _: path.write_text("[]"), "not an object"),
        (LANE, lambda path, _: (path.unlink(), path.mkdir()), "cannot be read"),
        (LANE, lambda path, _: shutil.copy(path.with_stem("lane-00000"), path), "holds lane 0"),
        (LANE, edit(lambda lane: lane["picks"].append(1)), "checksum"),
        (LANE, edit(lambda lane: lane["cursors"]["a"].update(next=1)), "checksum"),
        (LANE, swap(5, seed=1), "belongs to another run"),
        (LANE, swap(4, seed=0), "is at step 4, not 5"),
        ("run.json", lambda path, _: path.unlink(), "is missing"),
        ("run.json", lambda path, _: path.write_text(path.read_text()[:99]), "is cut short"),
        ("run.json", lambda path, _: path.write_text('{"a": 1}'), "not a grainmix state"),
        ("run.json", edit(lambda run: run.update(grainmix=9, run=[])), "format 9.*Upgrade"),
        ("run.json", edit(lambda run: run["run"]["sources"]["a"].update(seed=1)), "is damaged"),
        ("run.json", edit(lambda run: run["run"].update(file_digest="")), "checksum"),
    ],
)
def test_a_damaged_checkpoint_is_refused_and_changes_nothing(
    at_step, tmp_path, name, damage, cause
):
    def save(step, seed):
        with ocp.Checkpointer(HANDLER) as checkpointer:
            checkpointer.save(tmp_path / f"{step}-{seed}", args=MixtureSave(at_step(step, seed)))
        return tmp_path / f"{step}-{seed}"

    folder, batches = save(5, 0), at_step(2)
    damage(folder / name, save)
    with pytest.raises(GrainmixError, match=f"5-0/{name}.*{cause}"):
        ocp.Checkpointer(HANDLER).restore(folder, args=MixtureRestore(batches))
    untouched = at_step(2)
    assert batches.get_state() == untouched.get_state()
    assert plain(take(batches, 3)) == plain(take(untouched, 3))
