"""A virtual host: it runs the packer, serves the packer's events, and applies the stop rules."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from grainmix.engine import kernels
from grainmix.engine.balance import order_by_cost
from grainmix.engine.feed import Cursors, Feed, open_limit, weight_of
from grainmix.engine.loads import Load
from grainmix.engine.notes import Notes, gives_nothing
from grainmix.engine.overflow import too_long
from grainmix.engine.packer import Packer
from grainmix.engine.streaming import StreamWindow
from grainmix.engine.tables import PIECE, Pieces
from grainmix.engine.turns import Turns, with_kept_shares
from grainmix.engine.window import Window
from grainmix.formats.faults import check_skippable
from grainmix.formats.records import Skip
from grainmix.state import cursors
from grainmix.state.fingerprint import STREAM_SIZE
from grainmix.state.model import Cursor, LaneState, Run

_QUEUE = 8192
"""Records that wait in a lane's queue, split among its sources by weight, with 64 more for each."""

_NO_PIECES = np.zeros(0, PIECE)
_PLACE = ["row", "charge", "size", "cut_off"]


class Rows(NamedTuple):
    """One lane's rows of one step."""

    numbers: range
    """The rows' numbers in the global batch."""
    pieces: Pieces
    """The pieces of one row follow each other. The rows are in any order."""
    feeds: Sequence[Feed]
    source_ids: np.ndarray
    loads: Mapping[int, Load]
    masked: np.ndarray | None
    """The counts that `mask_repeats` fills in, or None if no source has that key."""


class Supply(NamedTuple):
    """What a lane is short of after a step. Each field has a bit for each source's id."""

    low: int = 0
    """The lane has placed all that the stop rule asks."""
    crossed: int = 0
    """The lane began a new pass in this step."""
    starved: int = 0
    """The lane paused the source for this step, having found only records that are left out."""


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
        sizes = [int(_QUEUE * run.sources[name].share) + 64 for name in windows]
        slots = itertools.starmap(range, itertools.pairwise(itertools.accumulate([0, *sizes])))
        self._feeds = feeds = [
            Feed(name, k, run, state.cursors[name], window, next(slots))
            for k, (name, window) in enumerate(windows.items())
        ]
        self._streams = [feed for feed in feeds if feed.source.fingerprint.is_sequential]
        self._names = tuple(windows)
        self._source_ids = np.array([feed.source.id for feed in feeds])
        masks = [window.source.decoder.source.mask_repeats for window in windows.values()]
        self._masked = np.where(masks, 0, -1) if any(masks) else None
        *bases, pool = itertools.accumulate([0, *(open_limit(run, f.source) for f in feeds)])
        self._packer = packer = Packer(
            run.settings, run.unit == "tokens", len(feeds), sum(sizes), pool
        )
        packer.set_feeds([f.row(number, base) for f, base in zip(feeds, bases, strict=True)])
        lane = packer.lane
        lane["live"], lane["owed"], lane["turn"] = (
            len(feeds),
            packer.feeds["credit"].sum(),
            state.turn,
        )
        rows = (run.settings.global_batch_size or run.settings.lanes) // run.settings.lanes
        self._rows = range(number * rows, (number + 1) * rows)
        is_shuffled = any(feed.source.seed is not None for feed in feeds)
        self._is_sorted = run.settings.cuts_records and is_shuffled and rows > 1
        self._turns: Turns | None = None
        self._picks = state.picks
        self._loads: dict[int, Load] = {}
        self._spent: set[int] = set()  # loads that only open and planned pieces can point into
        self._live = {feed.number: (feed.name, feed.source) for feed in feeds}
        self._unfinished = set(self._live)  # those short of a whole pass, for all_exhausted
        self._low = self._crossed = 0
        self._paused: list[Feed] = []
        self._skipped = Counter[tuple[int, int]]()  # while paused, by feed and tokens delivered
        for feed in feeds:
            self._apply_stop_rules(feed, state.cursors[feed.name])
        self._planned, self._snapshot = self._recall(state), packer.deliver(_NO_PIECES)
        self._plans_ahead = bool(run.settings.balance_steps or state.pending)
        self.is_changed = len(self._planned) != len(state.pending)
        """Whether the pending pieces must go back to their cursors before the lane can run."""

    def step(self, number: int) -> Rows:
        """The rows of the next step, which has this `number`. They are empty after the end."""
        self._crossed, rows = 0, len(self._rows)
        if self._spent and not number % 4:
            self._let_go()
        while self._paused:
            self._set_paused(self._paused.pop(), False)
            self._packer.lane["scanned"] = 0  # so that the feed opens records again
        if not len(self._planned):
            self._plan(number)
        pieces, self._planned = self._planned, _NO_PIECES
        if self._plans_ahead:
            pieces, self._planned = pieces[pieces["row"] < rows], pieces[pieces["row"] >= rows]
            self._planned["row"] -= rows
        self._snapshot = self._packer.deliver(pieces)
        if self._packer.lane["to_note"]:
            self._note_sources()
        self.notes.of_rows(pieces, self._names)
        masked = None if self._masked is None else self._masked.copy()
        return Rows(self._rows, pieces, self._feeds, self._source_ids, self._loads, masked)

    def reweigh(self, run: Run, state: LaneState, groups: Sequence[Sequence[str]]) -> None:
        """Switches to the shares of `run` without a restart. See `steps._is_reweighed`."""
        self._run, self._groups = run, groups
        self._live = {k: (name, run.sources[name]) for k, (name, _) in self._live.items()}
        self._packer.feeds["weight"] = [weight_of(run.sources[name]) for name in self._names]
        self._start_block(state.picks, state.turn)

    def snapshot(self, step: int) -> LaneState:
        """The state after the last rows. It covers what was opened, not what was read ahead."""
        packer, planned = self._packer, self._planned
        for feed in self._streams:
            feed.bookmark(packer, planned["position"][planned["feed"] == feed.number].tolist())
            self._starts[feed.name] = feed.start
        cursors = Cursors(dict(self._starts), self._feeds, self._snapshot, self._run.settings.lanes)
        state = LaneState(step, self._picks, (), cursors, False, int(packer.lane["turn"]))
        if not len(planned):
            return state
        spans = planned[["feed", "position", "first", "stop"]].tolist()
        pending = tuple((self._names[feed], *span) for feed, *span in spans)
        return state._replace(pending=pending, places=tuple(planned[_PLACE].tolist()))

    @property
    def supply(self) -> Supply:
        starved = sum(1 << feed.source.id for feed in self._paused)
        return Supply(self._low, self._crossed | starved, starved)

    @property
    def done(self) -> int:
        """A bit for each source's id, set if the lane has delivered all that the stop rule asks."""
        done = self._low
        for number, position in self._planned[["feed", "position"]].tolist() if done else ():
            source = self._feeds[number].source
            if self._run.stop != "all_exhausted" or position < source.order.passes.start(1):
                done &= ~(1 << source.id)
        return done

    def read_ahead(self) -> None:
        """Starts the first read of every source, so that the waits for slow storage overlap."""
        for feed in self._feeds:
            if feed.load is None:
                feed.window.read_ahead(feed.upcoming)

    def _plan(self, step: int) -> None:
        """Fills the rows of this step, or of all up to the next multiple of `balance_steps`."""
        packer, settings = self._packer, self._run.settings
        if settings.warmup_steps:
            packer.lane["budget"] = settings.budget(step)
        steps = settings.balance_steps or 1
        packer.lane["rows"] = len(self._rows) * (steps - step % steps)
        while isinstance(result := packer.fill(), int):
            self._serve(result)
        if len(result) and (self._is_sorted or steps > 1):
            order_by_cost(result, len(self._rows), step, settings)
        self._planned = result

    def _serve(self, event: int) -> None:
        packer, lane = self._packer, self._packer.lane
        feed = self._feeds[lane["drained" if event == kernels.DRAINED else "current"]]
        row = packer.feeds[feed.number]
        if event == kernels.NEED_TURNS:
            self._draw_turns()
        elif event == kernels.NEED_RECORDS:
            self._spent.update([feed.load.number] if feed.load else ())
            feed.refill(packer)
            self._starts[feed.name] = feed.start
            if feed.load:
                self._loads[feed.load.number] = feed.load
                self._spent.discard(feed.load.number)
        elif event == kernels.DRAINED:
            lane["drained"] = -1
            if self._run.stop != "never_exhausted" or feed.source.cap is not None:
                self._apply_stop_rules(feed, feed.cursor(packer))
        elif event == kernels.FAULT:
            piece, start = packer.queue[row["head"]], feed.start
            fault, number = feed.fault(piece), int(piece["pass_number"])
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
        else:
            self._give_up(feed)

    def _give_up(self, feed: Feed) -> None:
        """Deals with a source that has given the lane nothing for a long stretch of records.

        If other lanes may have records to share, the source is paused for this step. If the lane's
        records are all excluded, other sources take its turns. The mixer stays as it is, so a
        resume, which tries the source again, gives the same batches.
        """
        row = self._packer.feeds[feed.number]
        why = Skip(self._packer.queue[row["head"] - 1]["skip"])
        if why is Skip.EXCLUDED and not feed.has_size:
            row["max_skip_streak"] *= 2
            return
        key = (feed.number, int(row["tokens"]))
        self._skipped[key], row["skip_streak"] = self._skipped[key] + int(row["skip_streak"]), 0
        is_empty = row["empty_streak"] > row["max_empty_streak"]
        if feed.may_starve and not is_empty and self._skipped[key] <= feed.patience:
            self._paused.append(feed)
        elif why is Skip.EXCLUDED and self._packer.lane["live"] + len(self._paused) > 1:
            self.notes.of_excluded(feed.name)
        else:
            raise gives_nothing(feed.name, self._skipped[key], why)
        self._set_paused(feed, True)

    def _draw_turns(self) -> None:
        lane = self._packer.lane
        if self._turns is None:
            live = with_kept_shares(self._live, self._run.sources, self._groups)
            self._turns = Turns(live, self._picks)
        if lane["turn"] == lane["last_turn"]:
            self._picks, lane["turn"] = self._turns.next_block(), 0
            self._packer.turns[:] = kernels.NEED_TURNS
        self._turns.draw(self._packer.turns, int(lane["turn"]))

    def _start_block(self, picks: tuple[int, ...], turn: int = 0) -> None:
        """Gives up the turns that were drawn ahead, since the shares have changed."""
        self._picks, self._packer.lane["turn"], self._turns = picks, turn, None
        self._packer.turns[:] = kernels.NEED_TURNS

    def _note_sources(self) -> None:
        packer = self._packer
        for number in np.flatnonzero(packer.feeds["to_note"]).tolist():
            feed, row = self._feeds[number], packer.feeds[number]
            self.notes.of_source(feed.name, cursor := feed.cursor(packer))
            if (next_pass := feed.next_pass(cursor)) != row["next_pass"]:
                self._crossed |= 1 << feed.source.id
            row["next_pass"], row["to_note"] = next_pass, False
        packer.lane["to_note"] = False

    def _apply_stop_rules(self, feed: Feed, cursor: Cursor) -> None:
        """Caps and stop rules follow from the cursors alone, so nothing of them is saved."""
        stop, lane = self._run.stop, self._packer.lane
        lowest = min([cursors.lowest_unread(cursor), *(span[0] for span in cursor.pieces)])
        if lowest >= min(feed.source.order.passes.start(1), feed.limit):
            self._unfinished.discard(feed.number)
        if cursors.is_exhausted(cursor, feed.limit) and feed.number in self._live:
            self._retire(feed)
        is_low = feed.number not in (self._unfinished if stop == "all_exhausted" else self._live)
        self._low |= is_low << feed.source.id
        if not self._run.settings.even_end:  # with even_end, `loader.ending` applies the rule
            lane["ended"] |= stop == "first_exhausted" and is_low
            lane["ended"] |= stop == "all_exhausted" and not self._unfinished

    def _retire(self, feed: Feed) -> None:
        """Grain's mixer has no weight 0, so it is built anew over the sources that are left."""
        del self._live[feed.number]
        self._set_paused(feed, True)
        lane, row = self._packer.lane, self._packer.feeds[feed.number]
        row["credit"] = min(row["credit"], 0)
        if lane["scanned"]:
            self._start_block(cursors.picks_after(self._picks, int(lane["turn"])))
            self.notes.of_exhausted(feed.name)

    def _set_paused(self, feed: Feed, is_paused: bool) -> None:
        lane, row, sign = self._packer.lane, self._packer.feeds[feed.number], 1 - 2 * is_paused
        row["is_paused"] = is_paused
        lane["live"], lane["owed"] = lane["live"] + sign, lane["owed"] + sign * row["credit"]

    def _let_go(self) -> None:
        """Frees the loads that no piece points into, and those that only long records hold."""
        used = {*self._snapshot.spans[:, 4].tolist(), *self._planned["load"].tolist()}
        if free := self._spent - used:
            self._spent -= free
            self._loads = {k: load for k, load in self._loads.items() if k not in free}
        if len(self._spent) > self._packer.lane["offering"] + 16 and not len(self._planned):
            held = Counter[str]()
            for number in self._spent:
                held[self._loads[number].source.name] += self._loads[number].nbytes
            for feed in self._feeds:
                row = self._packer.feeds[feed.number]
                if row["open"] and held[feed.name] > feed.window.budget + 16 * row["open_tokens"]:
                    load = feed.reread_open(self._packer)
                    self._loads[load.number] = load
                    self._spent.add(load.number)

    def _recall(self, state: LaneState) -> Pieces:
        """Reads the pending pieces again. If a record has changed since, it returns no pieces."""
        if not state.pending:
            return _NO_PIECES
        planned, places = np.zeros(len(state.pending), PIECE), defaultdict(list)
        feeds = {feed.name: feed for feed in self._feeds}
        for at, (name, position, _, _) in enumerate(state.pending):
            places[feeds[name], position // STREAM_SIZE].append(at)  # a stream's passes load apart
        for (feed, _), chosen in places.items():
            spans = np.array([state.pending[at][1:] for at in chosen])
            load = feed.window.read_now(spans[:, 0])
            if load.faults or (load.pieces["length"] < spans[:, 2]).any():
                return _NO_PIECES
            pieces = load.pieces
            pieces["feed"], pieces["first"], pieces["stop"] = feed.number, spans[:, 1], spans[:, 2]
            planned[chosen] = pieces
            self._loads[load.number] = load
            self._spent.add(load.number)
        planned[_PLACE] = list(state.places)
        if self._run.settings.cuts_records:
            planned["cost"] = planned["size"] + -planned["size"] % self._packer.lane["multiple"]
        return planned
