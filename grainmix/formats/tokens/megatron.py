"""Megatron's pair of files: ids in PREFIX.bin, and in PREFIX.idx where the documents lie.

After a header, the index has three tables: each sequence's length in tokens, each sequence's start
in bytes, and the first sequence of each document, followed by the number of sequences.
"""

import os
import re
import shlex
import struct
from functools import cached_property
from typing import Any

import numpy as np

from grainmix.compiled import kernel
from grainmix.errors import printable
from grainmix.formats import foreign
from grainmix.formats.chunk import Int64s
from grainmix.formats.file import Format
from grainmix.formats.tokens.file import COPY_BOTH, Ids, TokenFile, beside, check_dtype
from grainmix.formats.tokens.ids import BIN
from grainmix.storage import fs
from grainmix.storage.datafile import DataFile
from grainmix.storage.faults import Unreadable

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_PART = re.compile(r"-\d+-of-\d+\.bin$")
_NO_TABLE = np.frombuffer(b"", np.int64)
_Tables = tuple[Any, Any, Any, int, int]


def open_megatron(path: str, dtype: str | None = None) -> TokenFile:
    file = DataFile(path)
    try:
        index = _Index(DataFile(_index_of(path)), file.size)
    except FileNotFoundError:
        raise Unreadable(_without_index(path)) from None
    check_dtype(dtype, index.dtype, index.name)
    return TokenFile(Ids(file, index.dtype), index.count, index.locate, index.name)


class _Index:
    """An open .idx file. Opening reads only its header and the last entry of each table."""

    def __init__(self, file: DataFile, data_bytes: int) -> None:
        self._file, self._data_bytes = file, data_bytes
        self.name = beside(file.path, "index")
        try:
            self.dtype, self._sequences, entries = _header(file)
        except Unreadable as error:
            raise Unreadable(f"cannot be read, since {self.name} {error}") from None
        self._starts_at = _HEADER.size + 4 * self._sequences
        self._documents_at = _HEADER.size + 12 * self._sequences
        # A writer that never ends a document leaves the table at [0], as in Pythia's corpora.
        self._has_documents = entries > 1
        self.count = entries - 1 if self._has_documents else self._sequences
        self._check_ends(entries)

    def locate(self, indices: Int64s, first: int, stop: int, starts: Int64s, stops: Int64s) -> int:
        tables = self._part(first, stop) if self._file.mapped is None else self._whole
        return _locate(*tables, self.dtype.itemsize, self._data_bytes, indices, starts, stops)

    @cached_property
    def _whole(self) -> _Tables:
        return self._part(0, self.count)

    def _part(self, first: int, stop: int) -> _Tables:
        """The three tables for the documents from `first` to `stop`, and where they begin."""
        documents, low, high = _NO_TABLE, first, stop
        if self._has_documents:
            documents = self._file.array(self._documents_at + 8 * first, stop - first + 1, np.int64)
            low, high = (min(max(int(documents[k]), 0), self._sequences) for k in (0, -1))
        count = max(0, min(high + 1, self._sequences) - low)  # the next start checks the last end
        lengths = self._file.array(_HEADER.size + 4 * low, count, np.int32)
        starts = self._file.array(self._starts_at + 8 * low, count, np.int64)
        return documents, starts, lengths, first, low

    def _check_ends(self, entries: int) -> None:
        def number(end: int, size: int) -> int:
            return int.from_bytes(self._file.read([(end - size, size)])[0], "little", signed=True)

        if self._has_documents:
            first, last = (number(self._documents_at + 8 * k, 8) for k in (1, entries))
            if (first, last) != (0, self._sequences):
                raise Unreadable(
                    f"has {self._sequences:,} sequences, and the documents in {self.name} take in "
                    f"only those from {first:,} to {last:,}. Preprocess the data again."
                )
        end = self._sequences and (
            number(self._documents_at, 8) + number(self._starts_at, 4) * self.dtype.itemsize
        )
        if end != self._data_bytes:
            cause = "is cut short: it has" if self._data_bytes < end else "has"
            raise Unreadable(
                f"{cause} {self._data_bytes:,} bytes, and {self.name} counts {end:,}. {COPY_BOTH}"
            )


def _header(file: DataFile) -> tuple[np.dtype[Any], int, int]:
    """The type of an id, the number of sequences, and the entries in the table of documents."""
    (head,) = file.read([(0, 512)])
    foreign.refuse(file.path, head, "megatron")
    if not _MAGIC.startswith(head[: len(_MAGIC)]):
        raise Unreadable(
            'is not a Megatron index. For bare ids, set the source\'s "format" to "ids".'
        )
    if len(head) < _HEADER.size:
        raise Unreadable(f"is cut short. {COPY_BOTH}")
    _, version, code, sequences, entries = _HEADER.unpack_from(head)
    if version != 1:
        raise Unreadable(f"has version {version}, and only 1 is known. Preprocess the data again.")
    if code not in _DTYPES:
        kind = "floating-point numbers, not token ids" if code in (6, 7) else f"unknown type {code}"
        raise Unreadable(f"describes {kind}. Preprocess the data again, with uint16 or int32.")
    size = _HEADER.size + 12 * sequences + 8 * entries
    if file.size not in (size, size + sequences):  # a multimodal index adds a byte a sequence
        cause = "is cut short: it has" if file.size < size else "has"
        raise Unreadable(
            f"{cause} {file.size:,} bytes, where its header counts {size:,}. {COPY_BOTH}"
        )
    return np.dtype(_DTYPES[code]), sequences, entries


@kernel
def _locate(
    documents: Any,
    offsets: Any,
    lengths: Any,
    first_document: int,
    first_sequence: int,
    width: int,
    size: int,
    indices: Any,
    starts: Any,
    stops: Any,
) -> int:
    """Checks that each document's sequences follow one another inside the `size` bytes of ids."""
    longest = 0
    for k, index in enumerate(indices):
        first, stop, at = index, index + 1, index - first_document
        if len(documents):
            if not 0 <= at < len(documents) - 1:
                return -1
            first, stop = documents[at], documents[at + 1]
        first, stop = first - first_sequence, stop - first_sequence
        if not 0 <= first <= stop <= len(offsets):
            return -1
        start = end = offsets[first] if first < len(offsets) else size
        for sequence in range(first, stop):
            end += np.int64(lengths[sequence]) * width
            following = offsets[sequence + 1] if sequence + 1 < len(offsets) else size
            if lengths[sequence] < 0 or end != following:
                return -1
        if not 0 <= start <= end <= size or start & (width - 1):
            return -1
        starts[k], stops[k] = start // width, end // width
        longest = max(longest, stops[k] - starts[k])
    return longest


def _index_of(path: str) -> str:
    return BIN.sub("", path) + ".idx"


def _whole_of(path: str) -> str | None:
    """The prefix of a dataset that is shipped in byte-wise parts, if `path` is such a part."""
    prefix = _PART.sub("", path)
    return prefix if prefix != path and fs.exists(prefix + ".idx") else None


def _without_index(path: str) -> str:
    if prefix := _whole_of(path):
        name = printable(shlex.quote(os.path.basename(prefix)))
        return (
            f"is one byte-wise part of {name}.bin, as Pythia's corpora are shipped. Join the parts "
            f'with `cat {name}-*-of-*.bin > {name}.bin`, and end the source\'s "path" with {name}.'
        )
    return (
        f"lacks {beside(_index_of(path), 'index')}. Restore that file, or narrow the pattern to "
        "leave this one out."
    )


def _has_index(path: str) -> bool:
    return fs.exists(_index_of(path)) or _whole_of(path) is not None


FORMAT = Format("megatron", BIN, open_megatron, ("dtype",), recognises=_has_index)
