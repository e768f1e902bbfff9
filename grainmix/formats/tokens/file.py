"""What all files of token ids share: the ids lie end to end, and a table locates the documents."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from grainmix.compiled import kernel
from grainmix.errors import printable
from grainmix.formats.blocks import Blocks
from grainmix.formats.chunk import Chunk, Int64s
from grainmix.limits import MAX_RECORD_BYTES
from grainmix.storage.datafile import DataFile
from grainmix.storage.faults import Corrupt, Unreadable
from grainmix.storage.spans import split

Locate = Callable[[Int64s, int, int, Int64s, Int64s], int]
"""Takes documents' indices, the first and the stop of a range of documents that holds them all, and
two arrays to fill with the documents' starts and stops in tokens.

Returns the length of the longest, or -1 if any of them does not lie inside the file.
"""

TOKEN_FORMATS = frozenset({"megatron", "llmc", "ids", "npy", "olmo", "datatrove"})
COPY_BOTH = "Copy both files again, from the same run of the writer."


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


class TokenFile:
    """An open file of token ids, whose records are its documents."""

    random_access = True

    def __init__(
        self,
        ids: Ids,
        count: int,
        locate: Locate,
        index: str = "its index",
        loss: DataFile | None = None,
        warning: str | None = None,
    ) -> None:
        """`index` is what messages call the table. `loss` has a byte for each token."""
        self.count, self.warning = count, warning
        self.ids, self._locate, self._index, self._loss = ids, locate, index, loss
        self._longest = MAX_RECORD_BYTES // ids.dtype.itemsize

    @cached_property
    def blocks(self) -> Blocks:
        return Blocks.even(self.count, self.ids.count * self.ids.dtype.itemsize)

    def read(
        self, indices: Int64s, columns: Sequence[str] | None, by_blocks: bool = False
    ) -> Chunk:
        ids, edges = self.ids, None
        if ids.file.mapped is None:
            starts, stops, edges = self._locate_by_block(indices)
        else:
            starts, stops = self._checked(indices, 0, self.count)
        edges = edges if by_blocks else None
        loss = self._loss.take(starts, stops, np.bool_, 0, edges)[0] if self._loss else None
        array, starts, stops = ids.file.take(starts, stops, ids.dtype, ids.offset, edges)
        return Chunk(starts, stops, array, loss)

    def where(self, index: int) -> str:
        return f"document {index:,}"

    def _checked(self, indices: Int64s, first: int, stop: int) -> tuple[Int64s, Int64s]:
        starts, stops = np.empty(len(indices), np.int64), np.empty(len(indices), np.int64)
        if (longest := self._locate(indices, first, stop, starts, stops)) < 0:
            raise Corrupt(f"its entry in {self._index} disagrees with the data. {COPY_BOTH}")
        if longest > self._longest:
            raise Corrupt(
                f"it is over the limit of {MAX_RECORD_BYTES >> 20} MB for a record. Split it into "
                "several documents."
            )
        return starts, stops

    def _locate_by_block(self, indices: Int64s) -> tuple[Int64s, Int64s, Int64s | None]:
        """Uses only the table's part for each block. Also returns those blocks' edges in tokens."""
        spans, edges, sound = [], [], True
        for block, some in split(self.blocks.firsts, indices).items():
            first, stop = map(int, [*self.blocks.firsts[block : block + 2], self.count][:2])
            spans.append(self._checked(indices[some], first, stop))
            starts, stops = np.zeros((2, 2), np.int64)
            whole = self._locate(np.array([first, stop - 1]), first, stop, starts, stops) >= 0
            edges += [starts[0], stops[1]]
            sound &= whole and edges[-2] <= spans[-1][0].min() and spans[-1][1].max() <= edges[-1]
        starts, stops = np.concatenate(spans, axis=1)
        sound &= bool((np.diff(starts) >= 0).all()) and edges == sorted(edges)
        return starts, stops, np.unique(edges) if sound and edges[0] < edges[-1] else None


def by_ends(table: Callable[[int, int], Int64s], tokens: int) -> Locate:
    """For a table of each document's end. `table` gives the entries from a start to a stop."""

    def locate(indices: Int64s, first: int, stop: int, starts: Int64s, stops: Int64s) -> int:
        first = first and first - 1
        return _between_ends(table(first, stop), first, tokens, indices, starts, stops)

    return locate


def by_rows(rows: int, length: int) -> Locate:
    """For documents that all have the same length."""

    def locate(indices: Int64s, first: int, stop: int, starts: Int64s, stops: Int64s) -> int:
        np.add(np.multiply(indices, length, out=starts), length, out=stops)
        return length if 0 <= indices[0] <= indices[-1] < rows else -1

    return locate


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


@kernel
def _between_ends(ends: Any, first: int, tokens: int, indices: Any, starts: Any, stops: Any) -> int:
    longest = 0
    for k, index in enumerate(indices):
        if not first + (first > 0) <= index < first + len(ends):
            return -1
        starts[k], stops[k] = ends[index - first - 1] if index else 0, ends[index - first]
        if not 0 <= starts[k] <= stops[k] <= tokens:
            return -1
        longest = max(longest, stops[k] - starts[k])
    return longest
