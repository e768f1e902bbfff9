"""Parquet files.

Parquet can only be decoded a row group at a time, which a shuffle would do for every record. So a
file is decoded once, into an Arrow file in the cache, whose rows are read through a memory map.
"""

import bisect
import itertools
import os
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from grainmix.errors import Extra, printable
from grainmix.formats.chunk import Chunk, Int64s
from grainmix.formats.file import Format
from grainmix.formats.records import Tokens
from grainmix.limits import MAX_RECORD_BYTES
from grainmix.progress import progress
from grainmix.storage.datafile import Damaged, DataFile, path_of
from grainmix.storage.faults import Corrupt, Unreadable

pa: Any = Extra("pyarrow", "parquet", "Parquet")
pq: Any = Extra("pyarrow.parquet", "parquet", "Parquet")

PACKED = b"grainmix.packed"
"""The key in the schema's metadata that marks a file of `grainmix pack`."""

_BATCH_BYTES = 2 << 20
_BATCH_ROWS = 4096


class ParquetFile:
    """An open Parquet file, whose stored records are its rows as dicts."""

    warning: str | None = None

    def __init__(self, path: str) -> None:
        self._file = DataFile(path)
        with path_of(self._file.path).open("rb") as stream:
            file = open_parquet(stream)
            self.count: int = file.metadata.num_rows
            self._packed = is_packed(file)
        self._lock = threading.Lock()
        self._batches: list[dict[str, Any]] = []
        self._firsts: list[int] = []

    def read(self, indices: Int64s, columns: Sequence[str] | None, release_gil: bool) -> Chunk:
        with self._lock:
            if not self._batches:
                self._batches, self._firsts = self._file.cached("arrow", self._build, self._load)
        rows = []
        for index in indices.tolist():
            number = bisect.bisect_right(self._firsts, index) - 1
            rows.append(row_of(self._batches[number], index - self._firsts[number]))
        return Chunk.of_values(list(map(_unpacked, rows)) if self._packed else rows)

    def where(self, index: int) -> str:
        return f"row {index:,}"

    def _build(self, path: Path) -> None:
        title = f"Decoding {os.path.basename(self._file.path)}"
        with path_of(self._file.path).open("rb") as stream, progress(title, self.count) as advance:
            file = open_parquet(stream)
            with path.open("wb") as sink, pa.ipc.new_stream(sink, file.schema_arrow) as writer:
                for batch in batches_of(file):
                    writer.write_batch(batch)
                    advance(batch.num_rows)

    def _load(self, path: Path) -> tuple[list[dict[str, Any]], list[int]]:
        """The batches point into the map, which outlives the descriptor."""
        with pa.memory_map(str(path)) as mapped:
            try:
                batches = list(pa.ipc.open_stream(mapped))
                for batch in batches:
                    batch.validate()
            except (pa.ArrowException, OSError) as error:
                raise Damaged(error) from error
        firsts = [0, *itertools.accumulate(batch.num_rows for batch in batches)]
        if firsts[-1] != self.count:
            raise Damaged(f"it gives {firsts[-1]:,} of its {self.count:,} rows")
        return list(map(columns_of, batches)), firsts


def open_parquet(stream: IO[bytes]) -> Any:
    with _decoding():
        return pq.ParquetFile(
            stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )


def is_packed(file: Any) -> bool:
    return (file.schema_arrow.metadata or {}).get(PACKED) == b"1"


def batches_of(file: Any) -> Iterator[Any]:
    """A file's rows a few MB at a time, however large its row groups are."""
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        fitting = _BATCH_BYTES * group.num_rows // (group.total_byte_size + 1)
        rows = min(max(fitting, 1), _BATCH_ROWS)
        with _decoding():
            yield from file.iter_batches(rows, [number], use_threads=False)


def columns_of(batch: Any) -> dict[str, Any]:
    return dict(zip(batch.schema.names, batch.columns, strict=True))


def row_of(columns: dict[str, Any], index: int) -> dict[str, Any]:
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
