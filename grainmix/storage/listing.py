"""Listing the files that a pattern matches, on a disk or in a bucket."""

import contextlib
import fnmatch
import functools
import glob
import os
import re
import unicodedata
from collections.abc import Iterator

from grainmix import credentials
from grainmix.errors import GrainmixError, printable
from grainmix.storage import fs
from grainmix.storage.fs import is_remote as is_remote

_WILDCARD = re.compile(r"[*?\[]")
_NETWORK_MOUNT = re.compile(
    r"^\d+ \d+ (\d+):(\d+) .* - (?:nfs|fuse|lustre|cifs|smb|ceph|gpfs|beegfs|wekafs|panfs|afs)",
    re.MULTILINE,
)


def is_on_network(path: str) -> bool:
    """Whether a file is remote or on a mount such as NFS or gcsfuse, where a read may hang."""
    return is_remote(path) or _is_network_device(os.stat(path).st_dev)


@functools.cache
def _is_network_device(device: int) -> bool:
    """Reads the mounts again for each device, since autofs mounts a share when it is first used."""
    return device in _network_devices()


def _network_devices() -> frozenset[int]:
    mounts = ""
    with contextlib.suppress(OSError), open("/proc/self/mountinfo", errors="replace") as file:
        mounts = file.read()
    return frozenset(os.makedev(int(a), int(b)) for a, b in _NETWORK_MOUNT.findall(mounts))


def matches(root: str, pattern: str) -> dict[str, bool]:
    """Each path that `pattern` matches from `root`, and whether it is a folder.

    Both Unicode forms of the pattern are tried, as macOS and editors spell accents differently.
    """
    list_paths = _match_remote if is_remote(root or pattern) else _match_local
    for spelling in dict.fromkeys(
        [pattern, unicodedata.normalize("NFC", pattern), unicodedata.normalize("NFD", pattern)]
    ):
        path = os.path.join(root, spelling)
        try:
            if found := list_paths(path):
                return found
        except OSError as error:
            raise GrainmixError(
                f"cannot list {printable(path)} ({printable(error)}). "
                "Check the path and your access."
            ) from error
    return {}


def _match_local(path: str) -> dict[str, bool]:
    """What exists is taken literally, so that brackets in a folder's name are no wildcard."""
    existing = path
    while existing and not os.path.lexists(existing):
        existing = os.path.dirname(existing)
    pattern = glob.escape(existing) + path[len(existing) :]
    found = map(_tidied, glob.glob(pattern, recursive=True))
    return {match: os.path.isdir(match) for match in found}


def _tidied(path: str) -> str:
    """Like `normpath`, which is wrong about a ".." that follows a link."""
    head, up, tail = path.rpartition("/../")
    return os.path.normpath(f"{os.path.realpath(head + up)}/{tail}" if up else path)


def _match_remote(path: str) -> dict[str, bool]:
    """Follows the rules of `glob`. fsspec's glob matches hidden names, and skips what fails."""
    if credentials.is_signed(path):  # the signature covers each character
        return {path: False} if fs.exists(path) else {}
    scheme, _, key = path.partition("://")
    first, *parts = os.path.normpath(key).split("/")
    return dict(_walk(f"{scheme}://{first}", parts))


def _walk(folder: str, parts: list[str]) -> Iterator[tuple[str, bool]]:
    """Each path under `folder` that `parts` match, and whether it is a folder."""
    while parts and not _WILDCARD.search(parts[0]):
        folder, parts = f"{folder}/{parts[0]}", parts[1:]
    if not parts:
        if kind := fs.kind(folder):
            yield folder, kind == "directory"
        return
    part, *rest = parts
    if part == "**" and rest:
        yield from _walk(folder, rest)
    children = _children(folder)
    if parts == ["**"] and children:
        yield folder, True
    for name in [part] if part in children else fnmatch.filter(children, part):
        if name.startswith(".") and not part.startswith("."):
            continue
        if not rest:
            yield f"{folder}/{name}", children[name]
        if children[name] and (rest or part == "**"):
            yield from _walk(f"{folder}/{name}", parts if part == "**" else rest)


def _children(folder: str) -> dict[str, bool]:
    try:
        return fs.children(folder)
    except FileNotFoundError:
        return {}
