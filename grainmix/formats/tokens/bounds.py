"""Where the documents of token files lie, for many files at once.

A table of ends divides a file into documents. In Megatron's files it counts sequences, and two more
tables give each sequence's place. The tables may be mapped files, so the kernels do not touch them:
one kernel lists the entries that are needed, `maps.copy` fetches those, and another checks them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from grainmix.compiled import kernel
from grainmix.formats.chunk import Int64s
from grainmix.storage import maps

REACH = 8
"""How many entries on each side of a document are checked with it."""

_DAMAGED, _UNSURE = -1, -2
_ENDS, _LOW, _HIGH, _COUNT, _LIMIT, _STEP, _OFFSETS, _LENGTHS, _FIRST, _STOP, _BYTES = range(11)
"""The columns of a `Table`. Entries from LOW to HIGH and sequences from FIRST to STOP are there."""


class Table(NamedTuple):
    """The part of a file's tables that covers some of its documents."""

    row: bytes
    """Addresses and limits, as 64-bit integers."""
    arrays: tuple[Any, ...]
    """Keeps what the addresses point into alive."""


class Bounds(NamedTuple):
    """How a file is divided into documents."""

    limit: int
    """The number of tokens in the file, or of `sequences`."""
    ends: Callable[[int, int], Int64s] | None = None
    """Gives the ends of the documents from a first to a stop."""
    step: int = 0
    """Without `ends`, the length of every document."""
    sequences: Callable[[int, int], tuple[Any, Any]] | None = None
    """Gives the byte offsets and the lengths of the sequences from a first to a stop."""

    def table(self, count: int, size: int, first: int, stop: int, reach: int = REACH) -> Table:
        """For the documents from `first` to `stop`, in a file of `count` and of `size` bytes."""
        low, high = max(0, first - 1 - reach), min(count, stop + reach)
        row = [0, low, high, count, self.limit, self.step, 0, 0, 0, 0, size]
        arrays: list[Any] = []
        if self.ends:
            arrays.append(ends := self.ends(low, high))
            row[_ENDS] = maps.address(ends) - 8 * low
            is_whole = (first, stop) == (0, count)  # and may be mapped, so it must not be touched
            first = min(max(int(ends[first - 1 - low]), 0), self.limit) if first else 0
            stop = self.limit if is_whole else max(int(ends[stop - 1 - low]), first)
        if self.sequences:
            stop = min(stop + 1, self.limit)  # the next start checks the last end
            arrays += self.sequences(first, stop)
            places = maps.address(arrays[-2]) - 8 * first, maps.address(arrays[-1]) - 4 * first
            row[_OFFSETS:_BYTES] = *places, first, stop
        return Table(np.array(row, np.int64).tobytes(), tuple(arrays))


def locate(
    tables: Sequence[Table],
    owners: Int64s,
    indices: Int64s,
    width: int,
    wider: Callable[[int, int, int], Table],
    reach: int = REACH,
) -> tuple[Int64s, Int64s]:
    """The start and stop in tokens of each document. Both are -1 if its entries are damaged.

    Args:
        tables: Of one kind, with or without sequences.
        owners: For each of `indices`, the number of its table.
        width: The bytes in an id.
        wider: Takes an owner, an index and a reach, and gives a table that reaches so far.
    """
    rows = np.frombuffer(b"".join([table.row for table in tables]), np.int64)
    rows = rows.reshape(len(tables), -1)
    entries = maps.copy(_near(rows, owners, indices, reach)).view(np.int64)
    starts, stops, unsure = _between(rows, owners, indices, reach, entries)
    if len(tables[0].arrays) > 1:
        ranges = _of_sequences(rows, owners, starts, stops)
        data, size = maps.copy(ranges), ranges[: len(starts), 1].sum()
        offsets, lengths = data[:size].view(np.int64), data[size:].view(np.int32)
        _to_tokens(rows, owners, starts, stops, offsets, lengths, width)
    for k in np.flatnonzero(starts == _UNSURE).tolist() if unsure else ():
        table = wider(owners[k], indices[k], 16 * reach)
        again = lambda _, *place, owner=owners[k]: wider(owner, *place)  # noqa: E731
        found = locate([table], np.zeros(1, np.int64), indices[k : k + 1], width, again, 16 * reach)
        (starts[k],), (stops[k],) = found
    return starts, stops


@kernel
def _near(rows: Any, owners: Any, indices: Any, reach: int) -> Any:
    """The address and size of the entries around each document."""
    ranges = np.zeros((len(indices), 2), np.int64)
    for k, index in enumerate(indices):
        row = rows[owners[k]]
        if row[_ENDS] and 0 <= index < row[_COUNT]:
            low, high = max(row[_LOW], index - 1 - reach), min(row[_HIGH], index + 1 + reach)
            ranges[k, 0], ranges[k, 1] = row[_ENDS] + 8 * low, 8 * (high - low)
    return ranges


@kernel
def _between(rows: Any, owners: Any, indices: Any, reach: int, entries: Any) -> Any:
    """Each document's start and stop, and how many documents need a wider look.

    A damaged entry would make a document cover tokens of its neighbours. So a document is damaged
    if a nearby entry lies inside it, or if half of those entries are on the wrong side of it. A run
    of equal entries may be empty documents or a zeroed page, and only its far end tells which.
    """
    starts, stops = np.full(len(indices), _DAMAGED), np.full(len(indices), _DAMAGED)
    at = unsure = 0
    for k, index in enumerate(indices):
        row = rows[owners[k]]
        if not 0 <= index < row[_COUNT]:
            continue
        if not row[_ENDS]:
            starts[k], stops[k] = index * row[_STEP], (index + 1) * row[_STEP]
            continue
        low, high = max(row[_LOW], index - 1 - reach), min(row[_HIGH], index + 1 + reach)
        own, first, at = at + index - low, at, at + high - low
        start, stop = entries[own - 1] if index else 0, entries[own]
        inside = misplaced = 0
        for near in range(first, at):
            entry = entries[near]
            inside += start < entry < stop
            misplaced += stop < entry <= row[_LIMIT] if near < own else 0 <= entry < start
        if not 0 <= start <= stop <= row[_LIMIT] or inside or misplaced >= reach:
            continue
        in_run = (low and entries[first] == start) or (
            high < row[_COUNT] and entries[at - 1] == stop
        )
        if in_run and start < stop:
            starts[k] = stops[k] = _UNSURE
            unsure += 1
        else:
            starts[k], stops[k] = start, stop
    return starts, stops, unsure


@kernel
def _of_sequences(rows: Any, owners: Any, firsts: Any, stops: Any) -> Any:
    """The address and size of each document's offsets, followed by those of its lengths."""
    count = len(firsts)
    ranges = np.zeros((2 * count, 2), np.int64)
    for k in range(count):
        row, first, stop = rows[owners[k]], firsts[k], stops[k]
        after = min(stop + 1, row[_LIMIT])
        if first >= row[_FIRST] and after <= row[_STOP]:
            ranges[k, 0], ranges[k, 1] = row[_OFFSETS] + 8 * first, 8 * (after - first)
            ranges[count + k, 0], ranges[count + k, 1] = (
                row[_LENGTHS] + 4 * first,
                4 * (stop - first),
            )
        elif first >= 0:
            firsts[k] = stops[k] = _DAMAGED
    return ranges


@kernel
def _to_tokens(
    rows: Any, owners: Any, starts: Any, stops: Any, offsets: Any, lengths: Any, width: int
) -> None:
    """Turns sequences into tokens, and checks that each document's follow one another."""
    offset = length = 0
    for k in range(len(starts)):
        if starts[k] < 0:
            continue
        row, count = rows[owners[k]], stops[k] - starts[k]
        known = min(stops[k] + 1, row[_LIMIT]) - starts[k]
        start = end = offsets[offset] if known else row[_BYTES]
        is_sound = True
        for n in range(count):
            end += np.int64(lengths[length + n]) * width
            following = offsets[offset + n + 1] if n + 1 < known else row[_BYTES]
            is_sound &= lengths[length + n] >= 0 and end == following
        offset, length = offset + known, length + count
        if is_sound and 0 <= start <= end <= row[_BYTES] and not start % width:
            starts[k], stops[k] = start // width, end // width
        else:
            starts[k] = stops[k] = _DAMAGED
