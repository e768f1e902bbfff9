"""Counting a run's deliveries of some records.

The last checkpoint tells how often a lane came to each record. That is the count, unless the
record's fate changed during the run or batches were skipped. Earlier checkpoints then narrow down
when the lane came to it, and only the steps that are still in doubt are replayed.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from grainmix.errors import GrainmixError
from grainmix.order.eras import Int64s
from grainmix.recipe.mixture import Mixture
from grainmix.state.ledger import Debt, Debts, Ledger, views_of
from grainmix.state.model import State
from grainmix.tools.history.checkpoints import Checkpoint
from grainmix.tools.history.rebuild import quiet
from grainmix.tools.history.route import find_route, place_in
from grainmix.tools.seen.lookup import Shelf
from grainmix.tools.seen.records import Records
from grainmix.tools.seen.sightings import Sighting, coverage, shared_with, sightings_of
from grainmix.tools.seen.spells import Fate, Fates

COUNTS = ("times", "partly", "skipped", "unsure")


class _Mark(NamedTuple):
    """How far the run had come with each record at a checkpoint, or at its start."""

    checkpoint: Checkpoint | None
    done: Int64s
    debts: Debts

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0

    def is_open(self, rows: Int64s) -> NDArray[np.bool_]:
        return np.isin(rows, list(self.debts))


class _Doubt(NamedTuple):
    """Records that a lane came to between two marks, and that need a replay."""

    start: _Mark
    end: _Mark
    rows: Int64s
    fates: Fates
    """Of a record whose steps alone are in doubt, and otherwise 0."""


class Deliveries:
    """Works out `counts`, `steps` and `between` for the distinct `indices` of a shelf, by row.

    Args:
        may_replay: If False, what only a replay can tell is counted as "unsure".
    """

    def __init__(
        self,
        checkpoints: Sequence[Checkpoint],
        shelf: Shelf,
        indices: Int64s,
        given: Mixture | None,
        with_steps: bool,
        may_replay: bool,
    ) -> None:
        self.counts = {key: np.zeros(len(indices), np.int64) for key in COUNTS}
        self.steps = defaultdict[int, list[int]](list)
        self.between = defaultdict[int, list[list[int]]](list)
        self._shelf, self._indices, self._given = shelf, indices, given
        self._past, self._last = shelf.spell.past, checkpoints[-1]
        self._with_steps, self._may_replay = with_steps, may_replay
        self._log = self._past.state.run.log
        self._skips = [range(c.step, c.step + c.skipped) for c in self._log if c.skipped]
        self._records = Records(shelf, indices)
        self._marks: dict[str, _Mark | None] = {}
        self._doubts: list[_Doubt] = []
        self._drawn = defaultdict[int, list[Sighting]](list)
        self._open: dict[int, int] = {}
        """The fate of each record that is open at the end, and was not replayed up to there."""
        self.refusals: dict[str, tuple[int, int]] = {}
        """Why a replay was refused, and of which steps."""
        start, end = (
            _Mark(None, np.zeros_like(indices), {}),
            self._mark(self._last, self._past.state),
        )
        self._count(start, end, np.arange(len(indices)), list(checkpoints[:-1]))
        groups: list[list[_Doubt]] = []
        for doubt in sorted(self._doubts, key=lambda doubt: doubt.start.step):
            if not groups or all(other.end.step <= doubt.start.step for other in groups[-1]):
                groups.append([])
            groups[-1].append(doubt)
        for group in groups:
            self._settle(group)
        for row in self._drawn.keys() | self._open.keys():
            self._add_parts(row, end.debts.get(row, []))

    def _count(self, start: _Mark, end: _Mark, rows: Int64s, cuts: list[Checkpoint]) -> None:
        """Adds what came between two marks. None of the records is open at `start`."""
        rows = rows[(end.done[rows] > start.done[rows]) | end.is_open(rows)]
        if not len(rows):
            return
        fates = self._records.fates_between(start.step, end.step, rows)
        is_plain = (fates == Fate.WHOLE) | (fates == Fate.CUT)
        is_plain &= not any(s.start < end.step and start.step < s.stop for s in self._skips)
        is_known = is_plain & (not self._with_steps)
        self._add_plain(start, end, rows[is_known], fates[is_known])
        is_left = ~is_known & (fates != Fate.PASSED_OVER)
        rows, fates, is_plain = rows[is_left], fates[is_left], is_plain[is_left]
        cuts = [cut for cut in cuts if start.step < cut.step < end.step]
        while len(rows) and cuts:
            if middle := self._mark_of(cuts.pop(len(cuts) // 2)):
                stays = middle.is_open(rows)
                self._count(start, middle, rows[~stays], cuts)
                self._count(middle, end, rows[~stays], cuts)
                rows, fates, is_plain = rows[stays], fates[stays], is_plain[stays]
        if len(rows):
            self._doubts.append(_Doubt(start, end, rows, np.where(is_plain, fates, 0)))

    def _settle(self, doubts: list[_Doubt]) -> None:
        """Replays overlapping stretches in one go, or else each alone, or else gives up."""
        start, end = doubts[0].start, max((d.end for d in doubts), key=lambda mark: mark.step)
        found = self._replay(start, end, np.unique(np.concatenate([d.rows for d in doubts])))
        for doubt in doubts:
            if found is not None:
                self._add_replayed(doubt, found)
            elif len(doubts) > 1:
                self._settle([doubt])
            else:
                self._add_unreplayed(*doubt)

    def _add_replayed(self, doubt: _Doubt, found: dict[int, list[Sighting]]) -> None:
        steps = range(doubt.start.step, doubt.end.step)
        for row, index in zip(doubt.rows.tolist(), self._indices[doubt.rows].tolist(), strict=True):
            self._drawn[row] += [s for s in found.get(index, ()) if s.step in steps]

    def _add_parts(self, row: int, debts: list[Debt]) -> None:
        """Counts all of a record's pieces together, so that checkpoints do not change the sum."""
        drawn, begun = self._drawn[row], list[Sighting]()
        trained = [s for s in drawn if not any(s.step in skip for skip in self._skips)]
        if drawn:
            self.steps[row] += [sighting.step for sighting in trained]
        if row in self._open:
            found = self._records.begun(row, debts, is_alone=not drawn)
            self.counts["unsure"][row] += len(debts) * (found is None)
            begun = found or []
        most, least = coverage(trained + begun)
        self.counts["times"][row] += most
        self.counts["partly"][row] += most - least * (self._open.get(row) != Fate.CUT)
        self.counts["skipped"][row] += coverage(drawn + begun)[0] - most

    def _add_unreplayed(self, start: _Mark, end: _Mark, rows: Int64s, fates: Fates) -> None:
        self._add_plain(start, end, rows[fates > 0], fates[fates > 0])
        for row, fate in zip(rows.tolist(), fates.tolist(), strict=True):
            times = end.done[row] - start.done[row] + len(end.debts.get(row, ()))
            self.counts["unsure"][row] += times * (not fate)
            self.between[row].append([start.step, end.step])

    def _add_plain(self, start: _Mark, end: _Mark, rows: Int64s, fates: Fates) -> None:
        """Counts records that were delivered whenever a lane came to them."""
        times = end.done[rows] - start.done[rows]
        self.counts["times"][rows] += times
        self.counts["partly"][rows] += times * (fates == Fate.CUT)
        is_open = end.is_open(rows)
        self._open.update(zip(rows[is_open].tolist(), fates[is_open].tolist(), strict=True))

    def _replay(self, start: _Mark, end: _Mark, rows: Int64s) -> dict[int, list[Sighting]] | None:
        if not (self._may_replay and end.checkpoint and start.step < end.step):
            return None
        ends = [c for c in (start.checkpoint, end.checkpoint) if c]
        ends += [self._last] * (end.checkpoint is not self._last)
        records = (self._shelf.fingerprint, self._indices[rows])
        try:
            with quiet():
                route = find_route(ends, range(start.step, end.step))
                return sightings_of(route, *records, self._given, **self._past.arguments)
        except GrainmixError as error:
            self.refusals.setdefault(str(error), (start.step, end.step))
            return None

    def _mark_of(self, checkpoint: Checkpoint) -> _Mark | None:
        """None for a checkpoint that is damaged, or of an attempt that was given up."""
        if checkpoint.folder not in self._marks:
            self._marks[checkpoint.folder] = None
            with suppress(GrainmixError):
                if place_in(self._log, state := checkpoint.read()) is not None:
                    self._marks[checkpoint.folder] = self._mark(checkpoint, state)
        return self._marks[checkpoint.folder]

    def _mark(self, checkpoint: Checkpoint, state: State) -> _Mark:
        mark = self._shelf.fingerprint
        views = [view for view in views_of(state) if shared_with(mark, view.source.fingerprint)]
        done, debts = Ledger(views, mark, self._indices, self._records.passes).total()
        begun = {
            k: [d for d in own if self._records.may_be_begun(d[-1].spans)]
            for k, own in debts.items()
        }
        return _Mark(checkpoint, done, {row: own for row, own in begun.items() if own})
