"""A data file, local or remote, and the file that is made from it once and kept in the cache."""

import errno
import hashlib
import os
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from etils import epath

from grainmix.errors import printable
from grainmix.storage.cache import atomic, cache_folder, cannot_write, locked
from grainmix.storage.faults import Unreadable
from grainmix.storage.listing import is_remote
from grainmix.storage.ranges import Range, read_ranges

T = TypeVar("T")

CHECK_SECONDS = 1.0
"""How often a file that is being read is checked for changes."""

_SAMPLE_BYTES = 1 << 16
_NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG}


class Damaged(Exception):
    """A file of the cache is not as it was written."""


def path_of(path: str) -> Any:
    """epath would take a local mount such as /s3/ for a bucket, so it gets only remote paths."""
    return epath.Path(path) if is_remote(path) else Path(path)


class DataFile:
    """One version of a file. It is only ever read, and holds at most one descriptor."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._descriptor: int | None = None
        self._checked = time.monotonic()
        if is_remote(path):
            import fsspec  # epath has no way to fetch a range without megabytes of read-ahead

            stat = epath.Path(path).stat()
            self.size, self._modified = int(stat.length), stat.mtime
            self._remote, self._key = fsspec.url_to_fs(path)
        else:
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
            local = os.fstat(self._descriptor)
            self.size, self._modified = local.st_size, local.st_mtime_ns
        sample = min(self.size, _SAMPLE_BYTES)
        self.head, tail = self.read([(0, sample), (self.size - sample, sample)])
        place = path if is_remote(path) else os.path.realpath(path)
        self._name = _hash(os.fsencode(place))
        self.version = _hash(b"%d %d " % (self.size, self._modified) + self.head + tail)

    def read(self, ranges: Sequence[Range], patient: bool = True) -> list[bytes]:
        """The bytes at each start and size."""
        if self._descriptor is not None:
            if time.monotonic() - self._checked >= CHECK_SECONDS:
                self._check_unchanged(self._descriptor)
            return read_ranges(self._descriptor, ranges, patient)
        fetch = self._remote.cat_file
        return [fetch(self._key, start=at, end=at + size) if size else b"" for at, size in ranges]

    def _check_unchanged(self, file: int | str) -> None:
        """Raises the kind of error after which a file is opened anew, and its records counted."""
        if self._descriptor is not None:
            now = os.stat(file)
            if (now.st_size, now.st_mtime_ns) != (self.size, self._modified):
                raise OSError("the file changed while it was open")
        self._checked = time.monotonic()

    def cached(self, kind: str, build: Callable[[Path], None], load: Callable[[Path], T]) -> T:
        """`load` of the cached file of this `kind`. If need be, one process first builds it."""
        path = cache_folder() / kind / self._name / self.version
        try:
            return load(path)
        except (FileNotFoundError, Damaged):
            pass
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with locked(path):
                try:
                    return load(path)
                except (FileNotFoundError, Damaged):
                    for stale in path.parent.glob("[!.]*"):
                        stale.unlink(missing_ok=True)
                with atomic(path) as draft:
                    build(draft)
                    self._check_unchanged(self.path)  # which is what `build` has read
                return load(path)
        except Damaged as error:
            cause = printable(error)
            raise Unreadable(f"is damaged ({cause}). Restore it from a sound copy.") from error
        except OSError as error:
            if error.errno in _NO_ROOM or str(error.filename).startswith(str(path.parents[1])):
                raise cannot_write(path.parent, error) from error
            raise


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]
