"""Copying the tokens of placed pieces into MaxText's six arrays. This is their only copy.

A piece holds the address of its record, so one loop serves all files and chunks. The lane keeps
those chunks alive, and `loads` has checked that each record lies inside its chunk.
"""

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from grainmix.compiled import kernel

NAMES = (
    *("inputs", "inputs_segmentation", "inputs_position"),
    *("targets", "targets_segmentation", "targets_position"),
)


def id_type(dtype: np.dtype[Any]) -> int:
    """The bytes in an id, negated for a signed type."""
    return -dtype.itemsize if dtype.kind == "i" else dtype.itemsize


@kernel
def assemble(pieces: Any, arrays: Any, first_row: int, rows: int, source_ids: Any) -> int:
    """Fills one lane's rows of `arrays[name, row, column]`: `NAMES`, then maybe `source_ids`.

    Segments count from 1 in each row, and 0 is padding. A target is the next token of the same
    document. Where there is none or no loss is wanted, `targets_segmentation` is 0.

    Returns:
        The number of a piece that holds a value that is no token id, or -1.
    """
    ends = np.zeros(rows, np.int64)
    segment = 0
    for at in range(len(pieces)):
        piece = pieces[at]
        row, column = first_row + piece.row, ends[piece.row]
        if piece.first + piece.size > piece.length or column + piece.size > arrays.shape[2]:
            return at
        ends[piece.row], segment = column + piece.size, segment * (column > 0)
        if len(arrays) > 6:
            _fill(_part(arrays, 6, row, column, piece.size), source_ids[piece.feed])
        first = piece.first
        while first < piece.first + piece.size:
            stop, has_next = _end_of_segment(piece, first)
            segment += 1
            if not _write(piece, first, stop, has_next, segment, arrays, row, column):
                return at
            column, first = column + stop - first, stop
    for row in range(rows):
        for name in range(len(arrays)):
            padding = _part(arrays, name, first_row + row, ends[row], arrays.shape[2] - ends[row])
            _fill(padding, -1 if name == 6 else 0)
    return -1


@kernel
def _fill(out: Any, value: int) -> None:
    for k in range(len(out)):
        out[k] = value


@kernel
def _end_of_segment(piece: Any, first: int) -> tuple[int, bool]:
    """Where the segment that begins at `first` stops, and whether its document goes on there."""
    stop = piece.first + piece.size
    if piece.documents:
        begins = carray(pointer(piece.documents), piece.length, np.uint8)
        for at in range(first + 1, min(stop + 1, piece.length)):
            if begins[at]:
                return at, False
    return stop, stop < piece.length


@kernel
def _write(
    piece: Any, first: int, stop: int, has_next: bool, segment: int, arrays: Any, row: int, at: int
) -> bool:
    size = stop - first
    known = size - 1 + has_next
    inputs, targets = _part(arrays, 0, row, at, size), _part(arrays, 3, row, at, size)
    if not (_copy(piece, first, inputs) and _copy(piece, first + 1, targets[:known])):
        return False
    segments, scored = _part(arrays, 1, row, at, size), _part(arrays, 4, row, at, size)
    positions, later_positions = _part(arrays, 2, row, at, size), _part(arrays, 5, row, at, size)
    for k in range(size):
        segments[k] = scored[k] = segment
        positions[k] = later_positions[k] = k
    if not has_next:
        targets[known] = scored[known] = 0
    if piece.loss:
        wanted = carray(pointer(piece.loss + first + 1), known, np.uint8)
        for k in range(known):
            scored[k] = segment if wanted[k] else 0
    return True


@kernel
def _part(arrays: Any, name: int, row: int, at: int, size: int) -> Any:
    """`arrays[name, row, at : at + size]`, without the cost of counting references to `arrays`."""
    start = (name * arrays.shape[1] + row) * arrays.shape[2] + at
    return carray(pointer(np.int64(arrays.ctypes.data) + 4 * start), size, np.int32)


@kernel
def _copy(piece: Any, first: int, out: Any) -> bool:
    ids = pointer(piece.ids + first * abs(piece.id_type))
    if piece.id_type == 2:
        return _narrow(carray(ids, len(out), np.uint16), out)
    if abs(piece.id_type) == 4:  # an unsigned id that is too large reads as a negative one
        return _narrow(carray(ids, len(out), np.int32), out)
    if abs(piece.id_type) == 8:
        return _narrow(carray(ids, len(out), np.int64), out)
    if piece.id_type == -2:
        return _narrow(carray(ids, len(out), np.int16), out)
    if piece.id_type == 1:
        return _narrow(carray(ids, len(out), np.uint8), out)
    return _narrow(carray(ids, len(out), np.int8), out)


@kernel
def _narrow(ids: Any, out: Any) -> bool:
    """Copies `ids`, and returns whether all of them are from 0 to 2**31 - 1."""
    bits: Any = np.int64(0)
    for k in range(len(out)):
        out[k] = ids[k]
        bits |= ids[k]
    return bool(bits >> 31 == 0)


def _to_pointer(context: Any, address: Any) -> Any:
    """Tells Numba how to turn an integer into a pointer, which it has no function for."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(numba.types.voidptr))

    return numba.types.voidptr(numba.types.int64), generate


pointer: Any = intrinsic(_to_pointer)
carray: Any = numba.carray  # type: ignore[attr-defined]
