"""Per-host next, restore and update, synchronised across hosts."""

import functools
import logging
import os
from collections import deque
from collections.abc import Callable
from typing import Any

from grainmix.change.backlog import split_unread
from grainmix.change.refusals import NeedsAllLanes, check_lanes, check_settings
from grainmix.change.report import Report
from grainmix.engine.steps import Step
from grainmix.hosts.hosts import check_alike
from grainmix.loader.ending import note_end
from grainmix.loader.job import Job, Outcome
from grainmix.loader.shares import checked_shares
from grainmix.loader.steps import Steps
from grainmix.loader.survey import Survey, may_change, with_lists
from grainmix.loader.watching import Watch, read_file
from grainmix.recipe.load import MixtureLike
from grainmix.recipe.mixture import Mixture
from grainmix.state.log import with_skip
from grainmix.state.mixtures import in_force
from grainmix.state.model import State

log = logging.getLogger("grainmix")

HISTORY = 8
"""How many delivered steps can still be saved."""


class Delivery:
    """Implements one host's iterator. No host applies a change until all hosts have accepted it.

    Its threads hold no reference to the iterator, so dropping the iterator can close it.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self.history: deque[State] = deque(maxlen=HISTORY)
        self.report: Report | None = None
        self._steps, self._watch = Steps(job), Watch(job.watch)
        self._adopted: Outcome | None = None
        self._compared = self._ended = False
        self._said: set[str] = set()

    @property
    def adopted(self) -> Outcome:
        """The last change. A new run starts lazily, since a restore may come first."""
        return self._adopted or self._adopt(self._prepare(None, self._given, self._given, "start"))

    @property
    def state(self) -> State:
        """The state after the last step that was delivered."""
        return self.history[-1] if self.history else self.adopted.state

    def begin(self) -> None:
        """Checks that all hosts have the same run, before the first step or save.

        If no host has opened its sources yet, the hosts share the counting of records.
        """
        if self._compared:
            return
        begun = self.job.hosts.meet("its first batch or save", lambda: "yes" * bool(self._adopted))

        def start() -> State:
            if not any(begun):
                self._adopt(self._prepare(None, self._given, self._given, "start", together=True))
            return self.state

        self._compare(start)

    def advance(self, watching: bool = True) -> Step | None:
        """The next step, or None at the end of the data."""
        self.begin()
        if self._ended:
            return None
        if watching:
            self._watch.look(self.state.step, lambda: self.update(None, cause="watch"))
        try:
            step, is_end = self._steps.after(self.state, self.adopted)
            if not is_end:
                self.history.append(step.state)
                self._watch.has_looked = False
        except BaseException:
            self._steps.rewind(failed=True)  # the next call makes this step again
            raise
        if is_end and not step.at_end:  # by a stop rule, so the step is not delivered
            step = step._replace(notes=[], at_end=self.state.ended_at(self.state.step))
        for level, message in step.notes:
            if message not in self._said:
                self._said.add(message)
                log.log(level, "grainmix: %s", message)
        if is_end and step.at_end:
            self.history[-1], self._ended = step.at_end, True
            self._steps.rewind()
            note_end(self.state, self.adopted.mixture)
            return None
        if step.report:
            self.report = step.report
            step.report.log()
        return step

    def close(self) -> None:
        self._steps.close()
        self.job.followed.release(id(self))

    def skip(self, count: int) -> None:
        """Drops `count` steps. If a step fails on any host, all hosts stop before that step."""
        if not count:
            return
        self.begin()
        first, reached, report = self.state.step, self.state, self.report
        try:
            for _ in range(count):
                self.job.hosts.together(lambda: "" if self.advance(watching=False) else "ended")
                reached, report = self.state, self.report
                if self._ended:
                    break
        finally:
            self._steps.rewind()
            if self.state.step > reached.step:
                self.history.pop()
                self.report = report
            if reached.step > first:
                run = with_skip(reached.run, first, reached.step - first)
                self.history[-1] = State(run, reached.lanes)
                log.warning("grainmix: step %s: %s", f"{first:,}", run.log[-1].summary)

    def restore(self, read: Callable[[], State]) -> None:
        """Resumes from the state that `read` returns. If any host fails, no host changes."""
        job, checked, outcomes = self.job, [], []

        def check() -> str:
            state = read()
            check_settings(state.run.settings, job.settings)  # before any file is opened
            state = split_unread(state, job.settings.grain_workers)
            check_lanes(state, tuple(job.lanes_to_restore(state.run)))
            reread = job.reread.get(state.run.file_digest, job.mixture)
            given = self._given if self._adopted else reread
            checked.append((state, mixture := in_force(state.run, given), given))
            return "survey" * bool(may_change(state, mixture))

        meet = functools.partial(job.hosts.meet, "a restore")
        needs_survey = any(meet(check))
        state, mixture, given = checked.pop()
        survey = self._survey(state, lambda: mixture, meet) if needs_survey else Survey()
        if job.settings.kind == "records":  # another host's lanes may be at another step
            state = state.only(job.lanes_to_restore(state.run))

        def prepare() -> str:
            try:
                outcomes.append(self._prepare(state, mixture, given, "resume", survey))
            except NeedsAllLanes as error:
                return error.name
            return ""

        if name := max(meet(prepare)):
            raise NeedsAllLanes(name)
        self.history.clear()
        self._adopt(outcomes[0])
        if mixture is not given:
            log.warning("grainmix: an update() stays in force until the loader's mixture is edited")
        self._compared = self._watch.has_looked = False

    def update(self, mixture: MixtureLike | None, cause: str = "update") -> None:
        """Changes to `mixture`, or with None to what the loader's own file now says."""
        self._start_on_all_hosts()
        known = self.state.run.file_digest if cause == "watch" else None
        shared = read_file(self.job, self._given, known) if mixture is None else None
        is_edit = shared is not None or cause != "watch"
        new, given, outcomes = self.adopted.mixture, self.adopted.given, []
        if not (is_edit or may_change(self.state, new) or with_lists(self.state, new)):
            return

        def load() -> Mixture:
            nonlocal new, given
            if is_edit:
                new = self.job.load(shared or mixture or {})
                by_path = isinstance(mixture, str | os.PathLike) and new.file
                if shared or (by_path and new.file == given.file):
                    given = new
                elif new.file is None:  # relative paths start from the loader's own file
                    new = Mixture.parse(new.to_dict(), given.file)
            return new

        survey = self._survey(self.state, load, self.job.hosts.together, lists=not is_edit)
        if not (is_edit or survey.adopted or survey.is_relisted):
            return

        def prepare() -> State:
            outcomes.append(self._prepare(self.state, new, given, cause, survey, together=True))
            return outcomes[0].state

        self._compare(prepare)
        self._adopt(outcomes[0])
        self.job.reread.clear()
        self.job.reread[self.state.run.file_digest] = self.adopted.given

    def set_shares(self, shares: Any) -> None:
        """Fixes the sources' shares, or with None goes back to the mixture's weights."""
        self._start_on_all_hosts()
        state, old, outcomes = self.state, self.adopted, []

        def prepare() -> State:
            fixed = checked_shares(shares, old.mixture, state.step, state.run.tokens(state.step))
            mixture = old.mixture.with_fixed_shares(fixed)
            outcomes.append(self._prepare(state, mixture, old.given, "set_shares"))
            return outcomes[0].state

        self._compare(prepare)
        self._adopt(outcomes[0])
        self._steps.note_steering(state.step)

    @property
    def _given(self) -> Mixture:
        return self._adopted.given if self._adopted else self.job.mixture

    def _start_on_all_hosts(self) -> None:
        """Opens the sources of a new run. If that fails on one host, every host raises."""
        if not self._compared:
            self.job.hosts.together(lambda: str(self.state.step))

    def _survey(
        self,
        state: State,
        load: Callable[[], Mixture],
        gather: Callable[[Callable[[], str]], list[str]],
        lists: bool = False,
    ) -> Survey:
        """What all hosts see of the sources that may change under the mixture from `load`."""
        hosts, reader = self.job.hosts, self._steps.reader
        survey = Survey.of_messages(
            gather(lambda: Survey.of_host(state, load(), reader, lists).message)
        )
        return survey if hosts.agree or state.is_whole else survey._replace(frontiers=None)

    def _prepare(
        self,
        state: State | None,
        mixture: Mixture,
        given: Mixture,
        cause: str,
        survey: Survey = Survey(),  # noqa: B008
        together: bool = False,
    ) -> Outcome:
        """Plans a change. Open sources are reused, except on a resume or from a reread file."""
        reader, old, reusable = self._steps.reader, self._adopted, None
        if (
            old
            and cause != "resume"
            and given is old.given
            and mixture.folder == old.mixture.folder
        ):
            reusable = old.sources
        else:
            reader.forget_files()
        return self.job.prepare(state, mixture, given, cause, reader, reusable, survey, together)

    def _compare(self, prepare: Callable[[], State]) -> None:
        """Checks that every host has come to the same step of the same run."""

        def describe() -> str:
            state = prepare()
            return f"step {state.step:,} of run {state.run.digest}"

        check_alike(self.job.hosts.together(describe))
        self._compared = True

    def _adopt(self, outcome: Outcome) -> Outcome:
        self._adopted, state, report = outcome, outcome.state, outcome.report
        self._steps.rewind()
        if self.history:
            self.history.pop()
        self.history.append(state)
        self.report, self._ended = report, False
        report.log()
        self.job.followed.note(outcome, id(self))
        alone = not (state.is_whole or self.job.hosts.agree) and self.job.settings.kind == "rows"
        if alone and state.run.is_finite and report.cause in ("start", "resume"):
            log.warning(
                "grainmix: this mixture ends, and hosts were given by hand, so each ends with its "
                "own lanes and some may get fewer batches. Pass agree= to end together."
            )
        return outcome
