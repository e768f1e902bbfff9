"""Reading some fields of a file's records as arrays, for an index or a filter."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from grainmix.errors import GrainmixError, printable, quote
from grainmix.formats.chunk import Int64s
from grainmix.formats.file import File
from grainmix.formats.partitions import Partition, with_fields
from grainmix.formats.records import BadRecord, Fault
from grainmix.formats.stored_fields import joined
from grainmix.formats.table import Opener
from grainmix.formats.tokens.file import TokenFile
from grainmix.sources.select.predicate import parser_of, plain_field
from grainmix.storage.faults import Corrupt
from grainmix.storage.files import FileRef, Files

ONE_VALUE = "Name a field with one number, text or date for each record."

_BATCH = 2048


def read_fields(
    file: FileRef,
    names: Sequence[str],
    partition: Partition,
    files: Files,
    indices: Int64s | None = None,
) -> list[Any]:
    """An array for each of some fields, of all of a file's records or of those at `indices`."""
    assert isinstance(file.open, Opener)
    parse = parser_of(file.open.format)

    def read(opened: File) -> list[Any]:
        if isinstance(opened, TokenFile):
            whole = [pa.array(opened.field(name)) for name in names]
            return whole if indices is None else [values.take(indices) for values in whole]
        parts = [[pa.nulls(0)] for _ in names]
        try:
            for rows in _rows(opened, names, partition, parse, indices):
                for own, values, name in zip(parts, zip(*rows, strict=True), names, strict=True):
                    own.append(_array(values, name))
            return list(map(joined, parts, names))
        except ValueError as error:
            raise GrainmixError(f"{file}: {error}. {ONE_VALUE}") from None

    try:
        return files.use(file._replace(advice=""), read)  # a wrong name is no fault of the file
    except Corrupt as error:
        raise GrainmixError(f"{file} has a bad record: {error}{file.advice}") from error


def _rows(
    file: File,
    names: Sequence[str],
    partition: Partition,
    parse: Callable[[Any], Any],
    indices: Int64s | None,
) -> Iterator[list[list[Any]]]:
    """The values of each record, a batch at a time."""
    stored_names = dict.fromkeys(n for name in names for n in (name.split(".")[0], name))
    columns = tuple(sorted(stored_names, key=partition.__contains__))
    wanted = np.arange(file.count) if indices is None else indices
    for first in range(0, len(wanted), _BATCH):
        some, rows = wanted[first : first + _BATCH], []
        chunk = file.read(some, columns, indices is None)
        chunk = with_fields(chunk, partition, columns) if partition else chunk
        for index, stored in zip(some.tolist(), chunk.records(), strict=True):
            try:
                if type(stored) is Fault:
                    raise BadRecord(stored.message)
                record = dict.fromkeys(names) if stored is None else parse(stored)
                rows.append([plain_field(record, name, "an option") for name in names])
            except BadRecord as error:
                raise Corrupt(f"{file.where(index)}: {error}") from None
        yield rows


def _array(values: Sequence[Any], name: str) -> Any:
    try:
        return pa.array(values)
    except (ValueError, TypeError, OverflowError) as error:
        cause = f"holds values of several kinds ({printable(error)})"
        raise ValueError(f"the field {quote(name)} {cause}") from None
