"""One host's next step: made ahead on a thread, and in a finite run agreed with the other hosts."""

from grainmix.engine.steps import Engine, Step
from grainmix.loader.ending import Outlook, evened_out
from grainmix.loader.job import Job, Outcome
from grainmix.loader.prefetch import Prefetcher
from grainmix.sources.reader import Reader
from grainmix.state.model import State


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
        """The next step, and whether the run ends before it. Hosts of a finite run decide that."""
        if not state.run.is_finite:
            return next(self._running(state, adopted)), False
        hosts = self._job.hosts
        step, outlook = Outlook.agreed(hosts, lambda: next(self._running(state, adopted)))
        if outlook.low & ~outlook.done and not outlook.is_end(state):
            first, evened = step, evened_out(state, step, outlook, hosts)
            if evened is not state:
                self.rewind()
            step, outlook = Outlook.agreed(  # other hosts may have changed, even if this has not
                hosts, lambda: first if evened is state else next(self._running(evened, adopted))
            )
        return step, outlook.is_end(state)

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
            self._prefetcher = Prefetcher(steps, self._job.prefetch, self._due_at - state.step)
            self._failed = False
        return self._prefetcher
