"""A source's `attributes`: finding the tables, and lining their rows up with its records."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq

from grainmix.errors import GrainmixError, printable, quote
from grainmix.formats.find import find_files
from grainmix.formats.stored_fields import reading
from grainmix.formats.table import format_of
from grainmix.sources.reader import Reader
from grainmix.sources.source import OpenSource
from grainmix.storage.datafile import DataFile
from grainmix.storage.faults import Unreadable
from grainmix.storage.files import FileRef

ONE_EACH = "Give each data file a table of its own name, with a row for each of its records."

_ENDING = re.compile(r"(\.\w+)?(\.(gz|zstd?|bz2|xz))?(\?.*)?$")
_REMEDY = 'Copy it again, or narrow the pattern of "attributes".'


class Table:
    """One Parquet or JSONL file of attributes. A name with dots leads into nested objects."""

    def __init__(self, path: str) -> None:
        self.path, self._file, self._whole = path, DataFile(path), None
        if (format := format_of(path)) not in ("parquet", "jsonl"):
            raise Unreadable('is neither Parquet nor JSONL, as "attributes" must be. Convert it.')
        with reading(self._file, _REMEDY):
            if format == "parquet":
                self._footer = pq.read_metadata(self._file.open(buffer=0))
                self.rows, schema = self._footer.num_rows, self._footer.schema.to_arrow_schema()
                self.names = _flat(schema.empty_table()).column_names
            else:
                with self._file.unpacked() as stream:
                    has_rows = bool(data := stream.read().strip())
                whole = pyarrow.json.read_json(pa.BufferReader(data)) if has_rows else pa.table({})
                self._whole = _flat(whole)
                self.rows, self.names = whole.num_rows, self._whole.column_names

    def column(self, name: str) -> Any:
        if name not in self.names:
            if not self.rows:
                return pa.nulls(0)
            raise Unreadable(f"lacks the column {quote(name)}, which other tables have. Add it.")
        if self._whole is not None:
            return self._whole[name]
        with reading(self._file, _REMEDY):
            file = pq.ParquetFile(self._file.open(buffer=0), metadata=self._footer)
            return _flat(file.read([name]))[name]


class Rows(NamedTuple):
    """Where the rows of each of a source's files are, among `tables` laid end to end."""

    tables: list[Table]
    firsts: list[int]
    is_in_doubt: bool = False
    """Whether the names of the files sort in another order than their numbers."""


def line_up(source: OpenSource, folder: str | None, reader: Reader) -> list[Rows]:
    """The rows of each set of columns. Tables that do not fit the records are refused."""

    def opened(path: str) -> Table:
        return reader.files.retry(FileRef(source.name, path), lambda: Table(path))

    sets = defaultdict[frozenset[str], list[Table]](list)
    for pattern in source.decoder.source.attributes or ():
        try:
            paths = reader.files.retry(FileRef(source.name, ""), _finder(pattern, folder))
        except GrainmixError as error:
            raise GrainmixError(f'source {quote(source.name)}: in "attributes", {error}') from None
        tables = reader.reads.map(opened, paths)
        sets[frozenset(name for table in tables for name in table.names)] += tables
    return [_rows(source, tables) for tables in sets.values()]


def _finder(pattern: str, folder: str | None) -> Any:
    return lambda: find_files([pattern], folder)


def _rows(source: OpenSource, tables: list[Table]) -> Rows:
    """Pairs tables with files by name. Failing that, both are laid end to end in sorted order."""
    paths, counts = source.paths, source.fingerprint.counts
    who, rows = f"source {quote(source.name)}", sum(table.rows for table in tables)
    named = defaultdict[str, list[Table]](list)
    for table in tables:
        named[_stem(table.path)].append(table)
    paired = [_nearest(path, named[_stem(path)]) for path in paths]
    own = list(dict.fromkeys(filter(None, paired)))
    by_path = sorted(range(len(paths)), key=paths.__getitem__)
    if len(own) == len(paths) and (len(tables) == len(paths) or rows != sum(counts)):
        _check_pairs(source, own)
    if [table.rows for table in own] == list(counts):
        return Rows(own, source.firsts[:-1].tolist())
    if len(tables) == len(paths):
        _check_pairs(source, [table for _, table in sorted(zip(by_path, tables, strict=True))])
    if rows != sum(counts):
        alone = paths[paired.index(None)] if None in paired else ""
        lacks = f" None is named after {printable(alone)}." * bool(alone)
        raise GrainmixError(
            f'{who}: its "attributes" have {rows:,} rows, in {printable(tables[0].path)} and '
            f"{len(tables) - 1:,} more, and it has {sum(counts):,} records.{lacks} {ONE_EACH}"
        )
    firsts, first = [0] * len(paths), 0
    for number in by_path:
        firsts[number], first = first, first + counts[number]
    orders = (sorted(paths), [table.path for table in tables])
    return Rows(tables, firsts, any(sorted(names, key=_numbered) != names for names in orders))


def _check_pairs(source: OpenSource, tables: Sequence[Table]) -> None:
    for number, (table, count) in enumerate(zip(tables, source.fingerprint.counts, strict=True)):
        if table.rows != count:
            raise GrainmixError(
                f"{source.file(number)} has {count:,} records, and its attributes "
                f"{printable(table.path)} have {table.rows:,} rows. {ONE_EACH}"
            )


def _nearest(path: str, tables: Sequence[Table]) -> Table | None:
    """Of tables with a file's name, the only one that has the most folders in common with it."""
    folders = set(path.split("/"))
    shared = [len(folders.intersection(table.path.split("/"))) for table in tables]
    most = max(shared, default=0)
    return tables[shared.index(most)] if shared.count(most) == 1 else None


def _stem(path: str) -> str:
    return _ENDING.sub("", os.path.basename(path), count=1)


def _numbered(path: str) -> str:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), path)


def _flat(table: pa.Table) -> pa.Table:
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table
