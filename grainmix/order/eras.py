"""Where each pass of a source begins, when its size or its order changes during a run.

A source is one endless line of positions. The map from positions to records may change only at a
frontier: a position above every one that any lane has drawn. Each such change begins an era.
"""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Int64s = NDArray[np.int64]


class Era(NamedTuple):
    """A source from position `start` on. The pass under way takes in the new size and lanes."""

    start: int
    size: int
    lanes: int = 1
    """Under block order, each lane reads one stream of blocks."""
    window: int = 0
    """The records that block order shuffles together, or 0 for a full shuffle.

    A pass keeps the kind of order that it began with.
    """


class _Stretch(NamedTuple):
    """Passes that are alike: many that lie within one era, or one that spans several."""

    start: int
    number: int
    eras: tuple[Era, ...]


class Passes:
    """The passes of a source with these eras, counted from 0."""

    def __init__(self, eras: Sequence[Era]) -> None:
        self._stretches = stretches = [_Stretch(0, 0, (eras[0],))]
        for era in eras[1:]:
            start, number, (current,) = stretches.pop()
            if era.start > start:
                whole = (era.start - 1 - start) // current.size
                stretches += [_Stretch(start, number, (current,))] * bool(whole)
                start, number, earlier = start + whole * current.size, number + whole, (current,)
            else:
                start, number, earlier = stretches.pop()  # type: ignore[assignment]
            stretches.append(_Stretch(start, number, (*earlier, era)))
            stretches.append(_Stretch(start + era.size, number + 1, (era,)))

    def eras(self, number: int) -> tuple[Era, ...]:
        """The eras of one pass, with their starts counted from the start of the pass."""
        first, *later = self._of_pass(number).eras
        start = self.start(number)
        return (first._replace(start=0), *(e._replace(start=e.start - start) for e in later))

    def start(self, number: int) -> int:
        """The first position of a pass."""
        stretch = self._of_pass(number)
        return stretch.start + (number - stretch.number) * stretch.eras[-1].size

    def place(self, position: int) -> tuple[int, int]:
        """The pass that a position is in, and the position's place in that pass."""
        at = bisect.bisect_right(self._stretches, position, key=lambda s: s.start)
        stretch = self._stretches[max(at - 1, 0)]
        passes, place = divmod(position - stretch.start, stretch.eras[-1].size)
        return stretch.number + passes, place

    def places(self, positions: Int64s) -> tuple[Int64s, Int64s]:
        """`place` for many positions."""
        table = np.array([(s.start, s.number, s.eras[-1].size) for s in self._stretches])
        starts, numbers, sizes = table[table[:, 0].searchsorted(positions, "right") - 1].T
        passes, places = np.divmod(positions - starts, sizes)
        return numbers + passes, places

    def numbers(self, positions: Int64s) -> Int64s:
        """The pass of each position."""
        if len(self._stretches) == 1:
            return positions // self._stretches[0].eras[-1].size
        return self.places(positions)[0]

    def completed(self, positions: int) -> float:
        """How many passes the first `positions` make."""
        number, place = self.place(positions)
        size = self._of_pass(number).eras[-1].size
        return (number * size + place) / size

    def _of_pass(self, number: int) -> _Stretch:
        return self._stretches[
            bisect.bisect_right(self._stretches, number, key=lambda s: s.number) - 1
        ]
