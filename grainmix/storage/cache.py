"""The cache folder, and how to write files so that a half-written one is never taken as whole."""

import functools
import hashlib
import logging
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from grainmix.errors import GrainmixError, printable

log = logging.getLogger("grainmix")

_REMEDY = "Set GRAINMIX_CACHE to a folder that you can write and that has room."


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


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Gives a hidden path to write. If all goes well, that file then becomes `path`."""
    draft = path.with_name(f"{_hidden(path)}.{secrets.token_hex(4)}.tmp")
    try:
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Lets one thread or process at a time make `path`, and clears what killed ones left."""
    with FileLock(path.with_name(f"{_hidden(path)}.lock")):
        for draft in path.parent.glob(f"{_hidden(path)}.*.tmp"):
            draft.unlink(missing_ok=True)
        yield


def _hidden(path: Path) -> str:
    """Shares no part of `path`'s name, so that no pattern meant for that matches."""
    return "." + hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]
