"""Checks on files that record nothing about themselves, where any bytes would pass for ids."""

import numpy as np

from grainmix.formats import foreign
from grainmix.formats.tokens.file import Ids
from grainmix.storage.datafile import DataFile
from grainmix.storage.faults import Unreadable

_HIGH = 8
"""No vocabulary has ids whose upper 16 bits reach this."""


def check_no_header(file: DataFile) -> None:
    """Refuses a file that begins as another kind does, before any advice to read it as ids."""
    foreign.refuse("", file.head, "ids")
    if _is_litdata(file):
        raise Unreadable(
            "is a litdata chunk, which grainmix does not read. Load its folder with "
            "litdata.StreamingDataset, and save the records as Parquet or JSONL."
        )


def _is_litdata(file: DataFile) -> bool:
    """A chunk has a count, then where each item begins, then its own size, all as uint32."""
    count, first = (int.from_bytes(file.head[at : at + 4], "little") for at in (0, 4))
    if not count or first != 4 * (count + 2):
        return False
    return int.from_bytes(file.read([(first - 4, 4)])[0], "little") == file.size


def check_width(ids: Ids, separator: int | None) -> None:
    """Refuses a `dtype` that the first ids show to be half or twice their width."""
    head, width = ids.file.head, ids.dtype.itemsize
    if width < 8 and ids.count % 2 == 0 and _are_halves(ids, separator):
        sign, right = "every second is near 0", 16 * width
    elif width > 2 and _are_pairs(head, width, separator):
        sign, right = "each holds two ids", 4 * width
    else:
        return
    first = ", ".join(map(str, np.frombuffer(head[: 6 * width], ids.dtype).tolist()))
    raise Unreadable(
        f"has ids of another width than {ids.dtype}: read that way, they begin {first}, and "
        f'{sign}. Set the source\'s "dtype" to "uint{right}".'
    )


def _are_halves(ids: Ids, separator: int | None) -> bool:
    head, width = ids.file.head, ids.dtype.itemsize
    if ids.count < 8:
        return False
    low, high = np.frombuffer(head, f"<u{width}").reshape(-1, 2).T
    # In a short file, documents of one token and a small separator would look the same.
    has_separator = bool(((low == separator) & (high == 0)).any())
    is_telling = has_separator or len(head) < ids.file.size
    return is_telling and bool(high.max() < _HIGH <= low.max() or high.max() == 0 < low.max())


def _are_pairs(head: bytes, width: int, separator: int | None) -> bool:
    """Whether both halves of each id look like ids, and hold separators that whole ids lack."""
    whole, halves = np.frombuffer(head, f"<u{width}"), np.frombuffer(head, f"<u{width // 2}")
    if np.count_nonzero(halves == separator) <= 2 * np.count_nonzero(whole == separator):
        return False
    high, low = int(halves[1::2].max()), int(halves[::2].max())
    return high >= _HIGH and 4 * high > low
