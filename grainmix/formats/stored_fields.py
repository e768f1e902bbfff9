"""The fields that `grainmix index --fields` stores beside an index.

They are one Parquet table with a row for each record. Its metadata lists the data files with their
stamps, so that rows are never taken for those of a file that has changed.
"""

import contextlib
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import TypeAdapter

from grainmix.errors import printable, quote
from grainmix.formats.counted import Counted
from grainmix.storage import fs
from grainmix.storage.datafile import DataFile
from grainmix.storage.faults import Unreadable

_FILES = b"grainmix.files"
_ENTRIES = TypeAdapter(list[tuple[str, Counted]])
_REMEDY = "Delete it and run `grainmix index` with --fields."


def fields_path(index: str) -> str:
    """Where the fields of the index at `index` are. No pattern for data files matches it."""
    return f"{index}.fields"


class StoredFields:
    """An open table of fields."""

    def __init__(self, path: str) -> None:
        self._file, self._rows = DataFile(path), defaultdict[str, list[tuple[Counted, int]]](list)
        with reading(self._file, _REMEDY):
            self._table = pq.ParquetFile(self._file.open(buffer=0))
            entries = _ENTRIES.validate_json(self._table.schema_arrow.metadata[_FILES])
        self.names: list[str] = self._table.schema_arrow.names
        firsts = itertools.accumulate([0, *(counted.records for _, counted in entries)])
        for (name, counted), first in zip(entries, firsts, strict=False):
            self._rows[name].append((counted, first))

    @classmethod
    def open(cls, path: str) -> "StoredFields | None":
        """None if there is no such file."""
        return cls(path) if fs.exists(path) else None

    def first_row(self, path: str, counted: Counted, same_version: bool = False) -> int | None:
        """Where the rows of a data file begin, or None if the table lacks the file as it is now."""
        fitting = [(own, row) for own, row in self._rows[_name(path)] if own.fits(counted)]
        current = [row for own, row in fitting if own.version == counted.version != ""]
        return next(iter(current if same_version else current or [r for _, r in fitting]), None)

    def read(self, names: Sequence[str]) -> pa.Table:
        with reading(self._file, _REMEDY):
            return self._table.read(list(names))


def write_fields(path: str, files: Mapping[str, Counted], table: pa.Table) -> None:
    """`table` has the rows of `files`, by their paths, one file after another."""
    entries = [(_name(file), counted._replace(runs=None)) for file, counted in files.items()]
    table = table.replace_schema_metadata({_FILES: json.dumps(entries)})
    pq.write_table(table, data := pa.BufferOutputStream(), compression="zstd")
    fs.write_bytes(path, data.getvalue().to_pybytes())


@contextlib.contextmanager
def reading(file: DataFile, remedy: str) -> Iterator[None]:
    """Checks that all that PyArrow reads meanwhile is of one version of a sound table."""
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
        if getattr(error, "errno", None):
            raise
        file.check_unchanged()
        cause = f"is no table that can be read ({printable(error)[:200]})"
        raise Unreadable(f"{cause}. {remedy}") from error
    file.check_unchanged()


def joined(parts: Sequence[Any], name: str) -> pa.ChunkedArray:
    """The arrays `parts` of a field, end to end and in one type.

    Raises:
        ValueError: With words on what the field holds.
    """
    tables = []
    for part in parts:
        kind = part.type.value_type if pa.types.is_dictionary(part.type) else part.type
        if pa.types.is_nested(kind):
            raise ValueError(f"the field {quote(name)} holds lists or objects")
        is_text = "string" in str(kind) or "binary" in str(kind)
        kind = pa.large_string() if is_text else pa.float32() if kind == pa.float16() else kind
        tables.append(pa.table({name: part.cast(kind)}))
    try:
        return pa.concat_tables(tables, promote_options="permissive")[0]
    except pa.ArrowException:
        kinds = sorted({str(table[0].type) for table in tables} - {"null"})
        raise ValueError(f"the field {quote(name)} holds both {' and '.join(kinds)}") from None


def _name(path: str) -> str:
    """What a file keeps of its path when it is moved: its name, and its partition."""
    *folders, name = path.partition("?")[0].split("/")
    return "/".join([*(folder for folder in folders if "=" in folder), name])
