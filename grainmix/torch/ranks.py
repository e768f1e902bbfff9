"""Which ranks of a `torch.distributed` job share a batch, and how they exchange messages."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from grainmix.errors import GrainmixError, listing, quote, suggest, whole_number
from grainmix.extras import Extra
from grainmix.hosts.copies import launcher
from grainmix.state.fingerprint import digest_of

torch = Extra("torch", "torch", "grainmix.torch")

_PLACE = ("group", "data_dims", "data_rank", "data_size")
_HOSTS = ("host_index", "host_count", "host_blocks", "agree", "sharding")
"""The arguments of `Loader` that those of `_PLACE` replace."""
_ALONE = {"host_index": 0, "host_count": 1}
"""Makes a process read all the data, whatever other processes there are."""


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
    def taken_from(cls, options: dict[str, Any]) -> "Ranks":
        """The ranks that a loader's `options` describe. It removes those options."""
        hosts = {name: options.pop(name) for name in _HOSTS if name in options}
        place = {name: options.pop(name, None) for name in _PLACE}
        if hosts and (hosts != _ALONE or any(value is not None for value in place.values())):
            raise GrainmixError(
                f"{next(iter(hosts))} is not an argument of DataLoader, which takes this rank's "
                "place from torch.distributed. Give a process group or a DeviceMesh as group, or "
                "data_rank and data_size."
            )
        return cls() if hosts else cls.of(**place)

    @classmethod
    def of(
        cls,
        group: Any,
        data_dims: str | Sequence[str] | None,
        data_rank: int | None = None,
        data_size: int | None = None,
    ) -> "Ranks":
        """The ranks of a process group or a device mesh. All of them must call this together."""
        if data_rank is None and data_size is None:
            return cls._of_group(group, data_dims)
        own = [whole_number("data_rank", data_rank, 0), whole_number("data_size", data_size)]
        ranks = cls._of_group(group, data_dims)
        blocks, sizes = zip(*map(json.loads, ranks.agree(json.dumps(own))), strict=True)
        if set(sizes) != {own[1]} or set(blocks) != set(range(own[1])):
            raise GrainmixError(
                f"the {len(blocks):,} ranks of the group give data_rank {listing(blocks)} and "
                f"data_size {listing(set(sizes))}. Every data_rank below data_size needs a rank, "
                "so call torch.distributed.init_process_group() first, and make the loader on all."
            )
        return replace(ranks, blocks=blocks)

    @classmethod
    def _of_group(cls, group: Any, data_dims: str | Sequence[str] | None) -> "Ranks":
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
        index = members.index(dist.get_rank())
        return cls(index, tuple(blocks[rank] for rank in members), _own_group(members, index))

    @property
    def data_size(self) -> int:
        """How many blocks a batch is divided into."""
        return len(set(self.blocks))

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
        self.group.allgather([gathered], [own]).wait()
        return [tensor.numpy() for tensor in gathered]


def _own_group(members: Sequence[int], index: int) -> Any:
    """A gloo group with the job's timeout, which only its members take part in making.

    `new_group` names a group by how many groups a rank is in, and hangs where that differs.
    """
    dist, name = torch.distributed, digest_of(members)
    store = dist.group.WORLD.get_group_store()
    made = store.add(f"grainmix/{name}/made/{index}", 1)
    own = dist.PrefixStore(f"grainmix/{name}/{made}", store)
    return dist.ProcessGroupGloo(own, index, len(members), _timeout(store))


def _timeout(store: Any) -> Any:
    """`init_process_group` sets its timeout on the store that the others are views of."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store.timeout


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
