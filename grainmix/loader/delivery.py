"""Per-host next, restore and update, synchronised across hosts."""

import logging
import math
import os
from collections import deque
from collections.abc import Callable
from typing import Any

from grainmix.engine.reader import Reader
from grainmix.engine.steps import Engine, Step
from grainmix.errors import GrainmixError, listing, printable
from grainmix.loader.ending import Outlook, evened_out
from grainmix.loader.job import Job, Outcome
from grainmix.loader.prefetch import Prefetcher
from grainmix.loader.shares import checked_shares
from grainmix.loader.survey import Survey, may_change, with_lists
from grainmix.recipe.load import MixtureLike
from grainmix.recipe.mixture import Mixture
from grainmix.state.backlog import split_unread
from grainmix.state.log import logged
from grainmix.state.mixtures import file_digest, from_text, in_force, mixture_text
from grainmix.state.model import Change, State
from grainmix.state.refusals import check_lanes, check_settings
from grainmix.state.report import Report
from grainmix.state.stats import source_stats

log = logging.getLogger("grainmix")

HISTORY = 8
"""How many delivered steps can still be saved."""


class Delivery:
    """What one host has delivered. A change is agreed among hosts before any of it is adopted.

    Its threads hold no reference to the iterator, so dropping the iterator can close it.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self.history: deque[State] = deque(maxlen=HISTORY)
        self.report: Report | None = None
        skippable = job.max_bad_records * (job.on_bad_record == "skip")
        self._engine = Engine(Reader(job.threads, job.workers), job.deliver, skippable)
        self._prefetcher: Prefetcher | None = None
        self._adopted: Outcome | None = None
        self._compared = self._ended = self._failed = self._watched = False
        self._said: set[str] = set()
        self._watch_failure = ""

    @property
    def adopted(self) -> Outcome:
        """The last change. A new run begins here, so one about to be restored opens nothing."""
        return self._adopted or self._adopt(self._prepare(None, self._given, self._given, "start"))

    @property
    def state(self) -> State:
        """As of the last step delivered."""
        return self.history[-1] if self.history else self.adopted.state

    def advance(self, watching: bool = True) -> Step | None:
        """The next step, or None at the end of the data."""
        if not self._compared:
            self._begin_together()
        if self._ended:
            return None
        # A step that one host tries again must not start a collective that the others have left.
        due = watching and self.job.watch and self.state.step % self.job.watch == 0
        if due and not self._watched:
            self._watch()
            self._watched = True
        try:
            step, is_end = self._make_step()
            if not is_end:
                self.history.append(step.state)
                self._watched = False
        except BaseException:
            self._rewind()  # the next call makes this step again
            self._failed = True
            raise
        if is_end and not step.at_end:  # by a stop rule, so the step is not delivered
            step = step._replace(notes=[], at_end=self.state.ended_at(self.state.step))
        for level, message in step.notes:
            if message not in self._said:
                self._said.add(message)
                log.log(level, "grainmix: %s", message)
        if is_end and step.at_end:
            self.history[-1], self._ended = step.at_end, True
            self._rewind()
            self._note_end()
            return None
        if step.report:
            self.report = step.report
            step.report.log()
        return step

    def close(self) -> None:
        self._rewind()
        self._engine.reader.close()
        if self._prefetcher:
            self._prefetcher.join(patiently=False)
        self._prefetcher = None
        self._engine.forget()

    def skip(self, count: int) -> None:
        first = self.state.step
        for _ in range(count):
            if self.advance(watching=False) is None:
                break
        if skipped := self.state.step - first:
            run, lanes = self.state
            summary = f"skipped {skipped:,} {'batch' if skipped == 1 else 'batches'}"
            last = run.log[-1]
            entry = Change(
                first, "skip", summary, last.mixture, last.file, run.arguments, {}, skipped
            )
            self._rewind()
            self.history[-1] = State(logged(run, entry), lanes)
            log.warning("grainmix: step %s: %s", f"{first:,}", summary)

    def restore(self, state: State) -> None:
        job = self.job
        check_settings(state.run.settings, job.settings)  # before any file is opened
        state = split_unread(state, job.settings.grain_workers)
        needed = tuple(job.lanes_to_restore(state.run))
        check_lanes(state, needed)
        given = self._given if self._adopted else job.reread.get(state.run.file_digest, job.mixture)
        mixture = in_force(state.run, given)
        survey = self._survey(state, lambda: mixture) if may_change(state, mixture) else Survey()
        if job.settings.kind == "records":
            state = state.only(needed)  # another host's lanes may be at another step
        outcome = self._prepare(state, mixture, given, "resume", survey)
        self.history.clear()
        self._adopt(outcome)
        if mixture is not given:
            log.warning("grainmix: an update() stays in force until the loader's mixture is edited")
        self._compared = self._watched = False

    def update(self, mixture: MixtureLike | None, cause: str = "update") -> None:
        """Changes to `mixture`, or with None to what the loader's own file now says."""
        shared = self._read_file(if_changed=cause == "watch") if mixture is None else None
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

        survey = self._survey(self.state, load, lists=not is_edit)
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
        state, old, outcomes = self.state, self.adopted, []

        def prepare() -> State:
            fixed = checked_shares(shares, old.mixture, state.step, state.run.tokens(state.step))
            mixture = old.mixture.with_fixed_shares(fixed)
            outcomes.append(self._prepare(state, mixture, old.given, "set_shares"))
            return outcomes[0].state

        self._compare(prepare)
        self._adopt(outcomes[0])

    def _read_file(self, if_changed: bool) -> Mixture | None:
        """Host 0 reads the mixture file for all, as hosts may see a write at different times."""
        given, hosts = self._given, self.job.hosts
        if given.file is None:
            raise GrainmixError("the mixture did not come from a file. Pass update() a mixture.")

        def read() -> str:
            if hosts.agree and hosts.index:
                return ""
            text = mixture_text(self.job.load(str(given.file), given.split))
            return "" if if_changed and file_digest(text) == self.state.run.file_digest else text

        text = hosts.together(read)[0]
        return from_text(text, given.file, given) if text else None

    @property
    def _given(self) -> Mixture:
        return self._adopted.given if self._adopted else self.job.mixture

    def _note_end(self) -> None:
        """Logs the end of the data, as a warning if the run leaves data or schedule unused."""
        state, unused = self.state, []
        live = {name: s["exhausted"] for name, s in source_stats(state).items() if s["share"]}
        if state.run.stop == "first_exhausted" and not all(live.values()):
            left = listing(name for name, exhausted in live.items() if not exhausted)
            unused.append(f' by "first_exhausted", with records left in {left}')
        now = (state.step, state.run.tokens(state.step), state.run.settings.positions)
        if (later := self.adopted.mixture.next_change(*now)) < math.inf:
            unused.append(f", before the schedule's step {later:,}")
        level = logging.WARNING if unused else logging.INFO
        log.log(level, "grainmix: step %s: the data ended%s", f"{state.step:,}", "".join(unused))

    def _watch(self) -> None:
        """A file that could not be used is tried again, as its data may still be arriving."""
        try:
            self.update(None, cause="watch")
            self._watch_failure = ""
        except GrainmixError as error:
            if str(error) != self._watch_failure:
                self._watch_failure = str(error)
                where = f"step {self.state.step:,}"
                log.warning("grainmix: %s: all hosts stay on the old mixture: %s", where, error)

    def _make_step(self) -> tuple[Step, bool]:
        """The next step, and whether the run ends before it. Hosts of a finite run decide that."""
        state, hosts, made = self.state, self.job.hosts, []
        if not state.run.is_finite:
            return next(self._running(state)), False

        def produce(start: State) -> Outlook:
            def message() -> str:
                made.append(next(self._running(start)))
                return Outlook.of_step(made[-1]).message

            return Outlook.of_messages(hosts.together(message))

        outlook = produce(state)
        if not outlook.is_end(state) and (evened := evened_out(state, made[0], outlook, hosts)):
            self._rewind()
            outlook = produce(evened)
        return made[-1], outlook.is_end(state)

    def _running(self, state: State) -> Prefetcher:
        """The steps that were being made, or after `_rewind` those that follow `state`."""
        if self._prefetcher is None or self._prefetcher.stopped:
            if self._prefetcher:
                self._prefetcher.join(patiently=True)  # it may still be using the engine
            if self._failed:  # the files may have been mended since
                self._engine.forget()
            steps = self._engine.steps(state, self.adopted.mixture, self.adopted.sources)
            self._prefetcher, self._failed = Prefetcher(steps, self.job.prefetch), False
        return self._prefetcher

    def _rewind(self) -> None:
        """Drops the steps that were made ahead. The records that were read ahead are kept."""
        if self._prefetcher:
            self._prefetcher.stop()

    def _begin_together(self) -> None:
        """Compares hosts before the first step. If none has begun, they count records together."""
        shares_counting = not any(self.job.hosts.together(lambda: "begun" * bool(self._adopted)))

        def begin() -> State:
            if shares_counting:
                self._adopt(self._prepare(None, self._given, self._given, "start", together=True))
            return self.state

        self._compare(begin)

    def _survey(self, state: State, load: Callable[[], Mixture], lists: bool = False) -> Survey:
        """What all hosts see of the sources that may change under the mixture from `load`."""
        hosts, reader = self.job.hosts, self._engine.reader
        survey = Survey.of_messages(
            hosts.together(lambda: Survey.of_host(state, load(), reader, lists).message)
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
        """Open sources are reused, unless this is a resume or the mixture file was read again."""
        reader, old, reusable = self._engine.reader, self._adopted, None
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

        def mark() -> str:
            state = prepare()
            return f"step {state.step:,} of run {state.run.digest}"

        marks = self.job.hosts.together(mark)
        for host, other in enumerate(marks):
            if other != marks[0]:
                raise GrainmixError(
                    f"host 0 is at {marks[0]} and host {host} at {printable(other)}. Give all "
                    "hosts the same mixture, data, settings and checkpoint."
                )
        self._compared = True

    def _adopt(self, outcome: Outcome) -> Outcome:
        self._adopted, state, report = outcome, outcome.state, outcome.report
        self._rewind()
        if self.history:
            self.history.pop()
        self.history.append(state)
        self.report, self._ended = report, False
        report.log()
        hosts = self.job.hosts
        alone = hosts.count > 1 and hosts.agree is None and self.job.settings.kind == "rows"
        if alone and state.run.is_finite and report.cause in ("start", "resume"):
            log.warning(
                "grainmix: this mixture ends, and hosts were given by hand, so each ends with its "
                "own lanes and some may get fewer batches. Pass agree= to end together."
            )
        return outcome
