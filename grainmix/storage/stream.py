"""A file that is read by ranges, as the file object that libraries expect."""

import io
import os
from collections.abc import Callable
from typing import Any


class RangeStream(io.RawIOBase):
    """Each read is one call of `fetch(start, size)`."""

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
