"""Real Orbax, beside model state."""

import json

import numpy as np
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint import v1

import grainmix
from tests.support import lengths, plain, take

MODEL = {"weights": np.arange(4.0)}


@pytest.fixture
def loader(corpus):
    corpus.add("a", lengths(50, seed=1)).add("b", lengths(50, seed=2))
    return lambda weights=None, **options: grainmix.Loader(
        corpus.write(weights or {"a": 2, "b": 1}), global_batch_size=4, seq_len=32, **options
    )


def test_async_saves_hold_the_step_at_which_they_were_asked_for(loader, tmp_path):
    batches, delivered = iter(loader(lanes=2)), []
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        for step in range(6):
            model, data = ocp.args.StandardSave(MODEL), grainmix.MixtureSave(batches)
            delivered.append(plain(next(batches)))
            manager.save(step, args=ocp.args.Composite(model=model, data=data))
    names = sorted(path.name for path in (tmp_path / "run/3/data").glob("*.json"))
    assert names == ["lane-00000.json", "lane-00001.json", "run.json"]
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        for step in range(6):
            again = iter(loader())
            model, data = ocp.args.StandardRestore(MODEL), grainmix.MixtureRestore(again)
            restored = manager.restore(step, args=ocp.args.Composite(model=model, data=data))
            assert restored.data is again
            assert plain(restored.model) == plain(MODEL)
            assert plain(take(again, 6 - step)) == delivered[step:]


@pytest.mark.parametrize("wrapped", [False, True])
def test_the_v1_api_saves_and_restores_through_an_edit(loader, tmp_path, wrapped):
    batches = iter(loader())
    take(batches, 3)
    data = grainmix.MixtureSave(batches) if wrapped else batches
    saving = v1.save_checkpointables_async(tmp_path / "3", {"model": MODEL, "data": data})
    batches.update(loader({"a": 1, "b": 3}).mixture)
    expected = plain(take(batches, 5))
    saving.result()

    again = iter(loader({"a": 1, "b": 3}))
    data = grainmix.MixtureRestore(again) if wrapped else again
    restored = v1.load_checkpointables(tmp_path / "3", {"model": MODEL, "data": data})
    assert plain(restored["model"]) == plain(MODEL)
    assert again.step == 3
    assert plain(take(again, 5)) == expected

    other = iter(loader(seed=1))
    with pytest.raises(grainmix.GrainmixError, match="Use seed=0"):
        v1.load_checkpointables(
            tmp_path / "3", {"data": grainmix.MixtureRestore(other) if wrapped else other}
        )


def test_a_caller_with_its_own_queue_saves_an_earlier_step(loader, tmp_path):
    batches = iter(loader())
    delivered = plain(take(batches, 20))
    with pytest.raises(grainmix.GrainmixError, match="last 8 steps, now 13 to 20"):
        grainmix.MixtureSave(batches, step=12)
    again = iter(loader())
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        manager.save(13, args=grainmix.MixtureSave(batches, step=13))
        manager.wait_until_finished()
        manager.restore(13, args=grainmix.MixtureRestore(again))
    assert plain(take(again, 7)) == delivered[13:]


def test_a_state_can_be_saved_and_read_without_an_iterator(loader, tmp_path):
    batches = iter(loader(lanes=4))
    take(batches, 2)
    with ocp.Checkpointer(grainmix.MixtureCheckpointHandler()) as checkpointer:
        checkpointer.save(tmp_path / "item", args=grainmix.MixtureSave(batches.get_state()))
        state = checkpointer.restore(tmp_path / "item", args=grainmix.MixtureRestore())
    assert json.dumps(state) == json.dumps(batches.get_state())


def test_a_host_reads_only_its_own_lanes_unless_they_are_dealt_anew(loader, tmp_path):
    batches = iter(loader(lanes=4))
    take(batches, 2)
    handler = grainmix.MixtureCheckpointHandler()
    handler.save(tmp_path, grainmix.MixtureSave(batches))
    (tmp_path / "lane-00000.json").unlink()

    second = iter(loader(host_index=1, host_count=2))
    handler.restore(tmp_path, grainmix.MixtureRestore(second))
    assert plain(next(second)["inputs"]) == plain(next(batches)["inputs"][2:])
    dealt = iter(loader(host_index=1, host_count=2, lanes=2))
    with pytest.raises(grainmix.GrainmixError, match=r"lane-00000\.json is missing"):
        handler.restore(tmp_path, grainmix.MixtureRestore(dealt))


def test_the_loader_in_place_of_its_iterator_is_refused(loader):
    with pytest.raises(grainmix.GrainmixError, match=r"iter\(loader\)"):
        grainmix.MixtureSave(loader())
