"""The integer tables that the compiled packer works on. Each is a NumPy array of records."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from grainmix.state.model import Counts

Pieces = NDArray[Any]
"""An array of `PIECE`."""

BLOCK = 1024
"""Turns are drawn in blocks of so many. A `Loader` goes through each block several times, since
asking Grain for every turn would take longer than all else that makes a batch."""


def _table(*columns: str) -> np.dtype[np.void]:
    return np.dtype([(column, np.int64) for column in columns], align=True)


PIECE = _table(
    "feed",  # the number of its source in the lane
    "position",
    "first",
    "stop",  # includes tokens that take no place in a row: see `size`
    "cost",  # what it takes of a row's budget
    "least_gap",  # of an open record: the least gap that it can be cut to fill. See `_measure`.
    "inner",  # the documents that begin after its first token, where a row's segments are limited
    "row",  # of an open record: the time at which it joined the back of its source's line
    "jumped",  # the positions before it that a `Sieve` left out
    "size",  # the tokens that it puts in a row. Of an open record, those of the next piece.
    "cut_off",  # the tokens at its end that truncation cuts
    "charge",  # what it takes of its source's credit
    "index",  # the record's, in its source
    "pass_number",
    "skip",  # why the record is not delivered, or 0
    "length",  # of the whole record
    "first_loss",  # the first token after the record's start that carries loss
    "unbroken",  # the longest part of the record that is cut only if the user asks
    "load",  # the number of the `Load` that keeps the record in memory
    "slot",  # the record's number in that load
    "id_bytes",  # 2 for uint16, or 4
    "ids",  # the addresses of the record's first id, loss flag and document flag, or 0
    "loss",
    "documents",
)
"""A run of a record's tokens: waiting in its source's queue, open, or placed in a row."""

SAVED = ("credit", "needs", "claimed", "open", *Counts._fields)
"""The first columns of `FEED`, which a snapshot keeps. See `Cursor` for the first two."""

FEED = _table(
    *SAVED,  # `claimed` counts the records that were opened or skipped since the queue was filled
    *("head", "tail"),  # its waiting records are queue[head:tail]
    "line",  # the address of its part of the packer's `lines`
    *("base", "most_open"),  # its open records are pool[base : base + open]
    "oldest",  # the first of those in line
    "clock",  # counts the records that have joined the line
    *("open_tokens", "most_open_tokens"),
    "pass_number",  # of the last record that was opened or skipped
    "is_read_out",  # whether no record is left to open
    "is_paused",  # whether it takes no more turns in this step, or none at all
    "is_lent_to",  # whether it may fill a gap with tokens that it is not owed yet
    "place",  # its place among the lane's offering feeds, or -1
    "weight",
    "threshold",  # the part of a piece's charge, out of `WHOLE`, that makes the piece due
    "takes_turns",  # whether its long records take turns. In the stored order they do not.
    "rule",  # for a record longer than a row
    "never_cut",
    "is_guarded",  # see `SourceState`
    *("empty_streak", "max_empty_streak"),  # records in a row that gave nothing
    *("skip_streak", "max_skip_streak"),  # the same, with the excluded and filtered ones
    "next_pass",  # the first position of the pass after the furthest that it has begun
    "to_note",  # whether it began a pass or gave something up in this step
)
"""One source as one lane sees it."""

LANE = _table(
    *("rows", "seq_len", "budget", "max_tokens", "max_pieces"),
    "max_segments",  # 0 for no limit. A packed record has several, and they count as pieces too.
    *("chooses", "cuts_to_fit", "cuts_records", "by_tokens", "looks_ahead"),
    "multiple",  # a piece's cost is its size, rounded up to a multiple of this
    "grant",  # the credit of one turn
    "owed",  # the credit of all feeds that take turns
    "live",  # how many feeds take turns
    *("offering", "offered"),  # how many feeds offer pieces, and how many they can offer
    "current",  # the feed that is to open records next, or -1
    "scanned",  # how many feeds have opened their records since the lane began
    *("turn", "last_turn"),  # how many turns were taken from the block of turns, and may be
    "drained",  # a feed that may have finished a pass or its data, or -1
    "ended",
    "to_note",  # whether any feed has something to note
    "placed",  # pieces in this step's rows
    *("row", "row_cost", "row_tokens", "row_pieces"),
)
"""A lane's settings, and how far the packer has come. It has one row."""
