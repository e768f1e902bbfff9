"""A training run that is killed again and again. Usage: lives.py FOLDER KILLS.

Each life is forked from this process, which has only imported the libraries.
"""

import hashlib
import os
import random
import signal
import sys
import time
import traceback
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp

from grainmix import Loader, MixtureRestore, MixtureSave


def open_batches(folder):
    return iter(Loader(folder / "grain_mixture.json", global_batch_size=4, seq_len=32, lanes=2))


def digest(batch):
    return hashlib.sha256(b"".join(array.tobytes() for array in batch.values())).hexdigest()


def train(folder, tell):
    batches = open_batches(folder)
    options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    manager = ocp.CheckpointManager(folder / "run", options=options)
    tell("born")
    if (latest := manager.latest_step()) is not None:
        args = ocp.args.Composite(model=ocp.args.StandardRestore(), data=MixtureRestore(batches))
        assert manager.restore(latest, args=args).model["step"] == batches.step == latest
    tell(f"resumed {batches.step}")
    while True:
        for _ in range(3):
            tell(f"batch {batches.step} {digest(next(batches))}")
        model = ocp.args.StandardSave({"step": np.array(batches.step)})
        manager.save(batches.step, args=ocp.args.Composite(model=model, data=MixtureSave(batches)))
        tell("saving")


def live_once(folder, chance):
    """Prints all that the life told, and whether it died in a save."""
    theirs, ours = reversed(os.pipe())
    if not (pid := os.fork()):
        try:
            train(folder, lambda line: os.write(theirs, f"{line}\n".encode()))
        finally:
            traceback.print_exc()
            os._exit(1)
    os.close(theirs)
    with open(ours) as told:
        # Counting what it tells, and not time alone, spreads the kills on a machine of any speed.
        lines = [told.readline() for _ in range(chance.randint(1, 13))]
        time.sleep(chance.random() ** 2 * 0.1)
        os.kill(pid, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
        torn = any(folder.glob("run/*tmp*"))
        print(*lines, told.read(), "torn\n" * torn, sep="", end="", flush=True)


if __name__ == "__main__":
    chance = random.Random(0)
    for _ in range(int(sys.argv[2])):
        live_once(Path(sys.argv[1]), chance)
