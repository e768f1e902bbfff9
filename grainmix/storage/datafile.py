"""A data file, local or remote: its bytes, and what is derived from them and cached."""

import errno
import functools
import hashlib
import io
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
from xopen import xopen

from grainmix.errors import printable
from grainmix.storage import cache, fs
from grainmix.storage.faults import Unreadable
from grainmix.storage.listing import is_on_network

SAMPLE_BYTES = 1 << 16


class DataFile:
    """One version of a file. It is only ever read, and holds at most one descriptor."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.stat = fs.stat(path)
        self.size = self.stat.size
        self.mapped: cache.Bytes | None = None
        """The whole file, if it is on a local disk. Elsewhere a failed read of a map would kill."""
        if not is_on_network(path):
            self.mapped = cache.map_file(path)
        elif not fs.is_remote(path):
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)

    @functools.cached_property
    def head(self) -> bytes:
        return self.read([(0, SAMPLE_BYTES)])[0]

    @functools.cached_property
    def version(self) -> str:
        """Changes with the file's size, its time, and its first and last bytes."""
        (tail,) = self.read([(max(0, self.size - SAMPLE_BYTES), SAMPLE_BYTES)])
        stamp = f"{self.size} {self.stat.version} ".encode()
        return hashlib.sha256(stamp + self.head + tail).hexdigest()[:24]

    def read(self, ranges: Sequence[tuple[int, int]], release_gil: bool = True) -> list[bytes]:
        """The bytes at each start and size. A range comes back short only at the file's end."""
        spans = [(at, min(at + size, self.size)) for at, size in ranges]
        if fs.is_remote(self.path):
            return [
                fs.call("cat_file", self.path, start=a, end=b) if a < b else b"" for a, b in spans
            ]
        self.check_unchanged()
        if self.mapped is None:
            return [os.pread(self._descriptor, size, at) for at, size in ranges]
        # NumPy frees the GIL while it copies. Winning it back from a busy thread takes 5 ms.
        source = self.mapped if release_gil else self.mapped.data
        return [bytes(np.copy(source[a:b]) if release_gil else source[a:b]) for a, b in spans]

    def check_unchanged(self) -> None:
        """Raises the kind of error after which a file is opened anew, and its records counted."""
        if fs.stat(self.path) != self.stat:
            raise OSError(errno.ESTALE, "the file changed while it was open")

    def open(self, advance: Callable[[int], Any] = int) -> IO[bytes]:
        """The file as a stream. `advance` is told the size of each read."""
        return io.BufferedReader(_Stream(self, advance), 1 << 20)

    @contextmanager
    def unpacked(self, advance: Callable[[int], Any] = int) -> Iterator[IO[bytes]]:
        """The file as a stream, decompressed if it is gzip, zstd, bzip2 or xz."""
        format = "zst" if self.path.endswith(".zst") else None  # pzstd writes another header
        try:
            with xopen(self.open(advance), "rb", threads=0, format=format) as stream:
                yield stream
        except Exception as error:  # each codec has its own kinds, and none has a number
            if isinstance(error, Unreadable) or getattr(error, "errno", None):
                raise
            raise Unreadable(
                f"is cut short or damaged ({printable(error)}). Copy it again."
            ) from error

    def cached(
        self, key: str, build: Callable[[], Iterable[Any]], load: Callable[[Any], Any] = np.asarray
    ) -> Any:
        """`load` of the bytes that `build` derives from this version of the file."""

        def checked() -> Iterator[Any]:
            yield from build()
            self.check_unchanged()

        return cache.entry((os.path.realpath(self.path), self.version, key), checked, load)


class _Stream(io.RawIOBase):
    """A `DataFile` with a position, for libraries that read file objects."""

    def __init__(self, file: DataFile, advance: Callable[[int], Any]) -> None:
        self._file, self._advance, self._at = file, advance, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        (data,) = self._file.read([(self._at, len(buffer))])
        buffer[: len(data)] = data
        self._at += len(data)
        self._advance(len(data))
        return len(data)
