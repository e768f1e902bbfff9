"""The compiled loops that draw pieces from a lane's sources and fill rows with them.

They see only integers. When they need Python, to read more records for instance, they return an
event. Called again, they go on where they stopped.
"""

from typing import Any

import numpy as np

from grainmix.compiled import kernel
from grainmix.engine.arrays import carray, pointer
from grainmix.formats.records import Skip

Table = Any
"""An array of one of the types in `tables`, or one row of such an array."""

POOL_SIZE = 64
"""How many pending pieces best-fit packing chooses among."""

SPLIT, TRUNCATE, DROP = range(3)
"""What becomes of a record longer than a row."""

NEED_TURNS, NEED_RECORDS, NEED_ROOM, DRAINED, FAULT, TOO_LONG, GIVES_NOTHING = range(-7, 0)
"""The events. All but `NEED_ROOM` and `DRAINED` are about the lane's current feed."""

_OK, _NO_PIECE = 0, 1


@kernel
def fill_rows(lanes: Table, feeds: Table, queue: Table, turns: Any, pool: Table, out: Table) -> int:
    """Fills one step's rows. Returns how many pieces were put in `out`, or else an event."""
    lane = lanes[0]
    while lane.row < lane.rows:
        event = _fill_row(lane, feeds, queue, turns, pool, out)
        if event != _OK:
            return event
        lane.row += 1
        lane.row_cost = lane.row_tokens = lane.row_pieces = 0
    if lane.drained >= 0:
        return DRAINED
    placed: int = lane.placed
    lane.row = lane.placed = 0
    return placed


@kernel
def kept_tokens(
    rule: int, seq_len: int, first: int, stop: int, length: int, first_loss: int
) -> int:
    """The overflow rule: how many of a record's tokens `first` to `stop` are delivered.

    A record is dropped if truncating it would leave no token that carries loss.
    """
    if length <= seq_len or rule == SPLIT:
        return stop - first
    end = min(stop, seq_len)
    return max(0, end - first) if rule == TRUNCATE and first_loss < end else 0


@kernel
def kept_of_each(rule: int, seq_len: int, lengths: Any, first_losses: Any) -> Any:
    """`kept_tokens` for many whole records."""
    kept = lengths.copy()
    for k, length in enumerate(lengths):
        kept[k] = kept_tokens(rule, seq_len, 0, length, length, first_losses[k])
    return kept


@kernel
def first_segments(piece: Table, size: int, most: int) -> tuple[int, int]:
    """Cuts a piece of `size` tokens to at most `most` documents. Returns its size and `inner`."""
    inner = 0
    if most and piece.documents:
        begins = carray(pointer(piece.documents + piece.first), size, np.uint8)
        for at in range(1, size):
            if begins[at] and inner + 1 == most:
                return at, inner
            inner += begins[at] != 0
    return size, inner


@kernel
def _fill_row(lane: Table, feeds: Table, queue: Table, turns: Any, pool: Table, out: Table) -> int:
    """Takes the oldest pending piece, so that none starves, then the largest that fit.

    Without best fit the pool holds one piece, so that pieces are placed in the order drawn.
    """
    while lane.row_cost < lane.budget and lane.row_pieces < lane.max_pieces:
        if lane.placed == len(out):
            return NEED_ROOM
        room = lane.budget - lane.row_cost
        while lane.pooled < lane.pool_size:
            event = _draw(
                lane, feeds, queue, turns, pool, room if lane.cuts_to_fit else lane.budget
            )
            if event == _NO_PIECE:
                break
            if event != _OK:
                return event
        best = _best_fit(lane, pool, room) if lane.row_pieces else min(0, lane.pooled - 1)
        if best < 0:
            break
        out[lane.placed] = pool[best]
        _place(lane, feeds, out[lane.placed])
        lane.pooled -= 1
        for at in range(best, lane.pooled):
            pool[at] = pool[at + 1]
    return _OK


@kernel
def _best_fit(lane: Table, pool: Table, room: int) -> int:
    """Of the pieces that fit, the oldest with the highest cost, or -1."""
    best, best_cost, tokens = -1, -1, lane.max_tokens - lane.row_tokens
    segments = lane.max_pieces - lane.row_pieces
    for at in range(lane.pooled):
        piece = pool[at]
        if best_cost < piece.cost <= room and piece.size <= tokens and piece.inner < segments:
            best, best_cost = at, piece.cost
    return best


@kernel
def _place(lane: Table, feeds: Table, piece: Table) -> None:
    """Adds a piece to the current row, and counts the piece as delivered."""
    piece.row = lane.row
    lane.placed += 1
    lane.row_cost += piece.cost
    lane.row_tokens += piece.size
    lane.row_pieces += 1 + piece.inner
    feed = feeds[piece.feed]
    feed.tokens += piece.size
    feed.records += piece.stop == piece.length
    if piece.size < piece.stop - piece.first:
        lane.to_note = feed.to_note = 1
        feed.truncated_records += 1
        feed.truncated_tokens += piece.stop - piece.first - piece.size


@kernel
def _draw(lane: Table, feeds: Table, queue: Table, turns: Any, pool: Table, room: int) -> int:
    """Adds the next piece to the pool, cut to at most `room` tokens.

    A turn grants a source credit, and pieces come from that source while its credit is positive.
    A record that is not delivered costs no credit.
    """
    while lane.drained < 0:
        if lane.ended:
            return _NO_PIECE
        while lane.current < 0 or feeds[lane.current].credit <= 0:
            if lane.turn == len(turns):
                return NEED_TURNS
            lane.current = turns[lane.turn]
            lane.turn += 1
            if lane.current >= 0:
                feeds[lane.current].credit += lane.grant
        feed = feeds[lane.current]
        if feed.head == feed.tail:
            return NEED_RECORDS
        head = queue[feed.head]
        if head.skip == Skip.FAULTY:
            return FAULT
        if feed.is_guarded and head.unbroken > lane.seq_len and head.skip == Skip.NONE:
            return TOO_LONG
        if lane.cuts_records:
            size = head.stop - head.first
            if size > room or head.first:
                span = (head.first, head.stop, head.length, head.first_loss)
                size = kept_tokens(feed.rule, lane.seq_len, *span)
            is_kept = size > 0
        else:  # the collator has said how much of the record fits
            size = max(head.size, 0)
            is_kept = size == head.length or (size > 0 and feed.rule != DROP)
        is_delivered = is_kept and head.skip == Skip.NONE
        if is_delivered and feed.is_rare and not feed.deposit:
            _pay_deposit(feed, head, min(size, room) if lane.cuts_records else size)
            continue
        feed.claimed += 1 - feed.begun
        if head.position >= feed.next_pass:
            lane.to_note = feed.to_note = 1
        if is_delivered:
            return _cut(lane, feed, head, pool, size, room)
        lane.to_note = feed.to_note = 1
        count_skipped(feed, head)
        _advance(lane, feed)
        if feed.empty_streak > feed.max_empty_streak or feed.skip_streak > feed.max_skip_streak:
            return GIVES_NOTHING
    return DRAINED


@kernel
def _pay_deposit(feed: Table, head: Table, size: int) -> None:
    """Charges a random part of a piece's size in advance. The piece waits until that is paid.

    A source that has only a few turns in a lane would otherwise get a whole piece for its first
    turn. This way it gets, on average over the lanes, just the tokens that it was granted.
    """
    noise = (head.position * 0x2545F4914F6CDD1D + head.first + feed.salt) * 0x2545F4914F6CDD1D
    noise = (noise ^ (noise >> 32)) * 0x5851F42D4C957F2D
    paid = (noise >> 24) % max(size, 1)
    feed.credit, feed.deposit = feed.credit - paid, paid + 1


@kernel
def _cut(lane: Table, feed: Table, head: Table, pool: Table, size: int, room: int) -> int:
    """Moves the head of a feed's queue to the pool, or as much of the head as there is room for.

    A packed record that has more tokens or documents than a row may have is cut between two
    documents.
    """
    feed.empty_streak = feed.skip_streak = 0
    allowed, inner = first_segments(head, size, lane.max_segments)
    is_too_long = lane.cuts_records and allowed > room
    is_cut = is_too_long or allowed < size
    feed.begun, feed.position, feed.first, feed.stop = is_cut, head.position, head.first, head.stop
    stays_whole = feed.never_cut or (feed.is_guarded and head.unbroken > 0)
    if is_too_long and (stays_whole or not lane.cuts_to_fit):
        whole_documents = _last_boundary(head, room)
        if room < lane.seq_len and (size <= lane.seq_len or not whole_documents):
            return _NO_PIECE  # the record begins the next row
        room = whole_documents or room
    pool[lane.pooled] = head
    piece = pool[lane.pooled]
    lane.pooled += 1
    if is_cut:
        size, inner = first_segments(head, min(allowed, room), lane.max_segments)
        piece.stop = head.first = feed.first = head.first + size
    else:
        _advance(lane, feed)
    piece.size, piece.inner = size, inner
    if lane.cuts_records:
        piece.cost = size
    feed.credit -= max(size, 1) if lane.by_tokens else int(not is_cut)
    feed.credit, feed.deposit = feed.credit + max(0, feed.deposit - 1), 0
    return _OK


@kernel
def _last_boundary(piece: Table, room: int) -> int:
    """The size of the most whole documents that fit `room`, in a piece that is longer than that."""
    if piece.documents:
        begins = carray(pointer(piece.documents + piece.first), room + 1, np.uint8)
        for at in range(room, 0, -1):
            if begins[at]:
                return at
    return 0


@kernel
def count_skipped(feed: Table, head: Table) -> None:
    """Counts a piece that is not delivered, under the reason why."""
    feed.skip_streak += 1
    feed.empty_streak += head.skip < Skip.EXCLUDED
    is_last = head.stop == head.length
    if head.skip == Skip.BAD:
        feed.bad_records += 1
    elif head.skip == Skip.EXCLUDED:
        feed.excluded_records += is_last
    elif head.skip == Skip.FILTERED:
        feed.filtered_records += is_last
    elif head.first and feed.rule == TRUNCATE:
        feed.records += is_last
        feed.truncated_records += is_last
        feed.truncated_tokens += head.stop - head.first
    else:
        feed.dropped_records += is_last
        feed.dropped_tokens += head.stop - head.first


@kernel
def _advance(lane: Table, feed: Table) -> None:
    feed.head += 1
    feed.begun = 0
    if feed.head == feed.tail:
        lane.drained = lane.current
