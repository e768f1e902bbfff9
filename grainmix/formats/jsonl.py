"""JSONL files, read at random through a cached index of where their lines are."""

import codecs
import json
import os
import re
import shlex
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pydantic_core
from numpy.typing import NDArray

from grainmix.errors import printable
from grainmix.formats import sniff
from grainmix.formats.chunk import Chunk, Int64s
from grainmix.formats.file import Format
from grainmix.formats.records import BadRecord
from grainmix.limits import MAX_RECORD_BYTES
from grainmix.progress import progress
from grainmix.storage.datafile import Damaged, DataFile, path_of
from grainmix.storage.faults import Unreadable
from grainmix.storage.ranges import open_and_read

# An index is an entry for each line that is not blank, then their count.
_ENTRY = np.dtype([("start", "<u8"), ("size", "<u4"), ("line", "<u8")])
_FOOTER = struct.Struct("<Q8s")
_MAGIC = b"gmindex1"
_NAMES = re.compile(r"\.(jsonl|ndjson|json)(\.\w+)?$", re.IGNORECASE)
_BLOCK_BYTES = 1 << 20
_NEWLINE = ord("\n")


class JsonlFile:
    """An open JSONL file, whose stored records are its lines as bytes."""

    warning: str | None = None

    def __init__(self, path: str) -> None:
        self._file = DataFile(path)
        if form := sniff.obstacle(self._file.head):
            raise Unreadable(
                f"is {form}, which cannot be read at random. Convert it, and use the entry that "
                f"this prints: {_convert_command(path)}"
            )
        self._index, self.count = self._file.cached("index", self._build, _load)

    def read(self, indices: Int64s, columns: Sequence[str] | None, release_gil: bool) -> Chunk:
        entries = self._entries(indices.tolist(), release_gil)
        starts, sizes = entries["start"].tolist(), entries["size"].tolist()
        if max(starts) >= self._file.size or max(sizes) > MAX_RECORD_BYTES:
            raise self._discard_index()
        # A byte more on each side shows whether the index really points at a line.
        spans = [(s - 1, n + 2) if s else (0, n + 1) for s, n in zip(starts, sizes, strict=True)]
        records = []
        for start, size, data in zip(
            starts, sizes, self._file.read(spans, release_gil), strict=True
        ):
            if not start:
                data = b"\n" + data
            if start + size == self._file.size:
                data += b"\n"
            if not size or data.find(b"\n", 1) != size + 1 or data[0] != _NEWLINE:
                raise self._discard_index()
            records.append(_trimmed(data[1:]))
        return Chunk.of_values(records)

    def where(self, index: int) -> str:
        return f"line {self._entries([index], False)['line'][0]:,}"

    def _entries(self, indices: Sequence[int], release_gil: bool) -> NDArray[Any]:
        """The index is open only for a moment, so it holds neither memory nor a descriptor."""
        size = _ENTRY.itemsize
        try:
            entries = open_and_read(self._index, [(i * size, size) for i in indices], release_gil)
            return np.frombuffer(b"".join(entries), _ENTRY, len(indices))
        except (FileNotFoundError, ValueError):
            raise self._discard_index() from None

    def _discard_index(self) -> OSError:
        """The caller opens the file again after an `OSError`, which builds a new index."""
        self._index.unlink(missing_ok=True)
        return OSError("its cached index is gone or does not fit it, and will be built again")

    def _build(self, path: Path) -> None:
        title = f"Indexing {os.path.basename(self._file.path)}"
        start, line, count = 0, 1, 0
        with (
            path_of(self._file.path).open("rb") as file,
            path.open("wb") as index,
            progress(title, self._file.size, in_bytes=True) as advance,
        ):
            for block in _blocks(file):
                ends = np.flatnonzero(np.frombuffer(block, np.uint8) == _NEWLINE)
                entries = _entries_of(block, ends, start, line)
                index.write(entries.tobytes())
                taken = int(ends[-1]) + 1
                start, line, count = start + taken, line + len(ends), count + len(entries)
                advance(taken)
            index.write(_FOOTER.pack(count, _MAGIC))


def _load(path: Path) -> tuple[Path, int]:
    with path.open("rb") as index:
        size = index.seek(0, os.SEEK_END) - _FOOTER.size
        index.seek(max(size, 0))
        count, extra = divmod(size, _ENTRY.itemsize)
        if size < 0 or extra or index.read() != _FOOTER.pack(count, _MAGIC):
            raise Damaged("its index is cut short")
    return path, count


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    """Blocks that hold a newline. What follows a block's last one begins the next block."""
    parts: list[bytes] = []
    while data := file.read(_BLOCK_BYTES):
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
        raise Unreadable(
            f"has over {MAX_RECORD_BYTES >> 20} MB in line {line + sizes.argmax():,}, the limit "
            "for a record. Split it into several."
        )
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


def _convert_command(path: str) -> str:
    out = os.path.basename(path).partition(".")[0].lstrip("-") + "_converted"
    format = [] if _NAMES.search(path) else ["--format", "jsonl"]
    return printable(shlex.join(["grainmix", "convert", path, "--out", out, *format]))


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


FORMAT = Format("jsonl", _NAMES, JsonlFile, parse=parse)
