"""`index --fields`: stores some fields of every record beside the index."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

import pyarrow as pa

from grainmix.errors import GrainmixError, printable
from grainmix.formats.counted import Counted
from grainmix.formats.partitions import Partition
from grainmix.formats.stored_fields import StoredFields, fields_path, joined, write_fields
from grainmix.progress import progress
from grainmix.sources.catalog.source_files import SourceFiles
from grainmix.sources.reader import Reader
from grainmix.sources.select.extract import ONE_VALUE, read_fields
from grainmix.storage.files import FileRef, Files
from grainmix.tools.cluster import run_all


class _Task(NamedTuple):
    """Fields to read from one file, on any machine."""

    file: FileRef
    names: list[str]
    partition: Partition


def update_fields(
    sources: Sequence[SourceFiles],
    entries: Mapping[str, Counted],
    added: Sequence[str],
    recount: bool,
    executor: Executor | None,
    reader: Reader,
) -> tuple[str, ...]:
    """Brings the stored fields up to date, with those `added`. Returns the names of all of them."""
    place = FileRef(sources[0].name, path := fields_path(str(sources[0].index_path)))
    old = reader.files.retry(place, lambda: StoredFields.open(path))
    if not (names := list(dict.fromkeys([*(old.names if old else ()), *added]))):
        return ()
    found: dict[str, dict[str, Any]] = {file: {} for file in sorted(entries)}
    if old and not recount:
        table = reader.files.retry(place, lambda: old.read(old.names))
        for file, counted in entries.items():
            if (first := old.first_row(file, counted, same_version=True)) is not None:
                found[file] = {n: table[n].slice(first, counted.records) for n in old.names}
    owners = {file: source for source in sources for file in source.paths}
    tasks = [
        _Task(owners[file].file(file), missing, owners[file].partitions.get(file, {}))
        for file, known in found.items()
        if (missing := [name for name in names if name not in known])
    ]
    with progress("Reading fields", len(tasks)) as advance:
        for task, result in run_all(executor or reader.jobs, fields_of_file, tasks):
            if isinstance(result, str):
                raise GrainmixError(result)
            found[task.file.path] |= zip(task.names, result, strict=True)
            advance(1)
    try:
        columns = {name: joined([own[name] for own in found.values()], name) for name in names}
    except ValueError as error:
        raise GrainmixError(f"{FileRef(place.source, '')}: {error}. {ONE_VALUE}") from None
    try:
        write_fields(path, {file: entries[file] for file in found}, pa.table(columns))
    except OSError as error:
        cause = printable(error.strerror or error)
        raise GrainmixError(f"{printable(path)} cannot be written ({cause}). Make room.") from error
    return tuple(names)


def fields_of_file(task: _Task) -> list[Any] | str:
    """An array for each field, or the message of the file's error."""
    files = Files()
    try:
        return read_fields(task.file, task.names, task.partition, files)
    except GrainmixError as error:
        return str(error)
    finally:
        files.close()
