"""Copying the tokens of placed pieces into MaxText's six arrays.

A piece holds the address of its record, so one loop serves all chunks. The lane keeps those chunks
alive, and the collator has checked that each record lies inside its chunk.
"""

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from grainmix.compiled import helper, long_kernel

NAMES = (
    *("inputs", "inputs_segmentation", "inputs_position"),
    *("targets", "targets_segmentation", "targets_position"),
)


@long_kernel
def assemble(pieces: Any, arrays: Any, first_rows: Any, ends: Any, source_ids: Any) -> int:
    """Fills the rows of `arrays[name, row, column]`: `NAMES`, then maybe `source_ids`.

    Segments count from 1 in each row, and 0 is padding. A target is the next token of the same
    document. Where there is none or no loss is wanted, `targets_segmentation` is 0.

    Args:
        first_rows: For each piece, the first row of its lane.
        ends: A 0 for each row.

    Returns:
        The number of a piece that holds a value that is no token id, or -1.
    """
    width, stride, segment = arrays.shape[2], arrays.strides[0], 0
    start = np.int64(arrays.ctypes.data)
    for at in range(len(pieces)):
        piece, row = pieces[at], first_rows[at] + pieces[at].row
        column, first, last = ends[row], piece.first, piece.first + piece.size
        if last > piece.length or column + max(piece.size, piece.cost) > width:
            return at
        ends[row], segment = column + piece.cost, segment * (column > 0)
        out = start + 4 * (row * width + column)
        if len(arrays) > 6:
            _fill(out + 6 * stride, piece.size, source_ids[piece.feed])
        while first < last:
            stop, has_next = last, last < piece.length
            if piece.documents:
                begins = carray(pointer(piece.documents), piece.length, np.uint8)
                for other in range(first + 1, min(last + 1, piece.length)):
                    if begins[other]:
                        stop, has_next = other, False
                        break
            segment += 1
            if not _write(piece, first, stop - first, has_next, segment, out, stride):
                return at
            out, first = out + 4 * (stop - first), stop
        if piece.cost > piece.size:
            _pad(out, piece.cost - piece.size, len(arrays), stride)
    for row in range(len(ends)):
        _pad(start + 4 * (row * width + ends[row]), width - ends[row], len(arrays), stride)
    return -1


@helper
def _pad(out: int, size: int, names: int, stride: int) -> None:
    for name in range(names):
        _fill(out + name * stride, size, np.int64(-1 if name == 6 else 0))


@helper
def _write(
    piece: Any, first: int, size: int, has_next: bool, segment: int, out: int, stride: int
) -> bool:
    """Writes one segment at the address `out`, and in the arrays that follow `stride` apart."""
    known = size - 1 + has_next
    if not (_copy(piece, first, size, out) and _copy(piece, first + 1, known, out + 3 * stride)):
        return False
    _fill(out + stride, size, segment)
    _fill(out + 4 * stride, known, segment)
    for name in (2, 5):
        positions = carray(pointer(out + name * stride), size, np.int32)
        for k in range(size):
            positions[k] = k
    _fill(out + 3 * stride + 4 * known, size - known, np.int64(0))
    _fill(out + 4 * stride + 4 * known, size - known, np.int64(0))
    if piece.loss:
        wanted = carray(pointer(piece.loss + first + 1), known, np.uint8)
        scored = carray(pointer(out + 4 * stride), known, np.int32)
        for k in range(known):
            scored[k] = segment if wanted[k] else 0
    return True


@helper
def _fill(out: int, size: int, value: int | np.int64) -> None:
    numbers = carray(pointer(out), size, np.int32)
    for k in range(size):
        numbers[k] = value


@helper
def _copy(piece: Any, first: int, size: int, out: int) -> bool:
    """Copies ids to the address `out`, and returns whether all are from 0 to 2**31 - 1."""
    ids, copies = pointer(piece.ids + first * piece.id_bytes), carray(pointer(out), size, np.int32)
    if piece.id_bytes == 2:
        short = carray(ids, size, np.uint16)
        for k in range(size):
            copies[k] = short[k]
        return True
    usual, bits = carray(ids, size, np.int32), np.int32(0)
    for k in range(size):  # an unsigned id that is too large reads as a negative one
        copies[k] = usual[k]
        bits |= usual[k]
    return bool(bits >= 0)


def _to_pointer(context: Any, address: Any) -> Any:
    """Tells Numba how to turn an integer into a pointer, which it has no function for."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(numba.types.voidptr))

    return numba.types.voidptr(numba.types.int64), generate


pointer: Any = intrinsic(_to_pointer)
carray: Any = numba.carray  # type: ignore[attr-defined]
