"""Which record and which of its tokens stand at each place of a batch."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from grainmix.engine.lane import Rows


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


def origins_of(lanes: Sequence[Rows], wanted: Container[int]) -> list[Origin]:
    """The pieces of those rows of the global batch that are `wanted`."""
    origins: list[Origin] = []
    for rows in lanes:
        columns = dict.fromkeys(rows.numbers, 0)
        pieces = rows.pieces[["row", "feed", "position", "index", "first", "size", "cost"]]
        for piece in sorted(pieces.tolist(), key=lambda piece: piece[0]):
            offset, number, position, index, first, size, cost = piece
            row, feed = rows.numbers[offset], rows.feeds[number]
            if row in wanted:
                source = feed.window.source
                file, local = source.locate(index)
                span = (first, first + size, feed.source.order.passes.place(position)[0] + 1)
                place = (source.paths[file], local)
                origins.append(Origin(row, columns[row], feed.name, index, *span, *place))
            columns[row] += cost
    return origins
