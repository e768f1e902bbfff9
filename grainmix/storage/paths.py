"""From a path as it was typed to the files that it means."""

import os
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from grainmix import credentials
from grainmix.errors import GrainmixError, printable, quote
from grainmix.storage import fs

_NOT_IN_PATHS = re.compile(r"[\0\ud800-\udc7f\udd00-\udfff]")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)\})")


class Search(NamedTuple):
    """Where a path was looked for, and what was found."""

    tried: list[str]
    """The folders, or [""] for an absolute path or a URL."""
    root: str
    """The folder in which the files were found, or else the first that was tried."""
    files: list[str]


def expand(path: str | os.PathLike[str], is_renewal: bool = False) -> str:
    """`path` with `~` and variables filled in, and a URL's secrets set aside by `hold`."""

    def lookup(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if name not in os.environ:
            raise GrainmixError(
                f"{printable(path)} uses ${name}, which is not set. Set it, or write the path out."
            )
        return os.environ[name]

    if odd := _NOT_IN_PATHS.search(text := os.fspath(path)):
        raise GrainmixError(f"{printable(text)} holds the character {quote(odd[0])}. Remove it.")
    return credentials.hold(os.path.expanduser(_VARIABLE.sub(lookup, text)), is_renewal)


def search(typed: str, folder: str | None, find: Callable[[str, str], Sequence[str]]) -> Search:
    """Looks for a relative path in `folder`, which is the mixture's, and in the working directory.

    A path that means different files in the two is refused.

    Args:
        find: Takes a folder and the expanded path, and gives the files that it means there.
    """
    path = expand(typed)
    roots = [""] if os.path.isabs(path) or fs.is_remote(path) else [folder, os.getcwd()]
    tried = [root for root in dict.fromkeys(roots) if root is not None]
    found = [Search(tried, root, list(files)) for root in tried if (files := find(root, path))]
    if len(found) > 1 and len({frozenset(map(fs.resolved, f.files)) for f in found}) > 1:
        raise GrainmixError(
            f"{quote(typed)} matches different files in {' and '.join(map(printable, tried))}. "
            "Make the path absolute, or run from another directory."
        )
    return found[0] if found else Search(tried, tried[0], [])


def locate(typed: str, folder: str | None) -> str:
    """The absolute path of one file, by the rule of `search`. The file need not exist."""

    def itself(root: str, path: str) -> list[str]:
        try:
            return [file] if fs.exists(file := fs.absolute(os.path.join(root, path))) else []
        except OSError as error:
            raise GrainmixError(f"{printable(file)}: {printable(error)}") from error

    if not (os.path.isabs(path := expand(typed)) or fs.is_remote(path)):
        path = os.path.join(search(typed, folder, itself).root, path)
    return fs.absolute(path)
