"""A `Loader` for PyTorch jobs."""

import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from grainmix.errors import GrainmixError
from grainmix.extras import Extra
from grainmix.hosts.messages import Peers
from grainmix.loader.iterator import MixtureIterator
from grainmix.loader.loader import Loader
from grainmix.loader.saved import Saved
from grainmix.recipe.load import MixtureLike
from grainmix.state import codec
from grainmix.torch.batch import Batch, make_batch
from grainmix.torch.ranks import Ranks

torch = Extra("torch", "torch", "grainmix.torch")
log = logging.getLogger("grainmix")

_PLACE = ("host_index", "host_count", "host_blocks", "agree", "sharding")
"""Arguments of `Loader` that `group` replaces."""
_ALONE = {"host_index": 0, "host_count": 1}
"""Makes a process read all the data, whatever other processes there are."""
_OF_THE_ITERATOR = (
    *("step", "tokens", "mixture", "report", "source_ids", "extra"),
    *("stats", "metrics", "shapes", "origins", "update", "set_shares", "skip", "restore"),
)
_KEY = "grainmix_state"


class DataLoader:
    """This rank's batches of a mixture, as tensors for `model(**batch)`.

    A DataLoader is one run: a second `for` loop goes on where the first stopped. It has the
    `step`, `tokens`, `mixture`, `report`, `source_ids`, `extra`, `stats()`, `metrics()`,
    `shapes()`, `origins()`, `update()`, `set_shares()`, `skip()` and `restore()` of
    `MixtureIterator`.

    All ranks of `group` must make their DataLoaders, and call their methods, in the same order.

    Args:
        mixture: A mixture file, or anything else that `load_mixture` takes.
        group: The process group or `DeviceMesh` whose ranks divide the batch. The default is
            all ranks, or this process alone outside a distributed job.
        data_dims: The dimensions of the mesh that divide the batch. Ranks that differ only
            along other dimensions get the same rows.
        pin_memory: Whether tensors are in page-locked memory, if there is an accelerator.
        **options: The arguments of `Loader`, such as `global_batch_size` and `seq_len`.

    Examples:
        >>> loader = DataLoader("mixture.json", global_batch_size=8, seq_len=512)  # doctest: +SKIP
        >>> for batch in loader:  # doctest: +SKIP
        ...     model(**batch.to("cuda")).loss.backward()
    """

    def __init__(
        self,
        mixture: MixtureLike,
        *,
        group: Any = None,
        data_dims: str | Sequence[str] | None = None,
        pin_memory: bool = False,
        **options: Any,
    ) -> None:
        place = {name: options.pop(name) for name in _PLACE if name in options}
        if place and (place != _ALONE or group is not None):
            raise GrainmixError(
                f"{next(iter(place))} is not an argument of DataLoader, which takes this rank's "
                "place from torch.distributed. Give a process group or a DeviceMesh as group."
            )
        self.pin_memory = pin_memory and torch.accelerator.is_available()
        if pin_memory and not self.pin_memory:
            log.warning("grainmix: pin_memory has no effect, as there is no accelerator")
        self.ranks = Ranks() if place else Ranks.of(group, data_dims)
        self.loader = Loader(
            mixture, **options, **self.ranks.loader_arguments(options.get("watch"))
        )
        self._iterator: MixtureIterator | None = None
        self._ended_at: int | None = None

    @property
    def arrays(self) -> MixtureIterator:
        """The iterator underneath, whose batches are the `Loader`'s NumPy arrays."""
        _check_is_no_worker()
        if self._iterator is None:
            self._iterator = iter(self.loader)
        return self._iterator

    def __iter__(self) -> Self:
        _check_is_no_worker()
        if self._ended_at is not None and self._ended_at == self.arrays.step:
            log.warning(
                "grainmix: the data has ended. For more passes, raise the mixture's max_epochs; "
                "to read the same batches again, call reset()."
            )
        return self

    def __next__(self) -> Batch:
        try:
            return make_batch(next(self.arrays), self.pin_memory)
        except StopIteration:
            self._ended_at = self.arrays.step
            raise

    def __getattr__(self, name: str) -> Any:
        if name not in _OF_THE_ITERATOR:
            raise AttributeError(f"'DataLoader' object has no attribute {name!r}")
        return getattr(self.arrays, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OF_THE_ITERATOR:
            setattr(self.arrays, name, value)
        else:
            super().__setattr__(name, value)

    def validation(
        self, global_batch_size: int | None = None, seq_len: int | None = None
    ) -> "ValidationBatches":
        """The records that `holdout` keeps from training, once for each `for` loop.

        Args:
            global_batch_size: The default is the loader's argument, whatever the schedule sets.
            seq_len: The default is likewise the loader's argument.
        """
        return ValidationBatches(
            self.loader.validation(global_batch_size, seq_len), self.pin_memory
        )

    def reset(self) -> None:
        """Goes back to step 0 of a new run."""
        self.close()
        self._iterator = self._ended_at = None

    def state_dict(self) -> dict[str, str]:
        """The state of all ranks, which is the same on each. All ranks must call this.

        It is one JSON text under one key, because `torch.distributed.checkpoint` loads only the
        keys that it finds in a new loader's state, whose ranks and sources may be different.
        """
        # torch.distributed.checkpoint also calls this just before it loads a state. An unstarted
        # loader must not open its files then, because the saved run may need other files.
        if not any(self._peers.gather("a save", lambda: self._iterator is not None, bool)):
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
        self._ended_at = None
        return self.arrays.set_state(state)

    def save(
        self, directory: str | os.PathLike[str], step: int | None = None, write: bool | None = None
    ) -> None:
        """Writes a checkpoint that `restore()` and grainmix's commands read. All ranks must call.

        Args:
            directory: The folder for the checkpoint's files.
            step: One of the last 8 steps delivered. The default is the last.
            write: Whether this rank writes the files. The default is the group's first rank.
        """
        state = codec.load(self._merged_state(step))

        def write_files() -> None:
            if self.ranks.index == 0 if write is None else write:
                Saved(state, tuple(state.lanes)).write(directory)

        self._peers.together("a save", write_files)

    def close(self) -> None:
        """Stops the threads and workers, and closes the files."""
        if self._iterator is not None:
            self._iterator.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _merged_state(self, step: int | None = None) -> dict[str, Any]:
        """Ranks send only their lanes, since each has the part that describes the run."""
        own, heard = self._peers.exchange(
            "a save",
            lambda: codec.dump(self.arrays.snapshot(step).state),
            lambda state: state["lanes"],
            list[dict[str, Any]],
        )
        return codec.merge_states([own | {"lanes": [lane for lanes in heard for lane in lanes]}])

    @property
    def _peers(self) -> Peers:
        return Peers(self.ranks.index, len(self.ranks.blocks), self.ranks.agree)


class ValidationBatches:
    """Batches to evaluate on. Each `for` loop is one pass over the same batches."""

    def __init__(self, loader: Any, pin_memory: bool) -> None:
        self._loader, self._pin_memory = loader, pin_memory
        self.source_ids: dict[str, int] = {}
        """The id of each source in the batches' `source_ids`, once a pass has begun."""

    def __iter__(self) -> Iterator[Batch]:
        _check_is_no_worker()
        with iter(self._loader) as batches:
            for arrays in batches:
                self.source_ids = self.source_ids or batches.source_ids
                yield make_batch(arrays, self._pin_memory)


def _check_is_no_worker() -> None:
    if torch.utils.data.get_worker_info():
        raise GrainmixError(
            "a grainmix DataLoader is being read in a worker of PyTorch's DataLoader, whose "
            "workers would each deliver the same batches. Iterate over it directly, and give "
            "it workers=N."
        )
