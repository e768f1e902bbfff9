"""From a source's patterns to its data files and their format."""

import fnmatch
import functools
import logging
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from grainmix.errors import GrainmixError, listing, printable, quote
from grainmix.formats import doubts, folders, lakes
from grainmix.formats.doubts import Doubt, shared_folder
from grainmix.formats.table import format_of, identify
from grainmix.storage import clients, fs
from grainmix.storage.listing import matches
from grainmix.storage.paths import expand, search

log = logging.getLogger("grainmix")

LeftOut = Callable[[Mapping[str, str]], Collection[str]]
"""Takes files' paths by their names, and gives the names of those that the source leaves out."""
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w-]*(\.\d[\w-]*)*")


class NoMatch(GrainmixError):
    """A pattern that matches no data file."""


def find_files(
    patterns: Sequence[str],
    folder: str | None,
    format: str | None = None,
    saved: Sequence[str] = (),
    left_out: LeftOut = lambda files: (),
) -> list[str]:
    """The data files that `patterns` match, sorted, each once.

    Files that may not have been meant, such as a test split, are refused. A run that has begun is
    not stopped for them: it keeps those that its checkpoint lists, and gains no others.

    Args:
        folder: A relative pattern is tried from here, then from the working directory.
        format: The source's format, if it names one. A folder then stands for files of that format.
        saved: The names of the source's files in a checkpoint.
        left_out: Such files are returned too, but they raise no doubt and may be gone.
    """
    listed = _Saved(saved)
    found = [_Matched(typed, folder, format, listed) for typed in patterns]
    if empty := [matched for matched in found if not matched.files]:
        _check_may_be_gone(empty, len(found), saved, left_out)
        found = [matched for matched in found if matched.files]
    _check_distinct(found)
    files = {path for matched in found for path in matched.files}
    if len(found) > 1:  # a sidecar may have a pattern of its own, as with signed URLs
        data = folders.without_companions(files)
        files = data.union(listed.missing(data, files))
    kept = set(listed.among(files).values())
    top = shared_folder(list(files))
    excluded = {top + name for name in left_out({p.removeprefix(top): p for p in files})}

    def used(paths: Collection[str]) -> list[str]:
        return sorted(files.intersection(paths) - excluded)

    def settle(doubt: Doubt | None, matched: _Matched | None, is_sure: bool = False) -> None:
        if not doubt or not (unwanted := used(doubt.files)):
            return
        doubt = doubt._replace(files=unwanted)
        others = used(set(matched.files if matched else files).difference(unwanted))
        cause = f"{quote(matched.typed) if matched else 'its path'} {doubt.cause}."
        if not (saved or is_sure):
            path = matched and doubt.to_narrow(others, matched.root)
            remedy = f"Use the path {path}" if path else f"Add {doubt.to_exclude(others, top)}"
            raise GrainmixError(f"{cause} {remedy}. {doubt.to_keep}")
        if begun := sorted(kept.intersection(unwanted)):
            line = doubt._replace(files=begun).to_exclude(others, top)
            _warn_once(f"{cause} The run began with these files. To drop them, add {line}.")
        elif not is_sure:
            _warn_once(f"{cause} The run did not begin with these files, and leaves them out.")
        files.difference_update(set(unwanted) - kept)

    asked = {path for matched in found for path in matched.files - matched.deeper}
    settle(doubts.links(list(files), kept), None, is_sure=True)
    for matched in found:
        settle(doubts.held_out(used(matched.files)), matched)
        settle(matched.doubt_about(matched.deeper - asked - kept), matched)
    settle(doubts.copies(used(files), kept), found[0] if len(found) == 1 else None)
    return clients.pinned(sorted(files))


class _Saved:
    """The names of a source's files in a checkpoint."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._ends = {re.sub(r"^(\.\./)+", "", name) for name in names}
        self._depths = {name.count("/") + 1 for name in self._ends}

    def among(self, paths: Collection[str]) -> dict[str, str]:
        """For each name, the shortest of `paths` that ends with it."""
        ends = (
            ("/".join(path.split("/")[-depth:]), path)
            for depth in self._depths
            for path in sorted(paths, key=lambda path: (-len(path), path))
        )
        return {name: path for name, path in ends if name in self._ends}

    def missing(self, data: set[str], seen: Collection[str]) -> list[str]:
        """The saved files among `seen` that were not taken for `data`. Their run needs them."""
        others = self.among(set(seen) - data) if self.names else {}
        return [others[name] for name in others.keys() - self.among(data if others else ()).keys()]


class _Matched:
    """The data files that one pattern stands for."""

    def __init__(self, typed: str, folder: str | None, format: str | None, saved: _Saved) -> None:
        self.typed, self._format, self._saved = typed, format, saved
        self.deeper: set[str] = set()
        """The files in the subfolders of a folder that has such files itself."""
        for ending in ("", ".bin", ".idx"):  # Megatron names a dataset by its prefix
            find = functools.partial(self._find, ending=ending)
            self.tried, self.root, self.raw = search(typed, folder, find)
            if self.raw:
                break
        self.files = folders.without_companions(set(self.raw))
        self.files.update(saved.missing(self.files, self.raw))
        self.deeper &= self.files

    def doubt_about(self, deeper: set[str]) -> Doubt | None:
        if not deeper:
            return None
        top = shared_folder(list(self.files))
        names = listing((path.removeprefix(top) for path in sorted(deeper)), 3)
        endings = {os.path.splitext(path)[1] for path in self.files}
        whole = quote(os.path.join(self.typed, "**", "*" + "".join(endings) * (len(endings) == 1)))
        return Doubt(
            list(deeper),
            f"has data files of its own, and more in subfolders ({names})",
            f"To read the subfolders too, use {whole}.",
        )

    def _find(self, root: str, pattern: str, ending: str) -> list[str]:
        found = matches(root, pattern + ending)
        spelled = os.path.join(root, pattern + ending)
        wanted = _without_private_folders(found, spelled)
        seen = [path for path, is_folder in found.items() if not is_folder]
        data = set[str]()
        for folder in (path for path in wanted if found[path]):
            own, *below = self._walk(folder, found, seen)
            formats = set(map(format_of, own))
            for path in set().union(*below).difference(own):
                if not own or "=" in path[len(folder) :].split("/")[1]:  # a Hive partition
                    data.add(path)
                elif format_of(path) in formats:
                    self.deeper.add(path)
                    data.add(path)
            data.update(own)
        files = [path for path in wanted if not found[path]]
        data.update(folders.data_in_matches(files, os.path.basename(spelled), list(data)))
        data.update(self._saved.missing(data, seen))
        return sorted(lakes.current_files(spelled, sorted(data), self._saved.names))

    def _walk(self, folder: str, matched: Collection[str], seen: list[str]) -> Iterator[list[str]]:
        """The data files of a folder, and then of each folder below that is not `matched` itself.

        Every file on the way is added to `seen`.
        """
        waiting, visited = [folder], {fs.resolved(folder)}
        for current in waiting:
            children = matches(current, "*")
            seen += (files := [path for path, is_folder in children.items() if not is_folder])
            yield folders.data_in_folder(files, self._format)
            for path in sorted(children.keys() - files):
                is_new = path not in matched and fs.resolved(path) not in visited
                if is_new and not folders.is_private(os.path.basename(path)):
                    visited.add(fs.resolved(path))
                    waiting.append(path)


def _without_private_folders(found: dict[str, bool], pattern: str) -> list[str]:
    """Leaves out what a wildcard found in a folder such as `_temporary`."""
    spelled = [p for p in f"{pattern}/{fs.resolved(pattern)}".split("/") if folders.is_private(p)]

    @functools.cache
    def is_wanted(folder: str) -> bool:
        private = (name for name in folder.split("/") if folders.is_private(name))
        return all(n in spelled or any(fnmatch.fnmatch(n, p) for p in spelled) for n in private)

    return [
        p for p, is_folder in found.items() if is_wanted(p if is_folder else p.rpartition("/")[0])
    ]


def _check_distinct(found: Sequence[_Matched]) -> None:
    seen: dict[tuple[str, ...], _Matched] = {}
    for matched in found:
        if (first := seen.setdefault(tuple(matched.raw), matched)) is not matched:
            also = f" (also as {quote(matched.typed)})" * (matched.typed != first.typed)
            raise GrainmixError(
                f"{quote(first.typed)} is listed twice{also}, and a source reads each file once. "
                "List it once. To repeat these files, make them a source of their own with a "
                "higher weight or max_epochs."
            )


def _check_may_be_gone(
    empty: Sequence[_Matched], patterns: int, saved: Sequence[str], left_out: LeftOut
) -> None:
    """Refuses patterns that match nothing, but for the names of saved or excluded files."""
    gone = set(map(os.path.basename, saved))
    for matched in empty:
        parts = (path := os.path.join(matched.root, pattern := expand(matched.typed))).split("/")
        names = {"/".join(parts[k:]) + end for k in range(len(parts)) for end in ("", ".bin")}
        if len(empty) < patterns and (gone & names or left_out(dict.fromkeys(names, path))):
            continue
        hint = ' If these strings are the records, give them as "data".' * (patterns > 3)
        if any(os.path.isdir(os.path.join(root, pattern)) for root in matched.tried):
            hint = (
                " It is a folder, so only .array_record, .jsonl, .parquet, .bin, .npy, .ds, "
                ".arrow, .tfrecord and .mds files count, and JSON files with several records. For "
                'others, add a pattern such as "/*.json".'
            )
        elif _HUB_NAME.fullmatch(pattern):
            hub = f"hf://datasets/{pattern}/**/train*.parquet"
            hint += f" If it is a dataset on the Hugging Face hub, name its files: {quote(hub)}."
        places = " and ".join(map(printable, matched.tried))
        raise NoMatch(
            f"{quote(matched.typed)} matches no file{places and ' in ' + places}. "
            f"Correct the path.{hint}"
        )


@functools.lru_cache(1024)
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def format_of_all(paths: Sequence[str]) -> str:
    """The one format of a source's files. A name that does not tell means ArrayRecord.

    Where formats share a file ending, the first file tells which one it is.
    """
    examples = {format_of(path) or "array_record": path for path in paths}
    if len(examples) > 1:
        raise GrainmixError(
            f"its files are of several formats ({listing(examples.values())}). Narrow the "
            'pattern, make a source of each format, or set "format".'
        )
    return identify(paths[0]) or "array_record"


def relative_names(paths: Sequence[str]) -> tuple[str, ...]:
    """`paths` without the folder that they share."""
    shared = len(shared_folder(paths))
    return tuple(path[shared:] for path in paths)
