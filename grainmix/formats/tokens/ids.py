"""Bare token ids with no header and no index, such as nanoGPT's train.bin.

One scan for the separator finds the documents, and the cache keeps their ends.
"""

import array
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from grainmix.formats.chunk import Int64s
from grainmix.formats.file import Format
from grainmix.formats.tokens import bare, masks
from grainmix.formats.tokens.file import Ids, TokenFile, by_ends
from grainmix.limits import MAX_RECORD_BYTES
from grainmix.progress import progress
from grainmix.storage.datafile import DataFile
from grainmix.storage.faults import Unreadable

BIN = re.compile(r"\.bin$")
OPTIONS = ("dtype", "separator")
NO_SEPARATOR = -1

_SCAN_BYTES = 8 << 20
_LONG_DOCUMENT = 1 << 16
_CHECK_KEYS = 'Check the source\'s "dtype" and "separator".'


def open_ids(
    path: str, dtype: str | None = None, separator: int | None = None, records: int | None = None
) -> TokenFile:
    return open_bare(DataFile(path), dtype, separator, records, "Megatron .idx")


def open_bare(
    file: DataFile,
    dtype: str | None,
    separator: int | None,
    records: int | None,
    index: str,
    loss: Ids | None = None,
) -> TokenFile:
    """Opens a file that has no header, and lacks the kind of `index` that its format may have."""
    bare.check_no_header(file)
    if file.size and dtype is None:
        also = ', and its "separator" to the id that ends each document' * (separator is None)
        raise Unreadable(
            f"does not record the width of its ids, and has no {index} beside it. Restore that "
            f'file, or set the source\'s "dtype" (uint16 for a vocabulary of up to 65,536, else '
            f"uint32){also}."
        )
    ids = Ids(file, dtype or "uint16")
    bare.check_width(ids, separator)
    return open_separated(ids, separator, records, index, loss)


def open_separated(
    ids: Ids,
    separator: int | None,
    records: int | None,
    index: str,
    loss: Ids | None = None,
    leading: bool = False,
) -> TokenFile:
    """Opens ids whose documents each end with `separator`, or begin with it if it is `leading`.

    Args:
        records: The file's count in a checkpoint or an index. The file is divided as it was then.
    """
    if ids.count and separator is None:
        raise Unreadable(
            f"does not record where its documents end, and has no {index} beside it. Restore that "
            'file, or set the source\'s "separator" to the id that ends each document.'
        )
    if separator and separator > np.iinfo(ids.dtype).max:
        raise Unreadable(f"has {ids.dtype} ids, and none can be {separator}. {_CHECK_KEYS}")
    ids.file.is_scanned, joins = True, True

    def build() -> Iterator[Int64s]:
        found = _scan(ids, separator, leading)
        yield _joined(found, leading) if joins else found

    def ends(first: int = 0, stop: int | None = None) -> Int64s:
        key = f"ends of {ids.dtype} from {ids.offset} at {separator} {leading} {joins}"
        table: Int64s = ids.file.cached(key, build)
        return table.view(np.int64)[first:stop]

    if records is not None and records > len(ends()):
        joins = False  # release 0.2 counted each lone separator as a document
    count = len(ends())
    if count == 1 and records is None and separator not in (None, NO_SEPARATOR):
        _check_occurs(ids, separator, leading)
    return TokenFile(ids, count, by_ends(ends, ids.count), loss=loss or masks.mask_of(ids))


def _scan(ids: Ids, separator: int | None, leading: bool) -> Int64s:
    """Where each separator ends a document. What follows the last one is a document too."""
    size, width = ids.file.size, ids.dtype.itemsize
    found, last = array.array("q"), 0
    with progress(f"Indexing {os.path.basename(ids.file.path)}", size, in_bytes=True) as advance:
        for at in range(ids.offset, size, _SCAN_BYTES):
            header = ids.offset * (at == ids.offset)  # read too, so that all the file is hashed
            (data,) = ids.file.read([(at - header, header + _SCAN_BYTES)])
            part = np.frombuffer(data, ids.dtype, offset=header)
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
            found.frombytes(ends.astype(np.int64).tobytes())
            advance(part.nbytes)
    found.extend([ids.count] * bool(ids.count))
    return np.frombuffer(found, np.int64)


def _joined(ends: Int64s, leading: bool) -> Int64s:
    """Gives each lone separator to its document, if documents both begin and end with that id.

    That is so if most documents come with a lone separator. If the file's edge has one as well, a
    tenth will do, since the turns of a chat may end with the same id. In any other file a lone
    separator is an empty document.
    """
    is_lone = (np.diff(ends, prepend=0) == 1)[:: -1 if leading else 1]
    begins = np.append(is_lone[:-1] & ~is_lone[1:], False)[: len(ends)]
    single = np.count_nonzero(begins & ~np.append(False, is_lone[:-1]))  # and not padding
    share = 10 if single > 2 and is_lone[0] else 2
    if single * share <= np.count_nonzero(~is_lone):
        return ends
    joined: Int64s = ends[~(np.roll(begins[::-1], -1) if leading else begins)]
    return joined


def _check_occurs(ids: Ids, separator: Any, leading: bool) -> None:
    """Refuses a file that is one document only because the separator is the wrong id."""
    width = ids.dtype.itemsize
    (edge,) = ids.file.read([(ids.offset if leading else ids.file.size - width, width)])
    may_be_a_tail = leading and ids.count < _LONG_DOCUMENT
    if int.from_bytes(edge, "little") != separator and not may_be_a_tail:
        raise Unreadable(
            f"has no id {separator} when read as {ids.dtype}. {_CHECK_KEYS} If each file is one "
            f'document, set "separator": {NO_SEPARATOR}.'
        )


FORMAT = Format("ids", BIN, open_ids, OPTIONS, counts_by_scan=True)
