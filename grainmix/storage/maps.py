"""Memory maps of files, and copying from them without the risk of a SIGBUS.

A process that touches a map beyond the end of a truncated file is killed, and so is one that meets
a bad sector. Linux's `process_vm_readv` makes the same copy, and returns an error instead.
"""

import ctypes
import errno
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from grainmix.compiled import kernel
from grainmix.storage.spans import Int64s
from grainmix.storage.threads import is_read_thread

Bytes = NDArray[np.uint8]

_RANGES_A_CALL, _BYTES_A_CALL = 1024, 1 << 30
_LONG_CALL = 256
"""A copy of so many ranges lets other threads run meanwhile."""
_SMALL_BYTES, _GAP_BYTES, _JOINED_BYTES = 256, 2048, 1 << 20


def map_file(path: str | Path) -> Bytes:
    """A read-only map, which lasts until the last view of it is dropped. It holds no descriptor."""
    with pa.memory_map(os.fsencode(path)) as file:
        return np.frombuffer(file.read_buffer(), np.uint8)


def address(array: NDArray[np.generic]) -> int:
    return array.ctypes.data


def copy(ranges: Int64s) -> Bytes:
    """The memory at each pair of an address and a size, end to end.

    Raises:
        OSError: Some of it is mapped from a file that could not be read there.
    """
    joined, starts, wanted = (
        np.empty_like(ranges),
        np.zeros(len(ranges), np.int64),
        ranges[:, 1].sum(),
    )
    count, size, has_gaps = _join(ranges, wanted <= _SMALL_BYTES * len(ranges), joined, starts)
    joined = joined[:count]
    out, read = np.empty(size, np.uint8), _reader(count >= _LONG_CALL or is_read_thread())
    target, pairs = address(out), address(joined)
    step = _RANGES_A_CALL if size < _BYTES_A_CALL else 1
    for first in range(0, len(joined), step):
        count = min(step, len(joined) - first)
        part = size if count == len(joined) else int(joined[first : first + count, 1].sum())
        if read(target, part, pairs + 16 * first, count) != part:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        target += part
    if has_gaps:
        whole, out = out, np.empty(wanted, np.uint8)
        _pick(whole, starts, ranges, out)
    return out


@kernel
def _join(ranges: Any, are_small: bool, joined: Any, starts: Any) -> tuple[int, int, bool]:
    """Finds fewer ranges that cover the same, since each costs as much as copying a few kilobytes.

    Fills in those, and where each given range `starts` in their copy. Returns their number, their
    size, and whether they hold anything else. A gap is less than a page, so its pages are mapped.
    """
    count = total = first = stop = 0
    has_gaps = False
    for k in range(len(ranges)):
        start, size = ranges[k, 0], ranges[k, 1]
        if not size:
            continue
        is_near = are_small and first <= start <= stop + _GAP_BYTES
        if count and (is_near or start == stop) and start + size - first <= _JOINED_BYTES:
            has_gaps |= start != stop
        else:
            count, first, stop = count + 1, start, start
        starts[k] = total + start - stop
        total, stop = total + max(0, start + size - stop), max(stop, start + size)
        joined[count - 1, 0], joined[count - 1, 1] = first, stop - first
    return count, total, has_gaps


@kernel
def _pick(data: Any, starts: Any, ranges: Any, out: Any) -> None:
    at = 0
    for k in range(len(ranges)):
        for n in range(ranges[k, 1]):
            out[np.uint64(at + n)] = data[np.uint64(starts[k] + n)]  # unsigned indexes are quicker
        at += ranges[k, 1]


@cache
def _reader(releases_gil: bool) -> Callable[[int, int, int, int], int]:
    """Takes the target's address and size, and the address and count of the ranges."""
    pair, word = ctypes.c_size_t * 2, ctypes.c_size_t
    call = getattr((ctypes.CDLL if releases_gil else ctypes.PyDLL)(None), "process_vm_readv", None)

    def guarded(target: int, size: int, ranges: int, count: int) -> int:
        return call(os.getpid(), pair(target, size), 1, ranges, count, 0) if call else -1

    def plain(target: int, size: int, ranges: int, count: int) -> int:
        for source, length in (pair * count).from_address(ranges):
            target = ctypes.memmove(target, source, length) + length
        return size

    if call:
        call.argtypes = [ctypes.c_int, ctypes.c_void_p, word, word, word, word]
        call.restype = ctypes.c_ssize_t
    byte = ctypes.create_string_buffer(1)
    probe = pair(ctypes.addressof(byte), 1)
    # macOS lacks the call, and a sandbox may forbid it.
    return guarded if guarded(probe[0], 1, ctypes.addressof(probe), 1) == 1 else plain
