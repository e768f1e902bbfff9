"""Entries of the cache: built once among threads and processes, checksummed, and memory-mapped."""

import contextlib
import errno
import functools
import hashlib
import logging
import os
import resource
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from grainmix.storage import cache, fs

log = logging.getLogger("grainmix")

Bytes = NDArray[np.uint8]
Build = Callable[[], Iterable[Any]]
"""Gives an entry's content, as a series of bytes or contiguous arrays."""
Load = Callable[[Bytes], Any]

RECHECK_SECONDS = 1.0
"""How often an entry in use is marked as used, and checked for having been deleted or edited."""

_IDLE_SECONDS = 30.0
_CHECKSUM_BYTES = 8
_WRITE_BYTES = 1 << 20
_NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG}


def open_file_limit() -> int:
    """How many files may stay open: half of what the process may have, and 4,096 at most."""
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 4096 if allowed == resource.RLIM_INFINITY else min(4096, allowed // 2)


def map_file(path: str | Path) -> Bytes:
    """A read-only map, which holds one descriptor until the last view of it is dropped."""
    with open(path, "rb", buffering=0) as file:
        if not os.fstat(file.fileno()).st_size:
            return np.frombuffer(b"", np.uint8)
        return np.asarray(np.memmap(file, mode="r"))


class Entry:
    """One file of the cache, and the value that was loaded from its map."""

    def __init__(self, key: object) -> None:
        self._name = hashlib.sha256(repr(key).encode()).hexdigest()[:32]
        self._lock = threading.Lock()
        self._stamp: tuple[int, ...] | None = None
        self.used_at = 0.0
        self._builds = 0
        self.value: Any = None

    def get(self, build: Build, load: Load) -> Any:
        """`load` of the entry's bytes. An entry that is missing or damaged is built first."""
        value = self.value
        if value is not None and time.monotonic() - self.used_at < RECHECK_SECONDS:
            return value
        with self._lock:
            path = cache.cache_folder() / "entries" / self._name[:2] / self._name
            value = self.value
            if value is None or self._stamp is None or _touch(path) != self._stamp:
                data = self._map(path)
                if data is None:
                    data = self._build(path, build)
                value = self.value = load(data[:-_CHECKSUM_BYTES])
                self.used_at = time.monotonic()
                _MAPPED.add(self, len(data))
            else:
                self.used_at = time.monotonic()
                _MAPPED.refresh(self)
            return value

    def _map(self, path: Path) -> Bytes | None:
        """None unless the entry is there and matches its checksum."""
        self._stamp = _touch(path)
        with contextlib.suppress(FileNotFoundError):
            if self._stamp and _is_sound(path, self._stamp):
                return map_file(path)
        return None

    def _build(self, path: Path, build: Build) -> Bytes:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with fs.locked(path) as lock:
                if (data := self._map(path)) is None:
                    if self._stamp:
                        log.warning("%s in the cache is damaged, and is built again.", path)
                    with fs.atomic(path, durable=False) as draft:
                        _write(draft, build())
                        data, self._stamp = map_file(draft), _touch(draft)
                    self._builds += 1
                    if self._builds == 3:
                        _warn_of_small_cache()
                lock.unlink(missing_ok=True)  # later callers find the entry, and need no lock
                return data
        except OSError as error:
            in_cache = str(error.filename).startswith(str(path.parents[2]))
            if in_cache and error.errno == errno.ENOENT:
                raise OSError("the cache was deleted while it was written") from error
            if error.errno in _NO_ROOM or (in_cache and error.errno != errno.EMFILE):
                raise cache.cannot_write(path.parents[2], error) from error
            raise


def _write(draft: Path, parts: Iterable[Any]) -> None:
    with draft.open("wb") as file:
        for piece in _with_checksum(parts):
            cache.reserve(draft.parents[1], file, sum(map(len, piece)))
            file.writelines(piece)
            file.flush()


def _with_checksum(parts: Iterable[Any]) -> Iterator[list[Any]]:
    """`parts` and then their checksum, in lists of about 1 MB or more."""
    checksum, size = xxhash.xxh3_64(), 0
    piece: list[Any] = []
    for part in parts:
        if size >= _WRITE_BYTES:
            yield piece
            piece, size = [], 0
        piece.append(part.view(np.uint8) if isinstance(part, np.ndarray) else part)
        checksum.update(piece[-1])
        size += len(piece[-1])
    yield [*piece, checksum.digest()]


def _touch(path: Path) -> tuple[int, ...] | None:
    """Marks the file as used now, and gives what changes when the file is written or replaced."""
    try:
        stat = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    with contextlib.suppress(OSError):  # another user's entry
        os.utime(path, ns=(time.time_ns(), stat.st_mtime_ns))
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


@functools.lru_cache(maxsize=1 << 14)
def _is_sound(path: Path, stamp: tuple[int, ...]) -> bool:
    data = map_file(path)
    return xxhash.xxh3_64_digest(data[:-_CHECKSUM_BYTES].data) == data[-_CHECKSUM_BYTES:].tobytes()


@functools.cache
def _warn_of_small_cache() -> None:
    log.warning(
        "grainmix: the same data was fetched or decoded three times, because the cache, of %.3g "
        'GB, could not keep it. If reading is slow, set "shuffle": "blocks" or raise '
        "GRAINMIX_CACHE_LIMIT.",
        cache.cache_limit() / 1e9,
    )


class _Mapped:
    """Bounds this process's maps. Each holds a descriptor, and a deleted entry's disk space."""

    def __init__(self) -> None:
        self._sizes: OrderedDict[weakref.ref[Entry], int] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def add(self, entry: Entry, size: int) -> None:
        most_bytes, most_maps = cache.cache_limit(), open_file_limit() // 2
        with self._lock:
            self._bytes += size - self._sizes.pop(weakref.ref(entry), 0)
            while self._sizes:
                oldest = next(iter(self._sizes))()
                is_full = self._bytes > most_bytes or len(self._sizes) >= most_maps
                if oldest and not is_full and time.monotonic() - oldest.used_at < _IDLE_SECONDS:
                    break
                self._bytes -= self._sizes.popitem(last=False)[1]
                if oldest:
                    oldest.value = None
            self._sizes[weakref.ref(entry)] = size

    def refresh(self, entry: Entry) -> None:
        with self._lock, contextlib.suppress(KeyError):
            self._sizes.move_to_end(weakref.ref(entry))


_MAPPED = _Mapped()
