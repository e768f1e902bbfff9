"""What `iter()` of a `Loader` or of `mix()` gives."""

import asyncio
import json
import os
import threading
import time
import weakref
from collections.abc import Awaitable, Coroutine, Iterable, Mapping
from dataclasses import replace
from typing import Any, Self, overload

import grain

from grainmix.change.refusals import NeedsAllLanes
from grainmix.change.report import Report
from grainmix.engine.lane import Rows
from grainmix.errors import GrainmixError, whole_number
from grainmix.hosts.copies import check_not_a_copy
from grainmix.loader.delivery import HISTORY, Delivery
from grainmix.loader.job import Job
from grainmix.loader.metrics import Meter
from grainmix.loader.origins import Origin, origins_of
from grainmix.loader.owed import DrawId
from grainmix.loader.requests import Restore
from grainmix.loader.saved import Saved, check_unused, on_every_process, read_checkpoint
from grainmix.loader.shapes import coming_shapes
from grainmix.loader.shares import extra_text
from grainmix.loader.shell import refusal_under_callers
from grainmix.recipe.load import MixtureLike
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.timeline import Shape
from grainmix.state import codec
from grainmix.state.model import State
from grainmix.state.stats import source_stats


class MixtureIterator(grain.DatasetIterator):
    """The iterator of a `Loader` or `mix()`, which can be saved, restored and changed.

    It is a `grain.DatasetIterator`. Its state and counts describe the last batch delivered,
    whatever was prefetched. After an error it is unchanged, and the next call tries the same step.
    Threads may share it: each element goes to one of them.

    Examples:
        >>> from grainmix import Loader
        >>> loader = Loader({"ids": {"data": [[1, 2], [3, 4]]}}, global_batch_size=1, seq_len=2)
        >>> with iter(loader) as batches, iter(loader) as resumed:
        ...     _ = next(batches)
        ...     resumed.set_state(batches.get_state())
        ...     print(resumed.step, (next(resumed)["inputs"] == next(batches)["inputs"]).all())
        1 True
    """

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._delivery = Delivery(job)
        self._rows: list[Rows] = []
        self._meter, self._lock, self._checked_in = Meter(), threading.RLock(), 0
        self.extra: dict[str, Any] = {}
        """JSON data of the trainer's own, which is saved and restored with the state."""
        self._finalizer = weakref.finalize(self, self._delivery.close)

    def __next__(self) -> Any:
        if self._checked_in != os.getpid():  # a forked worker inherits the iterator
            check_not_a_copy(self._delivery.job.is_placed, self._delivery.job.process)
            self._checked_in = os.getpid()
        with self._lock:
            asked = time.perf_counter()
            step = self._open().advance()
            if step is None:
                raise StopIteration
            self._rows = step.rows
            self._meter.note(self._delivery.history[-2].run, time.perf_counter() - asked, step.rows)
            if self._delivery.job.acknowledges:
                return self._delivery.owed.hand_out(step)
            return step.element

    @property
    def step(self) -> int:
        """How many batches were delivered or skipped since the run began."""
        history = self._delivery.history
        return history[-1].step if history else 0

    @property
    def tokens(self) -> int:
        """The sum of `global_batch_size * seq_len` over the steps so far, padding included."""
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
        `wait_seconds` the most time that a host has spent in `next()` since then. With
        `mask_repeats`, `masked_repeat_tokens/NAME` is the tokens that it has masked since then.
        """
        with self._lock:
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
        """Changes the mixture from the next batch on, and reports what changed.

        All hosts must call this at the same step. If one host refuses the change, no host changes.

        Args:
            mixture: The new mixture. By default, the loader's mixture file is read again.
        """
        with self._lock:
            self._open().update(mixture)
            return self.report

    def set_shares(self, shares: Mapping[str, float] | None) -> Report:
        """Gives each source a share of the whole from the next batch on, in the mixture's unit.

        The shares override groups and the schedule's weights, and stay through a resume. All hosts
        must make the same call at the same step.

        Args:
            shares: By source name. They are scaled to sum to 1. If their sum is 1 already, sources
                may be left out, and get no share. None goes back to the mixture's weights.
        """
        with self._lock:
            self._open().set_shares(shares)
            return self.report

    def skip(self, count: int) -> None:
        """Drops batches. They count as steps and as delivered, and the skip is logged.

        After an error, the batches before it stay skipped, and the log says how many.

        Args:
            count: How many batches to drop. `watch` does not read the file until after them.
        """
        with self._lock:
            self._open().skip(whole_number("the count to skip", count, least=0))

    def acknowledge(self, ids: Iterable[DrawId]) -> None:
        """Says that the trainer is done with some records of `mix(acknowledge=True)`.

        A saved state holds the records that are not acknowledged, and a resume gives them first.

        Args:
            ids: The `id` of each `Draw`, which this iterator must have given.
        """
        if not self._delivery.job.acknowledges:
            raise GrainmixError("records count as trained on at once. Use mix(acknowledge=True).")
        with self._lock:
            self._delivery.owed.settle(ids)

    def get_state(self) -> dict[str, Any]:
        """This host's state, as a fresh copy of plain JSON data. Also named `state_dict`."""
        with self._lock:
            return codec.dump(self._to_save(self._begun().state))

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Resumes from a state, with this loader's mixture. Also named `load_state_dict`.

        All hosts must call this. If one host refuses its state, all raise and none changes.

        Args:
            state: What `get_state()` gave on this host, or `merge_states()` of all hosts' states.
        """
        self._restore(Restore(lambda: codec.load(state), refusal_under_callers()))

    # PyTorch's names.
    state_dict = get_state
    load_state_dict = set_state

    def snapshot(self, step: int | None = None) -> Saved:
        """What a checkpoint holds of this host, now or at one of the last 8 steps."""
        with self._lock:
            delivery = self._delivery if self._delivery.history else self._open()
            delivery.begin()
            states, step = (
                {s.step: s for s in delivery.history},
                self.step if step is None else step,
            )
        if step not in states:
            raise GrainmixError(
                f"step {step} cannot be saved: the iterator keeps its last {HISTORY} steps, now "
                f"{min(states):,} to {max(states):,}. Pass one of those, or no step."
            )
        state = self._to_save(states[step])
        hosts = delivery.job.hosts
        return Saved.of_host(state, hosts.owned(state.run.settings.lanes), hosts.count > 1)

    def restore(self, directory: str | os.PathLike[str]) -> None:
        """Resumes from a checkpoint without Orbax, reading only the lanes that this host needs.

        All hosts must call this. If one host cannot resume, all raise and none changes.

        Args:
            directory: The folder of the checkpoint's data item, such as `checkpoints/100/data`.
        """
        job = self._delivery.job
        try:
            self._restore(Restore(lambda: read_checkpoint(directory, job.lanes_to_restore).state))
        except NeedsAllLanes:
            if job.hosts.agree:  # the other hosts would not try again
                raise
            self._restore(Restore(lambda: read_checkpoint(directory).state))

    @overload
    def save(self, directory: str | os.PathLike[str]) -> None: ...

    @overload
    def save(self, directory: Any) -> Coroutine[Any, Any, Awaitable[None]]: ...

    def save(self, directory: Any) -> Any:
        """Writes a checkpoint without Orbax, for `restore()` to read. All hosts must call this.

        Orbax's v1 API calls this too, with a folder that is yet to be made, and writes later.

        Args:
            directory: A folder that holds no checkpoint yet.
        """
        saved = self.snapshot()
        if isinstance(directory, str | os.PathLike):
            peers = self._delivery.job.hosts.peers
            peers.together("a save", lambda: check_unused(directory, saved))
            return peers.together("a save", lambda: saved.write(directory))

        async def begin_writing() -> Awaitable[None]:
            return saved.write_when_created(directory)

        return begin_writing()

    async def load(self, directory: Any) -> Awaitable[None]:
        """Orbax's v1 protocol. Restores at once, so that our error reaches the caller."""
        await asyncio.to_thread(restore_for_orbax, self, directory)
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

    def _to_save(self, state: State) -> State:
        with self._lock:
            state, text = self._delivery.owed.added_to(state), extra_text(self.extra)
        return (
            state if text == state.run.extra else State(replace(state.run, extra=text), state.lanes)
        )

    def _restore(self, request: Restore) -> None:
        with self._lock:
            self._open().apply(request)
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
            with self._lock:
                _ = self._open().state
        return self._delivery


def restore_for_orbax(iterator: MixtureIterator, directory: str | os.PathLike[str]) -> None:
    """Restores, and raises on every JAX process if any fails. Orbax's barrier would hang."""
    is_shared = iterator._delivery.job.hosts.count > 1
    on_every_process(lambda: iterator.restore(directory), is_shared)
