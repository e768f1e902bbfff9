"""What `iter()` of a `Loader` or of `mix()` gives."""

import asyncio
import json
import os
import time
import weakref
from collections.abc import Awaitable, Mapping
from dataclasses import replace
from typing import Any, Self

import grain

from grainmix.engine.lane import Rows
from grainmix.errors import GrainmixError, whole_number
from grainmix.loader.delivery import HISTORY, Delivery, log
from grainmix.loader.hosts import duplicate_warnings
from grainmix.loader.job import Job
from grainmix.loader.metrics import Meter
from grainmix.loader.origins import Origin, origins_of
from grainmix.loader.saved import Saved, read_checkpoint
from grainmix.loader.shapes import coming_shapes
from grainmix.loader.shares import extra_text
from grainmix.recipe.load import MixtureLike
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.timeline import Shape
from grainmix.state import codec
from grainmix.state.model import State
from grainmix.state.refusals import NeedsAllLanes
from grainmix.state.report import Report
from grainmix.state.stats import source_stats


class MixtureIterator(grain.DatasetIterator):
    """The iterator of a `Loader` or `mix()`, which can be saved, restored and changed.

    Everything that it reports is as of the last element delivered, whatever was prefetched.
    After an error it is unchanged, and the next call tries the same step again.
    """

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._delivery = Delivery(job)
        self._rows: list[Rows] = []
        self._meter, self._may_be_a_copy = Meter(), job.is_unplaced
        self.extra: dict[str, Any] = {}
        """JSON data of the trainer's own, which is saved and restored with the state."""
        self._finalizer = weakref.finalize(self, self._delivery.close)

    def __next__(self) -> Any:
        if self._may_be_a_copy:
            self._may_be_a_copy = False
            for warning in duplicate_warnings():
                log.warning("grainmix: %s", warning)
        asked = time.perf_counter()
        step = self._open().advance()
        if step is None:
            raise StopIteration
        self._rows = step.rows
        self._meter.note(self._delivery.history[-2].run, time.perf_counter() - asked)
        return step.element

    @property
    def step(self) -> int:
        """How many batches were delivered or skipped since the run began."""
        history = self._delivery.history
        return history[-1].step if history else 0

    @property
    def tokens(self) -> int:
        """The sum of `global_batch_size * seq_len` over those steps, as a schedule counts."""
        history = self._delivery.history
        return history[-1].run.tokens(self.step) if history else 0

    @property
    def mixture(self) -> Mixture:
        """The mixture in force."""
        return self._begun().adopted.mixture

    @property
    def report(self) -> Report:
        """What the last change did."""
        report = self._begun().report
        assert report is not None
        return report

    @property
    def source_ids(self) -> dict[str, int]:
        """The id of each source in the `source_ids` array. No change alters or reuses one."""
        return {name: source.id for name, source in self._begun().state.run.sources.items()}

    def stats(self) -> dict[str, dict[str, Any]]:
        """For each source: records, tokens and passes, and what was truncated or dropped.

        The counts are those of this host's lanes.
        """
        return source_stats(self._begun().state)

    def metrics(self) -> dict[str, float]:
        """Flat numbers for a logger, over all hosts. Every host must call this at the same step.

        For each source and group, `share_asked/NAME` and `share_delivered/NAME` are in the
        mixture's unit and since the last call. `tokens/NAME` and `passes/NAME` are since the run
        began. `padding` is the part of the batches since the last call that held no token, and
        `wait_seconds` the most time that a host has spent in `next()` since then.
        """
        delivery = self._begun()
        return self._meter.read(delivery.state, self.mixture, delivery.job.hosts)

    def shapes(self) -> list[Shape]:
        """The shape of the next batch and every later shape, each with its first step."""
        return coming_shapes(self._begun().state, self.mixture)

    def origins(self) -> list[Origin]:
        """Which record and token range is at each place in this host's rows of the last batch."""
        if not self._rows:
            return []
        batch = len(self._rows[0].numbers) * self._delivery.state.run.settings.lanes
        return origins_of(self._rows, set(self._delivery.job.hosts.resized(batch).rows.tolist()))

    def update(self, mixture: MixtureLike | None = None) -> Report:
        """Changes the mixture from the next batch on. With no argument, reads its file again.

        All hosts must call this at the same step. If it is refused on one, no host changes.
        """
        self._open().update(mixture)
        return self.report

    def set_shares(self, shares: Mapping[str, float] | None) -> Report:
        """Gives each source this part of the whole from the next batch on, in the mixture's unit.

        The shares override groups and the schedule's weights, and stay through a resume. They are
        scaled to sum to 1. Sources may be left out, and get none, if the sum is 1 already. None
        goes back to the mixture's weights. All hosts must make the same call at the same step.
        """
        self._open().set_shares(shares)
        return self.report

    def skip(self, count: int) -> None:
        """Drops the next `count` batches. They count as steps, and the skip is logged."""
        self._open().skip(whole_number("the count to skip", count, least=0))

    def get_state(self) -> dict[str, Any]:
        """This host's state, as a fresh copy of plain JSON data."""
        return codec.dump(self._with_extra(self._begun().state))

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Goes on from one host's state or a merged one, with this loader's mixture."""
        self._open().restore(codec.load(state))
        self._restored()

    # PyTorch's names.
    state_dict = get_state
    load_state_dict = set_state

    def snapshot(self, step: int | None = None) -> Saved:
        """What a checkpoint holds of this host, now or at one of the last 8 steps."""
        delivery = self._begun()
        states = {state.step: state for state in delivery.history}
        if step is not None and step not in states:
            raise GrainmixError(
                f"step {step} cannot be saved: the iterator keeps its last {HISTORY} steps, now "
                f"{min(states):,} to {max(states):,}. Pass one of those, or no step."
            )
        state = self._with_extra(states[self.step if step is None else step])
        return Saved.of_host(state, delivery.job.hosts.owned(state.run.settings.lanes))

    def restore(self, directory: str | os.PathLike[str]) -> None:
        """Goes on from the data item of a checkpoint, reading only the lanes that it needs."""
        delivery = self._open()
        try:
            delivery.restore(read_checkpoint(directory, delivery.job.lanes_to_restore).state)
        except NeedsAllLanes:
            delivery.restore(read_checkpoint(directory).state)
        self._restored()

    async def save(self, directory: Any) -> Awaitable[None]:
        """Orbax's v1 protocol. The snapshot is taken now, and written in the background."""
        return self.snapshot().write_when_created(directory)

    async def load(self, directory: Any) -> Awaitable[None]:
        """Orbax's v1 protocol. Restores at once, so that our error reaches the caller."""
        await asyncio.to_thread(self.restore, directory)
        return asyncio.sleep(0)

    def close(self) -> None:
        """Stops the threads and workers, and closes the files. The state can still be read."""
        super().close()
        self._finalizer()
        self._rows = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __str__(self) -> str:
        return "MixtureIterator"

    def _with_extra(self, state: State) -> State:
        text = extra_text(self.extra)
        return (
            state if text == state.run.extra else State(replace(state.run, extra=text), state.lanes)
        )

    def _restored(self) -> None:
        state = self._delivery.state
        self._meter, self._rows = Meter(state), []
        self.extra.clear()  # in place, as a controller may hold the dict
        self.extra.update(json.loads(state.run.extra or "{}"))

    def _open(self) -> Delivery:
        if not self._finalizer.alive:
            raise GrainmixError("the iterator is closed. Make a new one, and set_state() on it.")
        return self._delivery

    def _begun(self) -> Delivery:
        if not self._delivery.history:
            _ = self._open().state
        return self._delivery
