"""Arrow files, and the folders of them that Hugging Face's `save_to_disk` writes.

Most batches are read where they lie. One that is compressed, has dictionaries or has another byte
order is decoded once into the cache.
"""

import contextlib
import functools
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any

import numpy as np
import pyarrow as pa

from grainmix.errors import GrainmixError, listing, printable
from grainmix.formats.arrow_ipc import Ipc, Message
from grainmix.formats.blocks import BLOCK_BYTES, Blocks
from grainmix.formats.chunk import Chunk, Int64s
from grainmix.formats.columns import damage_as, parse, present, read_batches
from grainmix.formats.file import Format, RecordKind
from grainmix.storage.datafile import DataFile
from grainmix.storage.faults import Corrupt, Unreadable
from grainmix.storage.spans import split

_COPY_BYTES = 16 << 10


class ArrowFile:
    """An open Arrow file, whose stored records are its rows as dicts."""

    warning: str | None = None

    def __init__(self, path: str) -> None:
        self._file = DataFile(path)
        with damage_as(Unreadable, "is cut short, damaged or not an Arrow file"):
            self._ipc = Ipc(self._file)
            self._places = {name: place for place, name in enumerate(self._ipc.schema.names)}
            table = self._file.cached("batches", self._find_batches).view(np.int64).copy()
        self._is_plain, self.random_access = map(bool, table[-2:])
        self._messages = table[:-2].reshape(-1, 3)
        self._numbers = np.flatnonzero(self._messages[:, 2] > 0)
        """For each batch that has rows, its place in `_messages`."""
        starts, stops, rows = self._messages[self._numbers].T
        self._firsts = np.cumsum([0, *rows])
        self.count = int(self._firsts[-1])
        self._openers = np.flatnonzero(np.diff(starts // BLOCK_BYTES, prepend=-1))
        """The first batch of each block."""
        self.blocks = Blocks.starting_at(self._firsts[self._openers], self.count)
        self._block_starts = np.minimum.reduceat(starts, self._openers)
        self._block_stops = np.maximum.reduceat(stops, self._openers)
        self._checked: set[tuple[int, tuple[str, ...]]] = set()

    def read(
        self, indices: Int64s, columns: Sequence[str] | None, by_blocks: bool = False
    ) -> Chunk:
        names = present(columns, self._places) or tuple(self._places)
        parts = {
            n: indices[some] - self._firsts[n] for n, some in split(self._firsts, indices).items()
        }
        rows = [(self._batch(n, names, len(some)), some) for n, some in parts.items()]
        return read_batches(rows, columns)

    def where(self, index: int) -> str:
        return f"row {index:,}"

    def _batch(self, number: int, names: tuple[str, ...], rows: int) -> Any:
        """A batch whose columns `names` are checked, since a wrong offset could crash PyArrow."""
        with damage_as(Corrupt, "its batch of rows is damaged"):
            if not self._is_plain:
                build = functools.partial(self._decoded, number, names)
                return self._file.cached(("batch", number, names), build, _load_batch)
            data = pa.py_buffer(self._bytes(number, rows))
            batch = pa.ipc.read_record_batch(data, self._ipc.schema)
            if (number, names) not in self._checked:
                self._select(batch, names)
                self._checked.add((number, names))
            return batch

    def _bytes(self, number: int, rows: float = math.inf) -> Any:
        """A batch is only decoded whole, so a remote file always fetches its block.

        A local batch is copied, which a truncation cannot crash, unless too few `rows` are wanted.
        """
        start, stop, _ = self._messages[self._numbers[number]]
        if not self._file.may_stall and stop - start <= _COPY_BYTES * (rows + 16):
            return self._file.take(np.array([start]), np.array([stop]))[0]
        block = self._openers.searchsorted(number, "right") - 1
        first, last = int(self._block_starts[block]), int(self._block_stops[block])
        return self._file.array(first, last - first)[start - first : stop - first]

    def _decoded(self, number: int, names: tuple[str, ...]) -> Iterator[Any]:
        batch = self._ipc.decode(self._messages, self._numbers[number], self._bytes(number))
        batch, sink = self._select(batch, names), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)
        yield np.frombuffer(sink.getvalue(), np.uint8)

    def _select(self, batch: Any, names: tuple[str, ...]) -> Any:
        """Dates and decimals have no offsets, and PyArrow reads those that its check refuses."""
        selected = batch.select([self._places[name] for name in names])
        selected.validate()
        for column in selected.columns:
            if not (pa.types.is_temporal(column.type) or pa.types.is_decimal(column.type)):
                column.validate(full=True)
        return selected

    def _find_batches(self) -> Iterator[Any]:
        """Each message's place and rows, and then `_is_plain` and `random_access`."""
        ipc, messages = self._ipc, np.array(list(self._ipc.messages()), np.int64).reshape(-1, 3)
        is_plain = is_uncompressed = True
        for number in np.flatnonzero(messages[:, 2] > 0)[:1]:
            blank = ipc.without_body(Message(*messages[number].tolist()))
            is_plain = _succeeds(pa.ipc.read_record_batch, pa.py_buffer(blank), ipc.schema)
            is_uncompressed = is_plain or _succeeds(ipc.decode, messages, number, blank)
        yield np.append(messages, [is_plain and ipc.is_native, is_uncompressed])


def _succeeds(decode: Callable[..., Any], *args: Any) -> bool:
    with contextlib.suppress(Corrupt), damage_as(Corrupt, ""):
        decode(*args)
        return True
    return False


def _load_batch(data: Any) -> Any:
    return pa.ipc.open_stream(pa.py_buffer(data)).read_next_batch()


def _members(path: str, fields: Any, present: Set[str]) -> list[str]:
    """The files that a state.json lists. `map` may have left others beside them."""
    folder = os.path.dirname(path)
    if os.path.basename(path) == "dataset_dict.json" and (splits := fields["splits"]):
        raise GrainmixError(
            f"{printable(folder)} is a Hugging Face DatasetDict, which holds splits "
            f"({listing(splits)}). Name one, as in {printable(os.path.join(folder, splits[0]))}."
        )
    return [os.path.join(folder, entry["filename"]) for entry in fields["_data_files"]]


FORMAT = Format(
    "arrow",
    re.compile(r"\.(arrows?|feather)$", re.IGNORECASE),
    ArrowFile,
    parse=parse,
    record_kind=RecordKind.ROWS,
    may_end_anywhere=True,
    companions=re.compile(r"/(state|dataset_info)\.json$|/cache-[^/]*\.arrow$"),
    manifests=("state.json", "dataset_dict.json"),
    members=_members,
)
