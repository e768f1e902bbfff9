"""The compiled loops that fill a lane's rows. Numba's cache needs them in one file.

A turn grants a source credit, and a piece is charged to that credit when it is placed. Each source
keeps some records open, in a line. A piece is *due* once its source's credit covers a part of its
charge. That part differs from lane to lane, so that a batch as a whole follows the weights.

The loops see only integers. When they need Python, to read more records for instance, they return
an event. Called again, they go on where they stopped.
"""

from typing import Any

import numpy as np

from grainmix.compiled import helper, kernel
from grainmix.engine.arrays import carray, pointer
from grainmix.formats.records import Skip
from grainmix.state.model import ENDLESS

Table = Any
"""An array of one of the types in `tables`, or one row of such an array."""

CHOICES = 64
"""About how many open records best-fit packing chooses among."""

WHOLE = 1 << 20
"""The credit of one record under `unit: records`, and the whole of a feed's `threshold`."""

LINE_COLUMNS = 5

SPLIT, TRUNCATE, DROP = range(3)
"""What becomes of a record longer than a row."""

NEED_TURNS, NEED_RECORDS, NEED_ROOM, DRAINED, FAULT, TOO_LONG, GIVES_NOTHING = range(-7, 0)
"""The events. Those from `FAULT` on, and `NEED_RECORDS`, are about the lane's current feed."""

_OK = 0
_NONE_DUE, _NONE_FITS = -1, -2
_EXCLUDED, _FAULTY = int(Skip.EXCLUDED), int(Skip.FAULTY)
_BAD, _FILTERED = int(Skip.BAD), int(Skip.FILTERED)


@kernel
def fill_rows(
    lanes: Table, feeds: Table, queue: Table, pool: Table, offering: Any, turns: Any, out: Table
) -> int:
    """Fills the lane's rows. Returns how many pieces were put in `out`, or else an event."""
    lane = lanes[0]
    while lane.drained < 0:
        room = lane.budget - lane.row_cost
        if lane.row == lane.rows:
            placed: int = lane.placed
            lane.row = lane.placed = 0
            return placed
        chosen = _NONE_FITS
        if room > 0 and lane.row_pieces < lane.max_pieces and lane.live and not lane.ended:
            if lane.current < 0 and lane.scanned < len(feeds):
                lane.current, lane.scanned = lane.scanned, lane.scanned + 1
            if lane.current >= 0:
                event = _open(lane, feeds, queue, pool, offering)
                if event != _OK:
                    return event
                continue
            is_short = lane.owed < (room if lane.by_tokens else 1)
            has_few = lane.chooses and 2 * lane.offered < CHOICES and lane.live > CHOICES // 2
            wants_more = is_short or (has_few and lane.owed < 8 * CHOICES * lane.grant)
            chosen = _NONE_DUE
            if not (lane.looks_ahead and wants_more):
                chosen = _choose(lane, feeds, pool, offering, room)
        if chosen >= 0:
            if lane.placed == len(out):
                return NEED_ROOM
            _place(lane, feeds, queue, pool, chosen, out, room)
        elif chosen == _NONE_FITS:
            lane.row += 1
            lane.row_cost = lane.row_tokens = lane.row_pieces = 0
        elif turns[lane.turn % len(turns)] == NEED_TURNS or lane.turn == lane.last_turn:
            return NEED_TURNS
        else:
            number, lane.turn = turns[lane.turn % len(turns)], lane.turn + 1
            if number >= 0 and not feeds[number].is_paused:
                feeds[number].credit += lane.grant
                lane.owed += lane.grant
                lane.current = -1 if feeds[number].is_lent_to else number
    return DRAINED


@helper
def _open(lane: Table, feeds: Table, queue: Table, pool: Table, offering: Any) -> int:
    """Has the current feed open as many records as it may, and settles whether it offers any.

    The open records are all of one pass, so that no record is begun twice before it is finished.
    """
    feed = feeds[lane.current]
    is_wanted = feed.is_lent_to or feed.credit >= max(feed.needs, 1)
    while is_wanted and feed.open < feed.most_open and not (feed.is_read_out or feed.is_paused):
        if feed.head == feed.tail:
            return NEED_RECORDS
        head = queue[feed.head]
        tokens = feed.open_tokens + head.stop - head.first
        if feed.open and (head.pass_number != feed.pass_number or tokens > feed.most_open_tokens):
            feed.skip_streak = 0
            break
        if head.skip == _FAULTY:
            return FAULT
        if feed.is_guarded and head.unbroken > lane.seq_len and not head.skip:
            return TOO_LONG
        feed.head, feed.claimed = feed.head + 1, feed.claimed + 1 + head.jumped
        feed.filtered_records += head.jumped
        feed.pass_number = head.pass_number
        if head.position >= feed.next_pass:
            lane.to_note = feed.to_note = 1
        if not head.skip and _measure(lane, feed, head, lane.budget):
            head.row, feed.clock = feed.clock, feed.clock + 1
            feed.oldest = feed.oldest if feed.open else feed.base
            _copy(queue, feed.head - 1, pool, feed.base + feed.open)
            _list(feed, head, feed.open)
            feed.open, feed.open_tokens = feed.open + 1, tokens
            feed.empty_streak = feed.skip_streak = 0
            continue
        if head.skip < _EXCLUDED:
            lane.to_note = feed.to_note = 1
        _count_skipped(feed, head)
        if feed.empty_streak > feed.max_empty_streak or feed.skip_streak > feed.max_skip_streak:
            return GIVES_NOTHING
        if _is_drained(feed, queue):
            lane.drained = lane.current
            return DRAINED
    offers = is_wanted and feed.open > 0
    if offers and not feed.is_lent_to:
        feed.needs = _needs(feed, pool[feed.oldest])
        offers = feed.credit >= feed.needs
    if offers and feed.place < 0:
        feed.place, offering[lane.offering] = lane.offering, lane.current
        lane.offering, lane.offered = lane.offering + 1, lane.offered + feed.most_open
    elif feed.place >= 0 and not offers:
        lane.offering, lane.offered = lane.offering - 1, lane.offered - feed.most_open
        last = offering[feed.place] = offering[lane.offering]
        feeds[last].place = feed.place
        feed.place = -1
    lane.current = -1
    return _OK


@helper
def _choose(lane: Table, feeds: Table, pool: Table, offering: Any, room: int) -> int:
    """The open record that gives the next piece, or else `_NONE_DUE` or `_NONE_FITS`.

    A row begins with the record that is first in its source's line, so that none starves. Best fit
    then takes the largest that fit. Of the due pieces the largest wins, being the hardest to place.
    If none of those fits, the gap is lent to the source that is least in debt for its weight.
    """
    best, best_feed, best_score, is_any_due = _NONE_FITS, -1, 0.0, False
    tokens, segments = lane.max_tokens - lane.row_tokens, lane.max_pieces - lane.row_pieces
    gap = room if 2 * room < lane.seq_len else 0
    for k in range(lane.offering):
        feed = feeds[offering[k]]
        at = feed.oldest
        is_any_due |= feed.credit >= _needs(feed, pool[at])
        cost = pool[at].cost
        if lane.row_pieces and lane.chooses:
            largest, line = 0, _line_of(feed)  # cost, then time in line, then place: one number
            costs, gaps, inners, sizes, times = line[0], line[1], line[2], line[3], line[4]
            clock, turns, first = feed.clock, feed.takes_turns > 0, at - feed.base
            for other in range(feed.open):
                may_cut = (gaps[other] <= gap) & (turns | (other == first))
                own = costs[other] if costs[other] <= room else room if may_cut else 0
                own = own if (inners[other] < segments) & (sizes[other] <= tokens) else 0
                waited = min(clock - times[other], (1 << 20) - 1)
                largest = max(largest, own << 28 | waited << 8 | other)
            cost = largest >> 28
            at = feed.base + (largest & 255) if cost else -1
        elif lane.row_pieces and (pool[at].inner >= segments or cost > room):
            is_placed = _measure(lane, feed, pool[at], room) and pool[at].inner < segments
            _measure(lane, feed, pool[at], lane.budget)
            at, cost = at if is_placed else -1, min(cost, room)
        if at < 0:
            continue
        record = pool[at]
        charge = record.charge if cost == record.cost else record.charge * cost // record.cost
        most_debt = 2 * lane.budget if lane.by_tokens else feed.most_open * WHOLE
        if feed.credit >= _needs(feed, record):
            score = 1.0 + cost - 1 / (1 + feed.credit)
        elif lane.row_pieces and feed.is_lent_to and charge - feed.credit <= most_debt:
            score = -(most_debt - feed.credit) / feed.weight
        else:
            continue
        if best < 0 or score > best_score or (score == best_score and offering[k] < best_feed):
            best, best_feed, best_score = at, offering[k], score
    if lane.row_pieces and (is_any_due or (best >= 0 and best_score > 0)):
        return best
    return best if best >= 0 and best_score > 0 else _NONE_DUE


@helper
def _place(
    lane: Table, feeds: Table, queue: Table, pool: Table, at: int, out: Table, room: int
) -> None:
    """Adds an open record's next piece to the row. The rest of a long record goes to the back."""
    record = pool[at]
    feed = feeds[record.feed]
    if lane.cuts_records and record.size > room:
        _measure(lane, feed, record, room)
    _copy(pool, at, out, lane.placed)
    piece = out[lane.placed]
    piece.row, rest = lane.row, record.stop - record.first
    if lane.cuts_records:
        piece.stop = _stop_of(record)
    lane.placed += 1
    lane.row_cost += piece.cost
    lane.row_tokens += piece.size
    lane.row_pieces += 1 + piece.inner
    lane.owed -= piece.charge
    feed.credit, feed.needs = feed.credit - piece.charge, 0
    feed.open_tokens -= piece.stop - piece.first
    lane.current = piece.feed
    if piece.stop < record.stop:
        record.first = piece.stop
        _measure(lane, feed, record, lane.budget)
        if feed.takes_turns and rest > lane.seq_len:
            record.row, feed.clock = feed.clock, feed.clock + 1
    else:
        feed.open -= 1
        _copy(pool, feed.base + feed.open, pool, at)
        if _is_drained(feed, queue):
            lane.drained = piece.feed
    _list(feed, record, at - feed.base)
    if feed.oldest == at or feed.oldest == feed.base + feed.open:
        first, times = ENDLESS, _line_of(feed)[4]
        for other in range(feed.open):
            first = min(first, times[other] << 8 | other)
        feed.oldest = feed.base + (first & 255)


@helper
def _measure(lane: Table, feed: Table, record: Table, room: int) -> bool:
    """Works out a record's next piece for a gap of `room`, and returns whether there is one.

    A packed record that has more tokens or documents than a row may have is cut between two
    documents. Any other record that is longer than a row may fill a gap of under half a row, if it
    then needs no more pieces than otherwise.
    """
    rest, record.least_gap = record.stop - record.first, ENDLESS
    if not lane.cuts_records:  # the collator has said how much of the record fits
        record.size = max(record.size, 0)
        record.cut_off = record.length - record.size
        record.charge = max(record.size, 1) if lane.by_tokens else WHOLE
        return bool(not record.cut_off or (record.size and feed.rule != DROP))
    span = (record.first, record.stop, record.length, record.first_loss)
    kept = size = kept_tokens(feed.rule, lane.seq_len, *span)
    inner = whole_documents = inner_of_whole = 0
    if record.documents:
        begins = carray(pointer(record.documents + record.first), rest, np.uint8)
        for at in range(1, min(kept, room + 1)):
            if begins[at]:
                whole_documents, inner_of_whole = at, inner
                if inner + 1 == lane.max_segments or lane.multiple > 1:
                    size = at
                    break
                inner += at < room
    if size > room:
        size = room
        if feed.never_cut or (feed.is_guarded and record.unbroken) or not lane.cuts_to_fit:
            if room < lane.seq_len and (kept <= lane.seq_len or not whole_documents):
                size = room * (lane.chooses and kept > lane.seq_len)
            elif whole_documents:
                size, inner = whole_documents, inner_of_whole
    record.size = record.cost = size
    if lane.multiple > 1:
        record.cost += -size % lane.multiple
    record.inner, record.cut_off = inner * (lane.max_segments > 0), (rest - kept) * (size == kept)
    record.charge = size
    if feed.rule == SPLIT and rest - 1 > lane.seq_len and not record.documents:
        record.least_gap = (rest - 2) % lane.seq_len + 1
    if size and not lane.by_tokens:  # the pieces of a record add up to one record
        before = WHOLE * record.first // record.length
        record.charge = WHOLE * _stop_of(record) // record.length - before
    return size > 0


@helper
def _stop_of(record: Table) -> int:
    """Where the next piece stops. A last token needs no piece once it has been a target."""
    stop: int = record.first + record.size + record.cut_off
    if stop + 1 == record.stop == record.length and not (
        record.documents and carray(pointer(record.documents + stop), 1, np.uint8)[0]
    ):
        return stop + 1
    return stop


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


@helper
def _line_of(feed: Table) -> Any:
    """What best fit asks of a feed's open records, as columns that it can scan many at a time."""
    return carray(pointer(feed.line), (LINE_COLUMNS, feed.most_open), np.int64)


@helper
def _list(feed: Table, record: Table, at: int) -> None:
    line = _line_of(feed)
    line[0, at], line[1, at], line[2, at] = record.cost, record.least_gap, record.inner
    line[3, at], line[4, at] = record.size, record.row


@helper
def _copy(source: Table, at: int, target: Table, to: int) -> None:
    """`target[to] = source[at]`, which Numba would do a byte at a time."""
    size = source.itemsize
    old = carray(pointer(np.int64(source.ctypes.data) + at * size), size // 8, np.int64)
    new = carray(pointer(np.int64(target.ctypes.data) + to * size), size // 8, np.int64)
    for k in range(len(old)):
        new[k] = old[k]


@helper
def _needs(feed: Table, record: Table) -> int:
    """The credit at which a record's next piece is due."""
    needs: int = record.charge * feed.threshold // WHOLE + 1
    return needs


@helper
def _is_drained(feed: Table, queue: Table) -> bool:
    is_at_end = feed.head == feed.tail or queue[feed.head].pass_number != feed.pass_number
    return bool(is_at_end and not feed.open)


@helper
def _count_skipped(feed: Table, head: Table) -> None:
    """Counts a record that is not delivered, under the reason why."""
    feed.skip_streak += 1 + head.jumped
    feed.empty_streak += head.skip < _EXCLUDED
    is_last = head.stop == head.length
    if head.skip == _BAD:
        feed.bad_records += 1
    elif head.skip == _EXCLUDED:
        feed.excluded_records += is_last
    elif head.skip == _FILTERED:
        feed.filtered_records += is_last
    elif head.first and feed.rule == TRUNCATE:
        feed.records += is_last
        feed.truncated_records += is_last
        feed.truncated_tokens += head.stop - head.first
    else:
        feed.dropped_records += is_last
        feed.dropped_tokens += head.stop - head.first


@kernel
def deliver(lanes: Table, feeds: Table, pool: Table, pieces: Table, saved: Any, spans: Any) -> int:
    """Counts `pieces` as delivered, and then takes a snapshot of the feeds. See `take_snapshot`."""
    for k in range(len(pieces)):
        piece, feed = pieces[k], feeds[pieces[k].feed]
        feed.tokens += piece.stop - piece.first - piece.cut_off
        feed.records += piece.stop == piece.length
        if piece.cut_off:
            lanes[0].to_note = feed.to_note = 1
            feed.truncated_records += 1
            feed.truncated_tokens += piece.cut_off
    return take_snapshot(feeds, pool, saved, spans)


@kernel
def take_snapshot(feeds: Table, pool: Table, saved: Any, spans: Any) -> int:
    """Copies the feeds' first columns to `saved`, and returns how many records are open.

    For each of those, feed by feed, `spans` gets its place in line, its span and its load.
    """
    count, width = 0, feeds.itemsize // 8
    numbers = carray(pointer(np.int64(feeds.ctypes.data)), len(feeds) * width, np.int64)
    for number in range(len(feeds)):
        for column in range(saved.shape[1]):
            saved[number, column] = numbers[number * width + column]
        for at in range(feeds[number].base, feeds[number].base + feeds[number].open):
            record = pool[at]
            spans[count, 0], spans[count, 1] = record.row, record.position
            spans[count, 2], spans[count, 3], spans[count, 4] = (
                record.first,
                record.stop,
                record.load,
            )
            count += 1
    return count
