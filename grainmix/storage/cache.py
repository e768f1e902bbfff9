"""The cache folder, and the limit on its size.

Processes share the folder. A ledger holds the bytes in use, so the folder is listed only when the
limit is reached. The entries that were used longest ago are then deleted.
"""

import contextlib
import functools
import logging
import math
import os
import re
import shutil
import tempfile
import time
from pathlib import Path
from typing import IO

import platformdirs
from filelock import FileLock

from grainmix.errors import GrainmixError, printable, quote
from grainmix.storage.listing import is_on_network
from grainmix.storage.threads import ModuleLock

log = logging.getLogger("grainmix")

DEFAULT_LIMIT = 100 * 10**9

REMEDY = "Set GRAINMIX_CACHE to a folder on a local disk that has room."
_SIZE = re.compile(r"\s*(\d{1,18}(?:\.\d+)?)\s*(?:([KMGT])(i?))?B?\s*", re.IGNORECASE)
_ABANDONED_SECONDS = 600
TRIES = 3
"""How often a step is tried that fails if the cache is deleted meanwhile."""
_ONE_AT_THE_LEDGER = ModuleLock()
"""Threads wait here, since many that poll the ledger's file lock starve the one that holds it."""


class NoCache(GrainmixError, OSError):
    """The cache cannot be written. That stops `pack`, which writes there, and nothing else."""


def cache_folder() -> Path:
    """$GRAINMIX_CACHE, else grainmix/ in the user's cache folder, else a temporary folder.

    It is made if need be. Only a folder that the user chose and made may be open to others.
    """
    chosen = os.environ.get("GRAINMIX_CACHE")
    usual = chosen or platformdirs.user_cache_dir("grainmix")
    folder = Path(os.path.abspath(os.path.expanduser(usual)))
    try:
        return _made(folder, is_private=not chosen)
    except OSError as error:
        if not (spare := _spare_folder()):
            raise cannot_write(folder, error) from error
        warn_once(f"{printable(folder)} cannot be written, so the cache is in {spare}. {REMEDY}")
        return spare


def entries_folder() -> Path:
    """Where entries are kept. A home folder on a network mount gives way to a local disk."""
    folder = cache_folder()
    if not os.environ.get("GRAINMIX_CACHE") and is_on_network(str(folder)):
        spare = _spare_folder()
        folder = spare if spare and not is_on_network(str(spare)) else folder
    return folder / "entries"


def _spare_folder() -> Path | None:
    """A private folder among the temporary files, unless another user has taken its name."""
    with contextlib.suppress(OSError):
        spare = Path(tempfile.gettempdir(), f"grainmix-{os.getuid()}")
        with contextlib.suppress(FileExistsError):
            spare.mkdir(0o700)
        if spare.lstat().st_uid == os.getuid():
            return _made(spare, is_private=True)
    return None


def _made(folder: Path, is_private: bool) -> Path:
    for _ in range(TRIES):
        with contextlib.suppress(FileExistsError):
            folder.mkdir(0o700, parents=True)
        with contextlib.suppress(FileNotFoundError):  # it may be deleted at any moment
            if folder.stat().st_mode & 0o077 and is_private:
                folder.chmod(0o700)
            if folder.is_dir() and os.access(folder, os.W_OK | os.X_OK):
                return folder
    raise PermissionError("Permission denied")


@functools.cache
def warn_once(message: str) -> None:
    log.warning("%s", message)


def cannot_write(path: Path, error: OSError) -> GrainmixError:
    cause = printable(error.strerror or error)
    return NoCache(f"cannot write the cache at {printable(path)} ({cause}). {REMEDY}")


def cache_limit(folder: Path) -> int:
    """$GRAINMIX_CACHE_LIMIT in bytes, else a quarter of the folder's disk and at most 100 GB."""
    if not (text := os.environ.get("GRAINMIX_CACHE_LIMIT")):
        return min(DEFAULT_LIMIT, shutil.disk_usage(folder).total // 4 or DEFAULT_LIMIT)
    if not (size := _SIZE.fullmatch(text)):  # pydantic.ByteSize takes "1,5GB" for one byte
        raise GrainmixError(f"GRAINMIX_CACHE_LIMIT is {quote(text)}. Give a size, such as 50GB.")
    power = " KMGT".index((size[2] or " ").upper())
    return int(float(size[1]) * (1024 if size[3] else 1000) ** power)


def reserve(entries: Path, draft: IO[bytes], more: int) -> None:
    """Lengthens `draft`, a new entry in the folder `entries`, after making room for that.

    The cache leaves a tenth of the space that it could take, since checkpoints may share its disk.
    """
    limit, disk = cache_limit(entries), shutil.disk_usage(entries)
    with (
        _ONE_AT_THE_LEDGER,
        FileLock(entries / "ledger.lock").acquire(poll_interval=0.001),
        open(os.open(entries / "ledger", os.O_RDWR | os.O_CREAT, 0o666), "r+b") as ledger,
    ):
        counted = ledger.read(20).strip()
        used = int(counted) if counted.isdigit() else _evict(entries, limit)
        if disk.total:  # some mounts give no figures
            limit = min(limit, (used + disk.free) * 9 // 10)
        if used + more > limit:
            used = _evict(entries, limit * 9 // 10 - more)
        os.pwrite(ledger.fileno(), b"%20d" % (used + more), 0)
        draft.truncate(os.fstat(draft.fileno()).st_size + more)


def free_half(entries: Path) -> bool:
    """Deletes the older half of the entries, for a full disk or quota. False if there are none."""
    used = _evict(entries, math.inf)
    left = _evict(entries, used // 2)
    (entries / "ledger").unlink(missing_ok=True)  # writing it could fail; it is counted again
    return left < used


def _evict(entries: Path, target: float) -> int:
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
