"""Whose turn it is: `grain.IterDataset.mix` over a lane's feeds.

A pick grants a feed credit, and the lane then cuts from that feed while its credit is positive.
Reading happens there and not inside Grain's mixer, which takes any error for the end of data.
"""

import inspect
import math
import types
from collections.abc import Sequence
from typing import Any

import grain

from grainmix.mixing.feed import Feed
from grainmix.state.order import derive_seed

FLAT_UP_TO = 64
"""A pick takes time in proportion to the number of components, so more than this are nested."""


class _Turns(grain.DatasetIterator):
    """A component of the mix. Each element is a turn of its feed, or of none."""

    def __init__(self, feed: Feed | None, node: int) -> None:
        super().__init__()
        self._turn = (feed, node)

    def __next__(self) -> tuple[Feed | None, int]:
        return self._turn

    def get_state(self) -> dict[str, Any]:
        return {}  # the feed's cursor is in the lane's state

    def set_state(self, state: dict[str, Any]) -> None:
        del state


class _Component(grain.IterDataset):
    def __init__(self, feed: Feed | None, node: int) -> None:
        super().__init__()
        self._turn = (feed, node)

    def __iter__(self) -> _Turns:
        return _Turns(*self._turn)


class Mixer:
    """Picks among `feeds` by their shares, going on from the indices in `picks`.

    Each pick adds `grant` to a feed's credit, and the feed to `touched`.
    """

    def __init__(
        self, feeds: Sequence[Feed], picks: Sequence[int], grant: int, touched: set[Feed]
    ) -> None:
        self._grant = grant
        self._touch = touched.add
        # Heaviest first makes picks quickest. Ties go by seed, which a new name keeps.
        ranked = sorted(feeds, key=lambda f: (-f.source.share, f.source.seed or 0, f.id))
        width = len(ranked) if len(ranked) <= FLAT_UP_TO else math.isqrt(len(ranked)) + 1
        groups = [ranked[at : at + width] for at in range(0, len(ranked), width)]
        nested = len(groups) > 1
        self.picks = list(picks)
        """Node 0 is the root, and node k the k-th nested mix."""
        while len(self.picks) < nested + len(groups):
            self.picks.append(derive_seed(picks[0], len(self.picks)) % 2**30 + 2**30)

        mixes = [
            _mix([(_Component(feed, node), feed.source.share) for feed in group], node)
            for node, group in enumerate(groups, int(nested))
        ]
        root, _ = _mix(mixes, 0) if nested else mixes[0]
        turns = iter(root)
        state = turns.get_state()
        nodes = [state, *(state["parents"][_key(k)] for k in range(len(groups)) if nested)]
        for node, index in zip(nodes, self.picks, strict=False):
            node["index"] = index
        turns.set_state(state)
        # The decorators that time and trace `next` cost as much as the pick itself.
        self._next = types.MethodType(inspect.unwrap(type(turns).__next__), turns)

    def pick(self) -> Feed:
        """Grants credit, pick by pick, until a feed has some to spend."""
        picks, grant = self.picks, self._grant
        while True:
            feed, node = self._next()
            picks[0] += 1
            if node:
                picks[node] += 1
            if feed is not None:
                feed.credit += grant
                self._touch(feed)
                if feed.credit > 0:
                    return feed  # type: ignore[no-any-return]


def _mix(parts: list[tuple[Any, float]], node: int) -> tuple[Any, float]:
    """A mix of datasets by weight, and its own weight.

    Grain rounds weights to 1% of the smallest. An empty component a billion times smaller than
    any other makes that rounding vanish.
    """
    padded = [*parts, (_Component(None, node), min(weight for _, weight in parts) * 1e-9)]
    datasets = {_key(k): dataset for k, (dataset, _) in enumerate(padded)}
    weights = {_key(k): weight for k, (_, weight) in enumerate(padded)}
    return grain.IterDataset.mix(datasets, weights), math.fsum(weight for _, weight in parts)


def _key(rank: int) -> str:
    """Grain takes keys in sorted order with JAX and in given order without. These agree."""
    return f"{rank:03}"
