"""The steps that held some records, from a replay between two checkpoints."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

import numpy as np

from grainmix.errors import GrainmixError
from grainmix.order.eras import Int64s
from grainmix.recipe.mixture import Mixture
from grainmix.state.cursors import progress_of
from grainmix.state.fingerprint import Fingerprint
from grainmix.state.model import ENDLESS, Cursor
from grainmix.state.overlap import Stretch, reads_alike, stretches, translated
from grainmix.state.progress import DONE, UNREAD
from grainmix.tools.history.replay import Replay
from grainmix.tools.history.route import Route


class Sighting(NamedTuple):
    """Tokens of a record in a batch. `stop` is `ENDLESS` if they reach the record's end."""

    step: int
    first: int
    stop: int


def coverage(sightings: Sequence[Sighting]) -> tuple[int, int]:
    """How often the record's most delivered token came, and how often its least delivered one."""
    moves = defaultdict[int, int](int, {0: 0})
    for _, first, stop in sightings:
        moves[first] += 1
        moves[stop] -= 1
    moves.pop(ENDLESS, None)
    counts = list(itertools.accumulate(moves[token] for token in sorted(moves)))
    return max(counts), min(counts)


def shared_with(mark: Fingerprint, other: Fingerprint) -> list[Stretch]:
    """Where `other` has the records of `mark`, if it reads the same fields of them."""
    return stretches(mark, other) if reads_alike(mark, other) else []


def sightings_of(
    route: Route, mark: Fingerprint, indices: Int64s, given: Mixture | None, **arguments: Any
) -> dict[int, list[Sighting]]:
    """By index, the pieces that came on the way. Other lanes are replayed only if they took part.

    Raises:
        GrainmixError: The steps cannot be replayed exactly.
    """
    if lanes := _lanes_of(route, mark, indices):
        with suppress(GrainmixError), closing(Replay(route, given, lanes, **arguments)) as replay:
            return _watch(replay, route, mark, indices)
    with closing(Replay(route, given, **arguments)) as replay:
        return _watch(replay, route, mark, indices)


def _watch(
    replay: Replay, route: Route, mark: Fingerprint, indices: Int64s
) -> dict[int, list[Sighting]]:
    found, feeds = defaultdict[int, list[Sighting]](list), dict[Any, list[Stretch]]()
    ordered = np.append(np.sort(indices), ENDLESS)
    for step, elements in replay.steps(route.next_checkpoint.step):
        for rows in (rows for lanes in elements for rows in lanes or ()):
            for number in np.unique(rows.pieces["feed"]).tolist():
                own = rows.feeds[number].source.fingerprint
                if (key := (own.digest, own.samples)) not in feeds:
                    feeds[key] = shared_with(own, mark)
                if not feeds[key]:
                    continue
                pieces = rows.pieces[rows.pieces["feed"] == number]
                records = translated(feeds[key], pieces["index"])
                for at in np.flatnonzero(ordered[ordered.searchsorted(records)] == records):
                    first, stop, length, cut = pieces[at][["first", "stop", "length", "cut_off"]]
                    stop = ENDLESS if stop - cut == length else int(stop - cut)
                    found[int(records[at])].append(Sighting(step, int(first), stop))
    replay.verify()
    return found


def _lanes_of(route: Route, mark: Fingerprint, indices: Int64s) -> list[int]:
    """The lanes that had the records' positions at the route's start, or none for all lanes."""
    before, (run, after) = route.state, route.next_checkpoint
    count = run.settings.lanes
    is_redrawn = any(change.redrawn or change.renamed for change in route.changes[bool(before) :])
    if is_redrawn or any(change.settings.lanes != count for change in route.changes):
        return []
    found = set[int]()
    for name, source in run.sources.items():
        own = translated(shared_with(mark, source.fingerprint), indices)
        if not len(own := own[own >= 0]):
            continue
        old = before.lanes if before and name in before.run.sources else {}
        start, end = (
            progress_of(old.values(), name) if old else None,
            progress_of(after.values(), name),
        )
        passes = source.order.passes
        numbers = range(
            passes.place(start.lowest)[0] if start else 0, passes.place(end.frontier)[0] + 1
        )
        for number in numbers:
            positions = source.order.positions(own, number)
            positions = positions[(positions >= 0) & (end.status(positions) != UNREAD)]
            positions = positions[start.status(positions) != DONE] if start else positions
            if len(positions) + len(found) > count:
                return []
            for position in positions.tolist():
                found.update(
                    [k for k, lane in old.items() if _is_in(position, lane.cursors[name], count)]
                    if old
                    else [position % count]
                )
    return sorted(found) * (2 * len(found) <= count)


def _is_in(position: int, cursor: Cursor, lanes: int) -> bool:
    runs = (*cursor.strides, (cursor.next, ENDLESS, lanes))
    is_open = any(span[0] == position for span in cursor.pieces)
    return is_open or any(position in range(*run) for run in runs)
