"""Whose turn it is: `grain.IterDataset.mix` over a lane's feeds.

A pick grants a feed credit, and the lane then cuts from that feed while its credit is positive.
Reading happens there and not inside Grain's mixer, which takes any error for the end of data.
"""

import inspect
import itertools
import math
import types
from collections.abc import Iterator, Sequence
from typing import Any

import grain

from grainmix.engine.feed import Feed
from grainmix.state.order import derive_seed

FLAT_UP_TO = 64
"""A pick takes time in proportion to the number of components, so more than this are nested."""

_BRANCHES = 16

_Turn = tuple[Feed | None, tuple[int, ...]]
"""Whose it is, if anyone's, and the numbers of the mixes that it came through."""


class _Turns(grain.DatasetIterator):
    """A component of the mix."""

    def __init__(self, turn: _Turn) -> None:
        super().__init__()
        self._turn = turn

    def __next__(self) -> _Turn:
        return self._turn

    def get_state(self) -> dict[str, Any]:
        return {}  # the feed's cursor is in the lane's state

    def set_state(self, state: dict[str, Any]) -> None:
        del state


class _Component(grain.IterDataset):
    def __init__(self, turn: _Turn) -> None:
        super().__init__()
        self._turn = turn

    def __iter__(self) -> _Turns:
        return _Turns(self._turn)


class Mixer:
    """Picks among `feeds` by their shares, going on from the indices in `picks`.

    Each pick adds `grant` to a feed's credit, and the feed to `touched`.
    """

    def __init__(
        self, feeds: Sequence[Feed], picks: Sequence[int], grant: int, touched: set[Feed]
    ) -> None:
        self._grant = grant
        self._touch = touched.add
        ranked = sorted(feeds, key=_rank)
        turns = iter(_mix(ranked, (), itertools.count()))
        state = turns.get_state()
        self.picks = list(picks)
        """The index of each mix: the root, then those within it, depth first."""
        for number, mix in enumerate(_mix_states(state)):
            if number == len(self.picks):
                self.picks.append(derive_seed(picks[0], number) % 2**30 + 2**30)
            mix["index"] = self.picks[number]
        turns.set_state(state)
        # The decorators that time and trace `next` cost as much as the pick itself.
        self._next = types.MethodType(inspect.unwrap(type(turns).__next__), turns)

    def pick(self) -> Feed:
        """Grants credit, pick by pick, until a feed has some to spend."""
        picks = self.picks
        while True:
            feed, mixes = self._next()
            for number in mixes:
                picks[number] += 1
            if feed is not None:
                feed.credit += self._grant
                self._touch(feed)
                if feed.credit > 0:
                    return feed  # type: ignore[no-any-return]


def _rank(feed: Feed) -> tuple[float, int, str, str]:
    """Heaviest first makes picks quickest. Ties go by what the run's history cannot alter."""
    source = feed.source
    return -source.share, source.seed or 0, source.fingerprint.digest, feed.name


def _mix(feeds: Sequence[Feed], above: tuple[int, ...], numbers: Iterator[int]) -> Any:
    """Grain's mix of `feeds`, or of mixes of runs of them.

    Grain rounds weights to 1% of the smallest. An empty component a billion times smaller than
    any other makes that rounding vanish.
    """
    path = (*above, next(numbers))
    width = 1 if len(feeds) <= (_BRANCHES if above else FLAT_UP_TO) else -(-len(feeds) // _BRANCHES)
    runs = [feeds[at : at + width] for at in range(0, len(feeds), width)]
    parts = [_mix(run, path, numbers) if run[1:] else _Component((run[0], path)) for run in runs]
    weights = [math.fsum(feed.source.share for feed in run) for run in runs]
    return grain.IterDataset.mix(
        {_key(k): part for k, part in enumerate([*parts, _Component((None, path))])},
        {_key(k): weight for k, weight in enumerate([*weights, min(weights) * 1e-9])},
    )


def _mix_states(state: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if state:
        yield state
        for _, parent in sorted(state["parents"].items()):
            yield from _mix_states(parent)


def _key(rank: int) -> str:
    """Grain takes keys in sorted order with JAX and in given order without. These agree."""
    return f"{rank:03}"
