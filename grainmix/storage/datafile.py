"""A data file, local or remote: its bytes, and what is derived from them and cached."""

import contextlib
import errno
import functools
import hashlib
import io
import math
import os
import secrets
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
from grainmix.storage import fs, maps
from grainmix.storage.entries import Build, Entry, Load
from grainmix.storage.faults import Unreadable
from grainmix.storage.listing import is_on_network
from grainmix.storage.maps import map_file
from grainmix.storage.ranges import REQUEST_BYTES, RangeStream, Span, fetch_ranges
from grainmix.storage.spans import Int64s, Spans, joined, split
from grainmix.storage.threads import Threads

SAMPLE_BYTES = 1 << 16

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

    bounds: Span | Callable[["DataFile"], Span] = (0, 0)
    """A format sets this to the bytes that say where its records lie, or to what finds them."""
    is_scanned = False
    """A format sets this if it reads the whole file to find its records."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.stat = fs.stat(path)
        self.size = self.stat.size
        self.is_local = not fs.is_remote(path)
        self.may_stall = is_on_network(path)
        """Whether the file is remote or on a network mount. Otherwise it is read through a map."""
        self.descriptors = int(self.is_local and self.may_stall)
        """The file descriptors that its reader holds, which count towards the open-file limit."""
        self._fetched_at, self._checked_at = -1.0, time.monotonic()
        self._mapped: maps.Bytes | None = None
        self._entries: dict[object, Entry] = {}
        self._head: bytes | None = None
        self._known_as: tuple[str, str] | None = None
        self._hash: xxhash.xxh3_64 | None = None
        self._hashed, self._hashing = 0, threading.Lock()
        if (opened := getattr(_OPENED, "files", None)) is not None:
            opened.append(self)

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

    def whole_hash(self) -> bytes:
        """A hash of every byte of a file that `is_scanned`. The scan itself has computed it."""

        def finish() -> Iterator[bytes]:
            for _ in self._pieces(self._hashed, self.size):
                pass
            yield (self._hash or xxhash.xxh3_64()).digest()

        return bytes(self.cached("hash", finish))

    def check_unchanged(self) -> None:
        """Raises `ESTALE` if the file has another version. `Files` then compares the two."""
        began = time.monotonic()
        try:
            if self.is_local:  # as `fs.stat` would, in half the time
                found = os.stat(self.path)
                is_same = found.st_mtime_ns == self.stat.version and found.st_size == self.size
            else:
                is_same = fs.stat(self.path) == self.stat
        except FileNotFoundError:
            is_same = True  # an open file may be moved
        if not is_same:
            raise _changed()
        self._checked_at = began

    def note_fetch(self) -> None:
        """Records that bytes have been read, which a library may have done by itself."""
        self._fetched_at = time.monotonic()

    def check_reads(self, local_since: float = math.inf) -> float:
        """Checks that what was read so far is of this version. Returns the last check's time.

        On the network that takes a request, if anything was fetched. On a local disk, a check
        that was made since the time `local_since` will do.
        """
        if self._checked_at <= (self._fetched_at if self.may_stall else local_since):
            self.check_unchanged()
        return self._checked_at

    def read(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """The bytes at each start and size. A range comes back short only at the file's end.

        This is for headers and streams. For records, `take` is quicker.
        """
        spans = [(min(at, self.size), min(at + size, self.size)) for at, size in ranges]
        if not self.is_local:
            found = fetch_ranges(self.path, spans)
        elif self.may_stall:
            found = [os.pread(self._descriptor, b - a, a) for a, b in spans]
        else:
            with open(self.path, "rb", buffering=0) as file:
                found = [os.pread(file.fileno(), b - a, a) for a, b in spans]
        self.note_fetch()
        if sum(map(len, found)) != sum(b - a for a, b in spans):
            raise _changed()
        if self.is_scanned and len(spans) == 1:
            self._add_to_hash(0, self._head or b"")  # a scan may begin after the header
            self._add_to_hash(spans[0][0], found[0])
        return found

    def array(self, start: int, count: int, dtype: Any = np.uint8) -> NDArray[Any]:
        """`count` items from byte `start`: in place on a local disk, else through the cache.

        Touching a map of a truncated file kills the process. So use the result at once, since the
        file has just been checked, or else read it with `maps.copy`.
        Once the requests for its parts have cost as much as the file would, it is fetched whole.
        """
        size = count * np.dtype(dtype).itemsize
        if not self.may_stall:
            self.check_unchanged()
            return np.frombuffer(self._map[start : start + size], dtype)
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
        """A copy of ascending ranges of the items that begin at byte `offset`.

        Args:
            edges: Where each block starts, and the last one stops. A range lies within a block.
                With these, a file on the network fetches whole blocks into the cache.
        """
        width = np.dtype(dtype).itemsize
        if self.may_stall and edges is not None:
            parts = split(edges[:-1], starts)
            places = [tuple((offset + edges[n : n + 2] * width).tolist()) for n in parts]
            blocks = self.each_cached(places, lambda place: self._pieces(*place), "bytes")
            return joined(
                (
                    (block.view(dtype), starts[some] - edges[n], stops[some] - edges[n])
                    for block, (n, some) in zip(blocks, parts.items(), strict=True)
                ),
                dtype,
            )
        lengths, ranges = stops - starts, np.empty((len(starts), 2), np.int64)
        ranges[:, 0], ranges[:, 1] = offset + starts * width, lengths * width
        if self.may_stall:
            data: Any = b"".join(self.read([(at, size) for at, size in ranges.tolist()]))
        elif len(ranges) and (ranges.min() < 0 or offset + stops.max() * width > self.size):
            raise IndexError("a range lies outside its file")
        else:
            ranges[:, 0] += maps.address(self._map)
            data = maps.copy(ranges)
        ends = lengths.cumsum()
        return np.frombuffer(data, dtype), ends - lengths, ends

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
        self.check_reads()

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
            self.check_reads()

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
        """An object with no version may have changed since any other run, so it shares nothing."""
        if self._known_as is None:
            version = secrets.token_hex() if self.stat.version == "" else self.version()
            self._known_as = fs.resolved(self.path), version
        return self._known_as

    @property
    def _map(self) -> maps.Bytes:
        if self._mapped is None:
            mapped = map_file(self.path)
            if len(mapped) != self.size:
                raise _changed()
            self._mapped = mapped
        return self._mapped

    @functools.cached_property
    def _descriptor(self) -> int:
        descriptor = os.open(self.path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def _pieces(self, start: int, stop: int) -> Iterator[bytes]:
        for at in range(start, stop, 4 * REQUEST_BYTES):
            yield from self.read([(at, min(stop - at, 4 * REQUEST_BYTES))])

    def _add_to_hash(self, start: int, data: bytes) -> None:
        with self._hashing:
            if start <= self._hashed < start + len(data):
                self._hash = self._hash or xxhash.xxh3_64()
                self._hash.update(memoryview(data)[self._hashed - start :])
                self._hashed = start + len(data)


def _changed() -> OSError:
    return OSError(errno.ESTALE, "the file changed while it was open")
