"""The tree of groups and sources, and which sources have a share as the schedule goes on."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from grainmix.limits import MAX_NESTING
from grainmix.recipe.schedule import ScheduleEntry
from grainmix.recipe.source import Source
from grainmix.recipe.text import Place
from grainmix.recipe.validation import Invalid


class Node(NamedTuple):
    """A source or a group, as it stands in the tree."""

    name: str
    source: Source
    place: Place
    max_epochs: float | None

    @property
    def groups(self) -> tuple[str, ...]:
        """The groups that the entry is in, outermost first."""
        return tuple(map(str, self.place[1:-1:2]))


class Switch(NamedTuple):
    """A point of the schedule at which sources may gain or lose their share."""

    number: int
    """The index of the first schedule entry that acts at this point."""
    present: dict[str, bool]
    """For each source that may be affected, whether it has a share afterwards."""


def walk(members: Mapping[str, Source], place: Place, epochs: float | None) -> Iterator[Node]:
    """Every source and group under `members`, each group before its own members."""
    if len(place) > MAX_NESTING:
        raise Invalid(f"groups are nested over {MAX_NESTING // 2} deep. Use fewer.", *place)
    for name, source in members.items():
        entry = Node(name, source, (*place, "sources", name), source.max_epochs or epochs)
        yield entry
        yield from walk(source.sources or {}, entry.place, entry.max_epochs)


def leaves_under(name: str, source: Source) -> list[str]:
    """The sources in a group at any depth, or else the source itself."""
    if source.sources is None:
        return [name]
    return [leaf for member in source.sources.items() for leaf in leaves_under(*member)]


def divide(
    members: Mapping[str, Source],
    weights: Mapping[str, Fraction],
    counts: Mapping[str, int],
    epochs: Mapping[str, Fraction],
) -> dict[str, Fraction]:
    """The share of each source under `members`, by weight or else by records times epochs."""
    parts = {
        name: divide(source.sources, weights, counts, epochs)
        if source.sources
        else {name: Fraction(1)}
        for name, source in members.items()
        if counts[name] and weights.get(name, 1)
    }
    claims = {
        name: weights.get(name) or sum(counts[leaf] * epochs[leaf] for leaf in part)
        for name, part in parts.items()
        if part
    }
    total = sum(claims.values())
    return {
        leaf: share * claim / total
        for name, claim in claims.items()
        for leaf, share in parts[name].items()
    }


def replaced(entry: ScheduleEntry, entries: Mapping[str, Node]) -> ScheduleEntry:
    """An entry with `replace`, as one that spells out its weights of 0.

    A group that is named, and none of whose members are, keeps the weights within it.
    """
    above = {group for name in entry.weights for group in entries[name].groups}
    dropped = {
        name: 0.0
        for name, node in entries.items()
        if name not in above and above.issuperset(node.groups)
    }
    keys = entry.options()
    keys.update(replace=False, weights=dropped | entry.weights)
    return ScheduleEntry.model_construct(**keys)


def kept_shares(
    shares: Mapping[str, float], live: Iterable[str], groups: Sequence[Sequence[str]]
) -> dict[str, float]:
    """The shares of the `live` sources, raised so that each of `groups` keeps its sum.

    >>> kept_shares({"a": 0.25, "b": 0.25, "c": 0.5}, "bc", [["a", "b"]])
    {'b': 0.5, 'c': 0.5}
    """
    kept = {name: shares[name] for name in live}
    for members in groups:
        if left := math.fsum(kept.get(name, 0) for name in members):
            scale = math.fsum(shares.get(name, 0) for name in members) / left
            kept |= {name: kept[name] * scale for name in members if name in kept}
    return kept


def switches(
    entries: Mapping[str, Node],
    weights: Mapping[str, Fraction],
    schedule: Sequence[ScheduleEntry],
    step: int,
    tokens: int,
) -> Iterator[Switch]:
    """The switches after `step` and `tokens`, at which `weights` are in force.

    A weight can leave 0 only on an entry's first stair, and reach 0 only on its last. The cost is
    that of the names in the entries, not that of the whole mixture for each entry.
    """
    zero = {name for name, weight in weights.items() if not weight}
    moves = []
    for number, entry in enumerate(schedule):
        if entry.weights and (elapsed := entry.elapsed(step, tokens)) < entry.ramp:
            first, *_, last = entry.stairs() * 2
            if elapsed < first - entry.start:
                moves.append(
                    (entry.clock, first, number, {n: w for n, w in entry.goals.items() if w})
                )
            moves.append((entry.clock, last, number, entry.goals))
    for _, group in itertools.groupby(moves, key=lambda move: move[:2]):
        together = list(group)
        goals = {name: goal for move in together for name, goal in move[3].items()}
        flipped = [name for name, goal in goals.items() if bool(goal) == (name in zero)]
        zero.symmetric_difference_update(flipped)
        leaves = (leaf for name in flipped for leaf in leaves_under(name, entries[name].source))
        present = {n: zero.isdisjoint((n, *entries[n].groups)) for n in sorted(leaves)}
        yield Switch(together[0][2], present)
