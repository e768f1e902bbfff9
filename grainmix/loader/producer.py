"""Making one step after another from a state, and following the schedule on the way."""

from dataclasses import replace
from typing import Any, NamedTuple

from grainmix.engine.lane import Lane, Note
from grainmix.engine.pool import Row
from grainmix.engine.reader import Reader
from grainmix.engine.window import HOST_BUDGET_BYTES, Window
from grainmix.loader.job import Job, Packer, Plan
from grainmix.state.model import State
from grainmix.state.planner import operate
from grainmix.state.report import Report

Windows = dict[tuple[int, str], Window]
"""By lane and source. They outlive a producer, so that an `update()` keeps what was read."""


class Step(NamedTuple):
    element: Any
    rows: list[Row]
    """This host's."""
    state: State
    """What holds once the element is delivered."""
    at_end: State | None
    """If this host's lanes had nothing: what holds should the run end here."""
    notes: list[Note]
    report: Report | None


class Producer:
    def __init__(self, job: Job, plan: Plan, state: State, reader: Reader, windows: Windows):
        self._job = job
        self._plan = plan
        self._state = state
        self._reader = reader
        self._windows = windows
        self._lanes: dict[int, tuple[Lane, Packer]] = {}
        self._next_change = plan.mixture.next_change(state.step)
        self._reading_ahead = False
        # Where this host's rows stand among those of its lanes, some of which it may share.
        block = len(job.hosts.lowest) // state.run.settings.lanes
        firsts = {lane: at * block for at, lane in enumerate(state.lanes)}
        self._places = [firsts[row // block] + row % block for row in job.hosts.rows.tolist()]

    def step(self) -> Step:
        lanes = self._lanes or self._start_lanes()
        if self._reader.has_waited and not self._reading_ahead:
            self._reading_ahead = True
            for lane, _ in lanes.values():
                lane.read_ahead()

        run, before = self._state.run, self._state.step
        number = before + run.settings.grain_workers  # so that a step is an element of the host
        rows: list[Row] = []
        notes: list[Note] = []
        states = {}
        for k, (lane, packer) in lanes.items():
            rows += packer.step()
            states[k] = lane.snapshot(number, packer.pending())
            notes += lane.notes
            lane.notes.clear()
        self._state, at_end, report = State(run, states), None, None
        if not any(rows):
            at_end = State(
                run, {k: lane._replace(step=before, ended=True) for k, lane in states.items()}
            )
        if number >= self._next_change:
            report = self._follow_schedule(number)
        rows = [rows[place] for place in self._places]
        return Step(self._job.deliver(rows), rows, self._state, at_end, notes, report)

    def _follow_schedule(self, step: int) -> Report:
        """This is part of the step before, so that a saved state always meets its own target."""
        mixture = self._plan.mixture
        target = replace(self._plan.target, warnings=()).at(step, mixture)
        self._state, report = operate(self._state, target, tuple(self._lanes), "schedule")
        self._next_change = mixture.next_change(step)
        self._lanes = {}
        return report

    def _start_lanes(self) -> dict[int, tuple[Lane, Packer]]:
        run, job = self._state.run, self._job
        live = {name: source for name, source in run.sources.items() if source.share}
        kept = dict(self._windows)
        self._windows.clear()
        for k, state in self._state.lanes.items():
            windows = {}
            for name, source in live.items():
                window = kept.get((k, name))
                if window is None or window.source is not self._plan.sources[name]:
                    window = Window(self._plan.sources[name], source.order, self._reader)
                window.budget = int(HOST_BUDGET_BYTES * source.share / len(self._state.lanes))
                windows[name] = self._windows[k, name] = window
            lane = Lane(run, state, windows, job.max_bad_records * (job.on_bad_record == "skip"))
            self._lanes[k] = (lane, job.packer(lane, run.settings))
        return self._lanes
