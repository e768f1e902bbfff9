"""What every loader for PyTorch has: one iterator on each rank, and one state for all ranks."""

import json
import os
from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch

from grainmix.errors import GrainmixError
from grainmix.hosts.messages import Peers
from grainmix.loader.iterator import MixtureIterator
from grainmix.loader.saved import Saved
from grainmix.state import codec
from grainmix.torch.ranks import Ranks

_OF_THE_ITERATOR = (
    *("step", "tokens", "mixture", "report", "source_ids", "extra", "acknowledge"),
    *("stats", "metrics", "shapes", "origins", "update", "set_shares", "skip"),
)
_KEY = "grainmix_state"


class _NoDataset(torch.utils.data.IterableDataset):
    """The `dataset` of a loader. Trainers add no sampler to one that is iterable."""

    def __iter__(self) -> Iterator[Any]:
        raise GrainmixError(
            "a grainmix loader has no dataset for another DataLoader to read. Iterate over the "
            "loader itself. After a resume it needs no skip_first_batches()."
        )


class RankedRun(torch.utils.data.DataLoader):
    """One rank's part of a run. It is a PyTorch `DataLoader` only so that trainers save its state.

    Attributes:
        loader: The `Loader` or `mix()` underneath.
    """

    # With these two, Accelerate's prepare() leaves a loader as it is, and save_state() saves it.
    _is_accelerate_prepared = True
    use_stateful_dataloader = True

    def __init__(self, loader: Any, ranks: Ranks) -> None:
        super().__init__(_NoDataset(), batch_size=None)
        self.loader, self.ranks = loader, ranks
        self._running: MixtureIterator | None = None

    @property
    def arrays(self) -> MixtureIterator:
        """The iterator underneath, whose batches are NumPy arrays or records."""
        check_is_no_worker()
        if self._running is None:
            self._running = iter(self.loader)
        return self._running

    def __iter__(self) -> Self:
        check_is_no_worker()
        return self

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name not in _OF_THE_ITERATOR:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.arrays, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OF_THE_ITERATOR:
            setattr(self.arrays, name, value)
        else:
            super().__setattr__(name, value)

    def reset(self) -> None:
        """Goes back to step 0 of a new run."""
        self.close()
        self._running = None
        self._forget()

    def state_dict(self) -> dict[str, str]:
        """The state of all ranks, which is the same on each. All ranks must call this.

        It is one JSON text under one key, because `torch.distributed.checkpoint` loads only the
        keys that it finds in a new loader's state, whose ranks and sources may be different.
        """
        # torch.distributed.checkpoint also calls this just before it loads a state. An unstarted
        # loader must not open its files then, because the saved run may need other files.
        if not any(self.peers.gather("a save", lambda: self._running is not None, bool)):
            return {_KEY: ""}
        return {_KEY: json.dumps(self._merged_state())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from `state_dict()`, with this loader's mixture and ranks.

        Args:
            state: What `state_dict()` gave, the state of a `MixtureIterator`, or
                `merge_states()` of several.
        """
        if isinstance(state, Mapping) and _KEY in state:
            if state[_KEY] == "":
                return self.reset()
            try:
                state = json.loads(state[_KEY])
            except (TypeError, ValueError, RecursionError) as error:
                raise GrainmixError(
                    f"the state is damaged: {_KEY} is not JSON. Restore an earlier checkpoint."
                ) from error
        self.arrays.set_state(state)
        return self._forget()

    def save(
        self, directory: str | os.PathLike[str], step: int | None = None, write: bool | None = None
    ) -> None:
        """Writes a checkpoint that `restore()` and grainmix's commands read. All ranks must call.

        Args:
            directory: The folder for the checkpoint's files.
            step: One of the last 8 steps delivered. The default is the last whole step.
            write: Whether this rank writes the files. The default is the group's first rank.
        """
        state = codec.load(self._merged_state(step))

        def write_files() -> None:
            if self.ranks.index == 0 if write is None else write:
                Saved(state, tuple(state.lanes)).write(directory)

        self.peers.together("a save", write_files)

    def restore(self, directory: str | os.PathLike[str]) -> None:
        """Resumes from a checkpoint's folder. All ranks must call this.

        Args:
            directory: What `save()` wrote, or the data item of a JAX job's checkpoint.
        """
        self.arrays.restore(directory)
        self._forget()

    def close(self) -> None:
        """Stops the threads and workers, and closes the files."""
        if self._running is not None:
            self._running.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def peers(self) -> Peers:
        """The ranks that this one exchanges messages with."""
        return Peers(self.ranks.index, len(self.ranks.blocks), self.ranks.agree)

    def _whole_steps(self) -> int:
        """The last step that the trainer has had all of."""
        return self.arrays.step

    def _forget(self) -> None:
        """Drops whatever is kept of the last step, since the run has moved elsewhere."""

    def _merged_state(self, step: int | None = None) -> dict[str, Any]:
        """Ranks send only their lanes, since each has the part that describes the run."""
        step = self._whole_steps() if step is None else step
        own, heard = self.peers.exchange(
            "a save",
            lambda: codec.dump(self.arrays.snapshot(step).state),
            lambda state: state["lanes"],
            list[dict[str, Any]],
        )
        return codec.merge_states([own | {"lanes": [lane for lanes in heard for lane in lanes]}])


def check_is_no_worker() -> None:
    if torch.utils.data.get_worker_info():
        raise GrainmixError(
            "a grainmix DataLoader is being read in a worker of PyTorch's DataLoader, whose "
            "workers would each deliver the same batches. Iterate over it directly, and give "
            "it workers=N."
        )
