"""Making one step after another from a state, and following the schedule on the way."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from grainmix.engine.lane import Lane, Rows
from grainmix.engine.notes import Note
from grainmix.engine.reader import Reader
from grainmix.engine.source import OpenSource
from grainmix.engine.window import HOST_BUDGET_BYTES, Window
from grainmix.recipe.mixture import Mixture
from grainmix.state.backlog import return_pending
from grainmix.state.model import State
from grainmix.state.planner import plan
from grainmix.state.report import Report


class Step(NamedTuple):
    """One element, with everything that becomes true once the element is delivered."""

    element: Any
    rows: list[Rows]
    state: State
    notes: list[Note]
    report: Report | None
    """What the schedule changes for the next step."""
    at_end: State | None
    """Set if this host's lanes were empty: the state to keep should the run end here."""


class Engine:
    """Makes the steps of one host's lanes. What it has read ahead outlasts a change of mixture.

    Args:
        deliver: Makes an element of the lanes' rows.
        max_bad_records: How many may be skipped of one source, in a pass of one lane.
    """

    def __init__(
        self, reader: Reader, deliver: Callable[[list[Rows]], Any], max_bad_records: int
    ) -> None:
        self.reader = reader
        self._deliver, self._max_bad_records = deliver, max_bad_records
        self._windows: dict[tuple[int, str], Window] = {}

    def steps(
        self, state: State, mixture: Mixture, sources: Mapping[str, OpenSource]
    ) -> Iterator[Step]:
        """The steps after `state`, without end. Only one such iterator may run at a time."""
        lanes: dict[int, Lane] = {}
        while True:
            if not lanes:
                lanes, is_reading_ahead = self._start_lanes(state, sources), False
                next_change = mixture.next_change(state.step)
            if self.reader.has_waited and not is_reading_ahead:
                is_reading_ahead = True
                for lane in lanes.values():
                    lane.read_ahead()

            run, before = state.run, state.step
            number = before + run.settings.grain_workers  # so that a step is an element of the host
            rows = [lane.step() for lane in lanes.values()]
            element = self._deliver(rows)
            state = State(run, {k: lane.snapshot(number) for k, lane in lanes.items()})
            notes = [note for lane in lanes.values() for note in lane.notes.take()]
            at_end = report = None
            if not any(len(part.pieces) for part in rows):
                ended = {k: s._replace(step=before, ended=True) for k, s in state.lanes.items()}
                at_end = State(run, ended)
            if number >= next_change:  # now, so that a saved state has the shares of its step
                state, report = plan(state, mixture, run.settings, sources, "schedule")
                lanes = {}
            yield Step(element, rows, state, notes, report, at_end)

    def forget(self) -> None:
        """Drops what was read ahead and closes the files, so that all is read anew."""
        self._windows = {}
        self.reader.forget_files()

    def _start_lanes(self, state: State, sources: Mapping[str, OpenSource]) -> dict[int, Lane]:
        run, kept, lanes = state.run, self._windows, {}
        live = {name: source for name, source in run.sources.items() if source.share}
        self._windows = {}
        for k, lane in state.lanes.items():
            windows = {}
            for name, source in live.items():
                window = kept.get((k, name))
                if window is None or window.source is not sources[name]:
                    window = Window(sources[name], source.order, self.reader, run.settings)
                window.budget = int(HOST_BUDGET_BYTES * source.share / len(state.lanes))
                windows[name] = self._windows[k, name] = window
            lanes[k] = Lane(run, k, lane, windows, self._max_bad_records)
            if changed := lanes[k].changed:
                lane = return_pending(lane, changed)
                lanes[k] = Lane(run, k, lane, windows, self._max_bad_records)
        return lanes
