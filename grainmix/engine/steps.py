"""Making one step after another from a state, and following the schedule on the way."""

import functools
import math
import operator
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any, NamedTuple

from grainmix.change.planner import plan
from grainmix.change.report import Report
from grainmix.engine.feed import open_limit
from grainmix.engine.lane import Lane, Rows, Supply
from grainmix.engine.loads import Collator
from grainmix.engine.notes import Note
from grainmix.engine.streaming import StreamWindow
from grainmix.engine.window import HOST_BUDGET_BYTES, Window
from grainmix.recipe.mixture import Mixture
from grainmix.sources.inheritance import Inheritance
from grainmix.sources.reader import Reader
from grainmix.sources.select.fields import Pools
from grainmix.sources.source import OpenSource
from grainmix.state.cursors import return_pending
from grainmix.state.model import Cause, LaneState, Run, SourceState, State
from grainmix.state.settings import Settings

_MOST_DRIFT = 4
"""Queues and read-ahead are sized by the shares. A share that is this far off resizes them."""
_ALL_BUT_SHARE = operator.attrgetter(*(f.name for f in fields(SourceState) if f.name != "share"))


class Step(NamedTuple):
    """One batch or record, with the state and the messages that apply once it is delivered."""

    element: Any
    """None until the step is `collated`."""
    rows: list[Rows]
    settings: Settings
    state: State
    notes: list[Note]
    report: Report | None
    """What the schedule changes for the next step."""
    at_end: State | None
    """Set if this host's lanes were empty: the state to keep should the run end here."""
    done: int
    """Under `even_end`, the sources that this host's lanes were done with before the step."""
    supplies: dict[int, Supply]
    """Under `even_end`, what each lane is short of after the step."""


class _Idle(NamedTuple):
    """Lanes between two steps. If only the shares change there, the lanes need no new start."""

    lanes: dict[int, Lane]
    at: Mapping[int, LaneState]
    started_with: Run
    sources: Mapping[str, OpenSource]


class Engine:
    """Makes the steps of one host's lanes. Prefetched records survive a change of mixture.

    Args:
        max_bad_records: How many bad records one lane may skip in one pass of one source.
    """

    def __init__(self, reader: Reader, collator: Collator, max_bad_records: int) -> None:
        self.reader = reader
        self._collator, self._max_bad_records = collator, max_bad_records
        self._windows: dict[tuple[int, str], Window] = {}
        self._idle: _Idle | None = None

    def steps(
        self, state: State, mixture: Mixture, sources: Mapping[str, OpenSource]
    ) -> Iterator[Step]:
        """The steps after `state`, without end. Only one such iterator may run at a time."""
        lanes: dict[int, Lane] = {}
        while True:
            if not lanes:
                idle, self._idle, is_reading_ahead = self._idle, None, False
                if idle and _is_reweighed(idle, state, sources):
                    lanes, started_with = idle.lanes, idle.started_with
                    for k, lane in lanes.items():
                        lane.reweigh(state.run, state.lanes[k], mixture.kept_groups)
                else:
                    idle = None  # frees their memory
                    lanes, started_with = self._start_lanes(state, mixture, sources), state.run
                now = (state.step, state.run.tokens(state.step))
                next_change = mixture.next_change(*now, state.run.settings.positions)
            if self.reader.has_waited and not is_reading_ahead:
                is_reading_ahead = True
                for lane in lanes.values():
                    lane.read_ahead()

            run, before, self._idle = state.run, state.step, None
            number = before + run.settings.grain_workers  # so that a step is an element of the host
            ending = lanes if run.settings.even_end else {}
            done = functools.reduce(operator.and_, [lane.done for lane in ending.values()] or [0])
            rows = [lane.step(before) for lane in lanes.values()]
            state = State(run, {k: lane.snapshot(number) for k, lane in lanes.items()})
            notes = [note for lane in lanes.values() for note in lane.notes.take()]
            supplies = {k: lane.supply for k, lane in ending.items()}
            self._idle = _Idle(lanes, state.lanes, started_with, sources)
            at_end = report = None
            if not any(len(part.pieces) for part in rows):
                at_end = state.ended_at(before)
            if number >= next_change:  # now, so that a saved state has the shares of its step
                state, report = plan(state, mixture, run.arguments, sources, Cause.SCHEDULE)
                lanes = {}
            yield Step(None, rows, run.settings, state, notes, report, at_end, done, supplies)

    def collated(self, step: Step) -> Step:
        """The step with its element. Another thread may call this while later steps are made."""
        return Step(self._collator.collate(step.rows, step.settings), *step[1:])

    def forget(self) -> None:
        """Drops what was read ahead and closes the files, so that all is read anew."""
        self._windows, self._idle = {}, None
        self.reader.forget_files()

    def _start_lanes(
        self, state: State, mixture: Mixture, sources: Mapping[str, OpenSource]
    ) -> dict[int, Lane]:
        run, kept, lanes = state.run, self._windows, {}
        live = {name: source for name, source in run.sources.items() if source.share}
        # Loads have a fixed cost, and this split of the memory needs the fewest of them.
        budget = (
            HOST_BUDGET_BYTES / len(state.lanes) / sum(math.sqrt(s.share) for s in live.values())
        )
        self._windows, groups = {}, mixture.kept_groups
        heirs = (name for name, source in live.items() if source.lineage.inherits)
        pools = Pools(mixture.folder, self.reader)
        inheritances = {n: Inheritance(run, sources[n], self.reader, pools) for n in heirs}
        for k, lane in state.lanes.items():
            windows: dict[str, Window | StreamWindow] = {}
            for name, source in live.items():
                if source.fingerprint.is_sequential:
                    place = (self._collator, run.settings.lanes, k, lane.cursors[name].stream)
                    windows[name] = StreamWindow(sources[name], self.reader, *place)
                    continue
                window = kept.get((k, name))
                if (
                    window is None
                    or window.source is not sources[name]
                    or window.order != source.order
                    or window.inheritance != inheritances.get(name)
                ):
                    window = Window(
                        sources[name],
                        source.order,
                        self.reader,
                        self._collator,
                        run.settings.lanes,
                        inheritances.get(name),
                    )
                window.budget = int(budget * math.sqrt(source.share))
                windows[name] = self._windows[k, name] = window
            lanes[k] = Lane(run, k, lane, windows, self._max_bad_records, groups)
            if lanes[k].is_changed:
                lane = return_pending(lane)
                lanes[k] = Lane(run, k, lane, windows, self._max_bad_records, groups)
        return lanes


def _is_reweighed(idle: _Idle, state: State, sources: Mapping[str, OpenSource]) -> bool:
    """Whether `state` is where the lanes stand, with shares that their queues still suit."""
    old, new = idle.started_with, state.run

    def is_alike(name: str) -> bool:
        before, after = old.sources[name], new.sources[name]
        return (
            before.share / _MOST_DRIFT <= after.share <= before.share * _MOST_DRIFT
            and _ALL_BUT_SHARE(before) == _ALL_BUT_SHARE(after)
            and open_limit(old, before) == open_limit(new, after)
            and (not after.share or sources[name] is idle.sources[name])
        )

    rules = [(r.settings, r.unit, r.stop, list(r.sources)) for r in (old, new)]
    places = [[(k, v.pending, v.cursors) for k, v in x.items()] for x in (idle.at, state.lanes)]
    return rules[0] == rules[1] and all(map(is_alike, new.sources)) and places[0] == places[1]
