"""The .ds files of datatrove and Nanotron: bare ids, with up to three files beside each.

X.ds.index has each document's end, X.ds.metadata has the width of an id and the number of tokens,
and X.ds.loss has a byte for each token.
"""

import re

import numpy as np

from grainmix.formats.chunk import Int64s
from grainmix.formats.file import Format
from grainmix.formats.tokens.file import (
    COPY_BOTH,
    Ids,
    TokenFile,
    beside,
    by_ends,
    check_dtype,
    dtype_by_size,
)
from grainmix.formats.tokens.ids import OPTIONS, open_bare
from grainmix.formats.tokens.masks import optional
from grainmix.storage.datafile import DataFile
from grainmix.storage.faults import Unreadable

_METADATA = re.compile(rb".*\|([24])\s*\n(\d{1,19})\b")


def open_datatrove(
    path: str, dtype: str | None = None, separator: int | None = None, records: int | None = None
) -> TokenFile:
    file = DataFile(path)
    index, metadata, mask = (optional(f"{path}.{end}") for end in ("index", "metadata", "loss"))
    loss = Ids(mask, "uint8") if mask else None
    if metadata and (stated := _METADATA.match(metadata.head)):
        name, stored = beside(metadata.path, "metadata"), np.dtype(f"u{stated[1].decode()}")
        check_dtype(dtype, stored, name)
        dtype = dtype_by_size(file.size, int(stated[2]), stored.name, name).name
    if index is None:
        opened = open_bare(file, dtype, separator, records, "index (.ds.index)", loss)
    else:
        opened = _open_indexed(file, dtype, index, loss)
    if loss and loss.count != opened.ids.count:
        raise Unreadable(
            f"has {opened.ids.count:,} tokens, and {beside(loss.file.path, 'loss file')} has "
            f"{loss.count:,}. One of the two is cut short. {COPY_BOTH}"
        )
    return opened


def _open_indexed(
    file: DataFile, dtype: str | None, index: DataFile, loss: Ids | None
) -> TokenFile:
    name, (count, extra) = beside(index.path, "index"), divmod(index.size, 8)
    if extra:
        raise Unreadable(f"cannot be read, since {name} is cut short. {COPY_BOTH}")
    tokens = int.from_bytes(index.read([(index.size - 8, 8)])[0], "little") if count else 0
    ids = Ids(file, dtype_by_size(file.size, tokens, dtype, name))

    def ends(first: int, stop: int) -> Int64s:
        return index.array(8 * first, stop - first, np.int64)

    return TokenFile(ids, count, by_ends(ends, tokens), name, loss)


FORMAT = Format(
    "datatrove",
    re.compile(r"\.ds$"),
    open_datatrove,
    OPTIONS,
    companions=re.compile(r"\.ds\.(index|metadata|loss)$"),
)
