"""JSON records, read at random through a cached index of where they are.

Plain JSONL is read in place. The records of any other file (compressed, UTF-16, indented, or one
array) are first unpacked into the cache.
"""

import codecs
import json
import os
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import numpy as np
import pydantic_core
import xxhash
from numpy.typing import NDArray

from grainmix.errors import printable
from grainmix.formats import foreign, textfile
from grainmix.formats.blocks import Blocks
from grainmix.formats.chunk import Chunk, Int64s
from grainmix.formats.file import Format, RecordKind
from grainmix.formats.records import BadRecord
from grainmix.limits import MAX_RECORD_BYTES
from grainmix.progress import progress
from grainmix.storage.datafile import DataFile

_ENTRY = np.dtype([("start", "<u8"), ("size", "<u4"), ("line", "<u8")])
_NAMES = re.compile(r"\.(jsonl|ndjson|json)(\.\w+)?$", re.IGNORECASE)
_SCAN_BYTES = 1 << 20
_NEWLINE = ord("\n")
_LAYOUT = b" \t\r\n" + codecs.BOM_UTF8


class JsonlFile:
    """An open file of JSON, whose stored records are its values as bytes."""

    warning: str | None = None

    def __init__(self, path: str) -> None:
        self._file = DataFile(path)
        unpacked, index, digest = self._cached()
        self.digest: str = digest
        """A hash of all the records, which line ends, indentation and compression leave alone."""
        self.count, self.random_access = len(index), unpacked is None or not self._is_compressed()
        self.blocks = Blocks.even(self.count, self._file.size if unpacked is None else 0)
        self._edges = np.append(
            index["start"][self.blocks.firsts].astype(np.int64), self._file.size
        )

    def read(
        self, indices: Int64s, columns: Sequence[str] | None, by_blocks: bool = False
    ) -> Chunk:
        data, index, _ = self._cached()
        entries = index[indices]
        starts = entries["start"].astype(np.int64)
        stops = starts + entries["size"]
        if data is None:
            edges = self._edges if by_blocks else None
            data, starts, stops = self._file.take(starts, stops, edges=edges)
        view, spans = data.data, zip(starts.tolist(), stops.tolist(), strict=True)
        return Chunk.of_values([_trimmed(bytes(view[a:b])) for a, b in spans])

    def where(self, index: int) -> str:
        lines = self._cached()[1]["line"]
        shared = np.count_nonzero(lines[max(0, index - 1) : index + 2] == lines[index]) > 1
        return f"line {lines[index]:,}" + f", record {index:,}" * int(shared)

    def _is_compressed(self) -> bool:
        """The usual names save a request for the file's head."""
        named = self._file.path.endswith((".zst", ".gz", ".bz2", ".xz"))
        return named or foreign.is_compressed(self._file.head)

    def _cached(self) -> Any:
        return self._file.cached("jsonl index and digest", self._build, _load)

    def _build(self) -> Iterator[Any]:
        """The records if they are not read in place, the index, their size, and the digest."""
        try:
            parse(_trimmed(self._file.head.partition(b"\n")[0]))
        except BadRecord:  # unless the content is of another kind, this is one bad record
            foreign.refuse("", self._file.head, "jsonl")
        title = f"Indexing {os.path.basename(self._file.path)}"
        with progress(title, self._file.size, in_bytes=True) as advance:
            plain = not self._is_compressed() and textfile.is_plain_jsonl(self._file)
            digest = _Digest()
            yield from (_index_in_place if plain else _unpack)(self._file, advance, digest)
        yield digest.result()


class _Digest:
    """Hashes a file's lines without the blanks around them. No JSON string spans two lines."""

    SIZE = 8

    def __init__(self) -> None:
        self._lines, self._without_blanks = xxhash.xxh3_64(), xxhash.xxh32()

    def add(self, lines: bytes, are_trimmed: bool = False) -> None:
        self._without_blanks.update(lines.translate(None, _LAYOUT))
        if not are_trimmed:
            lines = b"\n".join(filter(None, map(_trimmed, lines.split(b"\n"))))
        self._lines.update(lines)
        self._lines.update(b"\n" * bool(lines))

    def result(self) -> bytes:
        """Older checkpoints and indexes hold only the first four bytes, which ignore all blanks."""
        return self._without_blanks.digest() + self._lines.digest()[:4]


def _load(data: NDArray[np.uint8]) -> tuple[NDArray[np.uint8] | None, NDArray[Any], str]:
    data, digest = data[: -_Digest.SIZE], data[-_Digest.SIZE :].data.hex()
    unpacked = int.from_bytes(data[-8:].data)
    return data[:unpacked] if unpacked else None, data[unpacked:-8].view(_ENTRY), digest


def _unpack(file: DataFile, advance: Callable[[int], None], digest: _Digest) -> Iterator[Any]:
    index, start = bytearray(), 0
    for line, value in textfile.json_values(file, advance):
        index += struct.pack("<QIQ", start, len(value), line)
        start += len(value)
        digest.add(value)
        yield value
    yield from (index, start.to_bytes(8))


def _index_in_place(
    file: DataFile, advance: Callable[[int], None], digest: _Digest
) -> Iterator[Any]:
    start, line = 0, 1
    for block in _blocks(file.open(advance)):
        ends = np.flatnonzero(np.frombuffer(block, np.uint8) == _NEWLINE)
        yield _entries_of(block, ends, start, line).tobytes()
        edges = np.frombuffer(block, np.int8)[np.concatenate([[0], ends[:-1] + 1, ends - 1])]
        digest.add(block[: ends[-1]], are_trimmed=bool(edges.min() > ord(" ")))
        start, line = start + int(ends[-1]) + 1, line + len(ends)
    yield bytes(8)


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    """Blocks that hold a newline. What follows a block's last one begins the next block."""
    parts: list[bytes] = []
    while data := file.read(_SCAN_BYTES):
        parts.append(data)
        if (last := data.rfind(b"\n")) >= 0:
            yield b"".join(parts)
            parts = [data[last + 1 :]]
        elif sum(map(len, parts)) > MAX_RECORD_BYTES:
            break
    yield b"".join([*parts, b"\n"])


def _entries_of(block: bytes, ends: NDArray[np.intp], start: int, line: int) -> NDArray[Any]:
    """The entries for the lines that stop at `ends`, in a block at that `start` and `line`."""
    starts = np.concatenate([[0], ends[:-1] + 1])
    sizes = ends - starts
    if sizes.max() > MAX_RECORD_BYTES:
        raise textfile.too_long(line + int(sizes.argmax()))
    first = np.frombuffer(block, np.uint8)[starts]
    kept = (first > ord(" ")) & (first != codecs.BOM_UTF8[0])
    for at in np.flatnonzero(~kept & (sizes > (first == ord("\r")))).tolist():
        kept[at] = bool(_trimmed(block[starts[at] : ends[at]]))
    lines = np.flatnonzero(kept)
    entries = np.empty(len(lines), _ENTRY)
    entries["start"], entries["size"] = starts[lines] + start, sizes[lines]
    entries["line"] = lines + line
    return entries


def _trimmed(line: bytes) -> bytes:
    """Any line may begin with a byte-order mark, since files get joined by `cat`."""
    return line.removeprefix(codecs.BOM_UTF8).strip()


def parse(raw: bytes) -> Any:
    try:
        return pydantic_core.from_json(raw)
    except ValueError:
        pass  # json is slower, but it takes more, and explains better
    try:
        return json.loads(raw.decode())
    except UnicodeDecodeError as error:
        cause = f"byte {error.start + 1:,} is {raw[error.start]:#x}"
        raise BadRecord(f"it is not valid UTF-8 ({cause}). Save the file as UTF-8.") from None
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno:,}"
    except (ValueError, RecursionError) as error:
        cause = printable(error)
    raise BadRecord(f"it is not valid JSON ({cause}). Mend or remove the record.")


FORMAT = Format(
    "jsonl", _NAMES, JsonlFile, parse=parse, counts_by_scan=True, record_kind=RecordKind.JSON
)
