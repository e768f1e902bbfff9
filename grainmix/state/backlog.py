"""Giving undelivered pieces back to their sources, and dealing what is owed to new lanes."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from grainmix.state.model import Cursor, LaneState, Run, Span, State, Stride, add_counts
from grainmix.state.shuffle import derive_seed

_MAX_RUNS = 4
"""A stride is cut into at most this many runs, so that re-dealing cannot bloat the state."""


def new_lane(run: Run, lane: int, step: int = 0) -> LaneState:
    """A lane that has read nothing.

    Grain's mixer begins by visiting every source in turn, whatever its weight, so each lane
    starts at its own index far from 0.
    """
    start = derive_seed(run.settings.seed, "lane", lane, step) % 2**30 + 2**30
    return LaneState(step, (start,), (), {name: Cursor(lane) for name in run.sources})


def return_pending(lane: LaneState, names: Collection[str]) -> LaneState:
    """Moves the pending pieces of `names` to the front of their backlogs."""
    returned: dict[str, list[Span]] = defaultdict(list)
    for name, position, first, stop in lane.pending:
        if name in names:
            returned[name].append((position, first, stop))
    if not returned:
        return lane
    cursors = dict(lane.cursors)
    for name, spans in returned.items():
        cursors[name] = cursors[name]._replace(pieces=_joined([*spans, *cursors[name].pieces]))
    pending = tuple(piece for piece in lane.pending if piece[0] not in names)
    return lane._replace(pending=pending, cursors=cursors)


def _joined(spans: Iterable[Span]) -> tuple[Span, ...]:
    """Joins neighbouring pieces of a record, so that they can be cut anew."""
    by_position: dict[int, list[Span]] = defaultdict(list)
    for span in spans:
        by_position[span[0]].append(span)
    joined: list[Span] = []
    for parts in by_position.values():
        for position, first, stop in sorted(parts):
            if joined and joined[-1][0] == position and joined[-1][2] == first:
                first = joined.pop()[1]
            joined.append((position, first, stop))
    return tuple(joined)


def redeal(state: State, count: int) -> State:
    """Deals all that a whole state owes to `count` new lanes."""
    run = replace(state.run, settings=replace(state.run.settings, lanes=count))
    old = [return_pending(lane, run.sources) for _, lane in sorted(state.lanes.items())]
    sources, dealt = {}, {}
    for name, source in run.sources.items():
        cursors = [lane.cursors[name] for lane in old]
        totals = add_counts([source.totals, *(cursor.counts for cursor in cursors)])
        sources[name] = replace(source, totals=totals)
        dealt[name] = _deal(cursors, count, source.id)
    step, lanes = state.step, {}
    for k in range(count):
        picks = old[k].picks if k < len(old) else new_lane(run, k, step).picks
        lanes[k] = LaneState(step, picks, (), {name: dealt[name][k] for name in dealt})
    return State(replace(run, sources=sources), lanes)


def split_unread(state: State, workers: int) -> State:
    """A stream's state as its Grain workers have it.

    For a worker that has not yet delivered, `mp_prefetch` reports the state of a stream that was
    not divided among workers. Any other state is returned as it is.
    """
    old = state.run
    unread = state.step == 0 and len(old.log) == 1 and old.settings.grain_workers == 1
    if not unread or workers == 1:
        return state
    settings = replace(old.settings, lanes=old.settings.lanes * workers, grain_workers=workers)
    sources = {
        name: replace(s, eras=tuple(era._replace(lanes=settings.lanes) for era in s.eras))
        for name, s in old.sources.items()
    }
    run = replace(
        old, settings=settings, sources=sources, log=(replace(old.log[0], settings=settings),)
    )
    numbers = (k * workers + worker for k in state.lanes for worker in range(workers))
    return State(run, {k: new_lane(run, k) for k in numbers})


def _deal(cursors: Sequence[Cursor], count: int, first_lane: int) -> list[Cursor]:
    """One source's cursors for `count` lanes.

    Fresh strides start above the furthest position reached. What is unread below it goes, a
    run at a time, to the lane with the least so far. Ties go round from `first_lane`, so that
    lane 0 is not the fullest for every source.
    """
    old = len(cursors)
    top = max(cursor.next for cursor in cursors) - old + 1
    unread = [range(*stride) for cursor in cursors for stride in cursor.strides]
    unread += [range(cursor.next, top, old) for cursor in cursors if cursor.next < top]
    spans = _joined(span for cursor in cursors for span in cursor.pieces)
    fair = (sum(map(len, unread)) + len(spans)) // count + 1
    runs = []
    for stride in unread:
        length = max(fair, -(-len(stride) // _MAX_RUNS))
        runs += [stride[at : at + length] for at in range(0, len(stride), length)]

    loads = [(0, turn) for turn in range(count)]

    def lightest(load: int) -> int:
        carried, turn = loads[0]
        heapq.heapreplace(loads, (carried + load, turn))
        return (first_lane + turn) % count

    strides: dict[int, list[Stride]] = defaultdict(list)
    pieces: dict[int, list[Span]] = defaultdict(list)
    for part in sorted(runs, key=len, reverse=True):
        strides[lightest(len(part))].append((part.start, part[-1] + 1, part.step))
    for span in sorted(spans):
        pieces[lightest(1)].append(span)
    return [
        Cursor(top + k, tuple(pieces.get(k, ())), tuple(sorted(strides.get(k, ()))))
        for k in range(count)
    ]
