"""The fields that are known without reading records: attributes, indexed ones, and token files'.

Sources that read the same files share one `Fields`, so each column is loaded and sorted once.
"""

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from grainmix.errors import GrainmixError, listing, quote, shown, suggest
from grainmix.formats.chunk import Int64s
from grainmix.formats.stored_fields import StoredFields, fields_path, joined
from grainmix.sources.reader import Reader
from grainmix.sources.select.attributes import ONE_EACH, Rows, Table, line_up
from grainmix.sources.select.columns import Column
from grainmix.sources.select.exclusions import RecordList, hash_of, spellings
from grainmix.sources.select.extract import ONE_VALUE, read_fields
from grainmix.sources.select.selector import key_text
from grainmix.sources.source import OpenSource
from grainmix.storage.files import FileRef
from grainmix.storage.paths import locate

T = TypeVar("T")
log = logging.getLogger("grainmix")

TOKEN_FIELDS = ("length", "id")
_FILES_COMPARED, _RECORDS_COMPARED = 4, 16


class Fields:
    """The columns of one set of files. Each is loaded when it is first asked for."""

    def __init__(self, source: OpenSource, folder: str | None, reader: Reader) -> None:
        self._source, self._reader = source, reader
        self._lock, self._made = threading.RLock(), dict[object, Any]()
        sets = line_up(source, folder, reader)
        self._attributes = {
            name: rows for rows in sets for table in rows.tables for name in table.names
        }
        for rows in sets:
            self._check(rows)
        self._stored, self._firsts = self._open_stored(folder)
        own = TOKEN_FIELDS if source.is_token_file else ()
        self.names = {*self._attributes, *own, *(self._stored.names if self._stored else ())}

    def check_names(self, names: Sequence[str]) -> None:
        """Refuses a field that token files cannot have. Other records may have any."""
        own = sorted(self.names)
        if self._source.is_token_file and (unknown := [n for n in names if n not in own]):
            raise GrainmixError(
                f"source {quote(self._source.name)}: its documents have no field "
                f"{quote(unknown[0])}. Their fields are: {listing(own, 20)}. Others come from "
                f'"attributes". {suggest(unknown[0], own)}'
            )

    def is_attribute(self, name: str) -> bool:
        return name in self._attributes

    def column(self, name: str) -> Column:
        """Any field. One that is not among `names` takes a read of every record."""
        return self._once(name, lambda: Column(self._values(name)))

    def lengths(self, indices: Int64s) -> Int64s:
        """The tokens in some documents of token files."""
        lengths = self._once(0, lambda: self._own("length").fill_null(0).to_numpy())
        return np.asarray(lengths[indices], np.int64)

    def digest(self, name: str) -> str:
        """Of a field's values, but for those of adopted files."""
        records = int(self._source.firsts[-1 - self._source.fingerprint.adopted])
        return self._once(("digest", name), lambda: self.column(name).digest(records))

    def listed(self, records: RecordList) -> tuple[Int64s, int]:
        """The records whose key a list has, and how many of its entries match."""

        def match() -> tuple[Int64s, int]:
            column, wanted, found = self.column(str(records.key)), list[int](), set[int]()
            for first in range(0, len(column.values), 1 << 16):
                values = column.values[first : first + (1 << 16)].to_pylist()
                keys = enumerate((key_text({"": value}, "") for value in values), first)
                pairs = [(at, hash_of(text)) for at, key in keys if key for text in spellings(key)]
                places, hashes = np.array(pairs, np.uint64).reshape(-1, 2).T
                wanted += places[has := records.has(hashes)].tolist()
                found.update(hashes[has].tolist())
            return np.flatnonzero(np.isin(column.codes, wanted)), len(found)

        return self._once(records, match)

    def _once(self, key: object, make: Callable[[], T]) -> T:
        with self._lock:
            if key not in self._made:
                self._made[key] = make()
            made: T = self._made[key]
            return made

    def _values(self, name: str) -> pa.ChunkedArray:
        if name not in self._attributes:
            return self._own(name)
        values = self._of_rows(self._attributes[name], name)
        if name == "length" and self._source.is_token_file:
            self._compare(values, name, "Rename that column.")
        return values

    def _of_rows(self, rows: Rows, name: str) -> pa.ChunkedArray:
        def read(table: Table) -> Any:
            ref = FileRef(self._source.name, table.path)
            return self._reader.files.retry(ref, lambda: table.column(name))

        whole = self._joined(self._reader.reads.map(read, rows.tables), name)
        places = zip(rows.firsts, self._source.fingerprint.counts, strict=True)
        return self._joined([whole.slice(*place) for place in places], name)

    def _own(self, name: str) -> pa.ChunkedArray:
        """A field of the records themselves: from the index, or else from their files."""
        source, stored, whole = self._source, self._stored, None
        if stored and name in stored.names:
            whole = self._reader.files.retry(self._ref, lambda: stored.read([name])[0])

        def part(number: int) -> Any:
            count, first = source.fingerprint.counts[number], self._firsts.get(number)
            if whole is not None and first is not None:
                return whole.slice(first, count)
            if number in source.excluded_files:
                return pa.nulls(count)
            return self._read(number, name)

        return self._joined(self._reader.reads.map(part, range(len(source.paths))), name)

    def _read(self, number: int, name: str, indices: Int64s | None = None) -> Any:
        source = self._source
        partition = source.partitions[number] if source.partitions else {}
        return read_fields(source.files[number], [name], partition, self._reader.files, indices)[0]

    def _joined(self, parts: Sequence[Any], name: str) -> pa.ChunkedArray:
        try:
            return joined(parts, name)
        except ValueError as error:
            who = f"source {quote(self._source.name)}"
            raise GrainmixError(f"{who}: {error}. {ONE_VALUE}") from None

    def _check(self, rows: Rows) -> None:
        """Equal counts do not show that rows are in order. The ids do, if both sides have them."""
        has_ids = all("id" in table.names for table in rows.tables if table.rows)
        is_checked = has_ids and self._compare(self._of_rows(rows, "id"), "id", ONE_EACH)
        if rows.is_in_doubt and not is_checked:
            raise GrainmixError(
                f'source {quote(self._source.name)}: its files or its "attributes" have numbers '
                "that do not sort as their names do, so the order of the rows is in doubt. "
                + ONE_EACH
            )

    def _compare(self, values: pa.ChunkedArray, name: str, remedy: str) -> bool:
        """Refuses `values` that differ from some records' own. False if records lack the field."""
        source, counts = self._source, self._source.fingerprint.counts
        usable = [n for n, count in enumerate(counts) if count and n not in source.excluded_files]
        for number in (usable[at] for at in _spread(len(usable), _FILES_COMPARED)):
            indices = _spread(counts[number], _RECORDS_COMPARED)
            try:
                own = self._read(number, name, indices).to_pylist()
            except GrainmixError:
                return False
            theirs = pc.take(values, source.firsts[number] + indices).to_pylist()
            for index, *pair in zip(indices.tolist(), own, theirs, strict=True):
                first, second = (set(spellings(key_text({"": value}, ""))) for value in pair)
                if first.isdisjoint(second):
                    raise GrainmixError(
                        f"{source.file(number)}, record {index:,}, has the {name} "
                        f'{shown(pair[0])}, and its row of "attributes" has {shown(pair[1])}. '
                        + remedy
                    )
        return True

    def _open_stored(self, folder: str | None) -> tuple[StoredFields | None, dict[int, int]]:
        """The fields beside the source's index, and the first row of each file that they cover."""
        source, index = self._source, self._source.decoder.source.index
        if not (index and source.paths[0]):
            return None, {}
        self._ref = ref = FileRef(source.name, path := fields_path(locate(index, folder)))
        stored = self._reader.files.retry(ref, lambda: StoredFields.open(path))
        if stored is None:
            return None, {}
        rows = enumerate(map(stored.first_row, source.paths, source.counted))
        firsts = {number: row for number, row in rows if row is not None}
        if missing := set(range(len(source.paths))) - firsts.keys() - source.excluded_files:
            log.warning(
                "%s lacks %d of the source's files as they are now, whose records must be read to "
                "be filtered. Run `grainmix index` again.",
                ref,
                len(missing),
            )
        return stored if firsts else None, firsts


class Pools:
    """One `Fields` for each set of files that sources have in common."""

    def __init__(self, folder: str | None, reader: Reader) -> None:
        self._folder, self._reader = folder, reader
        self._lock, self._pools = threading.Lock(), dict[object, list[Any]]()

    def of(self, source: OpenSource) -> Fields:
        entry = source.decoder.source
        with self._lock:
            key = (id(source.files), entry.attributes, entry.index)
            pool = self._pools.setdefault(key, [threading.Lock(), source.files, None])
        with pool[0]:
            if pool[2] is None:
                try:
                    pool[2] = Fields(source, self._folder, self._reader)
                except GrainmixError as error:
                    pool[2] = error
        if isinstance(fields := pool[2], Fields):
            return fields
        raise fields

    def unstored(self, source: OpenSource, name: str) -> Column | None:
        """A field that no stored record shows: an attribute, or a field of token files."""
        if not (source.decoder.source.attributes or source.is_token_file):
            return None
        fields = self.of(source)
        is_own = source.is_token_file and name in fields.names
        return fields.column(name) if is_own or fields.is_attribute(name) else None


def _spread(size: int, count: int) -> Int64s:
    """Up to `count` numbers below `size`, from the first to the last."""
    return np.unique(np.linspace(0, size - 1, min(count, size)).astype(np.int64))
