"""Which records two sources have in common, as far as their fingerprints and filters tell.

A record is a file, known by its stamp, an index in that file, and the fields that are read.
"""

import functools
import itertools
import json
import math
import operator
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from grainmix.order.eras import Int64s
from grainmix.state.fingerprint import Fingerprint
from grainmix.state.model import SourceState

_FIELDS = ("field", "prompt", "completion", "messages", "chosen", "rejected")
_MOST_WITNESSES = 4096
_COMPARE = {
    **{"==": operator.eq, "=": operator.eq, "!=": operator.ne},
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
}

Conditions = tuple[tuple[tuple[str, str, Any], ...], ...]
"""A filter's alternatives."""


class Stretch(NamedTuple):
    """The records `start` to `stop` of one source are those of another, `shift` further on."""

    start: int
    stop: int
    shift: int


def same_files(one: Fingerprint, other: Fingerprint) -> dict[int, int]:
    """From the numbers of the files of `one` to those of the same files in `other`.

    Files with equal content are paired by name, and then in their order. Two datasets in memory
    are taken to be the same unless their sizes or hashes differ.
    """
    if one.is_sequential or other.is_sequential:
        return {}
    ours, theirs = one.stamps, other.stamps

    def by_name(mark: Fingerprint, at: int) -> object:
        return mark.files[at], mark.counts[at]

    def by_base(mark: Fingerprint, at: int) -> object:
        return os.path.basename(mark.files[at]), mark.counts[at]

    def by_content(mark: Fingerprint, at: int) -> object:
        stamp = (ours if mark is one else theirs)[at]
        return (stamp.key, mark.counts[at]) if stamp.digest else object()

    pairs: dict[int, int] = {}
    for key in (by_name, by_base, by_content):
        free, taken = defaultdict(list), set(pairs.values())
        for at in (at for at in range(len(theirs)) if at not in taken):
            free[key(other, at)].append(at)
        for at in (at for at in range(len(ours)) if at not in pairs):
            candidates = free.get(key(one, at), [])
            found = next((k for k in candidates if ours[at].fits(theirs[k])), None)
            if found is not None:
                pairs[at] = found
                candidates.remove(found)
    return pairs


def stretches(one: Fingerprint, other: Fingerprint) -> list[Stretch]:
    """The stored records within both slices, by their indices in `one`, in ascending order."""
    ours, theirs = ([0, *itertools.accumulate(mark.counts)] for mark in (one, other))
    found: list[Stretch] = []
    for at, k in sorted(same_files(one, other).items()):
        shift = theirs[k] - ours[at]
        start = max(ours[at], one.start, other.start - shift)
        stop = min(ours[at + 1], one.stop, other.stop - shift)
        if start < stop:
            follows = found and found[-1][1:] == (start, shift)
            found.append(Stretch(found.pop().start if follows else start, stop, shift))
    return found


def translated(shared: Sequence[Stretch], indices: Int64s) -> Int64s:
    """The other source's index of each record, or -1 if it lacks the record."""
    starts, stops, shifts = np.array([(-1, -1, 0), *shared]).T
    at = starts.searchsorted(indices, "right") - 1
    return np.where(indices < stops[at], indices + shifts[at], -1)


def reads_alike(one: Fingerprint, other: Fingerprint) -> bool:
    """Whether both read the same fields. A transform may read any."""
    if one.reading.get("transform") != other.reading.get("transform"):
        return True
    return all(one.reading.get(key) == other.reading.get(key) for key in _FIELDS)


def may_overlap(one: SourceState, other: SourceState) -> bool:
    if (True, True) not in _outcomes((_rule(one), _rule(other))):
        return False
    marks = (one.fingerprint, other.fingerprint)
    return reads_alike(*marks) and bool(stretches(*marks))


def holders(source: SourceState, others: Sequence[SourceState]) -> set[frozenset[int]]:
    """Every set of `others`, by number, that may be just those that have a record of `source`."""
    mark, moves = source.fingerprint, defaultdict(list)
    for number, other in enumerate(others):
        is_alike = reads_alike(mark, other.fingerprint)
        for start, stop, _ in stretches(mark, other.fingerprint) if is_alike else ():
            moves[start].append(number)
            moves[stop].append(number)
    present, groups = set[int](), set[tuple[int, ...]]()
    for edge in sorted({mark.start, *moves} - {mark.stop}):
        for number in moves[edge]:
            present ^= {number}
        groups.add(tuple(sorted(present)))
    return {
        frozenset(itertools.compress(group, passed))
        for group in groups
        for own, *passed in _outcomes((_rule(source), *(_rule(others[k]) for k in group)))
        if own
    }


@functools.lru_cache(4096)
def conditions(text: str) -> Conditions:
    """The inverse of `filter_text`."""
    return tuple(
        tuple((f, op, tuple(v) if isinstance(v, list) else v) for f, op, v in alternative)
        for alternative in json.loads(text or "[]")
    )


def filter_text(alternatives: Conditions) -> str:
    """The form that `SourceState.filter` has."""
    return json.dumps(alternatives) if alternatives else ""


def _rule(source: SourceState) -> Conditions:
    """A source's filter. Its sample stands as one more condition, on a field of its own."""
    alternatives, sample = conditions(source.filter) or ((),), source.sample
    if not sample or sample.size == sample.total:
        return alternatives
    name = f"\0{source.fingerprint.digest} {sample.seed} {sample.size}"
    return tuple((*alternative, (name, "==", 1)) for alternative in alternatives)


@functools.lru_cache(4096)
def _outcomes(rules: tuple[Conditions, ...]) -> set[tuple[bool, ...]]:
    """Each way in which a record may pass or fail the rules, found by trying telling values.

    If those are too many, it gives the two extremes for a record that passes the first rule.
    """
    constants = defaultdict[str, set[Any]](set)
    for field, op, value in (c for rule in rules for alternative in rule for c in alternative):
        constants[field].update(value if "in" in op else [value])
    values = [list(_witnesses(found - {None})) for found in constants.values()]
    if not 0 < math.prod(map(len, values)) <= _MOST_WITNESSES:
        return {tuple(rule in (rules[0], ((),)) for rule in rules), (True,) * len(rules)}
    records = (dict(zip(constants, row, strict=True)) for row in itertools.product(*values))
    return {
        tuple(any(all(_holds(record[f], op, v) for f, op, v in a) for a in rule) for rule in rules)
        for record in records
    }


def _witnesses(constants: set[Any]) -> Iterator[Any]:
    """Values at, between and beyond `constants`. There are none if their order is in doubt."""
    texts = [value for value in constants if isinstance(value, str)]
    if not texts:
        edges = [-math.inf, *constants]
        yield from (None, math.nan, *edges, *(math.nextafter(x, math.inf) for x in constants))
        yield from (x + 1 for x in constants if abs(x) >= 1 << 53)
    elif len(texts) == len(constants) and sum(text[:4].isdigit() for text in texts) < 2:  # dates
        yield from (None, "", *texts, *(text + "\0" for text in texts))


def _holds(value: Any, op: str, given: Any) -> bool:
    if "in" in op:
        return (value in given) == (op == "in")
    return value is not None and bool(_COMPARE[op](value, given))
