"""The cache folder, and the limit on its size.

Processes share the folder. A ledger holds the bytes in use, so the folder is listed only when the
limit is reached. The entries that were used longest ago are then deleted.
"""

import contextlib
import functools
import logging
import os
import re
import shutil
import tempfile
import time
from pathlib import Path
from typing import IO

from filelock import FileLock

from grainmix.errors import GrainmixError, printable, quote

log = logging.getLogger("grainmix")

DEFAULT_LIMIT = 100 * 10**9

_REMEDY = "Set GRAINMIX_CACHE to a folder that you can write and that has room."
_SIZE = re.compile(r"\s*(\d{1,18}(?:\.\d+)?)\s*(?:([KMGT])(i?))?B?\s*", re.IGNORECASE)
_ABANDONED_SECONDS = 600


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


def cache_limit() -> int:
    """$GRAINMIX_CACHE_LIMIT in bytes, else a quarter of the cache's disk and at most 100 GB."""
    if not (text := os.environ.get("GRAINMIX_CACHE_LIMIT")):
        return min(DEFAULT_LIMIT, shutil.disk_usage(cache_folder()).total // 4 or DEFAULT_LIMIT)
    if not (size := _SIZE.fullmatch(text)):
        raise GrainmixError(f"GRAINMIX_CACHE_LIMIT is {quote(text)}. Give a size, such as 50GB.")
    power = " KMGT".index((size[2] or " ").upper())
    return int(float(size[1]) * (1024 if size[3] else 1000) ** power)


def reserve(entries: Path, draft: IO[bytes], more: int) -> None:
    """Lengthens `draft`, a new entry in the folder `entries`, after making room for that."""
    limit = cache_limit()
    with FileLock(entries / "ledger.lock").acquire(poll_interval=0.001):
        ledger = os.open(entries / "ledger", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            counted = os.pread(ledger, 20, 0).strip()
            used = int(counted) if counted.isdigit() else limit
            if used + more > limit:
                used = _evict(entries, limit * 9 // 10 - more)
            os.pwrite(ledger, b"%20d" % (used + more), 0)
        finally:
            os.close(ledger)
        draft.truncate(os.fstat(draft.fileno()).st_size + more)


def _evict(entries: Path, target: int) -> int:
    """Deletes entries until `target` bytes are left or all are being written. Gives the bytes."""
    found = []
    for path in entries.glob("*/*"):
        with contextlib.suppress(FileNotFoundError):
            found.append((path.stat(), path))
    used = sum(stat.st_size for stat, _ in found)
    for stat, path in sorted(found, key=lambda item: item[0].st_atime_ns):
        if used <= target:
            break
        is_abandoned = path.suffix == ".tmp" and time.time() - stat.st_mtime > _ABANDONED_SECONDS
        if is_abandoned or not path.name.startswith("."):
            path.unlink(missing_ok=True)
            used -= stat.st_size
    return used
