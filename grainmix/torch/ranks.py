"""Which ranks of a `torch.distributed` job share a batch, and how they exchange messages."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from grainmix.errors import GrainmixError, listing, quote, suggest
from grainmix.extras import Extra
from grainmix.hosts.copies import launcher

torch = Extra("torch", "torch", "grainmix.torch")


@dataclass(frozen=True)
class Ranks:
    """The ranks that read one mixture together. Each is a host of the `Loader`."""

    index: int = 0
    """This rank's index in the group, in the order of their global ranks."""
    blocks: tuple[int, ...] = (0,)
    """For each rank, which equal block of the batch's rows it gets."""
    group: Any = None
    """A gloo group of our own, so that no message touches a GPU or the model's collectives."""

    @classmethod
    def of(cls, group: Any, data_dims: str | Sequence[str] | None) -> "Ranks":
        """The ranks of a process group or a device mesh. All of them must call this together."""
        dist = torch.distributed
        is_mesh = hasattr(group, "mesh_dim_names")
        if data_dims is not None and not is_mesh:
            raise GrainmixError("data_dims names dimensions of a mesh. Give a DeviceMesh as group.")
        if not (dist.is_available() and dist.is_initialized()):
            if found := launcher():
                raise GrainmixError(
                    f"{found[0]} is {os.environ[found[0]]} and torch.distributed is not "
                    "initialised, so every rank would get the same batches. Call "
                    "torch.distributed.init_process_group() first. If every copy is meant to read "
                    "all the data, pass host_index=0, host_count=1."
                )
            return cls()
        if is_mesh:
            blocks = blocks_of_mesh(group.mesh.tolist(), group.mesh_dim_names, data_dims)
        elif group is None or isinstance(group, dist.ProcessGroup):
            members = dist.get_process_group_ranks(group or dist.group.WORLD)
            blocks = {rank: block for block, rank in enumerate(members)}
        else:
            raise GrainmixError(
                f"group is {group!r}. Give a ProcessGroup or DeviceMesh that this rank belongs to."
            )
        members = sorted(blocks)
        if dist.get_rank() not in members:
            raise GrainmixError(
                f"rank {dist.get_rank()} is not in the mesh, which has ranks {listing(members)}. "
                "Make the DataLoader only on those ranks."
            )
        if len(members) == 1:
            return cls()
        is_subset = len(members) < dist.get_world_size()
        own = dist.new_group(members, backend="gloo", use_local_synchronization=is_subset)
        return cls(members.index(dist.get_rank()), tuple(blocks[rank] for rank in members), own)

    def loader_arguments(self, watch: int | None) -> dict[str, Any]:
        """The arguments that give a `Loader` this rank's place."""
        dist, count = torch.distributed, len(self.blocks)
        if (
            watch
            and dist.is_available()
            and dist.is_initialized()
            and count < dist.get_world_size()
        ):
            raise GrainmixError(
                f"under watch, only the {count:,} ranks of this group would switch to an edit at "
                "the same step, and ranks that share their rows might not. Give the whole "
                "DeviceMesh as group, with data_dims, or call update() at a step of your own."
            )
        return {
            "host_index": self.index,
            "host_count": count,
            "host_blocks": self.blocks,
            "agree": self.agree if count > 1 else None,
        }

    def agree(self, message: str) -> list[str]:
        """Takes this rank's message, and returns the messages of all ranks."""
        if self.group is None:
            return [message]
        data = np.frombuffer(message.encode(errors="replace"), np.uint8)
        sizes = [int(size[0]) for size in self._all_gather(np.array([len(data)], np.int64))]
        frames = self._all_gather(np.pad(data, (0, max(*sizes, 1) - len(data))))
        return [frame[:size].tobytes().decode() for frame, size in zip(frames, sizes, strict=True)]

    def _all_gather(self, array: Any) -> list[Any]:
        own = torch.from_numpy(array)
        gathered = [torch.empty_like(own) for _ in self.blocks]
        torch.distributed.all_gather(gathered, own, group=self.group)
        return [tensor.numpy() for tensor in gathered]


def blocks_of_mesh(
    mesh: Any, names: Sequence[str] | None, data_dims: str | Sequence[str] | None
) -> dict[int, int]:
    """For each global rank in a mesh, its block of rows: its place along the data dimensions.

    >>> blocks_of_mesh([[0, 1], [2, 3]], ("dp", "tp"), "dp")
    {0: 0, 1: 0, 2: 1, 3: 1}
    """
    ranks, names = np.asarray(mesh), list(names or ())
    if data_dims is None and ranks.ndim == 1:
        axes = [0]
    elif not names:
        raise GrainmixError("the mesh's dimensions have no names. Make it with mesh_dim_names.")
    elif data_dims is None:
        raise GrainmixError(
            f"the mesh has the dimensions {listing(map(quote, names))}. Say which of them divide "
            f"the batch, as in data_dims=[{quote(names[0])}]. Ranks along the others share rows."
        )
    else:
        wanted = [data_dims] if isinstance(data_dims, str) else list(dict.fromkeys(data_dims))
        for name in wanted:
            if name not in names:
                raise GrainmixError(
                    f"the mesh has no dimension {quote(name)}. {suggest(name, names)}"
                )
        axes = [names.index(name) for name in wanted]
    count = int(np.prod([ranks.shape[axis] for axis in axes]))
    by_block = np.moveaxis(ranks, axes, range(len(axes))).reshape(count, -1).tolist()
    return {rank: block for block, sharers in enumerate(by_block) for rank in sharers}
