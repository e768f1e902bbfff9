"""ArrayRecord files: through their own library on disks, and by byte ranges in buckets."""

import os
import re
import threading
from collections.abc import Sequence
from typing import Any

from array_record.python.array_record_module import ArrayRecordReader

from grainmix.errors import printable
from grainmix.formats import example
from grainmix.formats.blocks import Blocks
from grainmix.formats.chunk import Chunk, Int64s
from grainmix.formats.file import Format, RecordKind
from grainmix.formats.riegeli import NOT_ARRAY_RECORD, Chunks, footer_of
from grainmix.storage.datafile import DataFile
from grainmix.storage.faults import LASTING, Corrupt, Unreadable
from grainmix.storage.files import OUT_OF_DESCRIPTORS, RecordError
from grainmix.storage.fs import is_remote
from grainmix.storage.listing import is_on_network
from grainmix.storage.threads import is_read_thread

_RANDOM_ACCESS = "readahead_buffer_size:0,max_parallelism:0"
_TRANSPOSED = "transpose:true"
_FAULTS = (RuntimeError, IndexError, UnicodeDecodeError)

# ArrayRecord raises RuntimeError for everything, so only its words tell what will last.
_DAMAGED = re.compile(
    r"Riegeli/records file|at least 64KB|Invalid (chunk|footer|postscript)|Footer metadata:"
    r"|The footer has|Failed to parse message|Out of range|out of bound"
)
_REFUSED = re.compile("|".join(["Permanent error", "No such object", *map(os.strerror, LASTING)]))


class ArrayRecordFile:
    """An open ArrayRecord file, whose stored records are bytes."""

    random_access = True

    def __init__(self, path: str) -> None:
        self._path, self._file = path, DataFile(path)
        self._lock = threading.Lock()
        self._reader = None
        self._chunks = None if self._file.is_local else Chunks(self._file)
        if self._chunks and _TRANSPOSED not in self._chunks.options:
            self.count, options = self._chunks.count, self._chunks.options
        else:
            self._reader = _open(path)
            self._file.descriptors += 1 if self._file.is_local else 4
            self.count, options = self._reader.num_records(), self._reader.writer_options_string()
        self._file.bounds = footer_of
        self._transposed = _TRANSPOSED in (options or "")
        self.blocks = Blocks.even(self.count, self._file.size)
        group = re.search(r"group_size:(\d+)", options or "")
        self.warning: str | None = None
        if group and group[1] != "1":
            self.warning = (
                f"was written with group_size:{group[1]}, so each read decodes that many "
                "records. Write it with group_size:1, as `grainmix convert` does."
            )

    def read(
        self, indices: Int64s, columns: Sequence[str] | None, by_blocks: bool = False
    ) -> Chunk:
        if self._file.may_stall and not self._transposed and (by_blocks or self._reader is None):
            self._chunks = self._chunks or Chunks(self._file)
            return Chunk.of_values(
                self._chunks.read(indices, self.blocks.firsts if by_blocks else None)
            )
        try:
            records = self._read(self._reader, indices.tolist())
        except Corrupt:
            # A reader that has met damage reports it for every record, to other threads too.
            records = self._read(_open(self._path), indices.tolist())
        self._file.note_fetch()
        return Chunk.of_values(records)

    def where(self, index: int) -> str:
        return f"record {index:,}"

    def _read(self, reader: Any, indices: Sequence[int]) -> list[bytes]:
        # One record a call: a list goes through ArrayRecord's own threads, at twice the cost.
        records = []
        try:
            if is_read_thread() or self._file.may_stall:
                for index in indices:
                    # This form gives b"" and no error for a record past the end of a cut file.
                    if not (record := reader.read([index])[0]):
                        with self._lock:
                            reader.seek(index)
                            record = reader.read()
                    records.append(record)
                return records
            seek, read = reader.seek, reader.read  # this form keeps the GIL
            with self._lock:
                for index in indices:
                    seek(index)
                    records.append(read())
            return records
        except _FAULTS as error:
            cause = _cause(error, self._path)
            if _DAMAGED.search(cause):
                remedy = "Restore the file from a sound copy."
                raise Corrupt(f"it is corrupt ({cause}). {remedy}") from error
            # Opening the file again tells whether this will last.
            raise RecordError(cause or "the file ends before it", index) from error


def _open(path: str) -> Any:
    if is_remote(path) and not path.startswith("gs://"):
        raise Unreadable(
            f"was written with {_TRANSPOSED}, which can be read only from gs:// and from disks. "
            "Copy it to a disk, and rewrite it with `grainmix convert`."
        )
    buffer = 4096 if is_on_network(path) else 1  # on a disk, no read-ahead is quickest
    try:
        reader = ArrayRecordReader(
            os.fsencode(path), _RANDOM_ACCESS, file_reader_buffer_size=buffer
        )
        if not reader.ok():
            reader.close()  # the only way to hear the cause
    except _FAULTS as error:
        cause = _cause(error, path)
        if number := next((n for n in OUT_OF_DESCRIPTORS if os.strerror(n) in cause), None):
            raise OSError(number, os.strerror(number)) from error
        if _REFUSED.search(cause):
            remedy = "Check the path and its permissions."
            raise Unreadable(f"cannot be opened ({cause}). {remedy}") from error
        if cause and not _DAMAGED.search(cause):
            raise OSError(cause) from error
        raise Unreadable(NOT_ARRAY_RECORD.format(cause or "it has no footer")) from error
    return reader


def _cause(error: Exception, path: str) -> str:
    """ArrayRecord's words without the path, which may hold any."""
    text = os.fsdecode(error.object) if isinstance(error, UnicodeDecodeError) else str(error)
    return printable(re.sub(rf"; (opening|reading) {re.escape(path)}", "", text))


FORMAT = Format(
    "array_record",
    re.compile(r"\.array_?record[^/]*$", re.IGNORECASE),
    ArrayRecordFile,
    parse=example.parse,
    record_kind=RecordKind.EXAMPLES,
    is_converts_output=True,
    parse_tokens=example.parse_tokens,
)
