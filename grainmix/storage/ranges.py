"""Reading ranges of a local file, with or without freeing the GIL.

`os.pread` always frees it. Winning it back from a busy thread takes up to 5 ms, a thousand times
the read itself, and makes quick storage look slow. A memory map would keep it, but there a read
error kills the process. So this calls the C library, which `ctypes` can do either way.
"""

import ctypes
import errno
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Range = tuple[int, int]
"""A start and a size."""


def _libc(library: type[ctypes.CDLL]) -> Any:
    libc = library(None, use_errno=True)
    libc.pread.argtypes = (ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int64)
    libc.pread.restype = ctypes.c_ssize_t
    return libc


_LIBC = {True: _libc(ctypes.CDLL), False: _libc(ctypes.PyDLL)}


def read_ranges(descriptor: int, ranges: Sequence[Range], patient: bool) -> list[bytes]:
    """A range comes back short only at the file's end. Only a `patient` read frees the GIL."""
    pread = _LIBC[patient].pread
    buffer = bytearray(max(size for _, size in ranges) + 1)
    view, address = memoryview(buffer), ctypes.addressof(ctypes.c_char.from_buffer(buffer))
    results = []
    for start, size in ranges:
        done = 0
        while done < size and (got := pread(descriptor, address + done, size - done, start + done)):
            if got > 0:
                done += got
            elif (code := ctypes.get_errno()) != errno.EINTR:
                raise OSError(code, os.strerror(code))
        results.append(view[:done].tobytes())
    return results


def open_and_read(path: Path, ranges: Sequence[Range], patient: bool) -> list[bytes]:
    libc = _LIBC[patient]
    if (descriptor := libc.open(os.fsencode(path), os.O_RDONLY | os.O_CLOEXEC)) < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code), str(path))
    try:
        return read_ranges(descriptor, ranges, patient)
    finally:
        libc.close(descriptor)
