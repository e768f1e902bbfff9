"""One source in one lane: its queue of records, and the cursor that a checkpoint saves for it."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from grainmix.change.refusals import AFRESH
from grainmix.engine import kernels
from grainmix.engine.loads import Load
from grainmix.engine.packer import OPEN_TOKENS, RULES, Packer, Snapshot, most_open
from grainmix.engine.spans import refit
from grainmix.engine.streaming import StreamWindow
from grainmix.engine.tables import SAVED, Pieces
from grainmix.engine.window import Window
from grainmix.errors import GrainmixError, quote
from grainmix.formats.records import Fault, Skip
from grainmix.order.eras import Int64s
from grainmix.sources.inheritance import Owed
from grainmix.state import cursors
from grainmix.state.fingerprint import STREAM_SIZE
from grainmix.state.model import ENDLESS, Counts, Cursor, Run, SourceState, Span

_MAX_EMPTY_STREAK = 200_000
_ADDRESSES = ["load", "slot", "id_bytes", "ids", "loss", "documents"]


def open_limit(run: Run, source: SourceState) -> int:
    """How many records the source keeps open in each lane."""
    return most_open(run.settings, source.share, _takes_turns(source))


def weight_of(source: SourceState) -> int:
    return 1 + int(source.share * (1 << 40))


def _longest_streak(size: int) -> int:
    """How many skipped records in a row show that a source of `size` gives a lane nothing."""
    return 1000 + 20 * size


def _takes_turns(source: SourceState) -> bool:
    return source.seed is not None and not source.fingerprint.is_sequential


class Feed:
    """Fills the part `slots` of the packer's queue with the next records at a source's cursor."""

    def __init__(
        self,
        name: str,
        number: int,
        run: Run,
        cursor: Cursor,
        window: Window | StreamWindow,
        slots: range,
    ) -> None:
        self.name, self.number, self.window = name, number, window
        self.source = run.sources[name]
        self.limit = run.limit(self.source)
        self.load: Load | None = None
        """Holds the records of the queue."""
        self._run, self._slots = run, slots
        self.start = cursor
        """The cursor as it was before the queue's first record, without the open records."""
        found = self.source.fingerprint
        enough = _MAX_EMPTY_STREAK if found.is_sequential else _longest_streak(self.source.size)
        enough += self.source.lineage.ceiling * self.source.size  # those were delivered before
        self.patience = enough if self.limit == ENDLESS else ENDLESS
        """After so many records in a row that gave nothing, the source is taken to have none."""
        self.has_size = not found.is_sequential
        """False for a stream until a pass has ended."""
        has_own_slice = self.source.in_blocks or self.source.seed is None
        self.may_starve = run.settings.even_end and has_own_slice and not found.is_sequential
        """Whether this lane's records may all be left out while other lanes have some to share."""

    def row(self, lane: int, base: int) -> dict[str, int]:
        """The source's first row in `tables.FEED`, with its open records from `base` on."""
        run, source, start, lanes = self._run, self.source, self.start, self._run.settings.lanes
        window = source.eras[-1].window if source.eras else 0  # a block may be filtered out whole
        most_empty = max(_MAX_EMPTY_STREAK, 8 * window) if self.patience < ENDLESS else ENDLESS
        two_slices = max(1000, 2 * source.size // lanes)
        rank, count = (lane + (source.seed or source.id)) % lanes, open_limit(run, source)
        return start.counts._asdict() | {
            "credit": start.credit,
            "needs": start.needs,
            "base": base,
            "most_open": count,
            "most_open_tokens": count * OPEN_TOKENS,
            "is_lent_to": count > 1 and (run.settings.packing or "best_fit") == "best_fit",
            "place": -1,
            "weight": weight_of(source),
            "threshold": kernels.WHOLE * (2 * rank + 1) // (2 * lanes),
            "takes_turns": _takes_turns(source),
            "rule": RULES[run.overflow_of(source)],
            "never_cut": source.overflow not in (None, "split"),
            "is_guarded": source.is_guarded,
            "max_empty_streak": min(most_empty, self.patience),
            "max_skip_streak": two_slices if self.may_starve else self.patience,
            "next_pass": self.next_pass(start),
        }

    def next_pass(self, cursor: Cursor) -> int:
        """The first position of the pass after the furthest that the lane has begun."""
        return cursors.end_of_pass(cursor, self._run.settings.lanes, self.source.order.passes)

    def cursor(self, packer: Packer) -> Cursor:
        (row,), spans = (part.tolist() for part in packer.snapshot_of(self.number))
        return _cursor(self.start, row, spans, self._run.settings.lanes, self.limit)

    def upcoming(self, count: int, skip: int) -> Int64s:
        if self.window.source.sieve:
            return self._sieved(count, skip)[0]
        return cursors.upcoming(self.start, self._run.settings.lanes, self.limit, count, skip)

    def _sieved(self, count: int, skip: int = 0) -> tuple[Int64s, Int64s]:
        sieve, begun = self.window.source.sieve, [span[0] for span in self.start.pieces]
        assert sieve
        unread = cursors.unread(self.start, self._run.settings.lanes, self.limit)
        return sieve.upcoming(self.source.order, begun, unread, count, skip)

    def refill(self, packer: Packer) -> None:
        """Refills the empty queue. At the end of a stream, moves to the stream's next pass."""
        row, lanes = packer.feeds[self.number], self._run.settings.lanes
        self.start = cursors.advanced(self.start, lanes, self.limit, int(row["claimed"]))
        row["claimed"] = 0
        if cursors.is_exhausted(self.start, self.limit):
            row["is_read_out"] = True
            return
        if (taken := self.window.take(self.upcoming, len(self._slots))) is None:
            number, place = divmod(self.start.next, STREAM_SIZE)
            self.start = self.start._replace(next=(number + 1) * STREAM_SIZE + place % lanes)
            packer.lane["drained"] = self.number
            if self.limit == ENDLESS:
                row["max_skip_streak"] = self.patience = _longest_streak(place)
                self.has_size = True
            return
        pieces, self.load = taken
        first = self._slots.start
        queue = packer.queue[first : first + len(pieces)]
        queue.view(np.int64)[:] = pieces.view(np.int64)  # not column by column
        queue["pass_number"] = self.source.order.passes.numbers(queue["position"])
        if self.window.source.sieve:
            queue["jumped"] = self._sieved(len(queue))[1]
        self.prepare(queue, self.start.pieces[: len(queue)])
        count = self._narrow_to_owed(queue, self.load.owed, row) if self.load.owed else len(queue)
        row["head"], row["tail"] = first, first + count

    def _narrow_to_owed(self, queue: Pieces, owed: Owed, row: np.void) -> int:
        """Cuts records that an earlier view began to what is left. Returns how many are ready.

        A record that is left in several spans ends the queue. Once it is first, its spans go into
        the cursor, from where the next refill takes them.
        """
        for at, position in enumerate(queue["position"].tolist()):
            if position not in owed or at < len(self.start.pieces) or queue[at]["skip"]:
                continue
            spans = tuple((position, *span) for span in owed[position])
            if len(spans) > 1:
                if not at:
                    lanes, jumped = self._run.settings.lanes, int(queue[0]["jumped"])
                    start = cursors.advanced(self.start, lanes, self.limit, 1 + jumped)
                    row["filtered_records"] += jumped
                    self.start = start._replace(pieces=spans)
                return at
            self.prepare(queue[at : at + 1], spans)
        return len(queue)

    def reread_open(self, packer: Packer) -> Load:
        """Reads the open records again by themselves, so that their larger loads can be let go."""
        row = packer.feeds[self.number]
        records = packer.pool[row["base"] : row["base"] + row["open"]]
        load = self.window.read_now(records["position"].copy())
        is_same = (load.pieces["length"] == records["length"]) & (load.pieces["skip"] == 0)
        for column in _ADDRESSES:
            records[column][is_same] = load.pieces[column][is_same]
        return load

    def bookmark(self, packer: Packer, planned: Sequence[int]) -> None:
        """Saves in `start` the stream's state from before its oldest undelivered record."""
        assert isinstance(self.window, StreamWindow)
        cursor = self.cursor(packer)
        oldest = min([cursor.next, *planned, *(span[0] for span in cursor.pieces)])
        self.start = self.start._replace(stream=self.window.bookmark(oldest))

    def fault(self, piece: np.void) -> Fault:
        """Why a record of the queue is faulty."""
        uncounted = Fault(
            f"source {quote(self.name)}: tokens must be counted, and its records are not lists "
            "of ids. Give mix() a length= function or a tokenizer=.",
            skippable=False,
        )
        assert self.load is not None
        return self.load.faults.get(int(piece["slot"]), uncounted)

    def prepare(self, pieces: Pieces, spans: Sequence[Span]) -> None:
        """Marks pieces as this feed's, and narrows the first few to the tokens of `spans`."""
        pieces["feed"] = self.number
        if not self._run.settings.cuts_records:
            if self._run.unit == "tokens" or self._run.settings.max_tokens:
                pieces["skip"][pieces["size"] < 0] = Skip.FAULTY
            return
        decoder = self.window.source.decoder
        is_split = (self.source.overflow or self._run.settings.overflow) == "split"
        for (_, first, stop), piece in zip(spans, pieces, strict=False):
            span: tuple[int, int] | None = (first, stop)
            if not (piece["skip"] or (piece["documents"] and stop <= piece["length"])):
                span = refit(first, stop, int(piece["length"]), decoder, self._run, is_split)
            if span is None:
                raise GrainmixError(
                    f"source {quote(self.name)}: record {piece['index']:,} had at least {stop:,} "
                    f"tokens when saved and has {piece['length']:,} now. Restore its data and "
                    f"transform, {AFRESH}"
                )
            piece["first"], piece["stop"] = span
            if piece["skip"]:  # its length is unknown, so it is counted at its last saved piece
                same = (s[2] for s in (*self.start.pieces, *spans) if s[0] == piece["position"])
                piece["length"] = max(same)


class Cursors(Mapping[str, Cursor]):
    """A lane's cursors after some step. Few steps are saved, so they are worked out on demand.

    Args:
        starts: The cursor of every source. For the sources of `feeds`, that is `Feed.start`.
    """

    def __init__(
        self, starts: dict[str, Cursor], feeds: Sequence[Feed], snapshot: Snapshot, lanes: int
    ) -> None:
        self._starts, self._feeds, self._snapshot, self._lanes = starts, feeds, snapshot, lanes

    @cached_property
    def _cursors(self) -> dict[str, Cursor]:
        cursors, spans = dict(self._starts), iter(self._snapshot.spans.tolist())
        for feed, row in zip(self._feeds, self._snapshot.rows.tolist(), strict=True):
            own = list(itertools.islice(spans, row[SAVED.index("open")]))
            cursors[feed.name] = _cursor(cursors[feed.name], row, own, self._lanes, feed.limit)
        return cursors

    def __getitem__(self, name: str) -> Cursor:
        return self._cursors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._starts)

    def __len__(self) -> int:
        return len(self._starts)


def _cursor(
    start: Cursor, row: Sequence[int], spans: list[list[int]], lanes: int, limit: int
) -> Cursor:
    """The open records come first, in their line, so a resume opens them again in that order."""
    credit, needs, claimed, _, *counts = row[: len(SAVED)]
    moved = cursors.advanced(start, lanes, limit, claimed) if claimed else start
    pieces = (*((s[1], s[2], s[3]) for s in sorted(spans)), *moved.pieces)
    return Cursor(moved.next, pieces, moved.strides, credit, Counts(*counts), needs, *start[6:])
