"""From a source's patterns to its files."""

import contextlib
import functools
import glob
import os
import re
import unicodedata
from collections.abc import Sequence

from etils import epath

from grainmix.errors import GrainmixError, listing, printable, quote
from grainmix.recipe.text import expand
from grainmix.sources.shard import format_of

_WILDCARD = re.compile(r"[*?\[]")
_NETWORK_MOUNT = re.compile(
    r"^\d+ \d+ (\d+):(\d+) .* - (?:nfs|fuse|lustre|cifs|smb|ceph|gpfs|beegfs|wekafs)", re.MULTILINE
)


def is_remote(path: str) -> bool:
    return "://" in path


def is_on_network(path: str) -> bool:
    """Whether a file is remote or on a mount such as NFS or gcsfuse, where a read may hang."""
    if is_remote(path):
        return True
    devices = _network_devices()
    return bool(devices) and os.stat(path).st_dev in devices


@functools.cache
def _network_devices() -> frozenset[int]:
    mounts = ""
    with contextlib.suppress(OSError), open("/proc/self/mountinfo", errors="replace") as file:
        mounts = file.read()
    return frozenset(os.makedev(int(a), int(b)) for a, b in _NETWORK_MOUNT.findall(mounts))


def find_files(patterns: Sequence[str], folder: str | None) -> list[str]:
    """The files that `patterns` match, sorted, each once.

    A relative pattern is tried from `folder`, then from the working directory.
    """
    files: set[str] = set()
    for typed in patterns:
        pattern = expand(typed)
        roots = [""] if os.path.isabs(pattern) or is_remote(pattern) else [folder, os.getcwd()]
        tried = {root: _match(root, pattern) for root in dict.fromkeys(roots) if root is not None}
        found = [matches for matches in tried.values() if matches]
        places = " and ".join(map(printable, tried))
        if not found:
            hint = ' If these strings are the records, give them as "data".' * (len(patterns) > 3)
            if any(os.path.isdir(os.path.join(root, pattern)) for root in tried):
                hint = (
                    " It is a folder, so only .array_record, .jsonl and .parquet files count. "
                    'For those in its subfolders, add "/*".'
                )
            raise GrainmixError(
                f"{quote(typed)} matches no file{places and ' in ' + places}. "
                f"Correct the path.{hint}"
            )
        if len(found) > 1 and len({frozenset(map(os.path.realpath, f)) for f in found}) > 1:
            raise GrainmixError(
                f"{quote(typed)} matches different files in {places}. Make the path absolute, "
                "or run from another directory."
            )
        files.update(found[0])
    return sorted(files)


def _match(root: str, pattern: str) -> list[str]:
    """A folder stands for the data files in it. macOS spells accents otherwise than editors do."""
    match = _match_remote if is_remote(root or pattern) else _match_local
    for spelling in dict.fromkeys(
        [pattern, unicodedata.normalize("NFC", pattern), unicodedata.normalize("NFD", pattern)]
    ):
        path = os.path.join(root, spelling)
        try:
            if found := match(path):
                return found
        except Exception as error:  # each client of remote storage has its own kinds
            raise GrainmixError(
                f"cannot list {printable(path)} ({printable(error) or type(error).__name__}). "
                "Check the path and your access."
            ) from error
    return []


def _match_local(path: str) -> list[str]:
    """What exists is taken literally, so that brackets in a folder's name are no wildcard."""
    existing = path
    while existing and not os.path.lexists(existing):
        existing = os.path.dirname(existing)
    pattern = glob.escape(existing) + path[len(existing) :]
    matches = [_tidied(match) for match in glob.glob(pattern, recursive=True)]
    if files := [match for match in matches if not os.path.isdir(match)]:
        return files
    return _data_files([os.path.join(m, name) for m in matches for name in os.listdir(m)])


def _tidied(path: str) -> str:
    """Like `normpath`, which is wrong about a ".." that follows a link."""
    head, up, tail = path.rpartition("/../")
    return os.path.normpath(f"{os.path.realpath(head + up)}/{tail}" if up else path)


def _match_remote(path: str) -> list[str]:
    scheme, _, key = path.partition("://")
    path = f"{scheme}://{os.path.normpath(key)}"
    if wildcard := _WILDCARD.search(path):
        cut = path.rindex("/", 0, wildcard.start())
        return [str(match) for match in epath.Path(path[:cut]).glob(path[cut + 1 :])]
    if epath.Path(path).is_dir():
        return _data_files([str(match) for match in epath.Path(path).iterdir()])
    return [path] if epath.Path(path).exists() else []


def _data_files(paths: Sequence[str]) -> list[str]:
    """Leaves out what tools put beside data: notes, markers and metadata in .json files."""
    names = {path: os.path.basename(path) for path in paths}
    return [
        path
        for path, name in names.items()
        if format_of(name) and not name.endswith(".json") and not name.startswith((".", "_"))
    ]


def format_of_all(paths: Sequence[str]) -> str:
    """The one format of a source's files. A name that does not tell means ArrayRecord."""
    examples = {format_of(path) or "array_record": path for path in paths}
    if len(examples) > 1:
        raise GrainmixError(
            f"its files are of several formats ({listing(examples.values())}). Narrow the "
            'pattern, make a source of each format, or set "format".'
        )
    return next(iter(examples))


def relative_names(paths: Sequence[str]) -> tuple[str, ...]:
    """`paths` without the folder that they share."""
    shared = os.path.commonprefix(list(paths)).rfind("/") + 1  # noqa: RUF071
    return tuple(path[shared:] for path in paths)


def find_saved(paths: Sequence[str], saved: Sequence[str]) -> list[str] | None:
    """The files among `paths` that go by the `saved` names, in their order, if all are there."""
    return next(iter(fitting_saved(paths, saved)), None)


def fitting_saved(paths: Sequence[str], saved: Sequence[str]) -> list[list[str]]:
    """The same for each folder that has files of all those names."""
    present = set(paths)
    roots = [path[: -len(saved[0])] for path in paths if path.endswith("/" + saved[0])]
    fitting = [root for root in roots if all(root + name in present for name in saved)]
    return [[root + name for name in saved] for root in fitting]
