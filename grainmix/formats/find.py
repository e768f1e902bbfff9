"""From a source's patterns to its data files and their format."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Iterable, Sequence

from grainmix.errors import GrainmixError, listing, printable, quote
from grainmix.formats.table import FORMATS, format_of, identify
from grainmix.limits import MAX_RECORD_BYTES
from grainmix.recipe.text import expand
from grainmix.storage import fs
from grainmix.storage.listing import is_remote, match

_FIRST_CHOICE = ("array_record", "jsonl", "parquet")
"""If a folder has files of these formats, its other files are not data. Checkpoints rely on it."""

LEFTOVER = re.compile(
    r"(~|\.(bak|backup|old|orig|te?mp|swp|lock|part|partial|incomplete|crdownload|gstmp|crc|md5"
    r"|sha\d*))$",
    re.IGNORECASE,
)
_BY_MANIFEST = {name: format for format in FORMATS.values() for name in format.manifests}


class NoMatch(GrainmixError):
    """A pattern that matches no data file."""


def find_files(
    patterns: Sequence[str],
    folder: str | None,
    format: str | None = None,
    saved: Sequence[str] = (),
) -> list[str]:
    """The data files that `patterns` match, sorted, each once.

    A relative pattern is tried from `folder`, then from the working directory.

    Args:
        format: The source's format, if it names one. A folder then stands for files of that format.
        saved: The names of files in a checkpoint. A folder matches these even if they look like
            backups, so that the run can go on.
    """
    files: set[str] = set()
    choose = functools.partial(_data_files, format=format, saved=set(map(os.path.basename, saved)))
    for typed in patterns:
        pattern = expand(typed)
        roots = [""] if os.path.isabs(pattern) or is_remote(pattern) else [folder, os.getcwd()]
        tried = [root for root in dict.fromkeys(roots) if root is not None]
        for ending in ("", ".bin", ".idx"):  # Megatron names a dataset by its prefix
            if found := [m for root in tried if (m := match(root, pattern + ending, choose))]:
                break
        places = " and ".join(map(printable, tried))
        if not found:
            hint = ' If these strings are the records, give them as "data".' * (len(patterns) > 3)
            if any(os.path.isdir(os.path.join(root, pattern)) for root in tried):
                hint = (
                    " It is a folder, so only .array_record, .jsonl, .parquet, .bin, .npy, .ds, "
                    ".arrow, .tfrecord and .mds files count. For those in its subfolders, add "
                    '"/*", and for JSON files, "/*.json".'
                )
            raise NoMatch(
                f"{quote(typed)} matches no file{places and ' in ' + places}. "
                f"Correct the path.{hint}"
            )
        if len(found) > 1 and len({frozenset(map(os.path.realpath, f)) for f in found}) > 1:
            raise GrainmixError(
                f"{quote(typed)} matches different files in {places}. Make the path absolute, "
                "or run from another directory."
            )
        files.update(_without_companions(set(_with_members(found[0]))))
    return sorted(files)


def _data_files(paths: Sequence[str], format: str | None, saved: set[str]) -> list[str]:
    """The data among the files of a folder, without notes, markers, metadata and backups."""

    def may_be_data(path: str) -> bool:
        name = os.path.basename(path)
        is_leftover = name not in saved and LEFTOVER.search(name)
        return not (is_leftover or name.endswith(".json") or name.startswith((".", "_")))

    def of_formats(names: Iterable[str], paths: Iterable[str]) -> list[str]:
        endings = [ending for name in names if (ending := FORMATS[name].file_names)]
        return [p for p in paths if may_be_data(p) and any(e.search(p) for e in endings)]

    if format in (None, *_FIRST_CHOICE) and (data := of_formats(_FIRST_CHOICE, paths)):
        return data
    paths = _with_members(paths)
    data = of_formats([format] if format else (), paths) or of_formats(FORMATS, paths)
    if all(path.endswith(".bin") for path in data):  # so that a lost .bin is noticed
        data += [path for path in paths if path.endswith(".idx") and may_be_data(path)]
    return data


def _with_members(paths: Sequence[str]) -> list[str]:
    """Puts the files that a manifest lists, such as Hugging Face's state.json, in its place.

    Other files of the same format beside the manifest are left out.
    """
    present, members, settled = set(paths), set[str](), set[tuple[str, str | None]]()
    for path in paths:
        if (format := _BY_MANIFEST.get(os.path.basename(path))) and format.members:
            # A file of that name with other content is no manifest.
            with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
                fields = json.loads(fs.read_bytes(path, MAX_RECORD_BYTES))
                if listed := format.members(path, fields, present):
                    members.update(listed)
                    settled.add((os.path.dirname(path), format.name))
                    present.remove(path)
    others = (
        p for p in present if not settled or (os.path.dirname(p), format_of(p)) not in settled
    )
    return sorted(members.union(others))


def _without_companions(paths: set[str]) -> set[str]:
    """Leaves out indexes and metadata that a pattern matched along with their data files."""
    if all(path.endswith((".bin", ".idx")) for path in paths):
        return {path[:-4] + ".bin" for path in paths}
    for format in FORMATS.values():
        if format.companions and format.file_names:
            data = set(filter(format.file_names.search, paths))
            companions = set(filter(format.companions.search, paths))
            paths = paths - companions if data - companions else paths
    return paths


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
    shared = os.path.commonprefix(list(paths)).rfind("/") + 1  # noqa: RUF071
    return tuple(path[shared:] for path in paths)
