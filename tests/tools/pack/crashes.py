"""Run by test_reuse.py with a mixture and a folder. It forks, so that Grain is imported once."""

import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import grainmix.tools.pack.gather  # noqa: F401
from grainmix import pack


def start(mixture, out, seed):
    """The child's exit code is 10 if it packed, and 11 if it reused."""
    if pid := os.fork():
        return pid
    try:
        os._exit(10 + pack(mixture, out, seq_len=512, seed=seed, overwrite=True)["train"].reused)
    finally:
        os._exit(1)


def finish(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def main(mixture, folder):
    print(*sorted(map(finish, [start(mixture, folder / "old", 0) for _ in range(4)])))
    began = time.monotonic()
    finish(start(mixture, folder / "new", 1))
    seconds, chance = time.monotonic() - began, random.Random(0)

    for trial in range(10):
        out = shutil.copytree(folder / "old", folder / f"killed-{trial}")
        pid = start(mixture, out, 1)
        if trial % 2:
            time.sleep(chance.uniform(0, seconds))
        else:
            ended = (os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            while not any(out.glob(".*.tmp")) and not os.waitid(*ended):
                time.sleep(0.001)
        os.kill(pid, signal.SIGKILL)
        finish(pid)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
