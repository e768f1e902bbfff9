"""A data file, local or remote: its bytes, and what is derived from them and cached."""

import contextlib
import errno
import functools
import hashlib
import io
import os
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np
import xxhash
from numpy.typing import NDArray
from xopen import xopen

from grainmix.errors import GrainmixError, printable
from grainmix.storage import fs
from grainmix.storage.entries import Build, Bytes, Entry, Load, map_file
from grainmix.storage.faults import Unreadable
from grainmix.storage.listing import is_on_network
from grainmix.storage.ranges import REQUEST_BYTES, RangeStream, fetch_ranges
from grainmix.storage.spans import Int64s, Spans, joined, split
from grainmix.storage.threads import Threads, is_read_thread

SAMPLE_BYTES = 1 << 16
CHECK_SECONDS = {True: 0.05, False: 5.0}
"""How often a local and a remote file are checked for changes while they are read."""

_REQUEST_COST = 512 << 10
"""A request takes about as much CPU time as receiving and caching this many bytes."""
_BUILDS = Threads(8, "grainmix-fetch")
_OPENED = threading.local()
"""Not a context variable: fsspec's event loop would copy that, and keep the files alive."""


@contextlib.contextmanager
def opened_files() -> Iterator[list["DataFile"]]:
    """Collects each `DataFile` that this thread opens meanwhile."""
    outer, _OPENED.files = getattr(_OPENED, "files", None), []
    try:
        yield _OPENED.files
    finally:
        _OPENED.files = outer


class DataFile:
    """One version of a file, which is only ever read."""

    bounds = (0, 0)
    """A format sets this to the start and stop of the bytes that say where its records lie."""
    is_scanned = False
    """A format sets this, before any read, if it reads the whole file to find its records."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.stat = fs.stat(path)
        self.size = self.stat.size
        self.is_local = not fs.is_remote(path)
        self.descriptors = int(self.is_local)
        """The file descriptors that its reader holds, which count towards the open-file limit."""
        self.may_stall = is_on_network(path)
        self._checked = time.monotonic()
        self._entries: dict[object, Entry] = {}
        self._head: bytes | None = None
        self._known_as: tuple[str, str] | None = None
        self._hash, self._hashed = xxhash.xxh3_64(), 0
        self._hashing = threading.Lock()
        if (opened := getattr(_OPENED, "files", None)) is not None:
            opened.append(self)

    @functools.cached_property
    def mapped(self) -> Bytes | None:
        """A map of the file. None on network storage, where a failed read would cause a SIGBUS."""
        return None if self.may_stall else map_file(self.path)

    @property
    def head(self) -> bytes:
        """The file's first 64 KB."""
        if self._head is None:  # cached_property would make every file wait for this read
            self._head = self.read([(0, SAMPLE_BYTES)])[0]
        return self._head

    def version(self) -> str:
        """Changes with the store's tag, or with a local file's size, time, head and tail."""
        ends = [(0, SAMPLE_BYTES), (max(0, self.size - SAMPLE_BYTES), SAMPLE_BYTES)]
        stamp = f"{self.size} {self.stat.version} ".encode()
        return hashlib.sha256(b"".join([stamp, *self.read(ends * self.is_local)])).hexdigest()[:24]

    def content_mark(self) -> str:
        """The size, and the store's tag or samples of a local file. A copy has the same mark."""
        if not self.is_local:
            return self.version()
        with open(self.path, "rb", buffering=0) as file:
            places = (0, self.size // 2, max(0, self.size - 4096))
            samples = [os.pread(file.fileno(), 4096, at) for at in places]
        return f"{self.size} {hashlib.sha256(b''.join(samples)).hexdigest()[:16]}"

    def whole_hash(self) -> bytes:
        """A hash of every byte of a file that `is_scanned`. The scan itself has computed it."""

        def finish() -> Iterator[bytes]:
            for _ in self._pieces(self._hashed, self.size):
                pass
            yield self._hash.digest()

        return bytes(self.cached("hash", finish))

    def check_unchanged(self) -> None:
        """Raises `ESTALE` if the file has changed. `Files` then reopens it and compares it."""
        self._checked = time.monotonic()
        with contextlib.suppress(FileNotFoundError):  # an open file may be moved
            if fs.stat(self.path) != self.stat:
                raise OSError(errno.ESTALE, "the file changed while it was open")

    def check_if_due(self) -> None:
        if time.monotonic() - self._checked >= CHECK_SECONDS[self.is_local]:
            self.check_unchanged()

    def read(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """The bytes at each start and size. A range comes back short only at the file's end."""
        spans = [(min(at, self.size), min(at + size, self.size)) for at, size in ranges]
        found = self._fetch(spans)
        if self.is_scanned and len(spans) == 1:
            with self._hashing:
                if spans[0][0] <= self._hashed < spans[0][1]:
                    self._hash.update(memoryview(found[0])[self._hashed - spans[0][0] :])
                    self._hashed = spans[0][1]
        return found

    def _fetch(self, spans: list[tuple[int, int]]) -> list[bytes]:
        if not self.is_local:
            found = fetch_ranges(self.path, spans)
            self.check_if_due()
            return found
        self.check_unchanged()  # reading the map of a truncated file would cause a SIGBUS
        if self.may_stall:
            return [os.pread(self._descriptor, b - a, a) for a, b in spans]
        if is_read_thread():
            with open(self.path, "rb", buffering=0) as file:
                return [os.pread(file.fileno(), b - a, a) for a, b in spans]
        view = np.asarray(self.mapped).data  # each pread would wait 5 ms for a busy thread's GIL
        return [bytes(view[a:b]) for a, b in spans]

    def array(self, start: int, count: int, dtype: Any = np.uint8) -> NDArray[Any]:
        """`count` items from byte `start`: in place on a local disk, else through the cache.

        Once the requests for its parts have cost as much as the file would, it is fetched whole.
        """
        size = count * np.dtype(dtype).itemsize
        if self.mapped is not None:
            return np.frombuffer(self.mapped[start : start + size], dtype)
        first, stop = start, start + size
        if self.size <= min(REQUEST_BYTES, _REQUEST_COST * (len(self._entries) + 1)):
            first, stop = 0, self.size
        data = self.cached((first, stop), functools.partial(self._pieces, first, stop))
        return np.frombuffer(data[start - first : start - first + size], dtype)

    def take(
        self,
        starts: Int64s,
        stops: Int64s,
        dtype: Any = np.uint8,
        offset: int = 0,
        edges: Int64s | None = None,
    ) -> Spans:
        """Ascending ranges of the items that begin at byte `offset`.

        On a local disk they stay in the map of the file. Elsewhere they are copied.

        Args:
            edges: Where each block starts, and the last one stops. A range lies within a block.
                With these, whole blocks are fetched into the cache.
        """
        width = np.dtype(dtype).itemsize
        if self.mapped is not None:
            self.check_if_due()
            return self.array(offset, (self.size - offset) // width, dtype), starts, stops
        if edges is None:
            firsts, sizes = (offset + starts * width).tolist(), ((stops - starts) * width).tolist()
            data = b"".join(self.read(list(zip(firsts, sizes, strict=True))))
            ends = np.cumsum(stops - starts)
            return np.frombuffer(data, dtype), ends - (stops - starts), ends
        parts = split(edges[:-1], starts)
        places = [
            (offset + int(edges[n]) * width, offset + int(edges[n + 1]) * width) for n in parts
        ]
        blocks = self.each_cached(places, lambda place: self._pieces(*place), "bytes")
        return joined(
            (
                (block.view(dtype), starts[some] - edges[n], stops[some] - edges[n])
                for block, (n, some) in zip(blocks, parts.items(), strict=True)
            ),
            dtype,
        )

    def open(self, advance: Callable[[int], Any] = int, buffer: int | None = None) -> IO[bytes]:
        """The file as a stream. `advance` is told the size of each read, and `buffer` may be 0."""

        def fetch(start: int, size: int) -> bytes:
            held = (self._head or b"")[start : start + size]  # so that it is not fetched twice
            data = held + self.read([(start + len(held), size - len(held))])[0]
            advance(len(data))
            return data

        if buffer is None:
            buffer = min(self.size + 1, 1 << 20 if self.is_local else REQUEST_BYTES)
        stream: Any = RangeStream(fetch, self.size)
        return io.BufferedReader(stream, buffer) if buffer else stream

    @contextlib.contextmanager
    def unpacked(self, advance: Callable[[int], Any] = int) -> Iterator[IO[bytes]]:
        """The file as a stream, decompressed if it is gzip, zstd, bzip2 or xz."""
        format = "zst" if self.path.endswith(".zst") else None  # pzstd writes another header
        try:
            with xopen(self.open(advance), "rb", threads=0, format=format) as stream:
                yield stream
        except Exception as error:  # each codec has its own kinds, and none has a number
            if isinstance(error, GrainmixError) or getattr(error, "errno", None):
                raise
            cause = printable(error)
            raise Unreadable(f"is cut short or damaged ({cause}). Copy it again.") from error

    def cached(self, key: object, build: Build, load: Load = np.asarray) -> Any:
        """`load` of the bytes that `build` derives from this version of the file.

        Call it at each use and do not keep the result, so that the cache can evict the entry.
        """

        def checked() -> Iterator[Any]:
            try:
                yield from build()
            except Unreadable:
                self.check_unchanged()  # parts of two versions look like damage
                raise
            self.check_unchanged()

        if (entry := self._entries.get(key)) is None:
            entry = self._entries.setdefault(key, Entry((*self._identity(), key)))
        return entry.get(checked, load)

    def each_cached(
        self,
        blocks: Collection[Any],
        build: Callable[[Any], Iterable[Any]],
        kind: object,
        load: Load = np.asarray,
    ) -> Iterator[Any]:
        """`cached` for each of `blocks`. On remote storage, new ones are fetched side by side."""

        def get(block: Any) -> Any:
            return self.cached((kind, block), functools.partial(build, block), load)

        new = [block for block in blocks if (kind, block) not in self._entries]
        if self.may_stall and len(new) > 1:
            _BUILDS.map(lambda block: get(block) is None, new)
        return map(get, blocks)

    def _identity(self) -> tuple[str, str]:
        if self._known_as is None:
            self._known_as = fs.resolved(self.path), self.version()
        return self._known_as

    @functools.cached_property
    def _descriptor(self) -> int:
        descriptor = os.open(self.path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def _pieces(self, start: int, stop: int) -> Iterator[bytes]:
        for at in range(start, stop, 4 * REQUEST_BYTES):
            yield from self.read([(at, min(stop - at, 4 * REQUEST_BYTES))])
