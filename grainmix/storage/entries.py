"""Entries of the cache: built once among threads and processes, checksummed, and memory-mapped."""

import contextlib
import errno
import hashlib
import itertools
import logging
import os
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cachetools
import numpy as np
import psutil
import xxhash

from grainmix.errors import GrainmixError, printable
from grainmix.storage import cache, fs
from grainmix.storage.listing import is_on_network
from grainmix.storage.maps import Bytes, map_file

log = logging.getLogger("grainmix")

Build = Callable[[], Iterable[Any]]
"""Gives an entry's content, as a series of bytes or contiguous arrays."""
Load = Callable[[Bytes], Any]
_Mark = tuple[int, int, int]

RECHECK_SECONDS = 1.0
"""How often an entry in use is marked as used, and checked for having been deleted or edited."""

MOST_MAPS = 16_384
_IDLE_SECONDS = 30.0
_CHECKSUM_BYTES = 8
_WRITE_BYTES = 1 << 20
_MOST_IN_MEMORY = 8 << 30
_FULL = (errno.ENOSPC, errno.EDQUOT)
_DELETED = (errno.ENOENT, errno.ESTALE, errno.EEXIST)  # the last comes from a race in mkdir


class _Held(NamedTuple):
    """An entry's bytes in this process."""

    data: Bytes
    share: float
    """How much it takes of what the process may hold, which is 1."""
    path: Path | None = None
    stamp: _Mark | None = None
    """The file that is mapped, as it was then. A copy in memory has none."""


class _BuildFailed(Exception):
    """Carries an `OSError` of the data past the handling of the cache's own."""


class Entry:
    """One file of the cache, and the value that was loaded from it."""

    def __init__(self, key: object) -> None:
        self._name = hashlib.sha256(repr(key).encode()).hexdigest()[:32]
        self._lock = threading.Lock()
        self._mapped: tuple[Path | None, _Mark | None] = (None, None)
        self.used_at = 0.0
        self._builds = 0
        self.value: Any = None

    def get(self, build: Build, load: Load) -> Any:
        """`load` of the entry's bytes. An entry that is missing or damaged is built first.

        If the cache fails, `build` is called again and its bytes are kept in memory.
        """
        value = self.value
        if value is not None and time.monotonic() - self.used_at < RECHECK_SECONDS:
            return value
        with self._lock:
            value, (path, stamp) = self.value, self._mapped
            if value is None or (path and _touch(path) != stamp):
                held = self._fetch(build)
                value = self.value = load(held.data[:-_CHECKSUM_BYTES])
                self._mapped, self.used_at = (held.path, held.stamp), time.monotonic()
                _IN_USE.add(self, held.share)
            else:
                self.used_at = time.monotonic()
                _IN_USE.refresh(self)
            return value

    def _fetch(self, build: Build) -> _Held:
        """Makes room on a full disk, and begins again if the cache is deleted meanwhile."""
        deletions = 0
        while True:
            folder = None
            try:
                folder = cache.entries_folder()
                path = folder / self._name[:2] / self._name
                return _open(path) or self._store(path, build)
            except _BuildFailed as failure:
                fault = failure.args[0]
                break
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE):
                    raise
                deletions += (is_deleted := error.errno in _DELETED)
                if is_deleted and deletions < cache.TRIES:
                    continue
                if folder and error.errno in _FULL and _has_made_room(folder):
                    continue
                cause = printable(error.strerror or error.__cause__ or error)
            cache.warn_once(f"the cache cannot be written ({cause}), which is slow. {cache.REMEDY}")
            return _in_memory(itertools.chain.from_iterable(_with_checksum(self._built(build))))
        raise fault

    def _store(self, path: Path, build: Build) -> _Held:
        path.parent.parent.mkdir(exist_ok=True)  # not its parent, which must be private
        path.parent.mkdir(exist_ok=True)
        with fs.locked(path) as lock:
            if (held := _open(path)) is None:
                if path.exists():
                    log.warning("%s in the cache is damaged, and is built again.", path)
                with fs.atomic(path, durable=False) as draft:
                    _write(draft, _apart(self._built(build)))
                    held = _read(draft, _touch(draft))
            lock.unlink(missing_ok=True)  # later callers find the entry, and need no lock
            return held._replace(path=held.path and path)

    def _built(self, build: Build) -> Iterator[Any]:
        yield from build()
        self._builds += 1
        if self._builds == 3:
            cache.warn_once(
                "the same data was fetched or decoded three times, because the cache could not "
                'keep it. To read faster, set "shuffle": "blocks" or raise GRAINMIX_CACHE_LIMIT.'
            )


def _apart(parts: Iterable[Any]) -> Iterator[Any]:
    try:
        yield from parts
    except OSError as error:
        raise _BuildFailed(error) from None


def _has_made_room(folder: Path) -> bool:
    _IN_USE.trim(0)  # a deleted entry keeps its space while it is mapped
    with contextlib.suppress(OSError):
        return cache.free_half(folder)
    return False


def _open(path: Path) -> _Held | None:
    """None unless the entry is there and matches its checksum."""
    with contextlib.suppress(FileNotFoundError):
        if (stamp := _touch(path)) and _is_sound(path, stamp, (held := _read(path, stamp)).data):
            return held
    return None


def _read(path: Path, stamp: _Mark | None) -> _Held:
    """A map, but a copy on a network mount, where a failed read of a map would kill the process."""
    if is_on_network(str(path)):
        cache.warn_once(f"the cache is on a network mount, which is slow. {cache.REMEDY}")
        with path.open("rb") as file:
            return _in_memory(iter(lambda: file.read(16 * _WRITE_BYTES), b""))
    data, limit = map_file(path), cache.cache_limit(path.parent)
    return _Held(data, max(len(data) / max(limit, 1), 1 / MOST_MAPS), path, stamp)


def _in_memory(parts: Iterable[Any]) -> _Held:
    data, memory = bytearray(), psutil.virtual_memory()
    for part in parts:
        data += memoryview(part)
        if len(data) > memory.available // 2:
            raise GrainmixError(
                f"over {len(data) / 1e9:.3g} GB of unpacked data fit neither in a local cache nor "
                f"in memory. {cache.REMEDY}"
            )
    share = len(data) / min(memory.total // 16, _MOST_IN_MEMORY)
    return _Held(np.frombuffer(memoryview(data).toreadonly(), np.uint8), share)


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


def _touch(path: Path) -> _Mark | None:
    """Marks the file as used now, and gives what changes when the file is written or replaced."""
    stamp = None
    with contextlib.suppress(OSError):  # it is gone, or another user's
        stat = path.stat()
        stamp = stat.st_ino, stat.st_size, stat.st_mtime_ns
        os.utime(path, ns=(time.time_ns(), stat.st_mtime_ns))
    return stamp


@cachetools.cached(cachetools.LRUCache(1 << 14), lambda *args: args[:2], threading.Lock())
def _is_sound(path: Path, stamp: _Mark, data: Bytes) -> bool:
    return xxhash.xxh3_64_digest(data[:-_CHECKSUM_BYTES].data) == data[-_CHECKSUM_BYTES:].tobytes()


class _InUse:
    """Bounds what this process holds: maps, with the disk space of deleted entries, and copies."""

    def __init__(self) -> None:
        self._shares: OrderedDict[weakref.ref[Entry], float] = OrderedDict()
        self._total = 0.0
        self._lock = threading.RLock()

    def add(self, entry: Entry, share: float) -> None:
        with self._lock:
            self._total -= self._shares.pop(weakref.ref(entry), 0)
            self.trim(1 - share)
            self._shares[weakref.ref(entry)] = share
            self._total += share

    def trim(self, most: float) -> None:
        """Lets go of idle entries, and of those used longest ago until `most` is left."""
        with self._lock:
            while self._shares:
                oldest = next(iter(self._shares))()
                is_idle = not oldest or time.monotonic() - oldest.used_at > _IDLE_SECONDS
                if self._total < most and not is_idle:
                    break
                self._total -= self._shares.popitem(last=False)[1]
                if oldest:
                    oldest.value = None

    def refresh(self, entry: Entry) -> None:
        with self._lock, contextlib.suppress(KeyError):
            self._shares.move_to_end(weakref.ref(entry))


_IN_USE = _InUse()
