"""What `iter()` of a `Loader` or of `mix()` gives."""

import asyncio
import os
import weakref
from collections.abc import Awaitable, Mapping
from typing import Any, Self

import grain

from grainmix.engine.lane import Rows
from grainmix.errors import GrainmixError, whole_number
from grainmix.loader.delivery import HISTORY, Delivery
from grainmix.loader.job import Job
from grainmix.loader.origins import Origin, origins_of
from grainmix.loader.saved import Saved, read_checkpoint
from grainmix.recipe.load import MixtureLike
from grainmix.recipe.mixture import Mixture
from grainmix.state import codec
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
        self._finalizer = weakref.finalize(self, self._delivery.close)

    def __next__(self) -> Any:
        step = self._open().advance()
        if step is None:
            raise StopIteration
        self._rows = step.rows
        return step.element

    @property
    def step(self) -> int:
        """How many batches were delivered or skipped since the run began."""
        history = self._delivery.history
        return history[-1].step if history else 0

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

    def origins(self) -> list[Origin]:
        """Which record and token range is at each place in this host's rows of the last batch."""
        return origins_of(self._rows, set(self._delivery.job.hosts.rows.tolist()))

    def update(self, mixture: MixtureLike | None = None) -> Report:
        """Changes the mixture from the next batch on. With no argument, reads its file again.

        All hosts must call this at the same step. If it is refused on one, no host changes.
        """
        self._open().update(mixture)
        return self.report

    def skip(self, count: int) -> None:
        """Drops the next `count` batches. They count as steps, and the skip is logged."""
        self._open().skip(whole_number("the count to skip", count, least=0))

    def get_state(self) -> dict[str, Any]:
        """This host's state, as a fresh copy of plain JSON data."""
        return codec.dump(self._begun().state)

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Goes on from one host's state or a merged one, with this loader's mixture."""
        self._open().restore(codec.load(state))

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
        state = states[self.step if step is None else step]
        return Saved.of_host(state, delivery.job.hosts.owned(state.run.settings.lanes))

    def restore(self, directory: str | os.PathLike[str]) -> None:
        """Goes on from the data item of a checkpoint, reading only the lanes that it needs."""
        delivery = self._open()
        try:
            delivery.restore(read_checkpoint(directory, delivery.job.lanes_to_restore).state)
        except NeedsAllLanes:
            delivery.restore(read_checkpoint(directory).state)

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

    def _open(self) -> Delivery:
        if not self._finalizer.alive:
            raise GrainmixError("the iterator is closed. Make a new one, and set_state() on it.")
        return self._delivery

    def _begun(self) -> Delivery:
        if not self._delivery.history:
            _ = self._open().state
        return self._delivery
