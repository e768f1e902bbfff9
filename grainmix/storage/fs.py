"""File access through fsspec: the same calls for a local path and for a URL such as s3://.

Every failure is an `OSError` with an error number, whichever client raised it.
"""

import errno
import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import fsspec
from filelock import FileLock

_VERSION_KEYS = ("generation", "ETag", "blob_id", "etag", "mtime", "created")


class Stat(NamedTuple):
    size: int
    version: int | str
    """Changes whenever the file is written: the time in nanoseconds, or the store's own tag."""


def is_remote(path: str) -> bool:
    return "://" in path


def absolute(path: str) -> str:
    return path if is_remote(path) else os.path.abspath(path)


def call(method: str, path: str, *args: Any, **options: Any) -> Any:
    """Calls a method of the path's fsspec file system, whose listings are never cached."""
    if not is_remote(path):
        return getattr(fsspec.filesystem("file"), method)(path, *args, **options)
    try:
        system, key = fsspec.url_to_fs(path, use_listings_cache=False)
        return getattr(system, method)(key, *args, **options)
    except Exception as error:
        raise OSError(_errno_of(error), str(error) or type(error).__name__) from error


def _errno_of(error: Exception) -> int:
    """gcsfs reports status 403 as an `OSError` with no number, and 400 as a `ValueError`."""
    status = getattr(error, "status", None) or getattr(error, "code", None)
    if isinstance(error, FileNotFoundError):
        return errno.ENOENT
    if isinstance(error, PermissionError) or str(error).startswith("Forbidden"):
        return errno.EACCES
    refused = isinstance(status, int) and 400 <= status < 500 and status not in (401, 408, 429)
    return errno.EPERM if refused or type(error) in (ValueError, ImportError) else errno.EIO


def stat(path: str) -> Stat:
    if not is_remote(path):
        found = os.stat(path)  # fsspec rounds the time
        return Stat(found.st_size, found.st_mtime_ns)
    info = call("info", path)
    return Stat(int(info["size"]), next((str(info[k]) for k in _VERSION_KEYS if k in info), ""))


def kind(path: str) -> str | None:
    """Gives "file", "directory" or None. fsspec's own `exists` takes any failure for a no."""
    try:
        return str(call("info", path)["type"])
    except (FileNotFoundError, NotADirectoryError):
        return None


def exists(path: str) -> bool:
    return kind(path) is not None


def is_folder(path: str) -> bool:
    return kind(path) == "directory"


def names(folder: str) -> list[str]:
    """The names of the files and folders in `folder`, sorted."""
    return sorted(os.path.basename(name.rstrip("/")) for name in call("ls", folder, detail=False))


def read_bytes(path: str, limit: int | None = None) -> bytes:
    return bytes(call("cat_file", path, start=0 if limit else None, end=limit))


def write_bytes(path: str, data: bytes) -> None:
    """Replaces the file in one step, so that no reader sees a part of it."""
    if is_remote(path):
        call("pipe_file", path, data)
        return
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with atomic(target) as draft:
        draft.write_bytes(data)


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
    """Lets one thread or process at a time make `path`, and clears the drafts of killed ones."""
    with FileLock(path.with_name(f"{_hidden(path)}.lock")):
        for draft in path.parent.glob(f"{_hidden(path)}.*.tmp"):
            draft.unlink(missing_ok=True)
        yield


def _hidden(path: Path) -> str:
    """A name that shares nothing with that of `path`, so that no pattern for `path` matches it."""
    return "." + hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]
