"""Whose turn it is: `grain.IterDataset.mix` over a lane's sources.

The components of the mix yield only their numbers. Records are read elsewhere, because Grain's
mixer takes any error for the end of the data.
"""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import grain

from grainmix.engine.tables import BLOCK
from grainmix.order.eras import Int64s
from grainmix.order.shuffle import derive_seed
from grainmix.recipe.tree import kept_shares
from grainmix.state.model import SourceState

FLAT_UP_TO = 64
"""A turn takes time in proportion to the number of components, so more than this are nested."""

_BRANCHES = 16


class _Numbers(grain.DatasetIterator):
    """Yields a leaf's own number for ever, or the numbers that a nested mix gives."""

    def __init__(self, numbers: Iterator[int]) -> None:
        super().__init__()
        self._next = numbers.__next__

    __next__ = property(operator.attrgetter("_next"))  # a method would add a tenth to each turn

    def get_state(self) -> dict[str, Any]:
        return {}  # cursors and the indices of mixes are in the lane's state

    def set_state(self, state: dict[str, Any]) -> None:
        del state


class _Component(grain.IterDataset):
    """One input of a mix."""

    def __init__(self, numbers: Iterator[int]) -> None:
        super().__init__()
        self._numbers = numbers

    def __iter__(self) -> _Numbers:
        return _Numbers(self._numbers)


class Turns:
    """Draws one block of turns after another, and knows where Grain's mixers stand between two.

    Args:
        sources: The sources that take turns, by their numbers in the lane and with their names.
        picks: The index of each mixer at the start of a block: the root, then those nested in it,
            depth first.
    """

    def __init__(
        self, sources: Mapping[int, tuple[str, SourceState]], picks: Sequence[int]
    ) -> None:
        self._shares = {number: source.share for number, (_, source) in sources.items()}
        self._owners: list[int] = []  # for each component, its source or -1
        self._paths: list[tuple[int, ...]] = []  # and the mixes that it is in
        ranked = sorted(sources, key=lambda number: _rank(*sources[number]))
        self._indices = list(picks)
        self._components = self._mix(ranked, (), itertools.count())
        self._drawn: list[int] = []

    def draw(self, block: Int64s, turn: int) -> None:
        """Fills in `block` to past `turn`, with each turn's source. -1 is nobody's turn."""
        first, stop = len(self._drawn), min(BLOCK, 2 * turn + 16)
        self._drawn += itertools.islice(self._components, stop - first)
        block[first:stop] = [self._owners[component] for component in self._drawn[first:]]

    def next_block(self) -> tuple[int, ...]:
        """Moves on to the next block, and returns the index of each mixer at its start."""
        self._drawn += itertools.islice(self._components, BLOCK - len(self._drawn))
        for component, count in Counter(self._drawn).items():
            for mix in self._paths[component]:
                self._indices[mix] += count
        self._drawn = []
        return tuple(self._indices)

    def _mix(
        self, sources: Sequence[int], above: tuple[int, ...], numbers: Iterator[int]
    ) -> Iterator[int]:
        """Grain's mix of `sources`, or of mixes of runs of them.

        Grain rounds weights to 1% of the smallest. An empty component a billion times smaller
        than any other makes that rounding vanish.
        """
        path, count = (*above, next(numbers)), len(sources)
        if path[-1] == len(self._indices):
            self._indices.append(derive_seed(self._indices[0], path[-1]) % 2**30 + 2**30)
        width = 1 if count <= (_BRANCHES if above else FLAT_UP_TO) else -(-count // _BRANCHES)
        runs = [sources[at : at + width] for at in range(0, count, width)]
        parts = [self._mix(r, path, numbers) if r[1:] else self._leaf(r[0], path) for r in runs]
        weights = [math.fsum(self._shares[source] for source in run) for run in runs]
        parts.append(self._leaf(-1, path))
        # Grain takes keys in sorted order with JAX and in given order without. These agree.
        mixed = iter(
            grain.IterDataset.mix(
                {f"{k:03}": _Component(part) for k, part in enumerate(parts)},
                {f"{k:03}": weight for k, weight in enumerate([*weights, min(weights) * 1e-9])},
            )
        )
        mixed.set_state(mixed.get_state() | {"index": self._indices[path[-1]]})
        return mixed  # type: ignore[no-any-return]

    def _leaf(self, source: int, path: tuple[int, ...]) -> Iterator[int]:
        self._owners.append(source)
        self._paths.append(path)
        return itertools.repeat(len(self._owners) - 1)


def with_kept_shares(
    live: Mapping[int, tuple[str, SourceState]],
    sources: Mapping[str, SourceState],
    groups: Sequence[Sequence[str]],
) -> Mapping[int, tuple[str, SourceState]]:
    """The `live` sources, with the shares of the others that are in `groups` with them."""
    if not groups:
        return live
    asked = {name: source.share for name, source in sources.items()}
    shares = kept_shares(asked, [name for name, _ in live.values()], groups)
    return {k: (name, replace(s, share=shares[name])) for k, (name, s) in live.items()}


def _rank(name: str, source: SourceState) -> tuple[float, int, str, str]:
    """Heaviest first makes turns quickest. Ties go by what the run's history cannot alter."""
    return -source.share, source.seed or 0, source.fingerprint.digest, name
