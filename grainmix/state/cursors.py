"""Which positions a cursor reads next, and where the cursor stands once some are read."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from grainmix.order.eras import Int64s, Passes
from grainmix.state.model import ENDLESS, Cursor, LaneState, Pending, Span
from grainmix.state.progress import Progress

PendingRow = list[tuple[Pending, tuple[int, int, int]]]
"""The pending pieces of one row, each with its place less the row's number."""


def upcoming(cursor: Cursor, lanes: int, limit: int, count: int, skip: int = 0) -> Int64s:
    """Up to `count` positions in the order in which they are read, after the first `skip`.

    Records at `limit` or above are not begun, but one that was begun is finished.
    """
    parts = []
    for run in ([span[0] for span in cursor.pieces], *unread(cursor, lanes, limit)):
        if part := run[skip : skip + count]:
            steps = np.arange(len(part))
            parts.append(part[0] + part.step * steps if isinstance(part, range) else np.array(part))
        skip, count = max(0, skip - len(run)), count - len(part)
    return np.concatenate([np.zeros(0, np.int64), *parts])


def advanced(cursor: Cursor, lanes: int, limit: int, count: int) -> Cursor:
    """The cursor after its first `count` upcoming positions."""
    pieces, strides = cursor.pieces[count:], []
    count = max(0, count - len(cursor.pieces))
    for stride in itertools.starmap(range, cursor.strides):
        read = min(count, len(range(stride.start, min(stride.stop, limit), stride.step)))
        count -= read
        if rest := stride[read:] if read else stride:
            strides.append((rest.start, rest.stop, rest.step))
    return Cursor(cursor.next + count * lanes, pieces, tuple(strides), *cursor[3:])


def lowest_unread(cursor: Cursor) -> int:
    """The lowest position whose record has not been begun."""
    return min([cursor.next, *(stride[0] for stride in cursor.strides)])


def progress_of(lanes: Iterable[LaneState], name: str) -> Progress:
    """How far some lanes have read a source. Their pending pieces count as not delivered."""

    def of_lane(lane: LaneState) -> Progress:
        cursor, planned = lane.cursors[name], (p[1:] for p in lane.pending if p[0] == name)
        pieces = (*planned, *cursor.pieces)
        return Progress((cursor.next,), cursor.strides, pieces, cursor.counts.settled)

    return Progress.joined(map(of_lane, lanes))


def end_of_pass(cursor: Cursor, lanes: int, passes: Passes) -> int:
    """The first position of the pass after the furthest that a lane has begun."""
    return min(passes.start(passes.place(max(cursor.next - lanes, 0))[0] + 1), ENDLESS)


def picks_after(picks: tuple[int, ...], turns: int) -> tuple[int, ...]:
    """Where the mixer of new shares starts, once `turns` were taken from the block at `picks`."""
    return (picks[0] + turns,) if turns else picks


def is_exhausted(cursor: Cursor, limit: int) -> bool:
    return not cursor.pieces and lowest_unread(cursor) >= limit


def unread(cursor: Cursor, lanes: int, limit: int) -> Iterator[range]:
    """The positions of the records that are not begun, in the order in which they are read."""
    for start, stop, step in (*cursor.strides, (cursor.next, limit, lanes)):
        yield range(start, min(stop, limit), step)


def pending_rows(lane: LaneState) -> list[PendingRow]:
    """A lane's pending pieces, row by row."""
    pairs = sorted(zip(lane.pending, lane.places, strict=True), key=lambda pair: pair[1][0])
    rows = itertools.groupby(pairs, lambda pair: pair[1][0])
    return [[(piece, place[1:]) for piece, place in row] for _, row in rows]


def with_pending(lane: LaneState, rows: Iterable[PendingRow]) -> LaneState:
    """The inverse of `pending_rows`."""
    pairs = [(piece, (k, *place)) for k, row in enumerate(rows) for piece, place in row]
    return lane._replace(pending=tuple(p[0] for p in pairs), places=tuple(p[1] for p in pairs))


def return_pending(lane: LaneState) -> LaneState:
    """Moves a lane's pending pieces to the front of their cursors, and refunds their charge."""
    if not lane.pending:
        return lane
    spans, refunds = defaultdict[str, list[Span]](list), Counter[str]()
    for (name, position, first, stop), place in itertools.zip_longest(lane.pending, lane.places):
        spans[name].append((position, first, stop))
        refunds[name] += place[1] if place else 0
    cursors = dict(lane.cursors)
    for name, own in spans.items():
        pieces, credit = _joined([*own, *cursors[name].pieces]), cursors[name].credit
        cursors[name] = cursors[name]._replace(
            pieces=pieces, credit=credit + refunds[name], needs=0
        )
    return lane._replace(pending=(), places=(), cursors=cursors)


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
