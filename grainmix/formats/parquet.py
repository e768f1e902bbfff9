"""Parquet files, read by row group.

Parquet can only be decoded a row group at a time, which a shuffle would do for every record. So
the columns in use of a row group are decoded once into the cache, and read there through a map.
"""

import functools
import io
import re
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from grainmix.formats.blocks import Blocks
from grainmix.formats.chunk import Chunk, Int64s
from grainmix.formats.columns import Names, damage_as, flat_ids, ids_column, parse, present, rows_of
from grainmix.formats.file import Format, RecordKind
from grainmix.formats.records import Tokens
from grainmix.storage.datafile import DataFile
from grainmix.storage.faults import Corrupt, Unreadable
from grainmix.storage.spans import joined, split

PACKED = b"grainmix.packed"
"""The key in the schema's metadata that marks a file of `grainmix pack`."""

_BATCH_BYTES = 2 << 20
_BATCH_ROWS = 1024
_TEXT_ROWS = 64
_TAIL_BYTES = 8192
_REQUEST_BYTES = 64 << 20

_decoding = functools.partial(damage_as, Unreadable, "is cut short, damaged or not a Parquet file")


class ParquetFile:
    """An open Parquet file, whose stored records are its rows as dicts."""

    warning: str | None = None
    random_access = True

    def __init__(self, path: str) -> None:
        self._file = DataFile(path)
        file = open_footer(self._file)
        self._metadata, self._packed = file.metadata, is_packed(file)
        self._schema = {field.name: field.type for field in file.schema_arrow}
        sizes = [file.metadata.row_group(n).num_rows for n in range(file.num_row_groups)]
        self._firsts = np.cumsum([0, *sizes])
        self.count = int(self._firsts[-1])  # some writers leave the footer's own total at 0
        self.blocks = Blocks.starting_at(self._firsts, self.count)

    def read(
        self, indices: Int64s, columns: Sequence[str] | None, by_blocks: bool = False
    ) -> Chunk:
        names = present(columns, self._schema)
        parts = split(self._firsts, indices)
        groups = {n: indices[some] - self._firsts[n] for n, some in parts.items()}
        name = ids_column(columns, self._schema)
        if name and not self._packed and (chunk := self._read_ids(groups, name)):
            return chunk
        build = functools.partial(self._as_arrow, names)
        decoded = self._file.each_cached(groups, build, ("rows", names), _load_arrow)
        rows = [
            row
            for (batches, firsts), places in zip(decoded, groups.values(), strict=True)
            for number, some in split(firsts, places).items()
            for row in rows_of(batches[number], places[some] - firsts[number], names)
        ]
        return Chunk.of_values(list(map(_unpacked, rows)) if self._packed else rows)

    def where(self, index: int) -> str:
        return f"row {index:,}"

    def _read_ids(self, groups: dict[int, Int64s], name: str) -> Chunk | None:
        """None if any of these row groups has a row that is not a list of int32 ids."""
        build = functools.partial(self._as_ids, name)
        decoded = self._file.each_cached(groups, build, ("ids", name), _load_ids)
        parts = (
            (ids, edges[rows], edges[rows + 1])
            for (ids, edges), rows in zip(decoded, groups.values(), strict=True)
            if len(edges)
        )
        ids, starts, stops = joined(parts, np.int32)
        return Chunk(starts, stops, ids) if len(starts) == sum(map(len, groups.values())) else None

    def _batches(self, names: Names, number: int) -> Iterator[Any]:
        """A row group's columns, a few MB at a time however large the group is."""
        group = self._metadata.row_group(number)
        chunks = [group.column(k) for k in range(group.num_columns)]
        # Some columns take a request each. All of them lie together, and share one.
        size = sum(chunk.total_compressed_size for chunk in chunks)
        stream = self._file.open(buffer=size if names is None and size < _REQUEST_BYTES else 0)
        step = 1 << 20 if self._file.is_local else _REQUEST_BYTES
        file = _open(stream, metadata=self._metadata, buffer_size=step * (size > step))
        rows, given = _rows_at_once(chunks, group.num_rows, names), 0
        with _decoding():
            for batch in _joined(file.iter_batches(rows, [number], names, use_threads=False)):
                given += batch.num_rows
                yield batch
            if given != group.num_rows:
                raise OSError(f"row group {number:,} has {given:,} of its {group.num_rows:,} rows")

    def _as_arrow(self, names: Names, number: int) -> Iterator[bytes]:
        sink, writer = io.BytesIO(), None
        for batch in self._batches(names, number):
            writer = writer or pa.ipc.new_stream(sink, batch.schema)
            writer.write_batch(batch)
            yield sink.getvalue()
            sink.truncate(sink.seek(0))

    def _as_ids(self, name: str, number: int) -> Iterator[Any]:
        """The ids as int32, the rows' edges, and how many edges: none if any row is not ids."""
        lengths = [np.zeros(1, np.int64)]
        for batch in self._batches((name,), number):
            if (flat := flat_ids(batch.column(name))) is None:
                yield bytes(8)
                return
            lengths.append(flat[1])
            yield flat[0]
        edges = np.concatenate(lengths).cumsum()
        yield from (bytes(4 * int(edges[-1] % 2)), edges, len(edges).to_bytes(8))


def _rows_at_once(chunks: Sequence[Any], rows: int, names: Names) -> int:
    """How many rows of a group to decode in one call.

    Padding and repeats take almost no encoded bytes. The footer counts the values in lists, but
    does not tell how long repeated texts are.
    """
    used = [c for c in chunks if names is None or c.path_in_schema.startswith(names)]
    size = sum(chunk.total_uncompressed_size + 2 * chunk.num_values for chunk in used)
    has_text = any(chunk.physical_type.endswith("BYTE_ARRAY") for chunk in used)
    return min(1 + _BATCH_BYTES * rows // (size + 1), _TEXT_ROWS if has_text else _BATCH_ROWS)


def _joined(batches: Iterator[Any]) -> Iterator[Any]:
    """Joins small batches, since each batch costs time whenever its rows are read."""
    held: list[Any] = []
    size = 0
    for batch in batches:
        if size >= _BATCH_BYTES:
            yield pa.concat_batches(held) if len(held) > 1 else held[0]
            held, size = [], 0
        held.append(batch)
        size += batch.get_total_buffer_size()
    if held:
        yield pa.concat_batches(held) if len(held) > 1 else held[0]


def _load_ids(data: Any) -> tuple[Any, Int64s]:
    cut = len(data) - 8 - 8 * int.from_bytes(data[-8:].data)
    return data[:cut].view(np.int32), data[cut:-8].view(np.int64)


def _load_arrow(data: Any) -> tuple[list[Any], Int64s]:
    batches = list(pa.ipc.open_stream(pa.py_buffer(data)))
    return batches, np.cumsum([0, *(batch.num_rows for batch in batches)])


def _open(stream: IO[bytes], **options: Any) -> Any:
    """Spark's INT96 times are read in microseconds, since nanoseconds end in the year 2262."""
    with _decoding():
        return pq.ParquetFile(
            stream,
            pre_buffer=False,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit="us",
            **options,
        )


def open_footer(file: DataFile) -> Any:
    """A Parquet file of which only the metadata can be read. PyArrow would fetch 64 KB or more."""
    (tail,) = file.read([(max(0, file.size - _TAIL_BYTES), _TAIL_BYTES)])
    missing = int.from_bytes(tail[-8:-4], "little") + 8 - len(tail)
    file.bounds = (max(0, file.size - len(tail) - missing), file.size)
    if tail.endswith(b"PAR1") and 0 < missing <= file.size - len(tail):
        tail = file.read([(file.size - len(tail) - missing, missing)])[0] + tail
    return _open(pa.BufferReader(tail))


def is_packed(file: Any) -> bool:
    return (file.schema_arrow.metadata or {}).get(PACKED) == b"1"


def _unpacked(row: dict[str, Any]) -> Tokens:
    try:
        ids, loss = np.asarray(row["tokens"], np.int32), np.asarray(row["loss_mask"], bool)
        return Tokens(ids, loss, tuple(row["boundaries"][1:].tolist()))
    except (KeyError, TypeError, AttributeError):
        raise Corrupt("it lacks tokens, a loss mask or boundaries. Pack the data again.") from None


FORMAT = Format(
    "parquet",
    re.compile(r"\.(parquet|pq)$", re.IGNORECASE),
    ParquetFile,
    parse=parse,
    record_kind=RecordKind.ROWS,
    decodes_blocks=True,
)
