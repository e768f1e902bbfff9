"""What each JAX process of test_faults.py does. It writes down the error that it got, or None."""

import json
import shutil
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import orbax.checkpoint as ocp
from orbax.checkpoint import v1

import grainmix
from grainmix.storage import fs
from scripts import processes
from tests.hosts.host import refusal
from tests.support import take

GLOO_SECONDS = 30


def mixture(weight=1, data=None):
    data = data or [[k] * 3 for k in range(99)]
    return {"a": {"data": data, "weight": weight}, "b": {"data": [[7]] * 99, "weight": 1}}


def batches(weight=1, data=None, **options):
    return iter(grainmix.Loader(mixture(weight, data), global_batch_size=4, seq_len=8, **options))


def save(api, folder, iterator, step=None):
    if api == "v1":
        return v1.save_checkpointables(folder, {"data": iterator})
    options = ocp.CheckpointManagerOptions(enable_async_checkpointing=api == "async")
    manager = ocp.CheckpointManager(folder, options=options)
    manager.save(0, args=ocp.args.Composite(data=grainmix.MixtureSave(iterator, step)))
    return manager.wait_until_finished()


def restore(folder, iterator):
    items = ocp.args.Composite(data=grainmix.MixtureRestore(iterator))
    ocp.CheckpointManager(folder).restore(0, args=items)


def saves(folder, index):
    by_hand = {"host_index": index, "host_count": 2}
    seen = {}
    for api in ("async", "sync", "v1"):
        full = OSError(28, "No space left on device")
        with mock.patch.object(fs, "write_bytes", side_effect=full if index else fs.write_bytes):
            seen[f"full {api}"] = refusal(lambda a=api: save(a, folder / f"full-{a}", batches()))
    broken = OSError(5, "Input/output error")
    with mock.patch.object(fs, "exists", side_effect=broken if index else fs.exists):
        seen["unlisted"] = refusal(lambda: save("async", folder / "unlisted", batches()))
    cases = {
        "stale": lambda: batches(1 + index),
        "stale by hand": lambda: batches(1 + index, **by_hand),
        "stale stream": lambda: iter(grainmix.mix(mixture(1 + index)).map(str)),
        "unopened": lambda: batches(data=mock.MagicMock() if index else None),
    }
    for name, make in cases.items():
        seen[name] = refusal(lambda n=name, m=make: save("async", folder / n, m()))
    take(moved := batches(), 2)  # hosts meet at each step, so all must take as many
    seen["uneven"] = refusal(lambda: save("async", folder / "uneven", moved, step=1 + index))
    seen["sound"] = refusal(lambda: save("async", folder / "sound", batches()))
    return seen


def restores(folder, index):
    sound, own = folder / "sound", folder / f"copy-{index}"
    shutil.copytree(sound / "0/data", own, ignore=shutil.ignore_patterns("lane-00001.json"))
    save("async", folder / "stream", iter(grainmix.mix(mixture()).map(str)))
    state, moved = batches().get_state(), batches()
    take(moved, 3)
    shorter = [[k] * 3 for k in range(99 - index)]
    by_hand = batches(seed=index, host_index=index, host_count=2)
    stream = iter(grainmix.mix(mixture(), seed=index).map(str))
    cases = {
        "seed": lambda: restore(sound, batches(seed=index)),
        "seed by hand": lambda: restore(sound, by_hand),
        "seed stream": lambda: restore(folder / "stream", stream),
        "seed v1": lambda: v1.load_checkpointables(sound / "0", {"data": batches(seed=index)}),
        "data": lambda: restore(sound, batches(data=shorter)),
        "file": lambda: moved.restore(own),
        "state": lambda: moved.set_state({} if index else state),
        "alone": lambda: batches().set_state(state) if index else next(batches()),
        "restored": lambda: restore(sound, batches()),
    }
    return {name: refusal(action) for name, action in cases.items()} | {"step": moved.step}


def late(folder, index):
    """The last host is slow to open, before this job has run any collective."""

    class Slow(list):
        is_open = True

        def __len__(self):
            time.sleep(0 if self.is_open else GLOO_SECONDS + 15)
            self.is_open = True
            return super().__len__()

    data = Slow([[k] * 3 for k in range(99)])
    iterator = batches(data=data)
    data.is_open = not index
    began = time.monotonic()
    return {"rows": len(next(iterator)["inputs"]), "waited": time.monotonic() - began}


if __name__ == "__main__":
    processes.join()
    folder, index, seen = Path(sys.argv[1]), jax.process_index(), {}
    for scenario in sys.argv[2:]:
        seen |= globals()[scenario](folder, index)
    (folder / f"seen-{index}.json").write_text(json.dumps(seen))
