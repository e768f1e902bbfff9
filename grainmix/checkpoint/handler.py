"""Orbax: a handler for `CheckpointManager`, whose arguments also serve the v1 API."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Mapping
from typing import Any

import orbax.checkpoint as ocp
from etils import epath

from grainmix.checkpoint import stages
from grainmix.errors import GrainmixError
from grainmix.loader.iterator import MixtureIterator, restore_for_orbax
from grainmix.loader.saved import Saved, on_every_process, read_checkpoint
from grainmix.state import codec


class MixtureCheckpointHandler(ocp.AsyncCheckpointHandler):
    """Orbax's handler for the state of an iterator.

    A `CheckpointManager` finds it from `MixtureSave` and `MixtureRestore`, so name it only where
    Orbax asks for a handler.

    Examples:
        >>> checkpointer = ocp.Checkpointer(MixtureCheckpointHandler())
    """

    async def async_save(self, directory: epath.Path, args: "MixtureSave") -> list[Any]:
        writing = asyncio.to_thread(args.saved.writer(directory), directory)
        return [ocp.future.CommitFutureAwaitingContractedSignals(writing, name="grainmix_save")]

    def save(self, directory: epath.Path, args: "MixtureSave") -> None:
        args.saved.write(directory)

    def restore(self, directory: epath.Path, args: "MixtureRestore | None" = None) -> Any:
        """Restores the iterator and returns it. Without an iterator, returns the merged state."""
        iterator = args.iterator if args else None
        if iterator is None:
            return codec.dump(read_checkpoint(directory).state)
        if isinstance(iterator, MixtureIterator):
            restore_for_orbax(iterator, directory)
        else:
            on_every_process(lambda: stages.restore(_checked(iterator), directory))
        return iterator

    @classmethod
    def typestr(cls) -> str:
        """Checkpoints name their handler, so this must outlast any move of the class."""
        return "grainmix.MixtureCheckpointHandler"


class _Stateful:
    """Gives `MixtureSave` and `MixtureRestore` the methods of Orbax's v1 protocol."""

    iterator: Any

    async def save(self, directory: Any) -> Awaitable[None]:
        args = self if isinstance(self, MixtureSave) else MixtureSave(self.iterator)
        return args.saved.write_when_created(directory)

    async def load(self, directory: epath.Path) -> Awaitable[None]:
        args = MixtureRestore(self.iterator)
        await asyncio.to_thread(MixtureCheckpointHandler().restore, directory, args)
        return asyncio.sleep(0)  # see MixtureIterator.load


@ocp.args.register_with_handler(MixtureCheckpointHandler, for_save=True)
@dataclasses.dataclass
class MixtureSave(_Stateful, ocp.args.CheckpointArgs):
    """Orbax's argument for saving an iterator. Every host must save.

    The snapshot is taken when this object is constructed, so an asynchronous save is exact.

    Args:
        iterator: The iterator of a `Loader` or `mix()`, or of Grain stages after either. A state
            from `get_state()` or `merge_states()` works too.
        step: One of the last 8 steps delivered, for a caller with a prefetch queue of its own. The
            default is the current step.

    Examples:
        >>> from grainmix import mix
        >>> records = iter(mix({"numbers": {"data": range(10)}}))
        >>> items = ocp.args.Composite(data=MixtureSave(records))
        >>> manager.save(records.step, args=items)  # doctest: +SKIP
    """

    iterator: Any
    step: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.iterator, MixtureIterator):
            self.saved = self.iterator.snapshot(self.step)
            return
        if isinstance(self.iterator, Mapping):
            state = codec.load(self.iterator)
            self.saved = Saved.of_host(state, state.lanes, not state.is_whole)
        else:
            self.saved = stages.snapshot(_checked(self.iterator))
        if self.step not in (None, self.saved.state.step):
            raise GrainmixError(
                f"step {self.step} cannot be saved: only grainmix's own iterator keeps earlier "
                f"steps, and this is at step {self.saved.state.step:,}. Leave out step."
            )


@ocp.args.register_with_handler(MixtureCheckpointHandler, for_restore=True)
@dataclasses.dataclass
class MixtureRestore(_Stateful, ocp.args.CheckpointArgs):
    """Orbax's argument for restoring an iterator.

    Args:
        iterator: The iterator to resume. It keeps its own mixture, hosts and settings, and reports
            how they differ from the saved ones. With None, the restore returns the merged state.

    Examples:
        >>> from grainmix import mix
        >>> records = iter(mix({"numbers": {"data": range(10)}}))
        >>> items = ocp.args.Composite(data=MixtureRestore(records))
        >>> manager.restore(manager.latest_step(), args=items)  # doctest: +SKIP
    """

    iterator: Any = None


def _checked(iterator: Any) -> Any:
    if not hasattr(iterator, "get_state"):
        kind = type(iterator).__name__
        raise GrainmixError(f"a {kind} has no state. Pass the iterator: batches = iter(loader).")
    return iterator
