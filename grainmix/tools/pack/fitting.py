"""Which pieces share a row, worked out from the lengths of all of them."""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sortedcontainers import SortedKeyList

from grainmix.order.shuffle import derive_seed, scramble

Numbers = NDArray[np.int64]


class Layout(NamedTuple):
    """Row `r` holds the pieces `pieces[edges[r] : edges[r + 1]]`."""

    pieces: Numbers
    edges: Numbers

    @property
    def rows(self) -> int:
        return len(self.edges) - 1


def lay_out(lengths: Numbers, seq_len: int, max_segments: int | None, seed: int) -> Layout:
    """Best-fit-decreasing, with the rows and the pieces in each then shuffled.

    Pieces of one length are taken at random, or neighbours in a file would share a row.
    """
    pieces = _permutation(len(lengths), derive_seed(seed, "pieces"))
    rows = best_fit_decreasing(lengths[pieces], seq_len, max_segments or seq_len)
    rows = _permutation(int(rows.max()) + 1, derive_seed(seed, "rows"))[rows]
    return Layout(pieces[np.argsort(rows, kind="stable")], np.append(0, np.bincount(rows).cumsum()))


def best_fit_decreasing(lengths: Numbers, seq_len: int, max_segments: int) -> Numbers:
    """The row of each piece: longest first, each into the fullest row that has room for it.

    That row stays the fullest until it has no room for another of the same length. So all pieces
    of one length are dealt at once, to all rows that are alike.

    >>> best_fit_decreasing(np.array([3, 5, 2, 6]), 8, 8).tolist()
    [1, 1, 0, 0]
    """
    rows = np.empty(len(lengths), np.int64)
    order = np.argsort(-lengths, kind="stable")
    changes = np.flatnonzero(np.diff(lengths[order])) + 1
    # The rows that can take more, as groups of (room, segments left, rows), the most room first.
    shelf, opened = SortedKeyList(key=lambda group: -group[0]), 0
    for start, stop in itertools.pairwise([0, *changes.tolist(), len(order)]):
        length = int(lengths[order[start]])
        while start < stop:
            fits = shelf.bisect_key_right(-length)
            room, slots, group = shelf.pop(fits - 1) if fits else (seq_len, max_segments, None)
            each = min(room // length, slots)
            if group is None:
                group = np.arange(opened, opened - (start - stop) // each)
                opened += len(group)
            count = min(stop - start, each * len(group))
            rows[order[start : start + count]] = group[np.arange(count) // each]
            start += count
            full, rest = divmod(count, each)
            used = full + bool(rest)
            for taken, part in ((each, group[:full]), (rest, group[full:used]), (0, group[used:])):
                if len(part) and taken * length < room and taken < slots:
                    shelf.add((room - taken * length, slots - taken, part))
    return rows


def _permutation(size: int, seed: int) -> Numbers:
    """Unlike NumPy's own, this is the same in every version."""
    return np.argsort(scramble(np.arange(seed, seed + size, dtype=np.uint64)))
