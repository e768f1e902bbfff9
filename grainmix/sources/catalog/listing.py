"""Which files a source reads: those that its path matches, or else those of its checkpoint."""

import os
from collections import Counter
from collections.abc import Sequence

from grainmix.change.refusals import AFRESH
from grainmix.errors import GrainmixError, listing, printable, quote
from grainmix.formats.counted import Counted
from grainmix.formats.find import LEFTOVER, NoMatch, find_files, format_of_all, relative_names
from grainmix.formats.index import locate_index
from grainmix.formats.table import Opener
from grainmix.recipe.selection import Exclude
from grainmix.recipe.source import Source
from grainmix.sources.catalog.listed import Listed, how_to_exclude
from grainmix.state.fingerprint import Fingerprint
from grainmix.storage import fs
from grainmix.storage.files import FileRef, Files

UNFINISHED = ".convert/unfinished"
"""Stands in a folder until `grainmix convert` has written all of its shards."""


def list_source(
    name: str,
    source: Source,
    folder: str | None,
    files: Files,
    saved: Fingerprint | None = None,
    adopted: Sequence[str] = (),
) -> list[Listed]:
    """A source's files. A resume keeps to its saved files, which several folders may have.

    Args:
        adopted: The names of files to put after the saved ones.
    """
    if source.data is not None:
        return [Listed(name, source, folder, [""], ("",), Opener.of("memory", source), saved)]
    try:
        return files.retry(FileRef(name, ""), lambda: _list(name, source, folder, saved, adopted))
    except GrainmixError as error:
        raise GrainmixError(f"source {quote(name)}: {error}") from error.__cause__


def _list(
    name: str, source: Source, folder: str | None, saved: Fingerprint | None, adopted: Sequence[str]
) -> list[Listed]:
    found = matching(source, folder, saved.files if saved else ())
    names = (*saved.files, *adopted) if saved else ()
    if not (roots := roots_of(found, names, source)):  # the planner refuses this, if it is a resume
        names = relative_names(found)
        roots, saved_names = [found[0].removesuffix(names[0])], set[str]()
    else:
        saved_names = set(names)
    choices = []
    for root in roots:
        kept = tuple(n for n in names if n in saved_names or not is_excluded(source, n))
        paths = [path_of(root, n) for n in kept]
        excluded = frozenset(p for p, n in zip(paths, kept, strict=True) if is_excluded(source, n))
        _check_present(source, dict(zip(paths, kept, strict=True)), excluded.union(found))
        if not (used := [path for path in paths if path not in excluded]):
            raise GrainmixError('"exclude" leaves none of its files. Give the source weight 0.')
        opener = Opener.of(source.format or format_of_all(used), source)
        if opener.format == "array_record" and not (saved_names and source.new_files == "adopt"):
            _check_finished(used)
        listed = Listed(name, source, folder, paths, kept, opener, saved, excluded)
        listed.index_path = source.index and locate_index(source.index, folder)
        listed.adopted = saved.adopted + len(adopted) if saved and saved_names else 0
        for path in excluded & listed.as_saved.keys():
            was = listed.as_saved[path]
            listed.counted[path] = Counted(was.size, was.records, sample=was.sample)
        listed.warnings = _warnings(
            listed, [name_of(root, p) for p in set(found).difference(paths)]
        )
        choices.append(listed)
    return choices


def matching(source: Source, folder: str | None, saved: Sequence[str]) -> list[str]:
    """The files that a source's path matches. One that is saved or excluded may be gone."""
    if source.path is None:
        raise GrainmixError(
            'it declares "tokens" and no "path", which serves planning only. Add one.'
        )
    try:
        paths = find_files(source.path, folder, source.format, saved)
    except NoMatch as no_match:
        gone = {*map(os.path.basename, [*saved, *(source.exclude.files if source.exclude else ())])}
        found: set[str] = set()
        leftovers = list(filter(LEFTOVER.search, saved))  # all that `find_files` needs of `saved`
        for pattern in source.path:
            try:
                found.update(find_files([pattern], folder, source.format, leftovers))
            except NoMatch:
                name = os.path.basename(pattern)
                if gone.isdisjoint([name, f"{name}.bin"]) and not is_excluded(source, name):
                    raise no_match from None
        if not (paths := sorted(found)):
            raise
    index = source.index and locate_index(source.index, folder)
    return [path for path in paths if path != index] or paths


def roots_of(paths: Sequence[str], names: Sequence[str], source: Source) -> list[str]:
    """The folders in which most of the files of these `names` are among `paths`."""
    inner = [name for name in names if not name.startswith("../")]
    wanted = {name for name in inner if not is_excluded(source, name)} or set(inner)
    depths = {name.count("/") + 1 for name in wanted}
    votes = Counter(
        path.removesuffix(name)
        for path in paths
        for depth in depths
        if (name := "/".join(path.split("/")[-depth:])) in wanted
    )
    most = max(votes.values(), default=0)
    return [root for root, count in votes.items() if count == most]


def path_of(root: str, name: str) -> str:
    """The path of a fingerprint's file, whose name may begin with "../"."""
    while name.startswith("../"):
        root, name = root[: root.rfind("/", 0, -1) + 1], name[3:]
    return root + name


def name_of(root: str, path: str) -> str:
    if path.startswith(root):
        return path.removeprefix(root)
    return "../" + name_of(root[: root.rfind("/", 0, -1) + 1], path)


def is_excluded(source: Source, name: str) -> bool:
    return bool(source.exclude and source.exclude.has_file(name))


def _check_present(source: Source, names: dict[str, str], present: frozenset[str]) -> None:
    if missing := [name for path, name in names.items() if path not in present]:
        raise GrainmixError(
            f"the path no longer matches {listing(missing)}. Restore what is missing, {AFRESH}"
            + how_to_exclude(source, missing) * (len(missing) <= 100)
        )


def _check_finished(paths: Sequence[str]) -> None:
    for parent in {os.path.dirname(path) for path in paths}:
        if fs.exists(mark := os.path.join(parent, UNFINISHED)):
            raise GrainmixError(
                f"the conversion into {printable(parent)} is not finished, so records are missing. "
                f"Run every part of `grainmix convert` to its end, or delete {printable(mark)}."
            )


def _warnings(listed: Listed, others: Sequence[str]) -> list[str]:
    """`others` are the names of the files that the path matches and the source does not read."""
    source, who, warnings = listed.source, f"source {quote(listed.name)}", []
    new = sorted(name for name in others if not is_excluded(source, name))
    if new and source.new_files != "adopt":
        warnings.append(
            f"{who} goes on over its {len(listed.paths):,} saved files and leaves out what is new: "
            f'{listing(map(os.path.basename, new))}. To read new files, set "new_files": "adopt".'
        )
    patterns, names = source.exclude.files if source.exclude else (), {*listed.names, *others}
    inexact = (p for p in patterns if p not in names)
    if idle := [p for p in inexact if not any(map(Exclude(files=(p,)).has_file, names))]:
        warnings.append(
            f'{who}: in "exclude", no file matches {listing(map(quote, idle))}. Names are relative '
            f"to the folder that the files share, as in {quote(listed.names[0])}."
        )
    return warnings
