"""What each JAX process of test_processes.py does. It writes down what it saw, and judges nothing.

Processes are slow to start, so one launch runs every scenario.
"""

import json
import logging
import os
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from orbax.checkpoint import v1

import grainmix
from scripts import processes
from tests.support import Corpus, plain, take

SHAPE = {"global_batch_size": 12, "seq_len": 24}
WEIGHTS = {"a": 2, "b": 1}
EDITED = {"a": 1, "b": 3}
MESHES = ("blocks", "scattered", "shared", "overlapping", "columns", "replicated")


def sharding_of(name):
    """Each process has two devices."""
    by_host = np.array(jax.devices()).reshape(-1, 2)
    devices, spec = {
        "blocks": (by_host.reshape(-1, 1), ("x",)),
        "scattered": (by_host.T.reshape(-1, 1), ("x",)),
        "shared": (by_host.T, ("x",)),
        "overlapping": (np.roll(by_host, 1).reshape(2, -1), ("x", "y")),
        "columns": (by_host.reshape(-1, 1), (None, "x")),
        "replicated": (by_host, ()),
    }[name]
    return NamedSharding(Mesh(devices, ("x", "y")), PartitionSpec(*spec))


def whole(batches):
    """Global batches, as the devices hold them."""
    return plain([multihost_utils.process_allgather(batch, tiled=True) for batch in batches])


def refusal(action):
    try:
        action()
    except grainmix.GrainmixError as error:
        return str(error)
    return None


class Host(logging.Handler):
    def __init__(self, folder):
        super().__init__(logging.WARNING)
        self.corpus, self.warnings = Corpus(folder), []
        self.index, self.count = jax.process_index(), jax.process_count()
        self.out = folder / f"of-{self.count}"
        logging.getLogger("grainmix").addHandler(self)

    def emit(self, record):
        self.warnings.append(record.getMessage())

    def batches(self, weights=WEIGHTS, **options):
        return iter(grainmix.Loader(self.corpus.mixture(weights), **SHAPE, **options))

    def saving(self):
        batches = self.batches()
        delivered = take(batches, 5)
        model = {"w": jax.device_put(np.arange(12.0), sharding_of("blocks"))}
        with ocp.CheckpointManager(self.out / "v0") as manager:
            data = grainmix.MixtureSave(batches)
            manager.save(5, args=ocp.args.Composite(model=ocp.args.StandardSave(model), data=data))
            delivered += take(batches, 2)
        written = v1.save_checkpointables_async(self.out / "v1", {"model": model, "data": batches})
        delivered += take(batches, 3)
        written.result()

        shared = self.batches(sharding=sharding_of("overlapping"), lanes=4)
        take(shared, 4)
        with ocp.CheckpointManager(self.out / "shared") as manager:
            manager.save(4, args=grainmix.MixtureSave(shared))
        return plain(delivered)

    def local_disks(self):
        """Each host saves to a folder of its own, and goes on from there."""
        batches, again, own = self.batches(), self.batches(), self.out / f"saves-{self.index}"
        take(batches, 3), own.mkdir()
        local = ocp.options.MultiprocessingOptions(primary_host=None)
        options = ocp.CheckpointManagerOptions(create=False, multiprocessing_options=local)
        with ocp.CheckpointManager(own, options=options) as manager:
            manager.save(3, args=ocp.args.Composite(data=grainmix.MixtureSave(batches)))
            manager.wait_until_finished()
            manager.restore(3, args=ocp.args.Composite(data=grainmix.MixtureRestore(again)))
        return plain([next(batches), next(again)])

    def restoring(self):
        """From what 2 processes saved."""
        saved = self.corpus.folder / "of-2"
        v0_batches, v1_batches = self.batches(), self.batches()
        scattered = self.batches(sharding=sharding_of("scattered"))
        dealt = self.batches({name: {"weight": 1, "max_epochs": 1} for name in "ab"}, lanes=6)
        with ocp.CheckpointManager(saved / "v0") as manager:
            for batches in (v0_batches, dealt):
                manager.restore(5, args=ocp.args.Composite(data=grainmix.MixtureRestore(batches)))
        v1.load_checkpointables(saved / "v1", {"data": v1_batches})
        with ocp.CheckpointManager(saved / "shared") as manager:
            manager.restore(4, args=grainmix.MixtureRestore(scattered))
        return {
            "v0": plain(take(v0_batches, 5)),
            "v1": plain(take(v1_batches, 3)),
            "shared": whole(take(scattered, 3)),
            "dealt": plain(list(dealt)),
        }

    def sharded(self):
        seen = {}
        for name in MESHES:
            sharding = sharding_of(name)
            batches = take(self.batches(sharding=sharding, lanes=4), 2)
            assert all(array.sharding == sharding for array in batches[0].values())
            seen[name] = [
                [
                    [
                        part.indices(size)
                        for part, size in zip(s.index, SHAPE.values(), strict=True)
                    ],
                    s.data,
                ]
                for s in batches[1]["inputs"].addressable_shards
            ]
        return plain(seen)

    def watching(self):
        """Each host has a copy of the file, and only host 0's is edited."""
        file = self.out / f"watched-{self.index}.json"
        file.write_text(json.dumps(self.corpus.mixture(WEIGHTS)))
        # The new source is on a disk of each host's own, and reaches the last host late.
        os.environ["OWN_DISK"] = str(disk := self.out / f"disk-{self.index}")
        grown = json.dumps(self.corpus.mixture({**EDITED, "c": {"weight": 4, "path": "$OWN_DISK"}}))
        edits = {2: json.dumps(self.corpus.mixture(EDITED)), 4: grown[:50], 7: grown}
        batches, delivered = iter(grainmix.Loader(file, **SHAPE, watch=3)), []
        for step in range(18):
            if self.index == 0 and step in edits:
                file.write_text(edits[step])
            if step == (13 if self.index == self.count - 1 else 0):
                disk.symlink_to(self.corpus.folder / "c")
            delivered.append(plain(next(batches)))
        log = [[entry["step"], entry["cause"]] for entry in batches.get_state()["run"]["log"]]
        return {"batches": delivered, "log": log}

    def updating(self):
        batches = self.batches()
        delivered = take(batches, 2)
        own = self.corpus.mixture({"a": 1, "b": 1 + self.index})
        missing = self.corpus.mixture({"a": 1, "gone" if self.index == 1 else "b": 1})
        refusals = [refusal(lambda m=m: batches.update(m)) for m in (own, missing)]
        delivered += take(batches, 2)
        batches.update(batches.mixture.with_weights(EDITED))
        batches.skip(2)
        return {"refusals": refusals, "batches": plain(delivered + take(batches, 2))}

    def disagreeing(self):
        mixtures = self.batches({"a": 1, "b": 1 + self.index})
        seeds = self.batches(seed=self.index)
        return [refusal(lambda batches=batches: next(batches)) for batches in (mixtures, seeds)]

    def ending(self):
        """Inside a mesh and a transfer guard, as a training loop may be."""
        once = {name: {"weight": 1, "max_epochs": 1} for name in ("tiny", "long")}
        by_hand = self.batches(once, host_index=self.index, host_count=self.count)
        sharding = sharding_of("scattered")
        with jax.set_mesh(sharding.mesh), jax.transfer_guard("disallow"):
            local = list(self.batches(once))
            placed = list(self.batches(once, sharding=sharding))
        return {"local": plain(local), "global": whole(placed), "alone": len(list(by_hand))}

    def failing(self):
        """One host meets a record that cannot be read."""
        batches = self.batches({"bad": {"weight": 1, "max_epochs": 1}}, shuffle=False)
        return [refusal(lambda: list(batches)), batches.step]


if __name__ == "__main__":
    processes.join(devices=2)
    host, seen = Host(Path(sys.argv[1])), {}
    host.out.mkdir(exist_ok=True)
    for scenario in sys.argv[2:]:
        host.warnings = seen[f"{scenario} warnings"] = []
        seen[scenario] = getattr(host, scenario)()
    (host.out / f"seen-{host.index}.json").write_text(json.dumps(seen))
