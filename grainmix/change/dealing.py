"""Dealing a run's undelivered records and pieces to another number of lanes.

The result is part of the order of a run: never change it. Every host works out the same deal on
columns of integers, and makes cursors only for its own lanes.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grainmix.change.backlog import new_lane
from grainmix.order.eras import Int64s
from grainmix.state.cursors import (
    PendingRow,
    pending_rows,
    picks_after,
    return_pending,
    with_pending,
)
from grainmix.state.model import Cursor, LaneState, State, add_counts
from grainmix.state.table import Integers, Tally

_MAX_RUNS = 4
"""A stride is cut into at most this many runs, so that re-dealing cannot bloat the state."""

_SLAB = 64
"""Sources whose columns are gathered from all lanes at once."""


def redeal(
    state: State, count: int, lanes: Iterable[int] | None = None, owed: Container[str] = ()
) -> State:
    """Deals a whole state's undelivered data to `count` new lanes, and returns `lanes` of those.

    A source that the old lanes have no cursor for starts at its beginning. The sources in `owed`
    keep their credit, which is spread evenly over the new lanes.
    """
    lists = [] if state.run.settings.kind == "rows" else _pending_rows(state)
    taken = {k: lane._replace(pending=(), places=()) for k, lane in state.lanes.items()}
    lanes_back = {k: return_pending(lane) for k, lane in state.lanes.items()}
    state = State(state.run, taken if lists else lanes_back)
    run = replace(state.run, settings=replace(state.run.settings, lanes=count))
    numbers = list(range(count) if lanes is None else lanes)
    is_wanted = np.isin(np.arange(count), numbers)
    old, tally = [lane for _, lane in sorted(state.lanes.items())], Tally(state)
    sources = dict(run.sources)
    cursors = {k: dict.fromkeys(sources, Cursor(k)) for k in numbers}
    for name, nexts, strides, spans in _undelivered(tally):
        source = sources[name]
        sources[name] = replace(source, totals=add_counts([source.totals, tally.counts(name)]))
        top, runs, spans, takers = _deal(nexts, strides, spans, count, source.id)
        pieces = _by_lane(spans, takers[len(runs) :], is_wanted)
        unread = _by_lane(runs, takers[: len(runs)], is_wanted)
        credit = tally.credit(name) * (name in owed)
        for k in numbers:
            own = (credit + k) // count
            cursors[k][name] = Cursor(top + k, pieces.get(k, ()), unread.get(k, ()), own)
    step, dealt = state.step, {}
    for k in numbers:
        lane = old[k] if k < len(old) else new_lane(run, k, step)
        picks = picks_after(lane.picks, lane.turn)
        dealt[k] = with_pending(LaneState(step, picks, (), cursors[k]), lists[k::count])
    return State(replace(run, sources=sources), dealt)


def _pending_rows(state: State) -> list[PendingRow]:
    """The elements of a `mix()` that were not acknowledged. They stay first in the new lanes."""
    ranked = (enumerate(pending_rows(lane)) for _, lane in sorted(state.lanes.items()))
    return [row for _, row in sorted(itertools.chain(*ranked), key=lambda pair: pair[0])]


def _undelivered(tally: Tally) -> Iterator[tuple[str, Int64s, Int64s, Int64s]]:
    """For each source: every lane's next position, and all strides and pieces in lane order."""
    tables, rows = tally.tables, tally.tables[0].rows
    names = {row: name for name, row in rows.items()}
    for first in range(0, max(names) + 1, _SLAB):
        stop = first + _SLAB
        nexts = np.stack([table.numbers["next"][first:stop] for table in tables], 1, dtype=np.int64)
        strides = _by_row(_between(table.strides, first, stop) for table in tables)
        spans = _by_row(_between(table.pieces, first, stop) for table in tables)
        for row in filter(names.__contains__, range(first, stop)):
            own = (_between(flat, row, row + 1)[:, 1:] for flat in (strides, spans))
            yield names[row], nexts[row - first], next(own), next(own)


def _between(flat: Integers, first: int, stop: int) -> Any:
    """The entries of `flat` whose rows are from `first` up to `stop`."""
    return flat[slice(*flat[:, 0].searchsorted([first, stop]))] if len(flat) else flat


def _by_row(parts: Iterable[Integers]) -> Int64s:
    flat = np.concatenate(list(parts), dtype=np.int64)
    return np.asfortranarray(flat[flat[:, 0].argsort(kind="stable")])  # so that rows are contiguous


def _deal(
    nexts: Int64s, strides: Int64s, spans: Int64s, count: int, first_lane: int
) -> tuple[int, Int64s, Int64s, Int64s]:
    """One source's first fresh position, its runs, its pieces, and who gets each of those.

    Fresh strides start above the furthest position reached. What is unread below it goes, a
    run at a time and the longest first, to the lane with the least so far. Pieces follow. Ties go
    round from `first_lane`, so that lane 0 is not the fullest for every source.
    """
    old = len(nexts)
    top = int(nexts.max()) - old + 1
    behind = nexts[nexts < top]
    fresh = np.column_stack([behind, np.full_like(behind, top), np.full_like(behind, old)])
    starts, stops, steps = np.concatenate([strides, fresh]).T
    sizes, spans = -((starts - stops) // steps), _joined(spans)
    fair = (int(sizes.sum()) + len(spans)) // count + 1

    longest = np.maximum(fair, -(-sizes // _MAX_RUNS))
    parts = -(-sizes // longest)
    stride = np.repeat(np.arange(len(sizes)), parts)
    skipped = (np.arange(len(stride)) - (parts.cumsum() - parts)[stride]) * longest[stride]
    lengths, steps = np.minimum(longest[stride], sizes[stride] - skipped), steps[stride]
    starts = starts[stride] + skipped * steps
    order = np.argsort(-lengths, kind="stable")
    runs = np.column_stack([starts, starts + (lengths - 1) * steps + 1, steps])[order]

    heap, replace_top = list(range(count)), heapq.heapreplace  # of load * count + turn
    loads = lengths[order].tolist() + [1] * len(spans)
    turn = np.array([replace_top(heap, heap[0] + load * count) % count for load in loads], np.int64)
    turn[len(runs) :].sort()  # so that a lane's pieces come from few old lanes, and few blocks
    spans = spans[np.argsort(spans[:, 0] % old, kind="stable")]
    return top, runs, spans, (first_lane + turn) % count


def _joined(spans: Int64s) -> Int64s:
    """Sorted pieces, of which neighbours in a record are joined so that they can be cut anew."""
    spans = spans[np.lexsort(spans.T[::-1])]
    is_first = np.ones(len(spans), bool)
    is_first[1:] = (spans[1:, 0] != spans[:-1, 0]) | (spans[1:, 1] != spans[:-1, 2])
    return np.column_stack([spans[is_first, :2], spans[np.roll(is_first, -1), 2]])


def _by_lane(triples: Int64s, takers: Int64s, is_wanted: NDArray[np.bool_]) -> dict[int, Any]:
    """The triples of each wanted lane, sorted."""
    kept, taken = is_wanted[takers], defaultdict(list)
    for lane, triple in zip(takers[kept].tolist(), triples[kept].tolist(), strict=True):
        taken[lane].append(tuple(triple))
    return {lane: tuple(sorted(own)) for lane, own in taken.items()}
