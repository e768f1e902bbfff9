"""A virtual host: it runs the packer, serves the packer's events, and applies the stop rules."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from grainmix.engine import kernels
from grainmix.engine.feed import Cursors, Feed
from grainmix.engine.loads import Load
from grainmix.engine.notes import Notes
from grainmix.engine.packer import Packer, Pieces
from grainmix.engine.turns import Turns
from grainmix.engine.window import Window
from grainmix.errors import GrainmixError, quote
from grainmix.formats.faults import check_skippable
from grainmix.state import cursors
from grainmix.state.model import Cursor, LaneState, Pending, Run

_QUEUE = 2048
"""Pieces that wait in a lane's queue, split among its sources by weight, with 16 more for each."""


class Rows(NamedTuple):
    """One lane's rows of one step. The pieces' tokens are valid until the lane's next step."""

    numbers: range
    """The rows' numbers in the global batch."""
    pieces: Pieces
    feeds: Sequence[Feed]
    source_ids: np.ndarray
    loads: Mapping[int, Load]


class Lane:
    """Makes the rows of lane `number`, step after step, from `state` on.

    Args:
        windows: One for each source that has a share.
        max_bad_records: How many may be skipped of one source in one pass.
    """

    def __init__(
        self,
        run: Run,
        number: int,
        state: LaneState,
        windows: Mapping[str, Window],
        max_bad_records: int,
    ) -> None:
        self.notes = Notes(run, state.cursors)
        self._run, self._max_bad_records = run, max_bad_records
        self._starts = dict(state.cursors)
        sizes = [int(_QUEUE * run.sources[name].share) + 16 for name in windows]
        slots = itertools.starmap(range, itertools.pairwise(itertools.accumulate([0, *sizes])))
        self._feeds = [
            Feed(name, k, run, state.cursors[name], window, next(slots))
            for k, (name, window) in enumerate(windows.items())
        ]
        self._names = np.array(list(windows), object)
        self._source_ids = np.array([feed.source.id for feed in self._feeds])
        self._packer = Packer(run.settings, run.unit == "tokens", len(sizes), sum(sizes))
        self._packer.feeds[:] = [feed.row() for feed in self._feeds]
        rows = int(self._packer.lane["rows"])
        self._rows = range(number * rows, (number + 1) * rows)
        self._turns: Turns | None = None
        self._picks = state.picks
        self._loads: dict[int, Load] = {}
        self._spent: set[int] = set()  # loads that only pending pieces can still point into
        self._live = {feed.number: (feed.name, feed.source) for feed in self._feeds}
        self._unfinished = set(self._live)  # those short of a whole pass, for all_exhausted
        for feed in self._feeds:
            self._apply_stop_rules(feed, state.cursors[feed.name])
        self._packer.lane["current"] = next(
            iter(np.flatnonzero(self._packer.feeds["credit"] > 0)), -1
        )
        self.changed: set[str] = set()
        """Sources whose pending pieces must go back to their cursors before the lane can run."""
        self._recall(state.pending)

    def step(self) -> Rows:
        """The next rows. Once the lane has run out, they are empty."""
        if self._spent:
            for number in self._spent.difference(self._packer.pending["load"].tolist()):
                del self._loads[number]
                self._spent.remove(number)
        while isinstance(result := self._packer.fill(), int):
            self._serve(result)
        if self._packer.lane["to_note"]:
            self._note_sources()
        self.notes.of_rows(result, self._names)
        return Rows(self._rows, result, self._feeds, self._source_ids, self._loads)

    def snapshot(self, step: int) -> LaneState:
        """The state after the last rows. It covers what was drawn, not what was read ahead."""
        packer = self._packer
        table = packer.feeds.view(np.int64).reshape(len(self._feeds), -1).copy()
        cursors = Cursors(dict(self._starts), self._names, table, self._run.settings.lanes)
        pending: tuple[Pending, ...] = ()
        if len(pool := packer.pending):
            columns = (self._names[pool["feed"]], pool["position"], pool["first"], pool["stop"])
            pending = tuple(zip(*[column.tolist() for column in columns], strict=True))
        picks = self._turns.picks(packer.lane["turn"]) if self._turns else self._picks
        return LaneState(step, picks, pending, cursors)

    def read_ahead(self) -> None:
        """Starts every source loading, so that slow storage is not waited for source by source."""
        for feed in self._feeds:
            if feed.load is None:
                feed.window.read_ahead(feed.upcoming)

    def _serve(self, event: int) -> None:
        packer, lane = self._packer, self._packer.lane
        feed = self._feeds[lane["drained" if event == kernels.DRAINED else "current"]]
        row = packer.feeds[feed.number]
        if event == kernels.NEED_TURNS:
            self._turns = self._turns or Turns(self._live, self._picks)
            packer.turns, lane["turn"] = self._turns.more(), 0
        elif event == kernels.NEED_RECORDS:
            self._spent.update([feed.load.number] if feed.load else ())
            load = feed.refill(packer)
            self._loads[load.number], self._starts[feed.name] = load, feed.start
            self._spent.discard(load.number)
        elif event == kernels.DRAINED:
            lane["drained"] = -1
            self._apply_stop_rules(feed, feed.cursor(packer))
        elif event == kernels.FAULT:
            piece = packer.queue[row["head"]]
            fault = feed.fault(piece)
            passes = int(piece["position"]) // feed.source.fingerprint.size
            skipped = int(row["bad_records"]) - passes * self._max_bad_records
            check_skippable(fault, skipped, self._max_bad_records, " a pass in one lane")
            self.notes.last_faults[feed.name] = fault.message
            piece["skip"] = kernels.BAD
        else:
            raise GrainmixError(
                f"source {quote(feed.name)}: {row['empty_streak']:,} records in a row were empty, "
                "bad or too long, so it can give nothing. Check its field, allow longer records, "
                "or remove it."
            )

    def _note_sources(self) -> None:
        packer = self._packer
        for number in np.flatnonzero(packer.feeds["to_note"]).tolist():
            feed, row = self._feeds[number], packer.feeds[number]
            row["next_pass"] = self.notes.of_source(feed.name, feed.cursor(packer))
            row["to_note"] = packer.lane["to_note"] = False

    def _apply_stop_rules(self, feed: Feed, cursor: Cursor) -> None:
        """Caps and stop rules follow from the cursors alone, so nothing of them is saved."""
        stop, lane = self._run.stop, self._packer.lane
        lowest = min([cursors.lowest_unread(cursor), *(span[0] for span in cursor.pieces)])
        if lowest >= min(feed.source.fingerprint.size, feed.limit):
            self._unfinished.discard(feed.number)
        if cursors.is_exhausted(cursor, feed.limit):
            self._retire(feed)
            lane["ended"] |= stop == "first_exhausted" or not self._live
        if stop == "all_exhausted" and not self._unfinished:
            lane["ended"] = True

    def _retire(self, feed: Feed) -> None:
        """Grain's mixer has no weight 0, so it is built anew over the sources that are left."""
        del self._live[feed.number]
        packer, row = self._packer, self._packer.feeds[feed.number]
        row["credit"] = min(row["credit"], 0)
        if self._turns:
            self._picks, self._turns = self._turns.picks(packer.lane["turn"]), None
            packer.turns, packer.lane["turn"] = packer.turns[:0], 0
            self.notes.of_exhausted(feed.name)

    def _recall(self, pending: Sequence[Pending]) -> None:
        """Puts the pieces that were in the pool when the state was taken back there."""
        places = defaultdict(list)
        for at, piece in enumerate(pending):
            places[piece[0]].append(at)
        packer = self._packer
        packer.pool = np.resize(packer.pool, max(len(packer.pool), len(pending)))
        for feed in self._feeds:
            if feed.name in places:
                spans = [pending[at][1:] for at in places[feed.name]]
                if (load := feed.recall(spans, self._max_bad_records > 0)) is None:
                    self.changed.add(feed.name)
                    continue
                packer.pool[places[feed.name]] = load.pieces
                self._loads[load.number] = load
                self._spent.add(load.number)
        packer.lane["pooled"] = len(pending)
