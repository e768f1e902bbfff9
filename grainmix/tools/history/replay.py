"""Making a past batch again: from an earlier checkpoint, through the changes in a later one."""

from dataclasses import replace
from typing import Any

import grainmix
from grainmix.errors import GrainmixError
from grainmix.progress import progress
from grainmix.recipe.mixture import Mixture
from grainmix.state import codec
from grainmix.state.model import Change, State
from grainmix.tools.history.past_data import PastData
from grainmix.tools.history.rebuild import rebuild, stream_hosts
from grainmix.tools.history.route import Route


class Replay:
    """Replays all hosts of a run in one process. `arguments` go to the `Loader` or to `mix()`.

    Args:
        given: A mixture whose paths and Python objects stand in for the logged ones.
    """

    def __init__(self, route: Route, given: Mixture | None = None, **arguments: Any) -> None:
        self.hosts: list[grainmix.MixtureIterator] = []
        self.step = route.state.step if route.state else 0
        self.data = PastData(route, given)
        self._route, self._arguments = route, arguments
        self._run = route.next_checkpoint.run
        self._changes = list(route.changes)
        if route.state and any(change.step == self.step for change in route.changes[1:]):
            del self._changes[0]  # that mixture makes no batch, and its files may be gone
        if any(route.next_checkpoint.counts(name).bad_records for name in self._run.sources):
            self._arguments |= {"on_bad_record": "skip", "max_bad_records": 1 << 48} | arguments
        elif not arguments.get("vocab_size"):  # the run took every id, and saved no such limit
            self._arguments["vocab_size"] = 1 << 31

    @property
    def state(self) -> State | None:
        if not self.hosts:
            return self._route.state
        return codec.load(codec.merge_states(host.get_state() for host in self.hosts))

    def go_to(self, step: int) -> None:
        """Advances to just before batch `step`, with that step's changes applied."""
        with progress("Replaying", step - self.step) as advance:
            while True:
                while self._changes and self._changes[0].step <= self.step:
                    with self.data.explaining():
                        self._apply(self._changes.pop(0))
                if self.step >= step:
                    break
                self.take()
                advance(1)

    def take(self) -> list[Any]:
        """The next element of each host."""
        with self.data.explaining():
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
        self._close_hosts()
        self.data.close()

    def _close_hosts(self) -> None:
        for host in self.hosts:
            host.close()

    def _apply(self, change: Change) -> None:
        """Applies a logged change as a resume, which gives the same batches as a live change."""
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
        self._close_hosts()
        mixture, count = self.data.mixture_at(self.step, state), stream_hosts(settings)
        arguments: dict[str, Any] = {"on_change": "allow"}
        if settings.kind == "rows":
            arguments |= {"lanes": settings.lanes, "even_end": settings.even_end}
        arguments |= self._arguments
        if settings.tokenizer is None:
            arguments.pop("tokenizer", None)
        self.hosts = [
            rebuild(mixture, self._run, settings, k, count, **arguments) for k in range(count)
        ]
        for host in self.hosts:
            run, lanes = state or codec.load(host.get_state())
            # Without the file's digest, an earlier update() does not override this mixture.
            host.set_state(codec.dump(State(replace(run, file_digest=""), lanes)))
