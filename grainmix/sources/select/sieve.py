"""Jumping over the positions of the records that a filter is known to reject.

A filter never changes a source's order, so it can be edited during a run. A lane that went through
every position would pay for all records of the files. So the order is inverted for the records
that pass, once for each pass, and the lane visits only their positions.
"""

import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from cachetools import LRUCache

from grainmix.formats.chunk import Int64s
from grainmix.order.positions import Order

_PASSES_AHEAD = 2


class Sieve:
    """The positions of the records at `indices`. All lanes of a host share it."""

    def __init__(self, indices: Int64s) -> None:
        self.indices = indices
        self._passes: LRUCache[object, dict[tuple[int, int], Int64s]] = LRUCache(2 * _PASSES_AHEAD)
        self._lock = threading.Lock()

    def upcoming(
        self, order: Order, begun: Sequence[int], runs: Iterable[range], count: int, skip: int
    ) -> tuple[Int64s, Int64s]:
        """Up to `count` positions to visit after the first `skip`, and the jump before each.

        Those are the `begun` ones, then those of `runs` whose records pass. The last position of
        each run and pass is visited too, so that the lane's cursor gets there.
        """
        positions, jumps = [np.array(begun, np.int64)], [np.zeros(len(begun), np.int64)]
        missing = skip + count - len(begun)
        for number, run in _by_pass(order, runs):
            if missing <= 0:
                break
            own = self._in_pass(order, number, run.step, run.start % run.step)
            own = own[own.searchsorted(run.start) : own.searchsorted(run[-1])][:missing]
            edges = np.concatenate([[run.start - run.step], own, [run[-1]]])[: missing + 1]
            positions.append(edges[1:])
            jumps.append((edges[1:] - edges[:-1]) // run.step - 1)
            missing -= len(edges) - 1
        wanted = slice(skip, skip + count)
        return np.concatenate(positions)[wanted], np.concatenate(jumps)[wanted]

    def _in_pass(self, order: Order, number: int, step: int, remainder: int) -> Int64s:
        """The positions of a pass that leave this remainder, in ascending order."""
        with self._lock:
            if (known := self._passes.get((order, number))) is None:
                known = self._passes[order, number] = {
                    (1, 0): positions_of(order, self.indices, number)
                }
            if (step, remainder) not in known:
                known[step, remainder] = known[1, 0][known[1, 0] % step == remainder]
            return known[step, remainder]

    def __reduce__(self) -> tuple[Any, ...]:
        return Sieve, (self.indices,)


def positions_of(order: Order, indices: Int64s, number: int) -> Int64s:
    """The positions that some records have in the pass `number`, in ascending order."""
    positions = order.positions(indices, number)
    return np.sort(positions[positions >= 0])


def _by_pass(order: Order, runs: Iterable[range]) -> Iterator[tuple[int, range]]:
    """`runs`, cut where a pass ends, each part with its pass. It stops a few passes into a run."""
    for run in runs:
        for _ in range(_PASSES_AHEAD):
            if run:
                number = order.passes.place(run.start)[0]
                part = range(run.start, min(run.stop, order.passes.start(number + 1)), run.step)
                yield number, part
                run = run[len(part) :]
        if run:
            return
