"""One host's run: delivering its steps, and applying each change together with all hosts."""

import logging
from collections import deque

from grainmix.change.report import Report
from grainmix.engine.overflow import check_sample
from grainmix.engine.steps import Step
from grainmix.hosts.messages import Peers, check_alike
from grainmix.loader.ending import note_end
from grainmix.loader.job import Job, Outcome, Proposal
from grainmix.loader.owed import Owed
from grainmix.loader.requests import Request, SetShares, Start, Update
from grainmix.loader.steps import Steps
from grainmix.loader.survey import Survey, may_change, with_lists
from grainmix.loader.watching import Watch, read_file
from grainmix.recipe.load import MixtureLike
from grainmix.state.log import with_skip
from grainmix.state.model import Cause, Run, State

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
        self.owed = Owed()
        self._adopted: Outcome | None = None
        self._is_agreed = self._ended = False
        self._said: set[str] = set()

    @property
    def adopted(self) -> Outcome:
        """The last change. A new run starts lazily, since a restore may come first."""
        if self._adopted is None:
            self.apply(Start(), Peers())
        assert self._adopted is not None
        return self._adopted

    @property
    def state(self) -> State:
        """The state after the last step that was delivered."""
        return self.history[-1] if self.history else self.adopted.state

    def begin(self) -> None:
        """Checks that all hosts have the same run, before the first step or save.

        If no host has opened its sources yet, the hosts share the counting of records.
        """
        if self._is_agreed:
            return
        peers, occasion = self.job.hosts.peers, "its first batch or save"
        if any(peers.gather(occasion, lambda: bool(self._adopted), bool)):
            check_alike(peers.gather(occasion, lambda: _place_of(self.state), str))
        else:
            self.apply(Start(), peers)
        self._is_agreed = True

    def advance(self, watching: bool = True) -> Step | None:
        """The next step, or None at the end of the data. `watching` is false within a skip."""
        self.begin()
        if self._ended:
            return None
        if watching:
            self._watch.look(self.state.step, self._look)
            while not self._ended and (count := self.adopted.mixture.to_skip(self.state.step)):
                self._skip_as_scheduled(count)
            if self._ended:
                return None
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
                log.log(level, "%s", message)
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
                self.job.hosts.peers.together("a skip", lambda: self.advance(watching=False))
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
                log.info("step %s: %s", f"{first:,}", run.log[-1].summary)

    def _skip_as_scheduled(self, count: int) -> None:
        """The steps before the skip can still be saved, since the caller may have queued them."""
        earlier = list(self.history)
        try:
            self.skip(-(-count // self.state.run.settings.grain_workers))
        finally:
            if self.state.step > earlier[-1].step:
                self.history = deque([*earlier, self.state], HISTORY)

    def update(self, mixture: MixtureLike | None) -> None:
        """Changes to `mixture`, or with None to what the loader's own file now says."""
        self.begin()
        if mixture is None:
            self.apply(Update(read_file(self.job, self.adopted.given, None), is_own_file=True))
        else:
            self.apply(Update(mixture, is_own_file=False))

    def set_shares(self, shares: object) -> None:
        self.begin()
        self.apply(SetShares(shares))
        self._steps.note_steering(self.state.step)

    def apply(self, request: Request, peers: Peers | None = None) -> None:
        """Agrees on a change with the other hosts, and then adopts it.

        First each host makes a proposal, and tells the others what it sees of the sources' files.
        Then each host opens the sources and plans the change, and hosts compare the results. If
        either part fails on any host, all hosts raise and none changes.
        """
        cause, peers = request.cause, peers or self.job.hosts.peers
        occasion = f"a call to {cause}"
        now = self._adopted and self._adopted._replace(state=self.state)

        proposal, surveys = peers.exchange(
            occasion, lambda: request.propose(self.job, now), self._survey, Survey
        )
        survey = Survey.of_all(surveys)
        if proposal.is_look and not (survey.adopted or survey.is_relisted):
            return
        if not (peers.agree or (proposal.saved and proposal.saved.is_whole)):
            survey = survey._replace(frontiers={})  # other lanes may have read further

        outcome, places = peers.exchange(
            occasion,
            lambda: self._prepare(proposal, survey, peers),
            lambda outcome: _place_of(outcome.state),
            str,
        )
        check_alike(places)
        self._adopt(outcome)
        if cause is Cause.RESUME and proposal.mixture is not proposal.given:
            log.warning("an update() stays in force until the loader's mixture is edited")

    def _look(self) -> None:
        """Applies an edit of the mixture file, new files, or an edited list of exclusions."""
        state, mixture = self.state, self.adopted.mixture
        edited = read_file(self.job, self.adopted.given, state.run.file_digest)
        if edited or may_change(state, mixture) or with_lists(state, mixture):
            self.apply(Update(edited, is_own_file=True, cause=Cause.WATCH))

    def _survey(self, proposal: Proposal) -> Survey:
        if proposal.saved is None or proposal.cause.keeps_mixture:
            return Survey()
        reader = self._steps.reader
        return Survey.of_host(proposal.saved, proposal.mixture, reader, proposal.is_look)

    def _prepare(self, proposal: Proposal, survey: Survey, peers: Peers) -> Outcome:
        """Plans a change. Open sources are reused, except on a resume or from a reread file."""
        reader, old, reusable = self._steps.reader, self._adopted, None
        if (
            old
            and not proposal.cause.opens_run
            and proposal.given is old.given
            and proposal.mixture.folder == old.mixture.folder
        ):
            reusable = old.sources
        else:
            reader.forget_files()
        outcome = self.job.prepare(proposal, reader, reusable, survey, peers)
        if old and not proposal.cause.opens_run:
            self.owed.check_kept(old.state.run, outcome.state.run)
        self._check_samples(outcome, proposal.saved and proposal.saved.run)
        return outcome

    def _check_samples(self, outcome: Outcome, saved: Run | None) -> None:
        """Samples each source that begins here, or whose rows get shorter, if it may be refused."""
        run, job = outcome.state.run, self.job
        known = saved.sources if saved and saved.settings.width <= run.settings.width else {}
        for name, source in run.sources.items():
            old = known.get(name)
            is_sampled = old and old.share and old.is_guarded >= source.is_guarded
            if not source.share or is_sampled or source.fingerprint.is_sequential:
                continue
            opened = outcome.sources[name]
            is_guarded = source.is_guarded and opened.decoder.may_have_prompts
            if is_guarded or (job.on_bad_record == "skip" and not (old and old.started)):
                check_sample(opened, self._steps.reader, job.collator, run.settings, is_guarded)

    def _adopt(self, outcome: Outcome) -> None:
        self._adopted, state, report = outcome, outcome.state, outcome.report
        self._steps.rewind()
        self.report, self._ended = report, False
        self.job.followed.note(outcome, id(self))
        report.log()
        if not report.cause.opens_run:
            self.history[-1] = state
            self.job.reread.clear()
            self.job.reread[state.run.file_digest] = outcome.given
            return
        self.history, self.owed = deque([state], HISTORY), Owed()
        self._is_agreed, self._watch.has_looked = report.cause is Cause.RESUME, False
        is_alone = state.run.settings.is_in_step and not (state.is_whole or self.job.hosts.agree)
        if is_alone and state.run.is_finite:
            log.warning(
                "this mixture ends, and hosts were given by hand, so each ends with its "
                "own lanes and some may get fewer batches. Pass agree= to end together."
            )


def _place_of(state: State) -> str:
    return f"step {state.step:,} of run {state.run.digest}"
