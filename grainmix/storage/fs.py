"""File access through fsspec: the same calls for a local path and for a URL such as s3://.

Every failure is an `OSError` with an error number, whichever client raised it.
"""

import hashlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from grainmix.storage import clients
from grainmix.storage.clients import Stat as Stat
from grainmix.storage.clients import call as call


def is_remote(path: str) -> bool:
    return "://" in path


def absolute(path: str) -> str:
    return path if is_remote(path) else os.path.abspath(path)


def resolved(path: str) -> str:
    """The same for all the names that links give a file."""
    return path if is_remote(path) else os.path.realpath(path)


def stat(path: str) -> Stat:
    if is_remote(path):
        return clients.stat(path)
    found = os.stat(path)  # fsspec rounds the time
    return Stat(found.st_size, found.st_mtime_ns)


def kind(path: str) -> str | None:
    """Gives "file", "directory", or None if the store says that there is nothing.

    fsspec's own `exists` takes any failure for a no.
    """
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
        for info in call("ls", folder)
        if info["size"] or not is_remote(folder) or not _is_marker(info["name"], folder)
    }


def _is_marker(name: str, folder: str) -> bool:
    return name.strip("/") == folder.partition("://")[2].strip("/")


def read_bytes(path: str, limit: int | None = None) -> bytes:
    """The whole file, or its first `limit` bytes. A store refuses a range of an empty object."""
    if not is_remote(path):
        with open(path, "rb") as file:  # fsspec seeks, which a pipe cannot
            return file.read(limit)
    if limit is None or (call("info", path)["size"] or 0) <= limit:
        return bytes(call("cat_file", path)[:limit])
    return read_range(path, 0, min(limit, stat(path).size))


def read_range(path: str, start: int, stop: int) -> bytes:
    """Bytes `start` to `stop` of a remote file, in one request."""
    return bytes(call("cat_file", path, start, stop))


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
        call("put_file", path, str(draft))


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
