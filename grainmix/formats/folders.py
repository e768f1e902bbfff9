"""Which of the files in a folder hold data, and which are notes, markers, metadata or backups."""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Iterable, Sequence

from grainmix.formats import textfile
from grainmix.formats.table import FORMATS, format_of
from grainmix.formats.tokens import masks
from grainmix.limits import MAX_RECORD_BYTES
from grainmix.storage import fs
from grainmix.storage.datafile import DataFile
from grainmix.storage.faults import Unreadable

_FIRST_CHOICE = ("array_record", "jsonl", "parquet")
"""If a folder has files of these formats, its other files are not data. Checkpoints rely on it."""

LEFTOVER = re.compile(
    r"(~|\.(bak|backup|old|orig|te?mp|swp|lock|part|partial|incomplete|crdownload|gstmp|crc|md5"
    r"|sha\d*))$",
    re.IGNORECASE,
)
_NOTE = re.compile(r"(readme|licen[cs]e)(\.(md|txt|rst))?", re.IGNORECASE)
_METADATA = re.compile(
    r"(.*[._-])?(meta(data)?|infos?|stats|statistics|manifest|config|index|schema|features|state"
    r"|vocab|tokenizer|mix(ture)?|blend|summary|report|log)[._-]*\.json",
    re.IGNORECASE,
)
_SPARK_PART = re.compile(r"part-\d{5}-")
_BY_MANIFEST = {name: format for format in FORMATS.values() for name in format.manifests}


def is_private(name: str) -> bool:
    """Whether writers keep this name for themselves, as Spark does `_SUCCESS` and `_temporary`."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _name(path: str) -> str:
    return path.rpartition("/")[2]


def _is_leftover(path: str) -> bool:
    return bool(LEFTOVER.search(path[-12:]))


def data_in_folder(paths: Sequence[str], format: str | None) -> list[str]:
    """The data among the files of one folder. `format` is the source's, if it names one."""
    shown = [p for p in paths if not (is_private(_name(p)) or _is_leftover(p))]

    def of_formats(names: Iterable[str], paths: Iterable[str]) -> list[str]:
        endings = [ending for name in names if (ending := FORMATS[name].file_names)]
        return [p for p in paths if not p.endswith(".json") and any(e.search(p) for e in endings)]

    if format in (None, *_FIRST_CHOICE) and (data := of_formats(_FIRST_CHOICE, shown)):
        return data + _json_records(shown, data)
    shown = with_members(shown)
    data = of_formats([format] if format else (), shown) or of_formats(FORMATS, shown)
    if all(path.endswith(".bin") for path in data):  # so that a lost .bin is noticed
        data += [path for path in shown if path.endswith(".idx")]
    if format == "jsonl" or not data:  # beside token files, JSON is the text that they came from
        return _json_records(shown, []) or data
    return data


def data_in_matches(paths: Sequence[str], ending: str, inner: Sequence[str]) -> list[str]:
    """The files that a pattern matched, without those that are known to hold no data.

    Args:
        ending: The pattern's last part. A kind of file that it spells out is kept.
        inner: The data files in the folders that the pattern also matched.
    """

    def is_other(path: str) -> bool:
        name = _name(path)
        is_marker = is_private(name) and not (format_of(name) or is_private(ending))
        return bool(is_marker or (_is_leftover(name) and not _is_leftover(ending)))

    paths = with_members([path for path in paths if not is_other(path)])
    if inner or any(not path.endswith(".json") and format_of(path) for path in paths):
        paths = [path for path in paths if not _NOTE.fullmatch(_name(path))]
        if not ending.endswith(".json"):
            others = [path for path in paths if not path.endswith(".json")]
            paths = others + _json_records(paths, [*others, *inner])
    return paths


def _json_records(paths: Sequence[str], data: Sequence[str]) -> list[str]:
    """The files named .json that hold records, rather than notes on the `data` beside them.

    Such a file has several records and an ordinary name, or else a record with the fields of
    another data file. Files whose names differ only in their digits are judged by a few of them.
    """
    found, series = [], dict[str, list[str]]()
    for path in sorted(path for path in paths if path.endswith(".json")):
        if _SPARK_PART.match(name := _name(path)):
            found.append(path)
        else:
            series.setdefault(re.sub(r"\d+", "", name), []).append(path)
    sibling = sorted(path for path in data if format_of(path) == "jsonl")[:1] if series else []
    known = {shape for path in sibling for shape in _first_shapes(path)}
    unsure = []
    for name, files in sorted(series.items(), key=lambda item: bool(_METADATA.fullmatch(item[0]))):
        if (is_metadata := _METADATA.fullmatch(name)) and not known:
            continue
        heads = [_first_shapes(path) for path in files[:3]]
        shapes = {shape for head in heads for shape in head}
        if max(map(len, heads)) > 1 and shapes.isdisjoint([str, int, float]) and not is_metadata:
            found, known = found + files, known | shapes
        else:
            unsure.append((files, shapes))
    return found + [path for files, shapes in unsure if shapes & known for path in files]


def _first_shapes(path: str) -> list[object]:
    """The set of fields, or else the type, of each of the first few JSON values in a file."""
    values = []
    with contextlib.suppress(Unreadable, FileNotFoundError):
        for _, text in itertools.islice(textfile.json_values(DataFile(path)), 4):
            with contextlib.suppress(ValueError, RecursionError):
                values.append(json.loads(text))
    return [frozenset(value) if isinstance(value, dict) else type(value) for value in values]


def with_members(paths: Sequence[str]) -> list[str]:
    """Puts the files that a manifest lists, such as Hugging Face's state.json, in its place.

    Other files of the same format beside the manifest are left out.
    """
    present, members, settled = set(paths), set[str](), set[tuple[str, str | None]]()
    for path in paths:
        if (format := _BY_MANIFEST.get(_name(path))) and format.members:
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


def without_companions(paths: set[str]) -> set[str]:
    """Leaves out the indexes, masks and metadata that were matched along with their data files."""
    if all(path.endswith((".bin", ".idx")) for path in paths):
        paths = {path[:-4] + ".bin" for path in paths}
    for format in FORMATS.values():
        if format.companions and format.file_names:
            companions = set(filter(format.companions.search, paths))
            if companions and any(map(format.file_names.search, paths - companions)):
                paths = paths - companions
    return paths.difference(mask for path in paths for mask in masks.names(path))
