"""The integer tables that the compiled packer works on. Each is a NumPy array of records."""

import numpy as np
from numpy.typing import NDArray

from grainmix.state.model import Counts


def _table(*columns: str) -> np.dtype[np.void]:
    return np.dtype([(column, np.int64) for column in columns], align=True)


def leading_columns(table: NDArray[np.void], count: int) -> list[list[int]]:
    """The first `count` columns of a table, at a fraction of the cost of taking them by name."""
    integers = np.frombuffer(table.tobytes(), np.int64).reshape(-1, table.itemsize // 8)
    columns: list[list[int]] = integers.T[:count].tolist()
    return columns


PIECE = _table(
    "feed",  # the number of its source in the lane
    "position",
    "first",
    "stop",  # includes tokens that truncation will cut, which are counted only on delivery
    "index",  # the record's, in its source
    "size",  # the tokens that it puts in a row
    "cost",  # what it takes of a row's budget
    "inner",  # the documents that begin after its first token, where a row's segments are limited
    "row",
    "skip",  # why the record is not delivered, or 0
    "length",  # of the whole record
    "first_loss",  # the first token after the record's start that carries loss
    "unbroken",  # the longest part of the record that is cut only if the user asks
    "load",  # the number of the `Load` that keeps the record in memory
    "slot",  # the record's number in that load
    "id_type",  # see `arrays.id_type`
    "ids",  # the addresses of the record's first id, loss flag and document flag, or 0
    "loss",
    "documents",
)
"""A run of a record's tokens: waiting in its source's queue, in the pool, or placed in a row."""

FEED = _table(
    "credit",
    "deposit",
    "claimed",  # records begun since the queue was filled
    "limit",  # the first position that may not be read
    "begun",  # whether the head record is partly drawn; the next three columns are what is left
    *("position", "first", "stop"),
    *Counts._fields,
    "head",
    "tail",  # its waiting pieces are queue[head:tail]
    "rule",  # for a record longer than a row
    "never_cut",
    "is_guarded",  # see `SourceState`
    "is_rare",  # whether it pays a deposit
    "salt",  # so that rare sources pay different deposits
    *("empty_streak", "max_empty_streak"),  # records in a row that gave nothing
    *("skip_streak", "max_skip_streak"),  # the same, with the excluded and filtered ones
    "next_pass",  # the first position of the pass after the one that was last noted
    "to_note",  # whether it began a pass or gave something up in this step
)
"""One source as one lane sees it."""

LANE = _table(
    *("rows", "seq_len", "budget", "max_tokens", "max_pieces", "pool_size", "cuts_to_fit"),
    *("grant", "by_tokens", "cuts_records"),
    "max_segments",  # 0 for no limit. A packed record has several, and they count as pieces too.
    "current",  # the feed whose turn it is, or -1
    "turn",  # how many of the buffered turns are used
    "drained",  # a feed whose queue just ran out, or -1
    "ended",
    "to_note",  # whether any feed has something to note
    "pooled",
    "placed",  # pieces in the pool, and in this step's rows
    *("row", "row_cost", "row_tokens", "row_pieces"),
)
"""A lane's settings, and how far the packer has come. It has one row."""
