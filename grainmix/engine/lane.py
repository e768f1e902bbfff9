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
from grainmix.engine.overflow import too_long
from grainmix.engine.packer import Packer, Pieces
from grainmix.engine.streaming import StreamWindow
from grainmix.engine.tables import leading_columns
from grainmix.engine.turns import Turns, with_kept_shares
from grainmix.engine.window import Window
from grainmix.errors import GrainmixError, quote
from grainmix.formats.faults import check_skippable
from grainmix.formats.records import Skip
from grainmix.state import cursors
from grainmix.state.fingerprint import STREAM_SIZE
from grainmix.state.model import Cursor, LaneState, Pending, Run

_QUEUE = 4096
"""Pieces that wait in a lane's queue, split among its sources by weight, with 16 more for each."""


_GIVES_NOTHING = {
    Skip.DROPPED: "empty, bad or too long, so it can give nothing. Check its field, allow longer "
    "records, or remove it.",
    Skip.EXCLUDED: "excluded, and no other source has records left. Exclude fewer.",
    Skip.FILTERED: 'filtered out, so it can give nothing. Loosen its "filter", or remove it.',
}


class Rows(NamedTuple):
    """One lane's rows of one step. The pieces' tokens are valid until the lane's next step."""

    numbers: range
    """The rows' numbers in the global batch."""
    pieces: Pieces
    feeds: Sequence[Feed]
    source_ids: np.ndarray
    loads: Mapping[int, Load]


class Supply(NamedTuple):
    """What a lane has run out of. Its pool may still hold pieces."""

    low: int
    """A bit for each source's id, set once the lane has drawn all that the stop rule asks."""
    is_idle: bool
    """Whether the lane has nothing at all left to draw."""


class Lane:
    """Makes the rows of lane `number`, step after step, from `state` on.

    Args:
        windows: One for each source that has a share.
        max_bad_records: How many bad records may be skipped in one pass of one source.
        groups: See `Mixture.kept_groups`.
    """

    def __init__(
        self,
        run: Run,
        number: int,
        state: LaneState,
        windows: Mapping[str, Window | StreamWindow],
        max_bad_records: int,
        groups: Sequence[Sequence[str]] = (),
    ) -> None:
        self.notes = Notes(run, state.cursors)
        self._run, self._max_bad_records, self._groups = run, max_bad_records, groups
        self._starts = dict(state.cursors)
        sizes = [int(_QUEUE * run.sources[name].share) + 16 for name in windows]
        slots = itertools.starmap(range, itertools.pairwise(itertools.accumulate([0, *sizes])))
        self._feeds = [
            Feed(name, k, run, state.cursors[name], window, next(slots))
            for k, (name, window) in enumerate(windows.items())
        ]
        self._streams = [feed for feed in self._feeds if feed.source.fingerprint.is_sequential]
        self._names = tuple(windows)
        self._source_ids = np.array([feed.source.id for feed in self._feeds])
        self._packer = Packer(run.settings, run.unit == "tokens", len(sizes), sum(sizes))
        self._packer.feeds[:] = [feed.row() for feed in self._feeds]
        rows = int(self._packer.lane["rows"])
        self._rows = range(number * rows, (number + 1) * rows)
        self._turns: Turns | None = None
        self._picks, self._turns_used = state.picks, 0
        self._loads: dict[int, Load] = {}
        self._spent: set[int] = set()  # loads that only pending pieces can still point into
        self._live = {feed.number: (feed.name, feed.source) for feed in self._feeds}
        self._unfinished = set(self._live)  # those short of a whole pass, for all_exhausted
        self._low = 0
        self._excluded: set[int] = set()  # those whose turns are passed over
        for feed in self._feeds:
            self._apply_stop_rules(feed, state.cursors[feed.name])
        self._packer.lane["current"] = next(
            iter(np.flatnonzero(self._packer.feeds["credit"] > 0)), -1
        )
        self.changed: set[str] = set()
        """Sources whose pending pieces must go back to their cursors before the lane can run."""
        self._recall(state.pending)

    def step(self, number: int) -> Rows:
        """The rows of the next step, which has this `number`. They are empty after the end."""
        if self._run.settings.warmup_steps:
            self._packer.lane["budget"] = self._run.settings.budget(number)
        if self._spent:
            for load in self._spent.difference(self._packer.pending["load"].tolist()):
                del self._loads[load]
                self._spent.remove(load)
        while isinstance(result := self._packer.fill(), int):
            self._serve(result)
        if self._packer.lane["to_note"]:
            self._note_sources()
        self.notes.of_rows(result, self._names)
        return Rows(self._rows, result, self._feeds, self._source_ids, self._loads)

    def reweigh(self, run: Run, groups: Sequence[Sequence[str]]) -> None:
        """Switches to the shares of `run` without a restart. See `steps._is_reweighed`."""
        self._run, self._groups = run, groups
        self._live = {k: (name, run.sources[name]) for k, (name, _) in self._live.items()}
        self._drop_turns()

    def snapshot(self, step: int) -> LaneState:
        """The state after the last rows. It covers what was drawn, not what was read ahead."""
        packer = self._packer
        for feed in self._streams:
            feed.bookmark(packer)
            self._starts[feed.name] = feed.start
        table = packer.feeds.tobytes()
        cursors = Cursors(dict(self._starts), self._names, table, self._run.settings.lanes)
        feeds, *spans = leading_columns(packer.pending, 4)
        pending = tuple(zip(map(self._names.__getitem__, feeds), *spans, strict=True))
        picks = self._turns.picks(packer.lane["turn"]) if self._turns else self._picks
        return LaneState(step, picks, pending, cursors)

    @property
    def supply(self) -> Supply:
        return Supply(self._low, not self._live)

    @property
    def done(self) -> int:
        """A bit for each source's id, set if the lane has delivered all that the stop rule asks."""
        done = self._low
        for number, position in self._packer.pending[["feed", "position"]].tolist() if done else ():
            source = self._feeds[number].source
            if self._run.stop != "all_exhausted" or position < source.order.passes.start(1):
                done &= ~(1 << source.id)
        return done

    def read_ahead(self) -> None:
        """Starts the first read of every source, so that the waits for slow storage overlap."""
        for feed in self._feeds:
            if feed.load is None:
                feed.window.read_ahead(feed.upcoming)

    def _serve(self, event: int) -> None:
        packer, lane = self._packer, self._packer.lane
        feed = self._feeds[lane["drained" if event == kernels.DRAINED else "current"]]
        row = packer.feeds[feed.number]
        if event == kernels.NEED_TURNS:
            if self._turns is None:
                live = with_kept_shares(self._live, self._run.sources, self._groups)
                self._turns = Turns(live, self._picks, self._turns_used)
            packer.turns, lane["turn"] = self._turns.more(), 0
            self._pass_over_excluded()
        elif event == kernels.NEED_RECORDS:
            self._spent.update([feed.load.number] if feed.load else ())
            feed.refill(packer)
            self._starts[feed.name] = feed.start
            if feed.load:
                self._loads[feed.load.number] = feed.load
                self._spent.discard(feed.load.number)
        elif event == kernels.DRAINED:
            lane["drained"] = -1
            self._apply_stop_rules(feed, feed.cursor(packer))
        elif event == kernels.FAULT:
            piece = packer.queue[row["head"]]
            fault = feed.fault(piece)
            number, start = feed.source.order.passes.place(int(piece["position"]))[0], feed.start
            skipped = start.bad_in_pass * (number <= start.bad_pass)
            check_skippable(fault, skipped, self._max_bad_records, " a pass in one lane")
            start = start._replace(bad_pass=max(number, start.bad_pass), bad_in_pass=skipped + 1)
            feed.start = self._starts[feed.name] = start
            self.notes.last_faults[feed.name] = fault.message
            piece["skip"] = Skip.BAD
        elif event == kernels.TOO_LONG:
            piece = packer.queue[row["head"]]
            where = self._loads[piece["load"]].where(piece)
            raise too_long(where, piece["unbroken"], self._run.settings)
        elif (why := Skip(packer.queue[row["head"] - 1]["skip"])) != Skip.EXCLUDED:
            raise self._gives_nothing(feed, why)
        elif not feed.has_size:
            row["max_skip_streak"] *= 2
        else:
            row["credit"] = 0
            self._excluded.add(feed.number)
            self.notes.of_excluded(feed.name)
            self._pass_over_excluded()

    def _pass_over_excluded(self) -> None:
        """Voids the turns of sources whose records in this lane are all excluded.

        The mixer stays as it is, so a resume, which tries those sources again, gives equal batches.
        """
        if self._excluded:
            if self._live.keys() <= self._excluded:
                raise self._gives_nothing(self._feeds[min(self._excluded)], Skip.EXCLUDED)
            self._packer.turns[np.isin(self._packer.turns, list(self._excluded))] = -1

    def _gives_nothing(self, feed: Feed, why: Skip) -> GrainmixError:
        streak = self._packer.feeds[feed.number]["skip_streak"]
        cause = _GIVES_NOTHING[max(Skip.DROPPED, why)]
        return GrainmixError(f"source {quote(feed.name)}: {streak:,} records in a row were {cause}")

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
        if lowest >= min(feed.source.order.passes.start(1), feed.limit):
            self._unfinished.discard(feed.number)
        if cursors.is_exhausted(cursor, feed.limit):
            self._retire(feed)
        is_low = feed.number not in (self._unfinished if stop == "all_exhausted" else self._live)
        self._low |= is_low << feed.source.id
        lane["ended"] |= not self._live
        if not self._run.settings.even_end:  # with even_end, `loader.ending` applies the rule
            lane["ended"] |= stop == "first_exhausted" and is_low
            lane["ended"] |= stop == "all_exhausted" and not self._unfinished

    def _retire(self, feed: Feed) -> None:
        """Grain's mixer has no weight 0, so it is built anew over the sources that are left."""
        del self._live[feed.number]
        row = self._packer.feeds[feed.number]
        row["credit"] = min(row["credit"], 0)
        if self._turns:
            self._drop_turns()
            self.notes.of_exhausted(feed.name)

    def _drop_turns(self) -> None:
        """Gives up the turns that were drawn ahead. A new mixer goes on from the last one used."""
        if self._turns:
            packer = self._packer
            self._picks = self._turns.picks(packer.lane["turn"])
            self._turns_used, self._turns = self._turns.used, None
            packer.turns, packer.lane["turn"] = packer.turns[:0], 0

    def _recall(self, pending: Sequence[Pending]) -> None:
        """Reads the saved pending pieces again, and puts them back in the pool."""
        packer, places = self._packer, defaultdict(list)
        feeds = {feed.name: feed for feed in self._feeds}
        for at, (name, position, _, _) in enumerate(pending):
            places[feeds[name], position // STREAM_SIZE].append(at)  # a stream's passes load apart
        packer.pool = np.resize(packer.pool, max(len(packer.pool), len(pending)))
        for (feed, _), chosen in places.items():
            spans = [pending[at][1:] for at in chosen]
            if (load := feed.recall(spans, self._max_bad_records > 0)) is None:
                self.changed.add(feed.name)
                continue
            packer.pool[chosen] = load.pieces
            self._loads[load.number] = load
            self._spent.add(load.number)
        pool = packer.pool[: len(pending)]
        for piece in pool[pool["skip"] > 0]:  # their records were excluded after they were drawn
            kernels.count_skipped(packer.feeds[piece["feed"]], piece)
        kept = pool[pool["skip"] == 0]
        packer.pool[: len(kept)], packer.lane["pooled"] = kept, len(kept)
