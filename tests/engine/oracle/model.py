"""What `Loader` and `mix()` deliver, worked out one record and one token at a time.

This is the specification that the engine is compared with. It imports nothing from grainmix, and
covers new runs of up to 64 weighted sources.
"""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import grain

from tests.engine.oracle.order import derive_seed, index_at


class Record(NamedTuple):
    ids: list[int]
    loss: list[bool]
    starts: tuple[int, ...] = ()  # where each document after the first begins

    @property
    def masked_lengths(self):
        """The length of each document in which some target carries no loss."""
        spans = itertools.pairwise([0, *self.starts, len(self.ids)])
        return [stop - first for first, stop in spans if not all(self.loss[first + 1 : stop])]


class Source(NamedTuple):
    name: str
    records: list[Record | None]  # None is a record that is filtered out, or bad and skipped
    weight: int
    max_epochs: float | None = None
    overflow: str | None = None
    shuffle: bool = True


class Piece(NamedTuple):
    source: Source
    index: int
    record: Record
    first: int
    size: int

    @property
    def segments(self):
        return 1 + sum(self.first < at < self.first + self.size for at in self.record.starts)


@dataclass(eq=False)
class Cursor:
    """Where one lane stands in one source."""

    source: Source
    share: float
    seed: int | None
    limit: float  # the first position that may not be read
    position: int  # moves on only when its record is finished
    first: int = 0  # the next token of that record
    credit: int = 0


class Lane:
    """Draws pieces from the sources in turn. `keep(source, record)` is the overflow rule.

    `keep` gives the number of tokens to deliver, or None to drop the record.
    """

    def __init__(self, sources, number, keep, *, lanes, seed, unit, stop, seq_len=0):
        self.keep, self.lanes, self.unit, self.stop = keep, lanes, unit, stop
        self.seq_len, self.is_guarded, self.cuts_to_fit = seq_len, False, False
        self.grant = max(256, seq_len // 2) if unit == "tokens" else 1
        self.turn = derive_seed(seed, "lane", number, 0) % 2**30 + 2**30
        self.cursors = []
        for source in sources:
            epochs = source.max_epochs or (1 if stop == "first_exhausted" else None)
            limit = math.floor(epochs * len(source.records)) if epochs else math.inf
            own_seed = derive_seed(seed, "source", source.name) if source.shuffle else None
            share = source.weight / sum(each.weight for each in sources)
            self.cursors.append(Cursor(source, share, own_seed, limit, number))
        self.cursors.sort(key=lambda cursor: (-cursor.share, cursor.seed or 0))
        self.mixed, self.turns, self.current = [], None, None

    def draw(self, room=math.inf, most_segments=None):
        """The next piece; None at the end, or if a record that may not be cut does not fit."""
        while not self.has_ended():
            cursor = self.cursor_with_credit()
            source = cursor.source
            index = index_at(cursor.position, len(source.records), cursor.seed)
            record = source.records[index]
            if record is None or (kept := self.keep(source, record)) is None:
                cursor.position += self.lanes  # a dropped record costs no credit
                continue
            ends = [*(at for at in record.starts if cursor.first < at < kept), kept]
            size = ends[:most_segments][-1] - cursor.first
            stays_whole = source.overflow in ("truncate", "drop") or (
                self.is_guarded and not source.overflow and record.masked_lengths
            )
            if size > room and (stays_whole or not self.cuts_to_fit):
                whole = max((at for at in ends if at <= cursor.first + room), default=None)
                if room < self.seq_len and (kept - cursor.first <= self.seq_len or not whole):
                    return None
                room = whole - cursor.first if whole else room
            piece = Piece(source, index, record, cursor.first, min(size, room))
            cursor.first += piece.size
            if finished := cursor.first == kept:
                cursor.position, cursor.first = cursor.position + self.lanes, 0
            cursor.credit -= max(1, piece.size) if self.unit == "tokens" else finished
            return piece
        return None

    def has_ended(self):
        if self.stop == "all_exhausted":
            return all(c.position >= min(c.limit, len(c.source.records)) for c in self.cursors)
        exhausted = [cursor.position >= cursor.limit for cursor in self.cursors]
        return any(exhausted) if self.stop == "first_exhausted" else all(exhausted)

    def cursor_with_credit(self):
        """A source keeps the turn while it has credit. Then Grain's mixer grants more."""
        live = [cursor for cursor in self.cursors if cursor.position < cursor.limit]
        if live != self.mixed:
            self.mixed, self.turns = live, grain_turns([c.share for c in live], self.turn)
        while self.current not in live or self.current.credit <= 0:
            self.turn += 1
            self.current = live[next(self.turns)]
            self.current.credit += self.grant
        return self.current


def grain_turns(shares, start):
    """Grain's choices from index `start` on. A tiny last weight keeps Grain from rounding."""
    weights = [*shares, min(shares) * 1e-9]
    parts = [grain.MapDataset.source([k]).repeat() for k in range(len(weights))]
    parts = [part.to_iter_dataset(grain.ReadOptions(0, 0)) for part in parts]
    turns = iter(grain.IterDataset.mix(parts, weights))
    turns.set_state({**turns.get_state(), "index": start})
    return turns


def fits_segments(row, piece, most):
    return not most or sum(each.segments for each in (*row, piece)) <= most


def has_free_segment(row, most):
    return not most or sum(piece.segments for piece in row) < most


def best_fit(draw, budget, cost, most_tokens=math.inf, most_segments=None):
    """Endless rows. Each has the oldest of 64 pieces, and then the costliest pieces that fit."""
    pool = []
    while True:
        row, room, tokens = [], budget, most_tokens
        while room > 0 and has_free_segment(row, most_segments):
            pool += itertools.islice(iter(draw, None), 64 - len(pool))
            fitting = [p for p in pool if cost(p) <= room and p.size <= tokens] if row else pool[:1]
            fitting = [p for p in fitting if fits_segments(row, p, most_segments)]
            if not fitting:
                break
            row.append(piece := max(fitting, key=cost))  # of equals, max takes the oldest
            pool.remove(piece)
            room, tokens = room - cost(piece), tokens - piece.size
        yield row


def packed_rows(lane, packing, seq_len, most_segments):
    """A lane's endless rows, which are empty once its data has ended."""
    if packing == "best_fit":
        draw = functools.partial(lane.draw, seq_len, most_segments)
        yield from best_fit(draw, seq_len, lambda p: p.size, seq_len, most_segments)
    piece = None  # one with too many documents for its row begins the next row
    while True:
        row, room = [], seq_len
        while room and has_free_segment(row, most_segments) and not (row and packing == "none"):
            piece = piece or lane.draw(room, most_segments)
            if piece is None or not fits_segments(row, piece, most_segments):
                break
            row.append(piece)
            room, piece = room - piece.size, None
        yield row


def arrays_of(rows, seq_len):
    """The six arrays. A target is the next token of the same document, even across a cut."""
    table = []
    for row in rows:
        cells, segment, position = [], 0, 0
        for _, _, (ids, loss, starts), first, size in row:
            for at in range(first, first + size):
                begins = at == first or at in starts
                segment, position = (segment + 1, 0) if begins else (segment, position + 1)
                follows = at + 1 < len(ids) and at + 1 not in starts
                target, scored = (ids[at + 1], segment * loss[at + 1]) if follows else (0, 0)
                cells.append((ids[at], segment, position, target, scored, position))
        table.append(cells + [(0,) * 6] * (seq_len - len(cells)))
    names = [a + b for a in ("inputs", "targets") for b in ("", "_segmentation", "_position")]
    return {name: [[cell[k] for cell in cells] for cells in table] for k, name in enumerate(names)}


def batches(sources, *, rows, lanes, seq_len, packing, overflow, max_segments_per_seq, **run):
    """The global batches of a `Loader` whose lanes give `rows` rows each."""

    def keep(source, record):
        rule = source.overflow or overflow
        if len(record.ids) <= seq_len or rule == "split":
            return len(record.ids) or None
        return seq_len if rule == "truncate" and any(record.loss[1:seq_len]) else None

    made = [Lane(sources, k, keep, lanes=lanes, seq_len=seq_len, **run) for k in range(lanes)]
    for lane in made:
        lane.is_guarded, lane.cuts_to_fit = overflow == "split", packing == "concat"
    packers = [packed_rows(lane, packing, seq_len, max_segments_per_seq) for lane in made]
    while any(batch := [next(packer) for packer in packers for _ in range(rows)]):
        yield arrays_of(batch, seq_len)


def records(sources, host, **run):
    """The source and index of each record that `mix()` gives one host."""
    lane = Lane(sources, host, lambda _, record: len(record.ids), **run)
    return ((piece.source.name, piece.index) for piece in iter(lane.draw, None))


def budgeted(sources, host, *, max_tokens, count, max_total_tokens, overflow, **run):
    """The same for `batch_by_tokens`, in lists."""
    total = max_total_tokens or math.inf

    def cost(record):
        return max(1, sum(record.loss) if count == "loss" else len(record.ids))

    def keep(_, record):
        fits = cost(record) <= max_tokens and len(record.ids) <= total
        return len(record.ids) if fits or overflow == "alone" else None

    lane = Lane(sources, host, keep, **run)
    rows = best_fit(lane.draw, max_tokens, lambda piece: cost(piece.record), total)
    return ([(p.source.name, p.index) for p in row] for row in itertools.takewhile(bool, rows))
