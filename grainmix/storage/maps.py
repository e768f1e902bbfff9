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

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from grainmix.storage.spans import Int64s
from grainmix.storage.threads import is_read_thread

Bytes = NDArray[np.uint8]

_RANGES_A_CALL = 1024
_BYTES_A_CALL = 1 << 30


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
    ends = ranges[:, 1].cumsum()
    out = np.empty(ends[-1] if len(ends) else 0, np.uint8)
    read, target, pairs = _reader(is_read_thread()), address(out), address(ranges)
    first = done = 0
    while done < len(out):
        stop = min(first + _RANGES_A_CALL, len(ends))
        if ends[stop - 1] - done > _BYTES_A_CALL:
            stop = first + 1
        size = int(ends[stop - 1]) - done
        if read(target + done, size, pairs + 16 * first, stop - first) != size:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        first, done = stop, done + size
    return out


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
