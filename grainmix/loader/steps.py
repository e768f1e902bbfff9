"""One host's next step: made ahead on a thread, and agreed with the other hosts."""

import functools
import os

from grainmix.engine.notes import gives_nothing
from grainmix.engine.steps import Engine, Step
from grainmix.formats.records import Skip
from grainmix.loader.ending import Outlook, evened_out
from grainmix.loader.job import Job, Outcome
from grainmix.loader.prefetch import Prefetcher
from grainmix.loader.shapes import while_they_fit
from grainmix.sources.reader import Reader
from grainmix.state.model import State

_MOST_ROUNDS = 12
"""How often lanes share out records, and make their step again, before one step is delivered."""

_LARGE_BATCH = 1 << 17
"""The places in a host's batch from which copying its tokens is worth a thread of its own."""
_PLANNED_STEPS = 32
"""How far the other thread then plans ahead. Lanes read in bursts, about so many steps apart."""


class Steps:
    """Makes the steps that follow the last delivered one. It knows nothing of changes."""

    def __init__(self, job: Job) -> None:
        self.reader = Reader(job.threads, job.workers)
        skippable = job.max_bad_records * (job.on_bad_record == "skip")
        self._job, self._engine = job, Engine(self.reader, job.collator, skippable)
        self._prefetcher: Prefetcher | None = None
        self._failed = False
        self._steered_at = self._due_at = -1

    def after(self, state: State, adopted: Outcome) -> tuple[Step, bool]:
        """The next step, and whether the run ends before it. All hosts decide that."""
        if not (state.run.is_finite or state.run.settings.even_end):
            return next(self._running(state, adopted)), False
        hosts = self._job.hosts
        step, outlook = Outlook.agreed(hosts, lambda: next(self._running(state, adopted)))
        for _ in range(_MOST_ROUNDS):
            if not outlook.to_share or outlook.is_end(state):
                break
            evened = evened_out(state, step, outlook, hosts)
            is_changed, state = evened is not state, evened
            if not any(hosts.peers.gather("a sharing", functools.partial(bool, is_changed), bool)):
                break
            if is_changed:
                self.rewind()
            again = functools.partial(self._again, None if is_changed else step, state, adopted)
            step, outlook = Outlook.agreed(hosts, again)
        if outlook.starved and not outlook.has_more:
            name = next(n for n, s in state.run.sources.items() if outlook.starved >> s.id & 1)
            raise gives_nothing(name, 2 * state.run.sources[name].size, Skip.FILTERED)
        return step, outlook.is_end(state)

    def _again(self, step: Step | None, state: State, adopted: Outcome) -> Step:
        return step or next(self._running(state, adopted))

    def rewind(self, failed: bool = False) -> None:
        """Drops the steps that were made ahead. Their records are kept unless a step `failed`."""
        self._failed |= failed
        if self._prefetcher:
            self._prefetcher.stop()

    def note_steering(self, step: int) -> None:
        """Predicts the next `set_shares` from the last interval, so that prefetch stops there."""
        if step != self._steered_at:
            self._due_at = 2 * step - self._steered_at if self._steered_at >= 0 else -1
            self._steered_at = step

    def close(self) -> None:
        self.rewind()
        self.reader.close()
        if self._prefetcher:
            self._prefetcher.join(to_the_end=False)
        self._prefetcher = None
        self._engine.forget()

    def _running(self, state: State, adopted: Outcome) -> Prefetcher:
        """The steps that were being made, or after `rewind` those that follow `state`."""
        if self._prefetcher is None or self._prefetcher.stopped:
            if self._prefetcher:
                self._prefetcher.join(to_the_end=True)  # it may still be using the engine
            if self._failed:  # the files may have been mended since
                self._engine.forget()
            steps = self._engine.steps(state, adopted.mixture, adopted.sources)
            steps = while_they_fit(steps, state, self._job.hosts)
            depth, pause, planner = self._job.prefetch, self._due_at - state.step, None
            if depth and _has_second_core(state):  # one thread plans while another copies tokens
                steps = planner = Prefetcher(steps, _PLANNED_STEPS, pause)
            self._prefetcher = Prefetcher(map(self._engine.collated, steps), depth, pause, planner)
            self._failed = False
        return self._prefetcher


def _has_second_core(state: State) -> bool:
    """Whether this host's batch is large, and the process may use several cores."""
    settings = state.run.settings
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    places = (settings.positions or 0) * len(state.lanes) // settings.lanes
    return places >= _LARGE_BATCH and cores != 1
