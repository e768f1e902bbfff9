"""Arrow files, and the folders of them that Hugging Face's `save_to_disk` writes.

A file holds messages: a schema, then batches of rows. Hugging Face writes no footer, so the
messages' headers are walked once, and the cache keeps where each message is.
"""

import os
import re
import struct
from collections.abc import Iterator, Sequence, Set
from typing import Any

import numpy as np

from grainmix.errors import GrainmixError, listing, printable
from grainmix.formats.blocks import BLOCK_BYTES, Blocks
from grainmix.formats.chunk import Chunk, Int64s
from grainmix.formats.columns import pa, parse, present, read_batches
from grainmix.formats.file import COPY_AGAIN, Format
from grainmix.storage.datafile import DataFile
from grainmix.storage.faults import Corrupt, Unreadable
from grainmix.storage.spans import split

_FILE_MAGIC = b"ARROW1\0\0"
_MARKER = b"\xff\xff\xff\xff"
_SCHEMA, _DICTIONARY, _BATCH = 1, 2, 3
_HEADER_GUESS = 4096


class ArrowFile:
    """An open Arrow file, whose stored records are its rows as dicts."""

    warning: str | None = None

    def __init__(self, path: str) -> None:
        self._file = DataFile(path)
        messages = self._file.cached("messages", self._walk).view(np.int64).reshape(-1, 5).copy()
        kinds = messages[:, 0]
        others = {at: stop - at for at, stop in messages[kinds != _BATCH, 1:3].tolist()}
        self._leading = dict(zip(others, self._file.read([*others.items()]), strict=True))
        """By their starts, the messages that batches depend on: the schema, and dictionaries."""
        try:
            self._schema = pa.ipc.read_schema(pa.py_buffer(self._leading[min(others)]))
        except (pa.ArrowException, OSError) as error:
            raise Unreadable(f"has a damaged schema ({printable(error)}). {COPY_AGAIN}") from None
        batches = messages[(kinds == _BATCH) & (messages[:, 3] > 0)]
        self._starts, self._stops, rows, compressed = batches[:, 1:].T
        self._firsts = np.cumsum([0, *rows])
        self.count = int(self._firsts[-1])
        self.random_access = not compressed.any()
        opens_block = np.diff(self._starts // BLOCK_BYTES, prepend=-1) > 0
        self.blocks = Blocks.starting_at(self._firsts[:-1][opens_block], self.count)
        self._edges = np.append(self._starts[opens_block], self._stops[-1:])
        self._places = {name: place for place, name in enumerate(self._schema.names)}
        self._checked: set[tuple[int, tuple[str, ...]]] = set()

    def read(
        self, indices: Int64s, columns: Sequence[str] | None, by_blocks: bool = False
    ) -> Chunk:
        names = present(columns, self._places) or tuple(self._places)
        parts = split(self._firsts, indices).items()
        rows = [(self._batch(n, names), indices[some] - self._firsts[n]) for n, some in parts]
        return read_batches(rows, columns)

    def where(self, index: int) -> str:
        return f"row {index:,}"

    def _batch(self, number: int, names: tuple[str, ...]) -> Any:
        """A batch is only decoded whole, so its block is always fetched. `names` are checked."""
        span = self._starts[number : number + 1], self._stops[number : number + 1]
        data, (start,), (stop,) = self._file.take(*span, edges=self._edges)
        leading = [message for at, message in self._leading.items() if at < self._starts[number]]
        try:
            if len(leading) > 1:
                stream = b"".join([*leading, data[start:stop].data])
                batch = pa.ipc.open_stream(stream).read_next_batch()
            else:  # nothing is copied
                batch = pa.ipc.read_record_batch(pa.py_buffer(data[start:stop]), self._schema)
            if (number, names) not in self._checked:  # a wrong offset could crash the process
                batch.select([self._places[name] for name in names]).validate(full=True)
                self._checked.add((number, names))
        except (pa.ArrowException, OSError) as error:
            raise Corrupt(
                f"its batch of rows is damaged ({printable(error)}). {COPY_AGAIN}"
            ) from None
        return batch

    def _walk(self) -> Iterator[bytes]:
        """For each message: its kind, start and stop, its rows, and whether it is compressed."""
        file = self._file
        at = first = len(_FILE_MAGIC) * file.head.startswith(_FILE_MAGIC)
        while at < file.size or at == first:
            try:
                (data,) = file.read([(at, _HEADER_GUESS)])
                marker, size = struct.unpack_from("<4sI", data)
                if marker != _MARKER:
                    raise ValueError
                if size == 0 and at > first:
                    return
                if 8 + size > len(data) and at + 8 + size <= file.size:
                    (data,) = file.read([(at, 8 + size)])
                kind, body, rows, compressed = _header(data[8 : 8 + size])
                stop = at + 8 + size + body
                if (kind == _SCHEMA) != (at == first) or kind > _BATCH or min(body, rows) < 0:
                    raise ValueError
            except (struct.error, ValueError):
                cause = "is not an Arrow file, or is empty" if at == first else "is cut short"
                raise Unreadable(f"{cause} or damaged at byte {at:,}. {COPY_AGAIN}") from None
            if stop > file.size:
                raise Unreadable(
                    f"is cut short: it has {file.size:,} of {stop:,} bytes. {COPY_AGAIN}"
                )
            yield struct.pack("=5q", kind, at, stop, rows, compressed)
            at = stop


def _header(data: bytes) -> tuple[int, int, int, bool]:
    """A message's kind, the bytes in its body, its rows, and whether the body is compressed.

    PyArrow cannot give these without reading the body. The header is a FlatBuffer, whose tables
    begin with the distance back to a list of their fields' offsets.
    """

    def number(code: str, at: int) -> int:
        return int(struct.unpack_from(f"<{code}", data, at)[0]) if at else 0

    def field(table: int, slot: int) -> int:
        offsets = table - number("i", table)
        offset = 4 + 2 * slot < number("H", offsets) and number("H", offsets + 4 + 2 * slot)
        return offset and table + offset

    (message,) = struct.unpack_from("<I", data)
    kind, body = number("B", field(message, 1)), number("q", field(message, 3))
    if kind != _BATCH:
        return kind, body, 0, False
    batch = field(message, 2) + number("I", field(message, 2))
    return kind, body, number("q", field(batch, 0)), bool(field(batch, 3))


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
    companions=re.compile(r"/(state|dataset_info)\.json$|/cache-[^/]*\.arrow$"),
    manifests=("state.json", "dataset_dict.json"),
    members=_members,
)
