"""Which record and which of its tokens stand at each place of a batch."""

from collections.abc import Sequence
from typing import NamedTuple

from grainmix.engine.pool import Row


class Origin(NamedTuple):
    """`inputs[row, column : column + stop - first]` is tokens `first` to `stop` of a record."""

    row: int
    """In the global batch."""
    column: int
    source: str
    index: int  # type: ignore[assignment]
    """Among the source's stored records, as in `Record.index`."""
    first: int
    stop: int
    pass_number: int
    """Counted from 1."""
    file: str
    """Empty for a dataset in memory."""
    index_in_file: int


def origins_of(rows: Sequence[Row], numbers: Sequence[int]) -> list[Origin]:
    """The pieces of `rows`, which are rows `numbers` of the global batch."""
    origins = []
    for number, row in zip(numbers, rows, strict=False):
        column = 0
        for size, feed, position, first, _, _ in row:
            source, index = feed.window.source, feed.window.order.index(position)
            file, local = source.locate(index)
            span = (first, first + size, position // source.fingerprint.size + 1)
            origins.append(
                Origin(number, column, feed.name, index, *span, source.paths[file], local)
            )
            column += size
    return origins
