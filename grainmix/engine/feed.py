"""One source in one lane: its queue of pieces, and the cursor that a checkpoint saves for it."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from grainmix.engine import kernels
from grainmix.engine.loads import Load
from grainmix.engine.packer import RULES, Packer, Pieces
from grainmix.engine.spans import refit
from grainmix.engine.streaming import StreamWindow
from grainmix.engine.tables import FEED
from grainmix.engine.window import Window
from grainmix.errors import GrainmixError, quote
from grainmix.formats.faults import check_skippable
from grainmix.formats.records import Fault, Skip
from grainmix.order.eras import Int64s
from grainmix.state import cursors
from grainmix.state.fingerprint import STREAM_SIZE
from grainmix.state.model import ENDLESS, Counts, Cursor, Run, Span

_MAX_EMPTY_STREAK = 200_000


class Feed:
    """Fills the part `slots` of the packer's queue with the next pieces at a source's cursor."""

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
        self._rule = run.overflow_of(self.source)
        self.limit = run.limit(self.source)
        self.load: Load | None = None
        """Holds the records of the queue."""
        self._run, self._slots = run, slots
        self.has_size = not self.source.fingerprint.is_sequential
        """False for a stream until a pass has ended."""
        self.start = cursor
        """The cursor as it was before the queue's first piece."""

    def row(self) -> tuple[int, ...]:
        """The source's first row in `tables.FEED`."""
        source, start = self.source, self.start
        never_cut = source.overflow not in (None, "split")
        fingerprint = source.fingerprint
        enough = (
            _MAX_EMPTY_STREAK if fingerprint.is_sequential else _longest_streak(fingerprint.size)
        )
        most = enough if self.limit == ENDLESS else ENDLESS
        window = source.eras[-1].window if source.eras else 0  # a block may be filtered out whole
        most_empty = min(most, max(_MAX_EMPTY_STREAK, 8 * window)) if most < ENDLESS else most
        cursor = (start.credit, start.deposit, 0, self.limit, 0, 0, 0, 0, *start.counts)
        rarity = (self._run.pays_deposit(source), source.seed or source.id)
        rules = (RULES[self._rule], never_cut, source.is_guarded)
        return (*cursor, 0, 0, *rules, *rarity, 0, most_empty, 0, most, 0, 0)

    def cursor(self, packer: Packer) -> Cursor:
        return _cursor(self.start, packer.feeds[self.number].item(), self._run.settings.lanes)

    def upcoming(self, count: int, skip: int) -> Int64s:
        return cursors.upcoming(self.start, self._run.settings.lanes, self.limit, count, skip)

    def refill(self, packer: Packer) -> None:
        """Refills the empty queue. At the end of a stream, moves to the stream's next pass."""
        row = packer.feeds[self.number]
        self.start = self.cursor(packer)
        row["claimed"] = 0
        if (taken := self.window.take(self.upcoming, len(self._slots))) is None:
            number, place = divmod(self.start.next, STREAM_SIZE)
            first = (number + 1) * STREAM_SIZE + place % self._run.settings.lanes
            self.start = self.start._replace(next=first)
            packer.lane["drained"] = self.number
            if self.limit == ENDLESS:
                row["max_skip_streak"], self.has_size = _longest_streak(place), True
            return
        pieces, self.load = taken
        if self._run.stop == "all_exhausted":  # the lane must look up at the end of the first pass
            later = pieces["position"] >= self.source.order.passes.start(1)
            ends = np.flatnonzero(later[1:] > later[:-1])
            pieces = pieces[: ends[0] + 1] if len(ends) else pieces
        first = self._slots.start
        queue = packer.queue[first : first + len(pieces)]
        queue.view(np.int64)[:] = pieces.view(np.int64)  # not column by column
        self._prepare(queue, self.start.pieces[: len(queue)])
        row["head"], row["tail"] = first, first + len(queue)

    def recall(self, spans: Sequence[Span], skips: bool) -> Load | None:
        """Reads the records of pending pieces again. The load's pieces are then those spans.

        None means that a record has another length now, or is bad and may be skipped. Its pieces
        must then be drawn anew.
        """
        load = self.window.read_now(np.array([span[0] for span in spans]))
        faults = [fault for fault in load.faults.values() if not fault.omitted]
        for fault in faults:
            check_skippable(fault, 0, skips, "")
        pieces, settings = load.pieces, self._run.settings
        self._prepare(pieces, spans)
        if not settings.cuts_records:
            pieces["size"] = np.maximum(pieces["size"], 0)
            return None if faults else load
        most_tokens = settings.width if self._rule == "truncate" else ENDLESS
        sizes = np.maximum(np.minimum(pieces["stop"], most_tokens) - pieces["first"], 0)
        pieces["size"] = pieces["cost"] = sizes
        is_misfit = sizes > settings.width  # it was to be truncated, and is not to be any more
        if faults or is_misfit.any() or pieces["stop"].tolist() != [span[2] for span in spans]:
            return None
        if most := self._run.settings.segment_limit:
            for at in np.flatnonzero(pieces["documents"]):
                size, pieces["inner"][at] = kernels.first_segments(
                    pieces[at], pieces["size"][at], most
                )
                if size < pieces["size"][at]:  # release 0.1 did not cut pieces at the segment limit
                    return None
        return load

    def bookmark(self, packer: Packer) -> None:
        """Saves in `start` the stream's state from before its oldest undelivered record."""
        assert isinstance(self.window, StreamWindow)
        cursor, pool = self.cursor(packer), packer.pending
        pending = pool["position"][pool["feed"] == self.number].tolist()
        oldest = min([cursor.next, *pending, *(span[0] for span in cursor.pieces)])
        self.start = self.start._replace(stream=self.window.bookmark(oldest))

    def fault(self, piece: np.void) -> Fault:
        """Why a piece of the queue is faulty."""
        uncounted = Fault(
            f"source {quote(self.name)}: tokens must be counted, and its records are not lists "
            "of ids. Give mix() a length= function or a tokenizer=.",
            skippable=False,
        )
        assert self.load is not None
        return self.load.faults.get(int(piece["slot"]), uncounted)

    def _prepare(self, pieces: Pieces, spans: Sequence[Span]) -> None:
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
                    "transform, or give the source a new name to start it afresh."
                )
            piece["first"], piece["stop"] = span
            if piece["skip"]:  # its length is unknown, so it is counted at its last saved piece
                same = (s[2] for s in (*self.start.pieces, *spans) if s[0] == piece["position"])
                piece["length"] = max(same)


class Cursors(Mapping[str, Cursor]):
    """A lane's cursors after some step. Few steps are saved, so they are worked out on demand.

    Args:
        starts: The cursor of every source. For the sources in `table`, that is `Feed.start`.
        table: The bytes of the lane's `tables.FEED`.
    """

    def __init__(
        self, starts: dict[str, Cursor], names: Sequence[str], table: bytes, lanes: int
    ) -> None:
        self._starts, self._names, self._table, self._lanes = starts, names, table, lanes

    @cached_property
    def _cursors(self) -> dict[str, Cursor]:
        rows = zip(self._names, np.frombuffer(self._table, FEED).tolist(), strict=True)
        return self._starts | {n: _cursor(self._starts[n], row, self._lanes) for n, row in rows}

    def __getitem__(self, name: str) -> Cursor:
        return self._cursors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._starts)

    def __len__(self) -> int:
        return len(self._starts)


def _longest_streak(size: int) -> int:
    """How many skipped records in a row show that a source of `size` gives a lane nothing."""
    return 1000 + 20 * size


def _cursor(start: Cursor, row: Any, lanes: int) -> Cursor:
    credit, deposit, claimed, limit, begun = row[:5]
    moved = cursors.advanced(start, lanes, limit, claimed) if claimed else start
    pieces = (tuple(row[5:8]), *moved.pieces) if begun else moved.pieces
    counts = Counts(*row[8 : 8 + len(start.counts)])
    return Cursor(moved.next, pieces, moved.strides, credit, counts, deposit, *start[6:])
