"""Byte ranges: fetching many from a remote file, and offering them as a file object."""

import errno
import functools
import io
import os
from collections.abc import Callable
from typing import Any

from grainmix.storage import fs
from grainmix.storage.threads import Threads

Span = tuple[int, int]
"""A start and a stop, in bytes."""

REQUEST_BYTES = 16 << 20
_GAP_BYTES = 4096
_REQUESTS = Threads(64, "grainmix-fetch")


def fetch_ranges(path: str, spans: list[Span]) -> list[bytes]:
    """Neighbours share a request, and requests run side by side."""
    runs: list[list[Span]] = []
    for start, stop in spans:
        is_near = runs and 0 <= start - runs[-1][-1][1] <= _GAP_BYTES
        if not (is_near and stop - runs[-1][0][0] <= REQUEST_BYTES):
            runs.append([])
        runs[-1].append((start, stop))
    fetch = functools.partial(_fetch, path)
    found = _REQUESTS.map(fetch, runs) if len(runs) > 1 else map(fetch, runs)
    return [data for run in found for data in run]


def _fetch(path: str, run: list[Span]) -> list[bytes]:
    start, stop = run[0][0], run[-1][1]
    try:
        data = fs.read_range(path, start, stop) if start < stop else b""
    except PermissionError as error:
        if error.errno == errno.EACCES or fs.stat(path).size >= stop:
            raise
        data = b""  # the store refuses a range beyond the end
    if len(data) != stop - start:
        raise OSError(errno.ESTALE, f"{len(data):,} of {stop - start:,} bytes came")
    return [data[a - start : b - start] for a, b in run]


class RangeStream(io.RawIOBase):
    """A file object for libraries, of which each read is one call of `fetch(start, size)`."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch, self._size, self._at = fetch, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        data = self._fetch(self._at, self._size if size < 0 else size)
        self._at += len(data)
        return data

    readall = read

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
