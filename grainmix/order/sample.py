"""Which records are in a `sample`. This is part of the checkpoint format: never change it.

The records are halved again and again, and a sample's count is divided between the halves in
proportion, with seeded rounding. So every record is equally likely to be in, a smaller sample lies
within a larger one, and the k-th member is found in log n steps, with no list.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np

from grainmix.compiled import kernel
from grainmix.order.eras import Int64s


class Sample(NamedTuple):
    """Some of the records in `range(total)`, each with a rank from 0 up to `size`."""

    seed: int
    total: int
    sizes: tuple[int, ...]
    """The sizes that the sample has had, ascending. The records that each size adds take the next
    ranks, in stored order."""

    @property
    def size(self) -> int:
        return self.sizes[-1]

    def grown(self, size: int) -> "Sample":
        return self._replace(sizes=(*self.sizes, size)) if size > self.size else self

    def indices(self, ranks: Int64s) -> Int64s:
        """The record at each rank. Records that were adopted after `total` keep their numbers."""
        found = np.array(ranks, np.int64)
        for low, high in self._layers():
            inside = (ranks >= low) & (ranks < high)
            found[inside] = _select(ranks[inside] - low, self.seed, self.total, low, high)
        return found

    def ranks(self, indices: Int64s) -> Int64s:
        """The inverse of `indices`, with -1 for a record that is not in the sample."""
        found = np.where((indices >= self.total) & (self.size == self.total), indices, -1)
        for low, high in self._layers():
            before = self._added(indices, low, high)
            found = np.where(self._added(indices + 1, low, high) > before, low + before, found)
        return found

    def below(self, indices: Int64s) -> Int64s:
        """How many of the sample's records come before each of `indices`."""
        return self._added(indices, 0, self.size)

    def firsts(self, firsts: Int64s) -> Int64s:
        """For blocks that begin at the records `firsts`, the ranks at which they begin."""
        ranks = [low + self._added(firsts, low, high) for low, high in self._layers()]
        return np.unique(np.concatenate([*ranks, firsts[firsts >= self.total]]))

    def _layers(self) -> list[tuple[int, int]]:
        return list(itertools.pairwise((0, *self.sizes)))

    def _added(self, indices: Int64s, low: int, high: int) -> Int64s:
        """How many records before each index are in the sample of `high` and not that of `low`."""
        counts: Int64s = _count(np.clip(indices, 0, self.total), self.seed, self.total, low, high)
        return counts


@kernel
def _first_half(seed: int, start: int, size: int, count: int) -> int:
    """How many of a sample's `count` records among `size` are among the first `size // 2`."""
    u64 = np.uint64
    noise: Any = u64(seed) + u64(start) * u64(0x9E3779B97F4A7C15)
    noise = (noise ^ (noise >> u64(30))) * u64(0xBF58476D1CE4E5B9) + u64(size)
    noise = (noise ^ (noise >> u64(27))) * u64(0x94D049BB133111EB)
    noise = (noise ^ (noise >> u64(31))) * u64(0xBF58476D1CE4E5B9)
    rest = (count % 2 - size % 2 * count / size) / 2
    return count // 2 + int(np.floor(rest + (noise >> u64(32)) / 2.0**32))


@kernel
def _select(ranks: Any, seed: int, total: int, smaller: int, larger: int) -> Any:
    found = np.empty(len(ranks), np.int64)
    for k in range(len(ranks)):
        rank, start, size, low, high = ranks[k], 0, total, smaller, larger
        while high - low < size:
            few = _first_half(seed, start, size, low) if low else 0
            many, half = _first_half(seed, start, size, high), size // 2
            if rank < many - few:
                size, low, high = half, few, many
            else:
                rank -= many - few
                start, size, low, high = start + half, size - half, low - few, high - many
        found[k] = start + rank
    return found


@kernel
def _count(indices: Any, seed: int, total: int, smaller: int, larger: int) -> Any:
    counts = np.zeros(len(indices), np.int64)
    for k in range(len(indices)):
        index, start, size, low, high = indices[k], 0, total, smaller, larger
        while low < high and start < index < start + size:
            few = _first_half(seed, start, size, low) if low else 0
            many, half = _first_half(seed, start, size, high), size // 2
            if index < start + half:
                size, low, high = half, few, many
            else:
                counts[k] += many - few
                start, size, low, high = start + half, size - half, low - few, high - many
        counts[k] += (high - low) * (index >= start + size)
    return counts
