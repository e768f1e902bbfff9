"""File access through fsspec: the same calls for a local path and for a URL such as s3://.

Every failure is an `OSError` with an error number, whichever client raised it.
"""

import errno
import hashlib
import logging
import os
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import fsspec
from filelock import FileLock

from grainmix import credentials
from grainmix.errors import printable
from grainmix.extras import Extra
from grainmix.storage import faults

log = logging.getLogger("grainmix")

_CLIENTS = {"gs": ("gcsfs", "gcs"), "gcs": ("gcsfs", "gcs"), "s3": ("s3fs", "s3")}
"""By scheme, the client's module and the extra that installs it."""
_VERSION_KEYS = ("crc32c", "ETag", "blob_id", "etag", "generation", "mtime", "created")
"""Tags of the content come first, so that uploading the same bytes again is no change."""


class Stat(NamedTuple):
    size: int
    version: int | str
    """Changes with the content: the time in nanoseconds, or the store's own tag."""


def is_remote(path: str) -> bool:
    return "://" in path


def absolute(path: str) -> str:
    return path if is_remote(path) else os.path.abspath(path)


def resolved(path: str) -> str:
    """The same for all the names that links give a file."""
    return path if is_remote(path) else os.path.realpath(path)


def call(method: str | Callable[..., Any], path: str, *args: Any, **options: Any) -> Any:
    """Calls a method of the path's fsspec file system. A remote call is retried with back-off."""

    def attempt(system: Any, key: str) -> Any:
        if callable(method):
            return method(system, key)
        return getattr(system, method)(key, *args, **options)

    if not is_remote(path):
        return attempt(fsspec.filesystem("file"), path)
    settings, delays = _settings(path.partition("://")[0]), iter(faults.RETRY_SECONDS)
    while True:
        try:
            return attempt(*fsspec.url_to_fs(credentials.revealed(path), **settings))
        except Exception as error:
            cause = " ".join(str(error).split()) or type(error).__name__
            if number := _lasting_errno(error):
                cause = os.strerror(number) if number == errno.ENOENT else cause
                raise OSError(number, cause) from error
            if (delay := next(delays, None)) is None:
                tries = len(faults.RETRY_SECONDS) + 1
                raise OSError(errno.ECANCELED, f"{cause}, in {tries} tries") from error
            message = "%s: a request failed (%s). Trying again in %g s."
            log.warning(message, printable(path), printable(cause), delay)
            time.sleep(delay)


def _settings(scheme: str) -> dict[str, Any]:
    """What we set for a scheme's client. A cached listing would hide new and edited files."""
    if scheme in _CLIENTS:
        Extra(*_CLIENTS[scheme], f"A {scheme}:// path").imported()
    if scheme not in ("s3", "s3a"):
        return {"use_listings_cache": False}
    chosen = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    return {"use_listings_cache": False, "config_kwargs": {"max_pool_connections": 64, **chosen}}


def _lasting_errno(error: Exception) -> int | None:
    """None for a transient error. gcsfs gives 403 as a bare `OSError`, and 400 as `ValueError`."""
    if isinstance(error, FileNotFoundError):
        return errno.ENOENT
    if isinstance(error, PermissionError) or str(error).startswith("Forbidden"):
        return errno.EACCES
    status = getattr(error, "status", None) or getattr(error, "code", None)
    if isinstance(status, int):
        return errno.EPERM if 400 <= status < 500 and status not in (401, 408, 429) else None
    refused = type(error) in (ValueError, ImportError, NotImplementedError)
    refused |= "Credentials" in type(error).__name__ or getattr(error, "errno", 0) == errno.EINVAL
    return errno.EPERM if refused else None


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
    return sorted(children(folder))


def children(folder: str) -> dict[str, bool]:
    """For each name in `folder`, whether it is a folder. A bucket's folder markers are left out."""
    return {
        os.path.basename(info["name"].rstrip("/")): info["type"] == "directory"
        for info in call("ls", folder, detail=True)
        if info["size"] or not is_remote(folder) or not _is_marker(info["name"], folder)
    }


def _is_marker(name: str, folder: str) -> bool:
    return name.strip("/") == folder.partition("://")[2].strip("/")


def read_bytes(path: str, limit: int | None = None) -> bytes:
    """The whole file, or its first `limit` bytes. A store refuses a range of an empty object."""
    if not is_remote(path):
        with open(path, "rb") as file:  # fsspec seeks, which a pipe cannot
            return file.read(limit)
    whole = limit is None or stat(path).size <= limit
    return bytes(call("cat_file", path, **({} if whole else {"start": 0, "end": limit})))


def read_range(path: str, start: int, stop: int) -> bytes:
    """Bytes `start` to `stop` of a remote file, in one request."""
    return bytes(call("cat_file", path, start=start, end=stop))


def write_bytes(path: str, data: bytes) -> None:
    """Replaces the file in one step, and makes its folder if need be."""
    if is_remote(path):
        call("pipe_file", path, data)
        return
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with atomic(target) as draft:
        draft.write_bytes(data)


def remove(path: str) -> None:
    with suppress(FileNotFoundError):
        call("rm_file", path)


@contextmanager
def replacing(path: str, beside: str | None = None) -> Iterator[Path]:
    """Yields a local file to write. If no error is raised, the file then replaces `path`.

    Args:
        beside: The path whose lock is held, if that is not `path`. The draft goes in its folder.
    """
    if not is_remote(path):
        with atomic(Path(path), beside=Path(beside or path)) as draft:
            yield draft
        return
    with tempfile.TemporaryDirectory(prefix="grainmix-") as folder:
        yield (draft := Path(folder, "draft"))
        call(lambda system, key: system.put_file(str(draft), key), path)


@contextmanager
def exclusive(path: str) -> Iterator[None]:
    """Makes the folder of `path`, and locks the path. Buckets have neither folders nor locks."""
    if is_remote(path):
        yield
        return
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with locked(Path(path)):
        yield


@contextmanager
def atomic(path: Path, durable: bool = True, beside: Path | None = None) -> Iterator[Path]:
    """`replacing`, on a disk. Only a `durable` file is sure to be whole after a power cut."""
    near = beside or path
    draft = near.with_name(f"{_hidden(near)}.{secrets.token_hex(4)}.tmp")
    try:
        yield draft
        if durable:
            with draft.open("rb") as file:
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def locked(path: Path) -> Iterator[Path]:
    """Lets one thread or process at a time make `path`, and clears the drafts of killed ones."""
    with FileLock(lock := path.with_name(f"{_hidden(path)}.lock")):
        for draft in path.parent.glob(f"{_hidden(path)}.*.tmp"):
            draft.unlink(missing_ok=True)
        yield lock


def _hidden(path: Path) -> str:
    """A name that shares nothing with that of `path`, so that no pattern for `path` matches it."""
    return "." + hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]
