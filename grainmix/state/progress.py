"""Which positions of one source are read, taken from the cursors of some or all lanes."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from grainmix.order.eras import Int64s

Span = tuple[int, int, int]
"""A piece of a record: its position, its first token, and one past its last token."""

Stride = tuple[int, int, int]
"""Unread positions, as the arguments of `range`."""

UNREAD, OPEN, DONE = range(3)
"""A position is done once its record was delivered, dropped or passed over."""


@dataclass(frozen=True)
class Progress:
    """The cursors of one source, without what only a running lane needs. See `Cursor`."""

    nexts: tuple[int, ...]
    """One for each lane."""
    strides: tuple[Stride, ...] = ()
    pieces: tuple[Span, ...] = ()
    settled: int = 0
    """The sum of the lanes' `Counts.settled`."""

    @classmethod
    def joined(cls, parts: Iterable["Progress"]) -> "Progress":
        columns = zip(*((p.nexts, p.strides, p.pieces, p.settled) for p in parts), strict=True)
        nexts, strides, pieces, settled = columns
        flat = [tuple(sorted(itertools.chain(*column))) for column in (nexts, strides, pieces)]
        return cls(flat[0], flat[1], flat[2], sum(settled))

    @cached_property
    def lowest(self) -> int:
        """The first position that is not done."""
        return min([*self.nexts, *(part[0] for part in (*self.strides, *self.pieces))])

    @cached_property
    def frontier(self) -> int:
        """A position above every one that was drawn."""
        return max(0, max(self.nexts) - len(self.nexts) + 1)

    @cached_property
    def spans(self) -> dict[int, tuple[tuple[int, int], ...]]:
        """For each open position, the stretches of its record that are yet to be delivered."""
        found: dict[int, list[tuple[int, int]]] = {}
        for position, first, stop in sorted(self.pieces):
            own = found.setdefault(position, [])
            own.append((own.pop()[0] if own and own[-1][1] == first else first, stop))
        return {position: tuple(own) for position, own in found.items()}

    def status(self, positions: Int64s) -> NDArray[np.int8]:
        """`UNREAD`, `OPEN` or `DONE` for each position. This needs the progress of all lanes."""
        status = (positions < self._nexts[positions % len(self.nexts)]) * np.int8(DONE)
        for step, width, starts, stops in self._runs:
            turns, rests = np.divmod(positions, step)
            keys = rests * width + turns
            is_inside = keys < stops[starts.searchsorted(keys, "right") - 1]
            status[is_inside & (turns < width) & (positions >= 0)] = UNREAD
        if self.pieces:
            status[self._open[self._open[:-1].searchsorted(positions)] == positions] = OPEN
        return status

    @cached_property
    def _nexts(self) -> Int64s:
        """By the remainder that a lane's fresh positions leave."""
        nexts = np.array(self.nexts, np.int64)
        return nexts[np.argsort(nexts % len(nexts))]

    @cached_property
    def _open(self) -> Int64s:
        return np.array(list(self.spans), np.int64)

    @cached_property
    def _runs(self) -> list[tuple[int, int, Int64s, Int64s]]:
        """For each step, its strides as ranges on a line where each remainder takes `width`."""
        runs, table = [], np.array(self.strides, np.int64).reshape(-1, 3)
        table[table[:, 1] - table[:, 0] <= table[:, 2], 1:] = 0  # one position fits any step
        for step in np.unique(table[:, 2]).tolist():
            first, stop, _ = table[table[:, 2] == step].T
            stop, step = (stop, step) if step else (first + 1, 1)
            width = int(stop.max()) // step + 1
            starts = first % step * width + first // step
            order, stops = starts.argsort(), starts - (first - stop) // step
            runs.append((step, width, np.append(-1, starts[order]), np.append(-1, stops[order])))
        return runs
