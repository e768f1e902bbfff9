"""Which positions a cursor reads next, and where the cursor stands once some are read."""

import itertools
from collections.abc import Iterator

import numpy as np

from grainmix.order.eras import Int64s
from grainmix.state.model import Cursor


def upcoming(cursor: Cursor, lanes: int, limit: int, count: int, skip: int = 0) -> Int64s:
    """Up to `count` positions in the order in which they are read, after the first `skip`.

    Records at `limit` or above are not begun, but one that was begun is finished.
    """
    parts = []
    for run in ([span[0] for span in cursor.pieces], *_unread(cursor, lanes, limit)):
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
    return Cursor(cursor.next + count * lanes, pieces, tuple(strides), cursor.credit, cursor.counts)


def lowest_unread(cursor: Cursor) -> int:
    """The lowest position whose record has not been begun."""
    return min([cursor.next, *(stride[0] for stride in cursor.strides)])


def is_exhausted(cursor: Cursor, limit: int) -> bool:
    return not cursor.pieces and lowest_unread(cursor) >= limit


def _unread(cursor: Cursor, lanes: int, limit: int) -> Iterator[range]:
    for start, stop, step in (*cursor.strides, (cursor.next, limit, lanes)):
        yield range(start, min(stop, limit), step)
