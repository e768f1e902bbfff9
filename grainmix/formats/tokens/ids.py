"""Bare token ids with no header and no index, such as nanoGPT's train.bin.

One scan for the separator finds the documents, and the cache keeps their ends.
"""

import os
import re
from collections.abc import Iterator

import numpy as np

from grainmix.formats import foreign
from grainmix.formats.chunk import Int64s
from grainmix.formats.file import Format
from grainmix.formats.tokens.file import Ids, TokenFile, by_ends
from grainmix.limits import MAX_RECORD_BYTES
from grainmix.progress import progress
from grainmix.storage.datafile import DataFile
from grainmix.storage.faults import Unreadable

BIN = re.compile(r"\.bin$")
OPTIONS = ("dtype", "separator")

_SCAN_BYTES = 8 << 20
_LONG_DOCUMENT = 1 << 16
_CHECK_KEYS = 'Check the source\'s "dtype" and "separator".'


def open_ids(path: str, dtype: str | None = None, separator: int | None = None) -> TokenFile:
    file = DataFile(path)
    foreign.refuse(path, file.head, "ids")
    return open_bare(file, dtype, separator, "Megatron .idx")


def open_bare(
    file: DataFile,
    dtype: str | None,
    separator: int | None,
    index: str,
    loss: DataFile | None = None,
) -> TokenFile:
    """Opens a file that has no header, and lacks the kind of `index` that its format may have."""
    if file.size and dtype is None:
        also = ', and its "separator" to the id that ends each document' * (separator is None)
        raise Unreadable(
            f"does not record the width of its ids, and has no {index} beside it. Restore that "
            f'file, or set the source\'s "dtype" (uint16 for a vocabulary of up to 65,536, else '
            f"uint32){also}."
        )
    return open_separated(Ids(file, dtype or "uint16"), separator, index, loss)


def open_separated(
    ids: Ids,
    separator: int | None,
    index: str,
    loss: DataFile | None = None,
    leading: bool = False,
) -> TokenFile:
    """Opens ids whose documents each end with `separator`, or begin with it if it is `leading`."""
    if ids.count and separator is None:
        raise Unreadable(
            f"does not record where its documents end, and has no {index} beside it. Restore that "
            'file, or set the source\'s "separator" to the id that ends each document.'
        )
    if separator and separator > np.iinfo(ids.dtype).max:
        raise Unreadable(f"has {ids.dtype} ids, and none can be {separator}. {_CHECK_KEYS}")
    key = f"ends of {ids.dtype} from {ids.offset} at {separator} {leading}"

    def ends(first: int = 0, stop: int | None = None) -> Int64s:
        table: Int64s = ids.file.cached(key, lambda: _scan(ids, separator, leading))
        return table.view(np.int64)[first:stop]

    count = len(ends())
    may_be_a_tail = leading and ids.count < _LONG_DOCUMENT
    warning = _doubt(ids, separator, count) if count and not may_be_a_tail else None
    return TokenFile(ids, count, by_ends(ends, ids.count), loss=loss, warning=warning)


def _scan(ids: Ids, separator: int | None, leading: bool) -> Iterator[bytes]:
    """The ends of the documents. What follows the last separator is a document too."""
    size, width = ids.file.size, ids.dtype.itemsize
    last = 0
    with progress(f"Indexing {os.path.basename(ids.file.path)}", size, in_bytes=True) as advance:
        for at in range(ids.offset, size, _SCAN_BYTES):
            part = np.frombuffer(ids.file.read([(at, _SCAN_BYTES)])[0], ids.dtype)
            first = (at - ids.offset) // width
            if part.min() < 0 or part.max() >= 1 << 31:
                place = int(np.flatnonzero((part < 0) | (part >= 1 << 31))[0])
                raise Unreadable(
                    f"has {part[place]:,} as token {first + place:,} when read as {ids.dtype}, "
                    f"which is no token id. {_CHECK_KEYS}"
                )
            ends = np.flatnonzero(part == separator) + (first + (not leading))
            ends = ends[(ends > 0) & (ends < ids.count)]
            last = int(ends[-1]) if len(ends) else last
            if (first + len(part) - last) * width > MAX_RECORD_BYTES:
                raise Unreadable(
                    f"has no id {separator} in the {MAX_RECORD_BYTES >> 20} MB after token "
                    f"{last:,}, which is the limit for a record. {_CHECK_KEYS}"
                )
            yield ends.astype(np.int64).tobytes()
            advance(part.nbytes)
    if ids.count:
        yield np.int64(ids.count).tobytes()


def _doubt(ids: Ids, separator: int | None, documents: int) -> str | None:
    """Signs that a source's keys do not fit its files. Neither is proof, so they are warnings."""
    width = ids.dtype.itemsize
    head = np.frombuffer(ids.file.head[ids.offset : ids.offset + 512 * width], ids.dtype)
    if not ids.offset and width < 4 and len(head) > 32 and head[1::2].max() < 8 < head[::2].max():
        return f"seems to have wider ids than {ids.dtype}: every second is near 0. {_CHECK_KEYS}"
    if documents == 1:
        (last,) = ids.file.read([(ids.file.size - width, width)])
        if int.from_bytes(last, "little") != separator:
            return f"is read as one document, as it has no id {separator}. {_CHECK_KEYS}"
    return None


FORMAT = Format("ids", BIN, open_ids, OPTIONS, counts_by_scan=True)
