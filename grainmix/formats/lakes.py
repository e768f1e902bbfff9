"""Tables whose log says which of their Parquet files count: Delta is read, the others are refused.

A Delta table never edits a file. So the files that a checkpoint lists pin the run to one version.
"""

import contextlib
import datetime
import decimal
import functools
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

from grainmix.errors import GrainmixError, printable
from grainmix.extras import Extra
from grainmix.formats.doubts import shared_folder
from grainmix.storage import fs
from grainmix.storage.threads import Threads

log = logging.getLogger("grainmix")
deltalake: Any = Extra("deltalake", "delta", "A Delta table")

_VERSIONS_SEARCHED = 100
_RANDOM_PREFIX = re.compile(r"/[0-9A-Za-z]{2}$")
"""Some Delta tables spread their files over such folders."""
_HUDI_FILE = re.compile(r"_\d+-\d+-\d+_\d{14,17}\.parquet$")
_ICEBERG_FILE = re.compile(r"(v\d+|\d+-[0-9a-f-]{36})(\.gz)?\.metadata\.json")
_LOOKUPS = Threads(16, "grainmix-list")


class _Version(NamedTuple):
    """One version of a Delta table."""

    number: int
    files: list[str]
    held: frozenset[str]
    """The names in the checkpoint of the files that it has."""
    refusal: str
    """Why its files cannot be read as they are, if so, and a remedy."""


def current_files(named: str, paths: Sequence[str], saved: Sequence[str] = ()) -> list[str]:
    """`paths`, which the pattern `named` matched, without the files that their tables dropped.

    A table's own folder stands for all its files. A file that is named itself is read as it is.

    Args:
        saved: The names of files in a checkpoint. They choose the version of a table.
    """
    named = named.rstrip("/") if fs.is_remote(named) else os.path.normpath(named)
    parquet = [path for path in paths if path.endswith(".parquet")]
    if named in paths or (paths and not parquet):
        return list(paths)
    folders = _possible_tables(parquet) if paths else []
    if named not in folders and (
        paths[0].startswith(f"{named}/") if paths else fs.is_folder(named)
    ):
        folders.append(named)
    tables, files = _having("_delta_log", folders), list(paths)
    for table in tables:
        inside = {path for path in paths if path.startswith(f"{table}/")}
        files = [path for path in files if path not in inside]
        files += _files_of(table, inside, saved, whole=table == named)
    if not tables:
        _refuse_others(folders, parquet)
    return files


def table_folder(folder: str) -> str:
    """`folder` without the `key=value` folders at its end."""
    while "=" in os.path.basename(folder)[1:]:
        folder = os.path.dirname(folder)
    return folder


def partition_parsers(paths: Sequence[str]) -> dict[str, Callable[[str], Any]]:
    """For each partition column of a Delta table, how a folder's name gives its declared type."""
    parsers: dict[str, Callable[[str], Any]] = {
        **dict.fromkeys(["byte", "short", "integer", "long"], int),
        **dict.fromkeys(["float", "double"], float),
        "decimal": decimal.Decimal,
        "boolean": "true".__eq__,
        "date": datetime.date.fromisoformat,
        "timestamp_ntz": datetime.datetime.fromisoformat,
        "timestamp": lambda text: datetime.datetime.fromisoformat(text.removesuffix("Z") + "Z"),
    }
    found: dict[str, Callable[[str], Any]] = {}
    for folder in _having("_delta_log", _possible_tables(paths)):
        with _reading(folder):
            table = _load(folder)
            names = table.metadata().partition_columns
            kinds = {f.name: f.type.type for f in table.schema().fields if f.name in names}
        found |= {name: parsers.get(kind.partition("(")[0], str) for name, kind in kinds.items()}
    return found


def _possible_tables(paths: Sequence[str]) -> list[str]:
    """The folder that each file's partitions lie in, and the folders that all files share."""
    folders = set(map(table_folder, set(map(os.path.dirname, paths))))
    folders |= {os.path.dirname(folder) for folder in folders if _RANDOM_PREFIX.search(folder)}
    shared = shared_folder(paths)[:-1]
    while shared != table_folder(shared):
        folders.add(shared)
        shared = os.path.dirname(shared)
    return sorted(folder for folder in {*folders, shared} if not folder.endswith(":/"))


def _having(name: str, folders: Sequence[str]) -> list[str]:
    found = _LOOKUPS.map(lambda folder: fs.is_folder(f"{folder}/{name}"), folders)
    return [folder for folder, has_it in zip(folders, found, strict=True) if has_it]


def _files_of(folder: str, matched: set[str], saved: Sequence[str], whole: bool) -> list[str]:
    """The files of the newest version that has all of the table's files in `saved`."""
    wanted = frozenset(re.sub(r"^(\.\./)+", "", name) for name in saved)
    with _reading(folder):
        versions = list(_versions(folder, wanted))
    ours = _named(matched, wanted).union(*(version.held for version in versions))
    fitting = (v for v in versions if v.held == ours and not (ours and v.refusal))
    if (chosen := next(fitting, None)) is None and versions[-1].number > 0:  # too old to find
        _say_once(f"Delta table {folder} has changed. The run keeps to its saved files.")
        return sorted(path for path in matched if _named([path], wanted))
    if chosen is None:
        _say_once(f"The run's saved files were never one version of Delta table {folder}.")
        chosen = versions[0]
    if chosen.refusal:
        raise GrainmixError(f"Delta table {printable(folder)} {chosen.refusal}")
    if chosen is versions[0]:
        return [path for path in chosen.files if whole or path in matched]
    _say_once(f"Delta table {folder} has changed. The run keeps to version {chosen.number}.")
    return [path for path in chosen.files if path in matched or (whole and fs.exists(path))]


def _versions(folder: str, wanted: frozenset[str]) -> Iterator[_Version]:
    """From the newest back to one that has all `wanted` files, or as far as the log goes."""
    table = _load(folder)
    for number in range(table.version(), -1, -1)[:_VERSIONS_SEARCHED]:
        if number != table.version():
            try:
                table.load_as_version(number)
            except deltalake.exceptions.DeltaError:
                return  # the log has been cleaned up
        names = table.get_add_actions().column("path").to_pylist()
        files = sorted(f"{folder}/{unquote(name)}" for name in names)
        yield (version := _Version(number, files, _named(files, wanted), _refusal(table, names)))
        if version.held == wanted and not (wanted and version.refusal):
            return


def _named(paths: Iterable[str], names: frozenset[str]) -> frozenset[str]:
    """Those of `names` with which one of `paths` ends."""
    endings = (path[m.end() :] for path in paths for m in re.finditer("/", path))
    return names.intersection(endings) if names else names


def _refusal(table: Any, names: Sequence[str]) -> str:
    remedy = "Write its rows to a new table, or to Parquet files."
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        return f"uses column mapping, so its files have other column names. {remedy}"
    if any(name.startswith("/") or ":/" in name for name in names):
        return f"has files outside its folder, as a shallow clone does. {remedy}"
    may_have_vectors = "deletionVectors" in (table.protocol().reader_features or ())
    if may_have_vectors and table.deletion_vectors().read_all().num_rows:
        return (
            "has deletion vectors, so its files still hold deleted rows. Run REORG TABLE ... "
            "APPLY (PURGE) on it in Spark, or write its rows to a new table."
        )
    return ""


def _load(folder: str) -> Any:
    """An endpoint that the user has set may be plain HTTP, as for fsspec."""
    options = {"allow_http": "true"} if fs.is_remote(folder) else None
    return deltalake.DeltaTable(folder, storage_options=options)


@contextlib.contextmanager
def _reading(folder: str) -> Iterator[None]:
    deltalake.imported()
    try:
        yield
    except (deltalake.exceptions.DeltaError, OSError, ValueError) as error:
        raise GrainmixError(
            f"the log of Delta table {printable(folder)} cannot be read ({printable(error)}). "
            "Check that deltalake.DeltaTable opens it, or write its rows to Parquet files."
        ) from error


def _refuse_others(folders: Sequence[str], paths: Sequence[str]) -> None:
    """Iceberg keeps its log beside the folder `data`. Hudi also shows in its files' names."""
    tables = [("a Hudi", folder) for folder in _having(".hoodie", folders)]
    tables += [("a Hudi", shared_folder(paths)) for path in paths[:1] if _HUDI_FILE.search(path)]
    for folder in sorted({path.rpartition("/data/")[0] for path in paths} - {""}):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            if any(map(_ICEBERG_FILE.match, fs.names(f"{folder}/metadata"))):
                tables.append(("an Iceberg", folder))
    for kind, folder in tables:
        raise GrainmixError(
            f"{printable(folder)} is {kind} table, whose files also hold old and deleted rows. "
            "Write its rows to Parquet files. If you know which files are current, and that none "
            'has deleted rows, list each of them in "path".'
        )


@functools.lru_cache(1024)
def _say_once(message: str) -> None:
    log.warning("%s", printable(message))
