"""Megatron's pair of files: ids in PREFIX.bin, and in PREFIX.idx where the documents lie.

After a header, the index has three tables: each sequence's length in tokens, each sequence's start
in bytes, and the first sequence of each document, followed by the number of sequences.
"""

import os
import re
import shlex
import struct
from typing import Any

import numpy as np

from grainmix.errors import printable
from grainmix.formats import foreign
from grainmix.formats.chunk import Int64s
from grainmix.formats.file import Format
from grainmix.formats.tokens import masks
from grainmix.formats.tokens.bounds import Bounds
from grainmix.formats.tokens.file import COPY_BOTH, Ids, TokenFile, beside, check_dtype
from grainmix.formats.tokens.ids import BIN
from grainmix.storage import fs
from grainmix.storage.datafile import DataFile
from grainmix.storage.faults import Unreadable

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_PART = re.compile(r"-\d+-of-\d+\.bin$")


def open_megatron(path: str, dtype: str | None = None) -> TokenFile:
    file = DataFile(path)
    try:
        index = _Index(DataFile(_index_of(path)), file.size)
    except FileNotFoundError:
        raise Unreadable(_without_index(path)) from None
    check_dtype(dtype, index.dtype, index.name)
    ids = Ids(file, index.dtype)
    return TokenFile(ids, index.count, index.bounds, index.name, masks.labels_of(ids))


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

    def _ends(self, first: int, stop: int) -> Int64s:
        return self._file.array(self._documents_at + 8 * (first + 1), stop - first, np.int64)

    def _places(self, first: int, stop: int) -> tuple[Any, Any]:
        count = max(0, stop - first)
        offsets = self._file.array(self._starts_at + 8 * first, count, np.int64)
        return offsets, self._file.array(_HEADER.size + 4 * first, count, np.int32)

    @property
    def bounds(self) -> Bounds:
        return Bounds(self._sequences, self._ends if self._has_documents else None, 1, self._places)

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
    if not _MAGIC.startswith(head[: len(_MAGIC)]):
        foreign.refuse(file.path, head, "megatron")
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
