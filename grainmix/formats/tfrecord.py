"""TFRecord files. Each record is its length, a checksum of that, its bytes, and their checksum.

There is no index, so one trip through the file finds the records, and the cache keeps where they
are. A file that is compressed, with gzip or zlib, is unpacked into the cache on that trip.
"""

import array
import io
import os
import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import IO, Any

import google_crc32c
import numpy as np

from grainmix.errors import printable
from grainmix.formats import example
from grainmix.formats.blocks import Blocks
from grainmix.formats.chunk import Chunk, Int64s
from grainmix.formats.file import COPY_AGAIN, Format, RecordKind
from grainmix.formats.records import Fault
from grainmix.limits import MAX_RECORD_BYTES
from grainmix.progress import progress
from grainmix.storage.datafile import DataFile
from grainmix.storage.faults import Unreadable

_HEADER, _CHECKSUM = 12, 4
_DAMAGED = Fault("its checksum is wrong. Restore the file from a sound copy.", skippable=True)


class TFRecordFile:
    """An open TFRecord file, whose stored records are bytes."""

    warning: str | None = None

    def __init__(self, path: str) -> None:
        self._file = DataFile(path)
        self._file.is_scanned = True
        self.random_access = not self._file.size or is_header(self._file.head)
        self.count = len(self._entry()[1]) - 1

    @cached_property
    def blocks(self) -> Blocks:
        return Blocks.even(self.count, self._file.size if self.random_access else 0)

    def read(
        self, indices: Int64s, columns: Sequence[str] | None, by_blocks: bool = False
    ) -> Chunk:
        data, offsets = self._entry()
        starts, stops = offsets[indices] + _HEADER, offsets[indices + 1]
        if self.random_access:
            edges = offsets[np.append(self.blocks.firsts, self.count)] if by_blocks else None
            data, starts, stops = self._file.take(starts, stops, edges=edges)
        view, records = data.data, list[Any]()
        for start, end in zip(starts.tolist(), (stops - _CHECKSUM).tolist(), strict=True):
            record = bytes(view[start:end])
            records.append(record if _checksum(record) == view[end : end + _CHECKSUM] else _DAMAGED)
        return Chunk.of_values(records)

    def where(self, index: int) -> str:
        return f"record {index:,}"

    def _entry(self) -> tuple[Any, Int64s]:
        """The unpacked file, if it is compressed, and each record's offset followed by the end."""
        return self._file.cached("tfrecord", self._build, _load)  # type: ignore[no-any-return]

    def _build(self) -> Iterator[Any]:
        title, offsets = f"Indexing {os.path.basename(self._file.path)}", array.array("q", [0])
        with progress(title, self._file.size, in_bytes=True) as advance:
            stream = self._file.open(advance)
            stream = stream if self.random_access else io.BufferedReader(_Inflating(stream))
            while header := stream.read(_HEADER):
                body = _body(header, stream, len(offsets) - 1)
                offsets.append(offsets[-1] + _HEADER + len(body))
                if not self.random_access:
                    yield header + body
        yield bytes(0 if self.random_access else -offsets[-1] % 8)
        yield from (offsets.tobytes(), np.int64(len(offsets)).tobytes())


def _load(data: Any) -> tuple[Any, Int64s]:
    numbers = data.view(np.int64)
    return data, numbers[-1 - numbers[-1] : -1]


def _body(header: bytes, stream: IO[bytes], index: int) -> bytes:
    """A record's bytes and their checksum."""
    if len(header) == _HEADER and not is_header(header):
        cause = f"is damaged at record {index:,}" if index else "is not a TFRecord file"
        raise Unreadable(f"{cause}: the checksum of a length is wrong. {COPY_AGAIN}")
    size = int.from_bytes(header[:8], "little") if len(header) == _HEADER else 0
    if size > MAX_RECORD_BYTES:
        raise Unreadable(
            f"has over {MAX_RECORD_BYTES >> 20} MB in record {index:,}, which is the limit. Split "
            "that record into several."
        )
    if len(body := stream.read(size + _CHECKSUM)) < size + _CHECKSUM:
        raise Unreadable(f"is cut short in record {index:,}. {COPY_AGAIN}")
    return body


def is_header(head: bytes) -> bool:
    """Whether `head` begins with a length and its checksum, the sure sign of a plain file."""
    return head[8:_HEADER] == _checksum(head[:8])


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


class _Inflating(io.RawIOBase):
    """Unpacks gzip or zlib. TensorFlow writes both, and no library opens zlib as a stream."""

    def __init__(self, packed: IO[bytes]) -> None:
        self._packed, self._codec = packed, zlib.decompressobj(47)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = b""
        while not data:
            rest = self._codec.unused_data or self._codec.unconsumed_tail
            packed = rest or self._packed.read(1 << 16)
            if self._codec.eof:
                if not packed:
                    return 0
                self._codec = zlib.decompressobj(47)
            try:
                data = self._codec.decompress(packed, len(buffer))
            except zlib.error as error:
                cause = "is damaged, or neither a plain nor a compressed TFRecord file"
                raise Unreadable(f"{cause} ({printable(error)}). {COPY_AGAIN}") from None
            if not (data or packed or self._codec.eof):
                raise Unreadable(f"is cut short. {COPY_AGAIN}")
        buffer[: len(data)] = data
        return len(data)


FORMAT = Format(
    "tfrecord",
    re.compile(r"\.tfrec(ords?)?(-\d+-of-\d+)?(\.(gz|gzip|zlib|zz))?$", re.IGNORECASE),
    TFRecordFile,
    parse=example.parse,
    record_kind=RecordKind.EXAMPLES,
    parse_tokens=example.parse_tokens,
    counts_by_scan=True,
    companions=re.compile(r"\.(tfindex|index|idx)$|/(dataset_info|features)\.json$"),
)
