"""What all files of token ids share: the ids lie end to end, and a table locates the documents."""

import math
import os
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from grainmix.errors import printable, quote
from grainmix.formats.blocks import Blocks
from grainmix.formats.chunk import Chunk, Int64s
from grainmix.formats.file import TooMuch
from grainmix.formats.tokens.bounds import REACH, Bounds, Table, locate
from grainmix.limits import MAX_RECORD_BYTES
from grainmix.storage import maps
from grainmix.storage.datafile import DataFile
from grainmix.storage.faults import Corrupt, Unreadable
from grainmix.storage.spans import Spans

COPY_BOTH = "Copy both files again, from the same run of the writer."

_LENGTHS_AT_ONCE = 1 << 17


class Ids:
    """The part of a file that holds token ids."""

    def __init__(self, file: DataFile, dtype: Any, offset: int = 0) -> None:
        self.file, self.offset = file, offset
        self.dtype = np.dtype("int64" if dtype == "uint64" else dtype)  # no id needs the top bit
        self.count, extra = divmod(file.size - offset, self.dtype.itemsize)
        if extra:
            raise Unreadable(
                f"has {file.size - offset:,} bytes of ids, which is no whole number of {dtype} "
                'ids. It is cut short, or the "dtype" is wrong. Copy it again, or correct that.'
            )

    def take(self, starts: Int64s, stops: Int64s, edges: Int64s | None) -> Spans:
        return self.file.take(starts, stops, self.dtype, self.offset, edges)


class TokenFile:
    """An open file of token ids, whose records are its documents."""

    random_access = True
    warning: str | None = None
    names: Callable[[], list[str]] | None = None
    """Reads the id of each document, if a file beside this one has them."""

    def __init__(
        self,
        ids: Ids,
        count: int,
        bounds: Bounds,
        index: str = "its index",
        loss: Ids | None = None,
    ) -> None:
        """`index` is what messages call the table. `loss` has a flag or a label for each token."""
        self.count = count
        self.ids, self.index, self.loss, self._bounds = ids, index, loss, bounds
        self.maps = 3 if loss else 2
        self.kind = f"{ids.dtype} {loss and loss.dtype} {not bounds.sequences} {ids.file.may_stall}"
        """Equal for files that `read_together` can take at once."""

    @cached_property
    def blocks(self) -> Blocks:
        return Blocks.even(self.count, self.ids.count * self.ids.dtype.itemsize)

    def read(
        self, indices: Int64s, columns: Sequence[str] | None, by_blocks: bool = False
    ) -> Chunk:
        if not self.ids.file.may_stall:
            return read_together([self], np.zeros_like(indices), indices, columns=columns)
        # Only the table's part for each block is fetched. A block's ends are located as well.
        firsts = np.append(self.blocks.firsts, self.count)
        blocks, owners = np.unique(firsts.searchsorted(indices, "right") - 1, return_inverse=True)
        ends = np.stack([firsts[blocks], firsts[blocks + 1] - 1], 1)
        starts, stops = locate(
            [self._part(first, last + 1) for first, last in ends.tolist()],
            np.append(owners, np.arange(len(blocks)).repeat(2)),
            np.append(indices, ends),
            self.ids.dtype.itemsize,
            lambda _, index, reach: self._part(index, index + 1, reach),
        )
        count = len(indices)
        edges = np.stack([starts[count::2], stops[count + 1 :: 2]], 1)
        starts, stops = starts[:count], stops[:count]
        _check(self, starts, stops)
        if columns == () and not self.loss:
            return _blank(stops - starts)
        is_inside = (edges[owners, 0] <= starts).all() and (stops <= edges[owners, 1]).all()
        ascend = (np.diff(edges.ravel(), prepend=0) >= 0).all() and (np.diff(starts) >= 0).all()
        is_sound = is_inside and ascend and edges[0, 0] < edges[-1, 1]
        cuts = np.unique(edges) if by_blocks and is_sound else None
        loss = _flags(self.loss.take(starts, stops, cuts)[0]) if self.loss else None
        array, starts, stops = self.ids.take(starts, stops, cuts)
        return Chunk(starts, stops, array, loss)

    def field(self, name: str) -> Int64s | list[str]:
        """The "length" or the "id" of every document. No token is read."""
        if name == "id" and self.names:
            return self.names()
        if name != "length":
            own = '"length" and "id"' if self.names else 'only "length"'
            raise Unreadable(
                f"has no field {quote(name)}. Its documents have {own}. Other fields come from "
                '"attributes", which need no index.'
            )
        lengths = np.zeros(self.count, np.int64)
        for first in range(0, self.count, _LENGTHS_AT_ONCE):
            indices = np.arange(first, stop := min(first + _LENGTHS_AT_ONCE, self.count))
            starts, stops = locate(
                [self._part(first, stop)],
                np.zeros_like(indices),
                indices,
                self.ids.dtype.itemsize,
                lambda _, index, reach: self._part(index, index + 1, reach),
            )
            _check(self, starts, starts)
            lengths[first:stop] = stops - starts
        return lengths

    def where(self, index: int) -> str:
        return f"document {index:,}"

    @cached_property
    def mapped(self) -> "_Mapped":
        parts = self.ids, self.loss or self.ids
        arrays = [part.file.array(part.offset, self.ids.count, part.dtype) for part in parts]
        ids, loss = map(maps.address, arrays)
        return _Mapped(self._part(0, self.count), ids, loss, arrays)

    def _part(self, first: int, stop: int, reach: int = REACH) -> Table:
        return self._bounds.table(self.count, self.ids.file.size, int(first), int(stop), reach)


class _Mapped(NamedTuple):
    """A local file in memory: its table, and the addresses of its ids and of its loss mask."""

    table: Table
    ids: int
    loss: int
    arrays: list[Any]


def read_together(
    files: Sequence[TokenFile],
    owners: Int64s,
    indices: Int64s,
    max_bytes: float = math.inf,
    columns: Sequence[str] | None = None,
) -> Chunk:
    """Documents of local files of one `kind`. `owners` has the file for each of `indices`."""
    mapped, dtype = [file.mapped for file in files], files[0].ids.dtype
    tables = [one.table for one in mapped]
    starts, stops = locate(tables, owners, indices, dtype.itemsize, lambda k, *_: tables[k])
    _check(files[0], starts, stops)
    lengths = stops - starts
    if columns == () and not files[0].loss:
        return _blank(lengths)
    ends = lengths.cumsum()
    if len(ends) > 1 and ends[-1] * dtype.itemsize > max_bytes:
        raise TooMuch(int(ends[-1]) * dtype.itemsize // len(ends))

    def copy(addresses: list[int], dtype: np.dtype[Any]) -> Any:
        ranges = np.empty((len(starts), 2), np.int64)
        ranges[:, 0] = np.array(addresses)[owners] + starts * dtype.itemsize
        ranges[:, 1] = lengths * dtype.itemsize
        return maps.copy(ranges).view(dtype)

    ids = copy([one.ids for one in mapped], dtype)
    mask = files[0].loss
    loss = _flags(copy([one.loss for one in mapped], mask.dtype)) if mask else None
    return Chunk(ends - lengths, ends, ids, loss)


def _blank(lengths: Int64s) -> Chunk:
    """Documents of these lengths whose ids are all 0, for a caller that wants no field."""
    return Chunk(np.zeros_like(lengths), lengths, np.zeros(lengths.max(), np.uint8))


def _flags(mask: NDArray[Any]) -> NDArray[np.bool_]:
    """A mask of a signed type holds labels, which are negative where there is no loss."""
    return mask >= 0 if mask.dtype.kind == "i" else mask.view(f"u{mask.itemsize}") != 0


def _check(file: TokenFile, starts: Int64s, stops: Int64s) -> None:
    if starts.min() < 0:
        raise Corrupt(f"its entry in {file.index} disagrees with the data. {COPY_BOTH}")
    if (stops - starts).max() * file.ids.dtype.itemsize > MAX_RECORD_BYTES:
        raise Corrupt(
            f"it is over the limit of {MAX_RECORD_BYTES >> 20} MB for a record. Split it into "
            "several documents."
        )


def by_ends(table: Callable[[int, int], Int64s], tokens: int) -> Bounds:
    """For a table of each document's end. `table` gives the entries from a start to a stop."""
    return Bounds(tokens, table)


def by_rows(rows: int, length: int) -> Bounds:
    """For documents that all have the same length."""
    return Bounds(rows * length, step=length)


def beside(path: str, what: str) -> str:
    """Names a companion of a data file in messages, as in "its index part-0.idx"."""
    return f"its {what} {printable(os.path.basename(path))}"


def check_dtype(given: str | None, found: np.dtype[Any], origin: str) -> None:
    """Refuses a source's `dtype` that contradicts what the files say."""
    if given and np.dtype(given).itemsize != found.itemsize:
        raise Unreadable(
            f'has {found} ids, by {origin}, and the source\'s "dtype" is {given}. Remove "dtype", '
            "or copy the files again if it is right."
        )


def dtype_by_size(size: int, tokens: int, known: str | None, origin: str) -> np.dtype[Any]:
    """The type of `tokens` ids that take `size` bytes. `origin` names the file that counts them."""
    for name in [known] if known else ["uint16", "uint32"]:
        if size == tokens * np.dtype(name).itemsize:
            return np.dtype(name)
    raise Unreadable(
        f"has {size:,} bytes of {known or 'uint16 or uint32'} ids, and {origin} counts {tokens:,} "
        f"tokens. One of the two is cut short, or the type is wrong. {COPY_BOTH}"
    )
