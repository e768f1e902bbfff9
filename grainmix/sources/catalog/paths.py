"""The files that a source's path matches, their names in a checkpoint, and which are left out.

A file's name is its path from the source's *root*, the folder that its first files shared.
"""

import contextlib
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

from grainmix.errors import GrainmixError
from grainmix.formats.find import find_files
from grainmix.formats.partitions import Partition, fields_of
from grainmix.formats.stored_fields import fields_path
from grainmix.formats.table import format_of
from grainmix.recipe.source import Source
from grainmix.sources.catalog.named_files import NamedFiles
from grainmix.sources.select.predicate import Predicate
from grainmix.storage import fs
from grainmix.storage.paths import locate

UNFINISHED = ".convert/unfinished"
"""Stands in a folder until `grainmix convert` has written all of its shards."""
CONVERSION_PLAN = ".convert/plan.json"


def is_unfinished(folder: str) -> bool:
    """Whether `grainmix convert` has yet to write some of a folder's shards."""
    with contextlib.suppress(PermissionError):  # the folder cannot be listed, so files were named
        return fs.exists(os.path.join(folder, UNFINISHED))
    return False


def matching(source: Source, folder: str | None, saved: Sequence[str]) -> list[str]:
    """The files that a source's path matches. One that is saved or excluded may be gone."""
    if source.path is None:
        raise GrainmixError(
            'it declares "tokens" and no "path", which serves planning only. Add one.'
        )
    paths = find_files(source.path, folder, source.format, saved, partial(left_out, source, folder))
    index = source.index and locate(source.index, folder)
    own = (index, fields_path(index)) if index else ()
    return [path for path in paths if path not in own] or paths


def roots_of(paths: Sequence[str], names: Sequence[str], source: Source) -> list[str]:
    """The folders in which most of the files of these `names` are among `paths`."""
    inner = [name for name in names if not name.startswith("../")]
    wanted = set(inner) - excluded(source, None, inner) or set(inner)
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


def files_under(root: str, names: Sequence[str], found: Sequence[str]) -> dict[str, str]:
    """By name, the paths of the files `names`, followed by the other paths that were `found`."""
    return {name: path_of(root, name) for name in names} | {name_of(root, p): p for p in found}


def exclusions(
    source: Source, folder: str | None, files: Mapping[str, str] | Sequence[str]
) -> dict[str, list[str]]:
    """The names that each entry of `exclude.files` matches. Without paths, only names count."""
    if not source.excluded_files:
        return {}
    named = NamedFiles(files if isinstance(files, Mapping) else dict.fromkeys(files, ""), folder)
    return {entry: named.matching(entry) for entry in source.excluded_files}


def excluded(
    source: Source, folder: str | None, files: Mapping[str, str] | Sequence[str]
) -> set[str]:
    """The names of the files that `exclude.files` leaves out."""
    return {name for names in exclusions(source, folder, files).values() for name in names}


def partitions_of(source: Source, files: Mapping[str, str]) -> dict[str, Partition]:
    """By path, the partition columns of a table that is stored in `key=value` folders."""
    paths = list(files.values())
    return fields_of(paths, source.format or format_of(paths[0]) or "") if paths else {}


def left_out(source: Source, folder: str | None, files: Mapping[str, str]) -> set[str]:
    """The names of the files that a source does not take up: excluded, or filtered out whole."""
    partitions = partitions_of(source, files) if source.filter and not source.slice else {}
    verdict = Predicate(source.filter).verdict
    failing = (name for name, p in files.items() if partitions and verdict(partitions[p]) is False)
    return excluded(source, folder, files).union(failing)
