"""An ArrayRecord file read by byte ranges, for the stores that ArrayRecord's own reader lacks.

The file is a series of chunks, each a 40-byte header and a group of records, and a 24-byte marker
interrupts it every 64 KB. A footer chunk lists where the others are. The last 64 KB hold a
postscript chunk, which says where the footer is.
"""

import contextlib
import itertools
import re
import struct
from collections.abc import Iterator
from typing import Any

import cramjam
import numpy as np

from grainmix.errors import printable
from grainmix.formats.chunk import Int64s
from grainmix.formats.highway import highway_hash
from grainmix.storage.datafile import DataFile
from grainmix.storage.faults import Corrupt, Unreadable

NOT_ARRAY_RECORD = (
    "is empty, cut short or not an ArrayRecord file ({}). Copy it again, set the source's "
    '"format", or narrow the pattern to leave it out.'
)

_PAGE, _MARKER = 1 << 16, 24
_HEADER = struct.Struct("<8xQQQ8x")
"""The data's size and hash, then the chunk's type in the low byte and its record count."""
_CODECS: dict[int, Any] = {
    ord("z"): cramjam.zstd.decompress,
    ord("b"): cramjam.brotli.decompress,
    ord("s"): cramjam.snappy.decompress_raw,
}
_VARINT = re.compile(rb"[\x80-\xff]*+.", re.DOTALL)


class Chunks:
    """The table of a file's chunks, and the means to read records through it."""

    def __init__(self, file: DataFile) -> None:
        self._file = file
        with _sound_footer(file):
            self.options, self._starts, self._firsts = self._read_footer()
        self.count = int(self._firsts[-1])

    def read(self, indices: Int64s, blocks: Int64s | None) -> list[bytes]:
        """The records at `indices`. With `blocks`, their blocks are fetched whole."""
        numbers = self._firsts.searchsorted(indices, "right") - 1
        wanted, edges = np.unique(numbers), None
        if blocks is not None:
            firsts = self._firsts.searchsorted(blocks, "right") - 1
            edges = self._starts[np.append(np.unique(firsts), -1)]
        places = self._starts[wanted]
        data, starts, stops = self._file.take(places, self._starts[wanted + 1], edges=edges)
        spans = zip(starts.tolist(), stops.tolist(), places.tolist(), strict=True)
        groups = [_records(data[a:b].tobytes(), place) for a, b, place in spans]
        slots, inside = wanted.searchsorted(numbers), indices - self._firsts[numbers]
        return [groups[s][k] for s, k in zip(slots.tolist(), inside.tolist(), strict=True)]

    def _read_footer(self) -> tuple[str, Int64s, Int64s]:
        """The writer's options, and each chunk's place and first record, with an end for both."""
        footer, last = footer_of(self._file)
        metadata, *rows = _records(self._file.read([(footer, last - footer)])[0], footer)
        # A row is three fields, each a tag and a number: the place, the size, the record count.
        table = _varints(b"".join(rows)).reshape(len(rows), 6)
        options = metadata[max(0, metadata.find(b"group_size:")) :].decode(errors="replace")
        return options, np.append(table[:, 1], footer), np.append(0, table[:, 5].cumsum())


def footer_of(file: DataFile) -> tuple[int, int]:
    """The start and stop of the footer, with its padding."""
    last = file.size - _PAGE
    with _sound_footer(file):
        if last <= 0 or last % _PAGE:
            raise ValueError
        postscript = _records(file.read([(last, 256)])[0], last)[0]
        return int(_varints(postscript)[1]), last


@contextlib.contextmanager
def _sound_footer(file: DataFile) -> Iterator[None]:
    try:
        yield
    except (Corrupt, ValueError, IndexError) as error:
        file.check_unchanged()
        raise Unreadable(NOT_ARRAY_RECORD.format("it has no sound footer")) from error


def _records(data: bytes, place: int) -> list[bytes]:
    """The records of the chunk that `data`, from byte `place` of the file, begins with."""
    if (first := -place % _PAGE) < len(data):
        marks = range(first, len(data), _PAGE)
        data = b"".join([data[:first], *(data[at + _MARKER : at + _PAGE] for at in marks)])
    try:
        size, checksum, kind = _HEADER.unpack_from(data)
        data = data[_HEADER.size : _HEADER.size + size]
        if highway_hash(np.frombuffer(data, np.uint8)) != checksum:
            raise ValueError("it does not match its checksum")
        length, rest = _varint(data[1:])
        values = _unpacked(data[0], rest[length:])
        if kind >> 8 == 1:
            return [values]
        ends = [0, *_varints(_unpacked(data[0], rest[:length])).cumsum().tolist()]
        return [values[a:b] for a, b in itertools.pairwise(ends)]
    except (struct.error, ValueError, LookupError, cramjam.DecompressionError) as error:
        cause = f"the chunk at byte {place:,}: {printable(error)}"
        raise Corrupt(f"it is corrupt ({cause}). Restore the file from a sound copy.") from error


def _unpacked(codec: int, data: bytes) -> bytes:
    return bytes(_CODECS[codec](_varint(data)[1])) if codec else data


def _varint(data: bytes) -> tuple[int, bytes]:
    """The number that `data` begins with, and what follows."""
    if not (match := _VARINT.match(data)):
        raise ValueError("a number is cut short")
    return sum((byte & 127) << 7 * k for k, byte in enumerate(match[0])), data[match.end() :]


def _varints(data: bytes) -> Int64s:
    raw = np.frombuffer(data, np.uint8)
    firsts = np.flatnonzero(np.append(True, raw < 128)[:-1])
    shifts = 7 * (np.arange(len(raw)) - firsts.repeat(np.diff(firsts, append=len(raw))))
    return np.add.reduceat((raw & 127).astype(np.int64) << shifts, firsts)
