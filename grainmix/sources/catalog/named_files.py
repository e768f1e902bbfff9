"""Which of a source's files an entry of `exclude` names: by their names, or else by their paths."""

import fnmatch
import functools
import glob
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping

from grainmix.errors import GrainmixError, quote
from grainmix.recipe.selection import Exclude
from grainmix.storage import fs
from grainmix.storage.paths import expand

SHARED = 'If the list is also meant for other data, add "shared": true to "exclude".'

Miss = tuple[str, str]
"""A group, or "" for the top, and words for an entry of its `exclude` that a source lacks."""

_WILDCARD = re.compile(r"[*?\[]")
_nfc = functools.partial(unicodedata.normalize, "NFC")


def missed(exclude: Exclude, what: str, details: Callable[[], str]) -> set[Miss]:
    """Refuses an entry of a source's own that matches nothing. A group's may match elsewhere."""
    if exclude.shared:
        return set()
    if exclude.owner is None:
        raise GrainmixError(f'in "exclude", {what}. {details()} {SHARED}')
    return {(exclude.owner, what)}


class NamedFiles:
    """Finds files by a name in the source's fingerprint, or by a path from the mixture's folder.

    Args:
        files: The path of each file by its name, or "" where the path is not known.
    """

    def __init__(self, files: Mapping[str, str], folder: str | None) -> None:
        self._files, self._folder = files, folder
        self._by_name = {_nfc(name): name for name in files}
        self._resolved = functools.cache(fs.resolved)

    def exactly(self, entry: str) -> str | None:
        """The name of the file that the first half of a place names."""
        if (name := self._by_name.get(_nfc(entry))) is not None:
            return name
        tidied = self._by_name.get(_nfc(os.path.normpath(entry.replace("\\", "/"))))
        by_path = (self._by_path.get(os.path.join(*parts)) for parts in self._paths(entry))
        return tidied or next(filter(None, by_path), None)

    def matching(self, entry: str) -> list[str]:
        """The names of the files that a name, a path, a folder or a pattern stands for."""
        is_pattern = bool(_WILDCARD.search(entry))
        exact = list(filter(None, [self.exactly(entry)]))
        if found := exact + _filter(self._by_name, _nfc(entry)) if is_pattern else exact:
            return found
        if is_pattern and "/" not in entry:  # as a path, "*test*" could match a folder above
            return []
        inside = _filter(self._by_name, os.path.join(glob.escape(_nfc(entry)), "*"))
        for folder, rest in self._paths(entry):
            path = os.path.join(glob.escape(folder), rest)
            inside = inside or _filter(self._by_path, path) or _filter(self._by_path, f"{path}/*")
        return inside

    @functools.cached_property
    def _by_path(self) -> dict[str, str]:
        """Each file under its path as listed, and with the links among its folders followed."""
        found = {_nfc(path): name for name, path in self._files.items() if path}
        for path, name in list(found.items()):
            folder, own = os.path.split(path)
            found.setdefault(_nfc(os.path.join(self._resolved(folder), own)), name)
        return found

    def _paths(self, entry: str) -> Iterable[tuple[str, str]]:
        """Where a path leads from the mixture's folder and from here, cut before any wildcard."""
        try:
            typed = expand(entry.replace("\\", "/"))
        except GrainmixError:
            return
        plain = _WILDCARD.split(typed.rstrip("/"))[0]
        folder = plain[: plain.rfind("/") + 1]
        for start in [""] if fs.is_remote(typed) else [self._folder or "", os.getcwd()]:
            scheme, mark, path = fs.absolute(os.path.join(start, folder)).rpartition("://")
            listed = scheme + mark + os.path.normpath(path)
            for spelling in dict.fromkeys([listed, self._resolved(listed)]):
                yield _nfc(spelling), _nfc(typed[len(folder) :].rstrip("/"))


def hint(entry: str, names: Iterable[str]) -> str:
    """A sentence on how to name a file, for an entry that matches none of `names`."""
    own = os.path.basename(entry)
    example = min(names, key=lambda name: not os.path.basename(name).startswith(own))
    return f"Give a name, such as {quote(example)}, or a path from the mixture's folder."


def _filter(files: Mapping[str, str], pattern: str) -> list[str]:
    return [files[key] for key in fnmatch.filter(files, pattern)]
