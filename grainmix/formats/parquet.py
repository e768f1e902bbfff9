"""Parquet files.

Parquet can only be decoded a row group at a time, which a shuffle would do for every record. So a
row group is decoded once, into the cache, and its rows are read through a memory map.
"""

import functools
import io
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from grainmix.errors import Extra, printable
from grainmix.formats.chunk import Chunk, Int64s
from grainmix.formats.file import Format
from grainmix.formats.records import Tokens
from grainmix.limits import MAX_RECORD_BYTES
from grainmix.storage.datafile import DataFile
from grainmix.storage.faults import Corrupt, Unreadable

pa: Any = Extra("pyarrow", "parquet", "Parquet")
pq: Any = Extra("pyarrow.parquet", "parquet", "Parquet")

PACKED = b"grainmix.packed"
"""The key in the schema's metadata that marks a file of `grainmix pack`."""

_BATCH_BYTES = 2 << 20


class ParquetFile:
    """An open Parquet file, whose stored records are its rows as dicts."""

    warning: str | None = None

    def __init__(self, path: str) -> None:
        self._file = DataFile(path)
        self._parquet = open_parquet(self._file.open())
        metadata = self._parquet.metadata
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        self._firsts = np.cumsum([0, *(group.num_rows for group in groups)])
        self.count = int(self._firsts[-1])
        self._lock = threading.Lock()

    def read(self, indices: Int64s, columns: Sequence[str] | None, release_gil: bool) -> Chunk:
        rows = []
        for group, places in split(self._firsts, indices):
            with self._lock:
                build = functools.partial(self._decode, group)
                batches, firsts = self._file.cached(f"row group {group}", build, _load)
            for number, local in split(firsts, places):
                rows += [_row(batches[number], index) for index in local.tolist()]
        return Chunk.of_values(list(map(_unpacked, rows)) if is_packed(self._parquet) else rows)

    def where(self, index: int) -> str:
        return f"row {index:,}"

    def _decode(self, number: int) -> Iterator[bytes]:
        """A row group as an Arrow stream, a few MB at a time however large the group is."""
        group = self._parquet.metadata.row_group(number)
        rows = min(max(_BATCH_BYTES * group.num_rows // (group.total_byte_size + 1), 1), 4096)
        sink = io.BytesIO()
        with _decoding(), pa.ipc.new_stream(sink, self._parquet.schema_arrow) as writer:
            for batch in self._parquet.iter_batches(rows, [number], use_threads=False):
                writer.write_batch(batch)
                yield sink.getvalue()
                sink.truncate(sink.seek(0))


def split(firsts: Int64s, indices: Int64s) -> Iterator[tuple[int, Int64s]]:
    """Each part that ascending `indices` fall in, and the indices counted from its first."""
    numbers = firsts.searchsorted(indices, "right") - 1
    for number in np.unique(numbers).tolist():
        yield number, indices[numbers == number] - firsts[number]


def _load(data: Any) -> tuple[list[dict[str, Any]], Int64s]:
    batches = list(pa.ipc.open_stream(pa.py_buffer(data)))
    columns = [dict(zip(batch.schema.names, batch.columns, strict=True)) for batch in batches]
    return columns, np.cumsum([0, *(batch.num_rows for batch in batches)])


def open_parquet(stream: IO[bytes]) -> Any:
    with _decoding():
        return pq.ParquetFile(
            stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )


def is_packed(file: Any) -> bool:
    return (file.schema_arrow.metadata or {}).get(PACKED) == b"1"


def _row(columns: dict[str, Any], index: int) -> dict[str, Any]:
    try:
        row = {name: _value(column[index]) for name, column in columns.items()}
    except (ValueError, OverflowError) as error:
        raise Corrupt(f"it cannot be decoded ({printable(error)}). Mend the record.") from None
    for value in row.values():
        size = len(value) if isinstance(value, str | bytes) else getattr(value, "nbytes", 0)
        if size > MAX_RECORD_BYTES:
            limit = f"the limit of {MAX_RECORD_BYTES >> 20} MB"
            raise Corrupt(f"it is over {limit} for a record. Split it into several.")
    return row


def _value(cell: Any) -> Any:
    """Lists of numbers become arrays, with no Python object for each number."""
    if isinstance(cell, pa.ListScalar) and (items := cell.values) is not None:
        kind, types = items.type, pa.types
        numbers = types.is_integer(kind) or types.is_boolean(kind) or types.is_floating(kind)
        if numbers and not items.null_count:
            return items.to_numpy(zero_copy_only=False, writable=True)
    elif isinstance(cell, pa.TimestampScalar) and cell.type.unit == "ns":
        cell = cell.cast(pa.timestamp("us", cell.type.tz), safe=False)  # all that datetime holds
    return cell.as_py()


def _unpacked(row: dict[str, Any]) -> Tokens:
    try:
        ids, loss = np.asarray(row["tokens"], np.int32), np.asarray(row["loss_mask"], bool)
        return Tokens(ids, loss, tuple(row["boundaries"][1:].tolist()))
    except (KeyError, TypeError, AttributeError):
        raise Corrupt("it lacks tokens, a loss mask or boundaries. Pack the data again.") from None


@contextmanager
def _decoding() -> Iterator[None]:
    """PyArrow reports some damage as an `OSError`, which unlike the storage's has no number."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
            raise
        raise Unreadable(
            f"is cut short, damaged or not a Parquet file ({printable(error)}). Copy it again, "
            "or narrow the pattern to leave it out."
        ) from error


FORMAT = Format("parquet", re.compile(r"\.(parquet|pq)$", re.IGNORECASE), ParquetFile)
