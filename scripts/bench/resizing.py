"""A checkpoint of many lanes, and what a resume with fewer costs one host.

Only released names are used here, so the release can run it too.
"""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import grainmix
from bench.measure import memory_mb, reset_peak, timed
from bench.ours import first_batch, loader

_REAL_LANES = 4
_ROWS = 24


@dataclass(frozen=True)
class EqualRecords:
    """A source whose records all have 700 tokens, so that a piece fits at any position."""

    token: int

    def __len__(self) -> int:
        return 10**9

    def __getitem__(self, index: int) -> Any:
        return np.full(700, self.token, np.int32)


def write_checkpoint(sources: Any, lanes: int, steps: int, folder: Path) -> None:
    """Four lanes run. Each other lane is one of those four, moved to its own positions."""
    shape = {"global_batch_size": _ROWS * lanes, "host_count": lanes // _REAL_LANES, "lanes": lanes}
    with iter(loader(sources, **shape)) as batches:
        for _ in itertools.islice(batches, steps):
            pass
        state = batches.get_state()
    folder.mkdir()
    handler = grainmix.MixtureCheckpointHandler()
    for first in range(0, lanes, 64):
        shifts = range(first, min(first + 64, lanes), _REAL_LANES)
        moved = [_moved(lane, shift) for shift in shifts for lane in state["lanes"]]
        handler.save(folder, grainmix.MixtureSave({**state, "lanes": moved}))


def cost_of_resume(sources: Any, lanes: int, folder: Path) -> tuple[float, float]:
    """CPU seconds and MB for one host to restore with a quarter fewer lanes, and make a batch."""
    first_batch(loader(dict(itertools.islice(sources.items(), 100))))  # imports and compiles
    fewer = lanes * 3 // 4
    shape = {"global_batch_size": _ROWS * lanes, "host_count": fewer, "lanes": fewer}
    before = reset_peak()
    with iter(loader(sources, prefetch=0, **shape)) as batches:
        return timed(lambda: (batches.restore(folder), next(batches))), memory_mb() - before


def _moved(lane: dict[str, Any], shift: int) -> dict[str, Any]:
    cursors = {
        name: {
            **cursor,
            "next": cursor["next"] + shift,
            "pieces": [[at + shift, *span] for at, *span in cursor["pieces"]],
        }
        for name, cursor in lane["cursors"].items()
    }
    pending = [[name, at + shift, *span] for name, at, *span in lane["pending"]]
    return {**lane, "lane": lane["lane"] + shift, "pending": pending, "cursors": cursors}
