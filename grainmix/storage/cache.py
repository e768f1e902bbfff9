"""The local cache of what is derived from data files. Each entry ends with its checksum."""

import errno
import functools
import hashlib
import logging
import os
import tempfile
import zlib
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from grainmix.errors import GrainmixError, printable
from grainmix.storage.fs import atomic, locked

T = TypeVar("T")
Bytes = NDArray[np.uint8]
log = logging.getLogger("grainmix")

_REMEDY = "Set GRAINMIX_CACHE to a folder that you can write and that has room."
_NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG}


def cache_folder() -> Path:
    """$GRAINMIX_CACHE, else grainmix/ in $XDG_CACHE_HOME or ~/.cache. It is made if need be."""
    chosen = os.environ.get("GRAINMIX_CACHE")
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "grainmix")
    folder = Path(os.path.abspath(os.path.expanduser(chosen or usual)))
    try:
        return _writable(folder)
    except OSError as error:
        if not chosen and (spare := _spare_for(folder)):
            return spare
        raise cannot_write(folder, error) from error


def cannot_write(path: Path, error: OSError) -> GrainmixError:
    cause = printable(error.strerror or error)
    return GrainmixError(f"cannot write the cache at {printable(path)} ({cause}). {_REMEDY}")


def _writable(folder: Path, mode: int = 0o777) -> Path:
    folder.mkdir(mode, parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK | os.X_OK):
        raise PermissionError("Permission denied")
    return folder


@functools.cache
def _spare_for(folder: Path) -> Path | None:
    """A private temporary folder, for containers with a read-only home."""
    try:
        spare = _writable(Path(tempfile.gettempdir(), f"grainmix-{os.getuid()}"), 0o700)
    except OSError:
        return None
    if spare.lstat().st_uid != os.getuid():
        return None
    log.warning("%s cannot be written, so the cache is in %s. %s", folder, spare, _REMEDY)
    return spare


def map_file(path: str | Path) -> Bytes:
    return np.asarray(np.memmap(path, mode="r")) if os.path.getsize(path) else np.zeros(0, np.uint8)


def entry(key: Hashable, build: Callable[[], Iterable[Any]], load: Callable[[Bytes], T]) -> T:
    """`load` of the bytes stored under `key`. One process builds an entry that is missing."""
    name = hashlib.sha256(repr(key).encode()).hexdigest()[:32]
    path = cache_folder() / "entries" / name[:2] / name
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with locked(path):
            data = map_file(path) if path.exists() else None
            if data is None or data[-4:].tobytes() != (zlib.crc32(data[:-4].data) ^ 1).to_bytes(4):
                with atomic(path) as draft, draft.open("wb") as file:
                    checksum = 0
                    for part in build():
                        file.write(part)
                        checksum = zlib.crc32(part, checksum)
                    file.write((checksum ^ 1).to_bytes(4))
                data = map_file(path)
    except OSError as error:
        if error.errno in _NO_ROOM or str(error.filename).startswith(str(path.parents[1])):
            raise cannot_write(path.parent, error) from error
        raise
    return load(data[:-4])
