"""Making a past batch again: from an earlier checkpoint, through the changes in a later one."""

import bisect
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import grainmix
from grainmix.errors import GrainmixError, quote
from grainmix.formats.find import find_files, find_saved
from grainmix.progress import progress
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.source import Source
from grainmix.state import codec, refusals
from grainmix.state.mixtures import recipe_digest
from grainmix.state.model import Change, Run, State
from grainmix.storage.listing import is_remote
from grainmix.tools.editing import moved
from grainmix.tools.history.checkpoints import Found
from grainmix.tools.history.log import Period, periods, places
from grainmix.tools.history.rebuild import rebuild, stream_hosts


class Route(NamedTuple):
    """How to get to a step."""

    base: Found | None
    """None is the start of the run."""
    state: State | None
    changes: list[Change]
    """The one in force at the base, then those that came after it."""
    next_checkpoint: State
    """The checkpoint whose log lists those changes."""
    sequel: Sequence[Change]
    """The changes since that checkpoint, which tell what became of names and paths."""


def find_route(checkpoints: Sequence[Found], step: int, assume_unchanged: bool = False) -> Route:
    later = [found for found in checkpoints if found.step > step]
    if not (later or assume_unchanged):
        raise GrainmixError(
            f"the last checkpoint is at step {checkpoints[-1].step:,}, so nothing tells whether "
            f"the run was changed before batch {step:,}. Wait for a later checkpoint, or pass "
            "--assume-unchanged."
        )
    next_checkpoint = (later[0] if later else checkpoints[-1]).read()
    log = next_checkpoint.run.log
    sequel = _sequel(next_checkpoint, later[-1]) if len(later) > 1 else ()
    for found in reversed(checkpoints):
        if found.step <= step and (at := _place_in(log, state := found.read())) is not None:
            return _checked(Route(found, state, _edits(log[at:]), next_checkpoint, sequel))
    if log[0].cause != "start":
        raise GrainmixError(
            f"batch {step:,} cannot be replayed: the log of the checkpoint at step "
            f"{next_checkpoint.step:,} begins at step {log[0].step:,}, and no checkpoint at or "
            f"before step {step:,} leads up to it. Give a folder with more of the run's "
            "checkpoints."
        )
    return _checked(Route(None, None, _edits(log), next_checkpoint, sequel))


def _sequel(next_checkpoint: State, latest: Found) -> Sequence[Change]:
    """Empty if the latest checkpoint is damaged, or on another branch of the run."""
    with suppress(GrainmixError):
        log = latest.read().run.log
        if (at := _place_in(log, next_checkpoint)) is not None:
            return log[at + 1 :]
    return ()


def _edits(log: Sequence[Change]) -> list[Change]:
    """Skipped batches are made like any others."""
    return [log[0], *(change for change in log[1:] if change.cause != "skip")]


def _place_in(log: Sequence[Change], state: State) -> int | None:
    """The entry of `log` that is the last of `state`. None if the run did not pass through it."""

    def keys(changes: Sequence[Change]) -> list[object]:
        return [(c.step, c.cause, c.summary, c.shares, c.settings.essential) for c in changes]

    own, whole = keys(state.run.log), keys(log)
    for count in range(min(len(own), len(whole)), 0, -1):
        if own[-count:] == whole[:count]:
            texts = (log[count - 1].mixture, state.run.log[-1].mixture)
            same = len({recipe_digest(text) for text in texts}) == 1
            in_time = all(change.step >= state.step for change in _edits(log[count - 1 :])[1:])
            return count - 1 if same and in_time else None
    return None


def _checked(route: Route) -> Route:
    if any(change.settings.grain_workers > 1 for change in route.changes):
        raise GrainmixError(
            "the run mixed inside the workers of mp_prefetch, which decides the order of their "
            "records, so its steps cannot be replayed. Use mix(workers=...) in its place."
        )
    for state in filter(None, (route.state, route.next_checkpoint)):
        if len({lane.step for lane in state.lanes.values() if not lane.ended}) > 1:
            raise GrainmixError(
                "the hosts of this mix() were saved at different steps, so a step names no one "
                "batch. Save them at the same step."
            )
    return route


class Replay:
    """All hosts of a run, in one process. `arguments` go to the `Loader` or to `mix()`.

    Args:
        given: A mixture whose paths and Python objects stand in for the logged ones.
    """

    def __init__(self, route: Route, given: Mixture | None = None, **arguments: Any) -> None:
        self.hosts: list[grainmix.MixtureIterator] = []
        self.step = route.state.step if route.state else 0
        self._route, self._given, self._arguments = route, given, arguments
        self._run = route.next_checkpoint.run
        self._periods = periods(self._run)
        whole = periods(replace(self._run, log=(*self._run.log, *route.sequel)))
        self._places = places(whole)
        self._latest_names = {
            name: then.names[typed]
            for period, then in zip(self._periods, whole, strict=False)
            for typed, name in period.names.items()
        }
        self._steered: dict[str, set[str]] = {}  # by mixture, the sources that set_shares named
        for period in self._periods:
            self._steered.setdefault(period.change.mixture, set()).update(
                period.mixture.fixed_shares
            )
        self._names: dict[str, str] = {}
        self._changes = list(route.changes)
        if route.state and any(change.step == self.step for change in route.changes[1:]):
            del self._changes[0]  # it makes no batch, and its files may be gone
        if any(route.next_checkpoint.counts(name).bad_records for name in self._run.sources):
            self._arguments = {"on_bad_record": "skip", "max_bad_records": 1 << 48} | arguments

    @property
    def state(self) -> State | None:
        if not self.hosts:
            return self._route.state
        return codec.load(codec.merge_states(host.get_state() for host in self.hosts))

    def go_to(self, step: int) -> None:
        """Ends with the changes of `step` made, and its batch still to come."""
        with progress("Replaying", step - self.step) as advance:
            while True:
                while self._changes and self._changes[0].step <= self.step:
                    self._apply(self._changes.pop(0))
                if self.step >= step:
                    break
                self.take()
                advance(1)
        self._check_data()

    def take(self) -> list[Any]:
        """The next element of each host."""
        elements = [next(host, None) for host in self.hosts]
        if all(element is None for element in elements):
            raise GrainmixError(f"the data ends after {self.step:,} batches. Give an earlier step.")
        self.step += 1
        return elements

    def verify(self) -> None:
        """Goes on to the later checkpoint, and checks that it arrives where the run did."""
        goal = self._route.next_checkpoint
        self.go_to(goal.step)
        state = self.state
        assert state is not None
        lanes = [
            {k: (s.picks, s.pending, s.cursors) for k, s in x.lanes.items()} for x in (state, goal)
        ]
        if lanes[0] != lanes[1]:
            raise GrainmixError(
                f"the replay does not arrive at the checkpoint of step {goal.step:,}, so it is "
                "not what the run delivered. Records have changed since, or the run had a Python "
                "function, such as length=, that a checkpoint does not hold."
            )

    def close(self) -> None:
        for host in self.hosts:
            host.close()

    def _apply(self, change: Change) -> None:
        """Any change is a resume with its mixture, settings and shares, giving the same batches."""
        if not (self.hosts and change.cause == "set_shares"):
            self._resume(change)
        if change.shares or self.hosts[0].mixture.fixed_shares:
            mixture = self._period(change).mixture
            shares = {name: mixture.fixed_shares.get(name, 0) for name in mixture.leaves}
            for host in self.hosts:
                host.set_shares(shares if change.shares else None)

    def _resume(self, change: Change) -> None:
        state, settings = self.state, change.settings
        if self.hosts:
            self._check_data()
        self.close()
        mixture, count = self._mixture(change), stream_hosts(settings)
        lanes = {"lanes": settings.lanes} if settings.kind == "rows" else {}
        arguments: dict[str, Any] = {"on_change": "allow", **lanes, **self._arguments}
        if settings.tokenizer is None:
            arguments.pop("tokenizer", None)
        self.hosts = [
            rebuild(mixture, self._run, settings, k, count, **arguments) for k in range(count)
        ]
        for host in self.hosts:
            if state:  # with no file on record, no earlier update() outranks this mixture
                host.set_state(codec.dump(State(replace(state.run, file_digest=""), state.lanes)))
        self._names = self._period(change).names

    def _check_data(self) -> None:
        """A source that the replay itself began has met no saved fingerprint yet."""
        for name, source in codec.load(self.hosts[0].get_state()).run.sources.items():
            saved = self._run.sources.get(self._names.get(name, ""))
            if saved and saved.started and source.started:
                refusals.check_fingerprint(name, saved.fingerprint, source.fingerprint)

    def _period(self, change: Change) -> Period:
        end = bisect.bisect_right(self._periods, change.step, key=lambda p: p.change.step)
        earlier = (self._periods[at] for at in reversed(range(end)))
        wanted = (change.mixture, change.shares)
        return next(p for p in earlier if (p.change.mixture, p.change.shares) == wanted)

    def _mixture(self, change: Change) -> Mixture:
        """The mixture of `change`, over the files that the run read, wherever they were last."""
        period = self._period(change)
        needed, sources = period.mixture.needed(self.step), period.mixture.leaves
        needed += [n for n in self._steered.get(change.mixture, ()) if n not in needed]
        keys = {name: self._whereabouts(period.names[name], sources[name]) for name in needed}
        return period.mixture.with_keys(keys)

    def _whereabouts(self, name: str, logged: Source) -> dict[str, Any]:
        latest, given = self._latest_names[name], self._given.leaves if self._given else {}
        own = given.get(latest) or (None if name in self._places else given.get(name))
        objects = ["data"] * (logged.data is not None) + ["transform"] * callable(logged.transform)
        found: dict[str, Any] = {key: getattr(own, key, None) for key in objects}
        if missing := [key for key, value in found.items() if value is None]:
            raise GrainmixError(
                f"source {quote(name)}: its {missing[0]} is a Python object, which a checkpoint "
                "does not hold. Call grainmix.trace() with the run's mixture."
            )
        if not logged.path:
            return found
        if not self._given:
            tried, remedy = self._places[latest], " If its files have moved, give --mixture."
        elif own and own.path:
            tried, remedy = [(own.path, self._given.folder)], ""
        else:
            tried = [
                (path, self._given.folder if _is_gone(folder) else folder)
                for path, folder in self._places[latest]
            ]
            remedy = f" The mixture that you gave has no source {quote(latest)}. Add it there."
        errors = []
        for path, folder in tried:
            try:
                return found | {"path": _saved_only(moved(path, folder), name, self._run)}
            except GrainmixError as error:
                errors.append(error)
        raise GrainmixError(f"source {quote(name)}: {errors[0]}{remedy}")


def _is_gone(folder: str | None) -> bool:
    return folder is not None and not is_remote(folder) and not os.path.isdir(folder)


def _saved_only(patterns: list[str], name: str, run: Run) -> list[str]:
    """Leaves out files that have come to match since."""
    files = find_files(patterns, None)
    source = run.sources.get(name)
    kept = find_saved(files, source.fingerprint.files) if source and source.started else None
    return kept if kept and len(kept) < len(files) else patterns
