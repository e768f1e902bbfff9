"""A virtual host: the pieces that it draws from its sources, and when it has no more."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from grainmix.engine.feed import Feed, Piece
from grainmix.engine.turns import Mixer
from grainmix.engine.window import Window
from grainmix.errors import quote
from grainmix.state.model import LaneState, Run

Note = tuple[int, str]
"""A log level and a message, to be logged when the batch that caused it is delivered."""


def token_grant(seq_len: int | None) -> int:
    """The credit of one pick under `unit: tokens`. Shares are true to within a few of these."""
    return max(256, (seq_len or 0) // 2)


class Lane:
    def __init__(
        self, run: Run, state: LaneState, windows: Mapping[str, Window], max_bad_records: int
    ) -> None:
        self.notes: list[Note] = []
        self.touched: set[Feed] = set()
        """The feeds that have changed since the last snapshot."""
        self.feeds = {
            name: Feed(name, run, state.cursors[name], windows[name], max_bad_records)
            for name, source in run.sources.items()
            if source.share
        }
        self._run = run
        self._state = state
        self._grant = token_grant(run.settings.seq_len) if run.unit == "tokens" else 1
        self._cut = Feed.cut if run.settings.kind == "rows" else Feed.whole
        self._mixer: Mixer | None = None
        self._picks = state.picks
        self._live = dict.fromkeys(self.feeds.values())
        self._unfinished = set(self._live)  # those short of a whole pass, for all_exhausted
        self._done = False
        for feed in self.feeds.values():
            self._review(feed)
        self._current = next((feed for feed in self._live if feed.credit > 0), None)
        if self._current:
            self.touched.add(self._current)

    def draw(self, room: int) -> Piece | None:
        """The next piece, of at most `room` tokens, or None once the lane has run out."""
        while not self._done:
            feed = self._current
            if feed is None or feed.credit <= 0:
                feed = self._current = (self._mixer or self._new_mixer()).pick()
            piece = self._cut(feed, room)
            if feed.next >= feed.calm_until:
                self._review(feed)
            if piece is not None:
                return piece
        return None

    def settle(self, pieces: Iterable[Piece]) -> None:
        """Counts pieces as delivered."""
        touch = self.touched.add
        for size, feed, _, first, stop, record in pieces:
            touch(feed)
            feed.tokens += size
            feed.records += stop == len(record)
            if size < stop - first:
                feed.lose(truncated_records=1, truncated_tokens=stop - first - size)

    def pending(self) -> list[Piece]:
        """The pieces that the packer held when the lane's state was taken."""
        positions: dict[str, dict[int, None]] = defaultdict(dict)
        for name, position, _, _ in self._state.pending:
            positions[name][position] = None
        records = {name: self.feeds[name].recall(list(p)) for name, p in positions.items()}
        pieces: list[Any] = []
        for name, position, first, stop in self._state.pending:
            feed, record = self.feeds[name], records[name][position]
            feed.check_span(position, stop, record)
            pieces.append((feed.length_of(first, stop), feed, position, first, stop, record))
        return pieces

    def read_ahead(self) -> None:
        """Starts every source loading, so that slow storage is not waited for source by source."""
        for feed in self._live:
            feed.window.read_ahead(feed.upcoming)

    def snapshot(self, step: int, pending: Iterable[Piece]) -> LaneState:
        cursors = dict(self._state.cursors)
        for feed in self.touched:
            cursor = feed.cursor()
            if cursor.counts[2:] != cursors[feed.name].counts[2:]:
                self._note_losses(feed, cursors[feed.name].counts, cursor.counts)
            cursors[feed.name] = cursor
        self.touched.clear()
        if self._current:
            self.touched.add(self._current)
        picks = tuple(self._mixer.picks) if self._mixer else self._picks
        spans = tuple([(piece[1].name, piece[2], piece[3], piece[4]) for piece in pending])
        self._state = LaneState(step, picks, spans, cursors)
        return self._state

    def _new_mixer(self) -> Mixer:
        self._mixer = Mixer(list(self._live), self._picks, self._grant, self.touched)
        return self._mixer

    def _review(self, feed: Feed) -> None:
        """Applies caps and the stop rule. All of it follows from the cursor, so none is saved."""
        size, stop = feed.source.fingerprint.size, self._run.stop
        begun = (feed.next - self._run.settings.lanes) // size  # the last fresh read's pass
        if begun > feed.pass_begun:
            self._note_pass(feed, begun + 1)
        feed.pass_begun = max(begun, 0)
        if feed in self._unfinished and not feed.owes_below(min(size, feed.limit)):
            self._unfinished.remove(feed)
        if feed.is_exhausted:
            self._retire(feed)
            self._done |= stop == "first_exhausted" or not self._live
        self._done |= stop == "all_exhausted" and not self._unfinished
        feed.calm_until = -1 if feed.has_backlog else min(feed.limit, (feed.pass_begun + 1) * size)

    def _retire(self, feed: Feed) -> None:
        """Grain's mixer has no weight 0, so it is built anew over the sources that are left."""
        del self._live[feed]
        if feed.credit > 0:
            feed.credit = 0
            self.touched.add(feed)
        if self._mixer:
            self._picks, self._mixer = tuple(self._mixer.picks), None
            self.notes.append((logging.INFO, f"source {quote(feed.name)} is exhausted"))

    def _note_pass(self, feed: Feed, number: int) -> None:
        if number <= 10 or math.log10(number).is_integer():
            message = f"source {quote(feed.name)} starts pass {number:,}, repeating its records"
            self.notes.append((logging.WARNING, message))

    def _note_losses(self, feed: Feed, before: Any, after: Any) -> None:
        """Warns of the first record of a source that is truncated, dropped or skipped."""
        causes = {
            "truncated_records": "a record longer than a row was truncated",
            "dropped_records": "a record that is empty or too long was dropped",
            "bad_records": f"a bad record was skipped ({feed.last_fault})",
        }
        for key, cause in causes.items():
            if getattr(after, key) and not getattr(before, key):
                message = f"source {quote(feed.name)}: {cause}. stats() counts these as {key}"
                self.notes.append((logging.WARNING, message))
