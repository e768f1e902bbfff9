"""Making a past batch again: from an earlier checkpoint, through the changes in a later one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import grainmix
from grainmix.engine.loads import Collator, Load
from grainmix.errors import GrainmixError
from grainmix.hosts.placement import Hosts
from grainmix.loader.job import Job
from grainmix.progress import progress
from grainmix.recipe.mixture import Mixture
from grainmix.sources.source import OpenSource
from grainmix.state import codec
from grainmix.state.model import Change, LaneState, State
from grainmix.state.settings import Settings
from grainmix.tools.history.past_data import PastData
from grainmix.tools.history.rebuild import rebuilt_job, stream_hosts
from grainmix.tools.history.route import Route


class Replay:
    """Replays all hosts of a run in one process. `arguments` go to the `Loader` or to `mix()`.

    Until `read_tokens`, an element is the `Rows` of a host's lanes, and no batch is assembled. Of
    token files, only the lengths are then read.

    Args:
        given: A mixture whose paths and Python objects stand in for the logged ones.
        only: Replays these lanes alone. Only `verify` tells whether they needed the others.
    """

    def __init__(
        self, route: Route, given: Mixture | None = None, only: Sequence[int] = (), **arguments: Any
    ) -> None:
        self.hosts: list[grainmix.MixtureIterator] = []
        self._jobs: list[Job] = []
        self._only, self._reads_tokens = only, False
        self.step = route.state.step if route.state else 0
        self.data = PastData(route, given)
        self._route, self._arguments = route, arguments
        self._run = route.next_checkpoint.run
        self._changes = list(route.changes)
        at_once = [change for change in route.changes[1:] if change.step == self.step]
        if route.state and at_once and (_has_ended(route.state) or not at_once[0].after_end):
            del self._changes[0]  # that mixture reads nothing, and its files may be gone
        self._has_bad = any(route.next_checkpoint.counts(n).bad_records for n in self._run.sources)
        if self._has_bad:
            self._arguments |= {"on_bad_record": "skip", "max_bad_records": 1 << 48} | arguments
        elif not arguments.get("vocab_size"):  # the run took every id, and saved no such limit
            self._arguments["vocab_size"] = 1 << 31

    @property
    def state(self) -> State | None:
        if not self.hosts:
            state = self._route.state
            return state.only(self._only) if state and self._only else state
        if not self._only:
            return codec.load(codec.merge_states(host.get_state() for host in self.hosts))
        parts = [codec.load(host.get_state()) for host in self.hosts]
        return State(parts[0].run, {k: lane for part in parts for k, lane in part.lanes.items()})

    def source(self, name: str) -> OpenSource:
        """A source of the batch that was taken last."""
        outcome = self._jobs[0].followed.outcome
        assert outcome
        return outcome.sources[name]

    def read_tokens(self) -> None:
        """From here on, the elements are those that the run delivered."""
        self._reads_tokens = True
        with self.data.explaining():
            self._start(self.state)

    def go_to(self, step: int) -> None:
        """Advances to just before batch `step`, with that step's changes applied."""
        for _ in self.steps(step):
            pass

    def steps(self, stop: int) -> Iterator[tuple[int, list[Any]]]:
        """The number and the elements of each step on the way to `stop`. See `go_to`."""
        with progress("Replaying", stop - self.step) as advance:
            while True:
                while self._changes and self._changes[0].step <= self.step:
                    with self.data.explaining():
                        self._apply(self._changes.pop(0))
                if self.step >= stop:
                    break
                yield self.step, self.take()
                advance(1)

    def take(self) -> list[Any]:
        """The next element of each host."""
        with self.data.explaining():
            elements = [next(host, None) for host in self.hosts]
            if all(element is None for element in elements):
                count = f"{self.step:,} batches"
                raise GrainmixError(f"the data ends after {count}. Give an earlier step.")
        self.step += 1
        return elements

    def verify(self) -> None:
        """Goes on to the later checkpoint, and checks that it arrives where the run did."""
        goal = self._route.next_checkpoint
        self.go_to(goal.step)
        if any(lane.ended for lane in goal.lanes.values()) and not self._is_at(goal):
            self._find_end()
        with self.data.explaining():
            if not self._is_at(goal):
                raise GrainmixError(
                    f"the replay does not arrive at the checkpoint of step {goal.step:,}, so it is "
                    "not what the run delivered. Records have changed since, or the run had a "
                    "Python function, such as length=, that a checkpoint does not hold."
                )

    def close(self) -> None:
        self._close_hosts()
        self.data.close()

    def _is_at(self, goal: State) -> bool:
        state = self.state
        assert state is not None
        places = [_place(state.lanes[k]) for k in sorted(state.lanes)]
        return places == [_place(goal.lanes[k]) for k in sorted(self._only or goal.lanes)]

    def _find_end(self) -> None:
        """The run looked for one more batch, and passed over records on the way to the end."""
        for host in self.hosts:
            next(host, None)

    def _close_hosts(self) -> None:
        for host in self.hosts:
            host.close()

    def _apply(self, change: Change) -> None:
        """Applies a logged change as a resume, which gives the same batches as a live change."""
        if change.after_end:
            self._find_end()
        shares, known = self.data.move_to(change), {}
        if self.hosts and change.cause == "set_shares" and not change.selected:
            known = self.hosts[0].source_ids
        else:
            self._resume(change)
        if shares or self.hosts[0].mixture.fixed_shares:
            for host in self.hosts:
                host.set_shares(shares)
        if self.hosts[0].source_ids != known:
            self.data.check(codec.load(self.hosts[0].get_state()).run)

    def _resume(self, change: Change) -> None:
        state, settings = self.state, change.settings
        mixture, count = self.data.mixture_at(self.step, state), stream_hosts(settings)
        arguments: dict[str, Any] = {"on_change": "allow"}
        if settings.kind == "rows":
            arguments |= {"lanes": settings.lanes, "even_end": settings.even_end}
        arguments |= self._arguments
        if settings.tokenizer is None:
            arguments.pop("tokenizer", None)
        numbers = self._only if self._only and count > 1 else range(count)
        jobs = (rebuilt_job(mixture, self._run, settings, k, count, **arguments) for k in numbers)
        self._jobs = [replace(job, is_replay=True) for job in jobs]
        if self._only and count == 1:
            lanes = settings.lanes
            hosts = Hosts(self._only[0], lanes, np.array(self._only), np.arange(lanes))
            self._jobs = [replace(job, hosts=hosts) for job in self._jobs]
        self._start(state)

    def _start(self, state: State | None) -> None:
        self._close_hosts()
        self.hosts = [grainmix.MixtureIterator(self._lightened(job)) for job in self._jobs]
        for host in self.hosts:
            run, lanes = state or codec.load(host.get_state())
            # Without the file's digest, an earlier update() does not override this mixture.
            host.set_state(codec.dump(State(replace(run, file_digest=""), lanes)))

    def _lightened(self, job: Job) -> Job:
        """A record can be bad by its ids, so a run that had bad records has them read."""
        if self._reads_tokens:
            return job
        reading = replace(job.reading, only_lengths=not (job.reading.whole or self._has_bad))
        return replace(job, reading=reading, collator=_Unassembled(job.collator))


@dataclass(frozen=True)
class _Unassembled:
    """A collator that measures as another one does, and gives the planned pieces as they are."""

    collator: Collator

    def check(self, mixture: Mixture) -> None:
        self.collator.check(mixture)

    def measure(self, load: Load) -> None:
        self.collator.measure(load)

    def collate(self, lanes: list[Any], settings: Settings) -> list[Any]:
        return lanes


def _has_ended(state: State) -> bool:
    return all(lane.ended for lane in state.lanes.values())


def _place(lane: LaneState) -> object:
    """Where a lane stands. Counts that only a collator fills in are left out."""
    cursors = {
        name: (c.next, c.pieces, c.strides, c.credit, c.counts.settled, c.counts.tokens)
        for name, c in lane.cursors.items()
    }
    return lane.picks, lane.pending, cursors
