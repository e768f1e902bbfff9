"""How a file's records are divided into blocks, which are cheap to read together."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from grainmix.formats.chunk import Int64s

BLOCK_BYTES = 4 << 20
"""The size of a block, in formats that have none of their own. Block order depends on it."""


@dataclass(frozen=True)
class Blocks:
    """Blocks in order. Those of even size take the same few bytes, however large their file is."""

    runs: tuple[tuple[int, int], ...]
    """Pairs of a number of records and how many blocks in a row have that many."""

    @classmethod
    def even(cls, count: int, nbytes: int) -> "Blocks":
        """For `count` records that take `nbytes` in all."""
        blocks = min(count, max(1, nbytes // BLOCK_BYTES))
        size, longer = divmod(count, blocks or 1)
        return cls(tuple(run for run in [(size + 1, longer), (size, blocks - longer)] if run[1]))

    @classmethod
    def starting_at(cls, firsts: Int64s, count: int) -> "Blocks":
        """For `count` records, given the first record of each block. Empty blocks are left out."""
        sizes = np.diff(firsts, append=count)
        sizes = sizes[sizes > 0]
        changes = np.flatnonzero(np.diff(sizes, prepend=0))
        repeats = np.diff(changes, append=len(sizes))
        return cls(tuple(zip(sizes[changes].tolist(), repeats.tolist(), strict=True)))

    @cached_property
    def firsts(self) -> Int64s:
        """The first record of each block."""
        runs = np.array(self.runs, np.int64).reshape(-1, 2)
        return np.append(0, runs[:, 0].repeat(runs[:, 1]).cumsum())[:-1]
