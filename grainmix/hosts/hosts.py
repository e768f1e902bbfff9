"""Which rows of the global batch are this host's, and how hosts communicate."""

import math
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grainmix.errors import GrainmixError, listing, printable, shown, whole_number
from grainmix.hosts.processes import Agree as Agree
from grainmix.hosts.processes import all_gather, has_coordinator, next_meeting


@dataclass(frozen=True, eq=False)
class Hosts:
    """This host's place among all hosts, for batches of one size. See `resized` for other sizes."""

    index: int
    count: int
    rows: NDArray[np.int64]
    """This host's rows of the global batch, ascending."""
    lowest: NDArray[np.int64]
    """For each row of the global batch, the lowest host that has it."""
    agree: Agree | None = None
    """None if hosts cannot communicate, or if there is only one host."""
    sharding: Any = None

    @classmethod
    def in_blocks(
        cls,
        index: int | None,
        count: int | None,
        batch: int | None,
        agree: Agree | None = None,
        blocks: Sequence[int] | None = None,
    ) -> "Hosts":
        """Host k has the k-th equal block of rows, or `blocks[k]`. With no `batch`, one row."""
        if (index is None) != (count is None):
            raise GrainmixError("only one of host_index and host_count is given. Give both.")
        if index is None or count is None:
            index, count, agree = _this_process(agree)
        count, index = whole_number("host_count", count), whole_number("host_index", index, 0)
        if index >= count:
            raise GrainmixError(f"host_index is {index}. Give one from 0 to {count - 1}.")
        numbers, lowest = np.unique(range(count) if blocks is None else blocks, return_index=True)
        if blocks is not None and (
            len(blocks) != count or numbers.tolist() != [*range(len(numbers))]
        ):
            raise GrainmixError(
                f"host_blocks is {shown(blocks)}. Give a block for each of the {count} hosts, "
                "numbered from 0 with none left out."
            )
        hosts = cls(index, count, np.array([blocks[index] if blocks else index]), lowest, agree)
        hosts.check(batch or len(lowest), 1)
        return hosts.resized(batch or len(lowest))

    @classmethod
    def of_sharding(cls, sharding: Any, shape: tuple[int, int], agree: Agree | None) -> "Hosts":
        """A host has the rows of its devices, which may be shared and need not be contiguous."""
        index, count, agree = _this_process(agree)
        places = _places(sharding, shape)
        lowest, mine = np.full(shape[0], count), np.zeros(shape[0], bool)
        for device, (rows, _) in places.items():
            lowest[rows] = np.minimum(lowest[rows], device.process_index)
            mine[rows] |= device.process_index == index
        if not mine.any():
            raise GrainmixError(f"sharding has no device of host {index}. Use all hosts' devices.")
        return cls(index, count, np.flatnonzero(mine), lowest, agree, sharding)

    @classmethod
    def of_processes(cls, topic: str, is_shared: bool) -> "Hosts":
        """The JAX processes, for one `together` on any thread. If not `is_shared`, this process."""
        if is_shared and has_coordinator():
            return cls.in_blocks(None, None, None, next_meeting(topic))
        return cls.in_blocks(0, 1, None)

    def check(self, batch: int, seq_len: int) -> None:
        """Refuses a shape that the hosts cannot divide."""
        if self.sharding is not None:
            _places(self.sharding, (batch, seq_len))
        elif batch % self._blocks:
            raise GrainmixError(
                f"global_batch_size {batch} cannot be divided among {self._blocks} hosts. "
                f"Use a multiple of {self._blocks}."
            )

    def resized(self, batch: int) -> "Hosts":
        """The same hosts, each with the same part of a batch of another size."""
        if batch == len(self.lowest):
            return self
        if batch not in self._resized:
            old = np.arange(batch) * len(self.lowest) // batch
            rows = np.flatnonzero(np.isin(old, self.rows))
            self._resized[batch] = replace(self, rows=rows, lowest=self.lowest[old])
        return self._resized[batch]

    def lanes(self, count: int) -> tuple[int, ...]:
        """Of `count` lanes, those that this host's rows fall in."""
        batch = math.lcm(len(self.lowest), count)
        return tuple(np.unique(self.resized(batch).rows // (batch // count)).tolist())

    def owned(self, count: int) -> tuple[int, ...]:
        """Of `count` lanes, those that no lower host runs."""
        lowest = self.resized(math.lcm(len(self.lowest), count)).lowest
        return tuple(np.flatnonzero(lowest.reshape(count, -1).min(1) == self.index).tolist())

    def default_lanes(self, saved: int | None = None) -> int:
        """The `saved` lanes if they divide the batch with at most 4 hosts each, else new lanes."""
        hosts = self._blocks if self.sharding is None else self.count
        if saved and len(self.lowest) % saved == 0 and 4 * saved >= hosts:
            return saved
        return math.gcd(hosts, len(self.lowest))

    def check_same_step(self, steps: Sequence[int], call: str) -> None:
        """Refuses a `call` that the hosts made at different `steps`."""
        if len(set(steps)) > 1:
            raise GrainmixError(
                f"hosts called {call} at steps {listing(sorted(set(steps)))}. Call it on every "
                "host at the same step."
            )

    @cached_property
    def _blocks(self) -> int:
        return len(np.unique(self.lowest))

    @cached_property
    def _resized(self) -> dict[int, "Hosts"]:
        return {}

    def together(self, action: Callable[[], str]) -> list[str]:
        """What `action` returned on every host. If it fails on any host, it fails on all."""
        if self.agree is None:
            return [action()]
        try:
            message = action()
        except Exception as error:
            self.agree(f"!{error}")
            raise
        heard = list(self.agree(f"={message}"))
        if len(heard) != self.count or heard[self.index] != f"={message}":
            raise GrainmixError(
                f"agree gave host {self.index} of {self.count} a list of {len(heard)} without its "
                "own message in its place. Return every host's, in the order of their indices."
            )
        for host, reply in enumerate(heard):
            if reply.startswith("!"):
                raise GrainmixError(f"host {host} failed: {reply[1:]}")
        return [reply[1:] for reply in heard]

    def meet(self, occasion: str, action: Callable[[], str]) -> list[str]:
        """`together` for a start or a restore, which Orbax may call while it runs collectives."""
        hosts = self
        if self.agree is all_gather and has_coordinator():
            hosts = replace(self, agree=next_meeting("hosts"))
        heard = [text.partition(":") for text in hosts.together(lambda: f"{occasion}:{action()}")]
        for host, (other, _, _) in enumerate(heard):
            if other != occasion:
                raise GrainmixError(
                    f"host {self.index} is at {occasion} and host {host} is not. Restore on all "
                    "hosts or on none, and then go on alike on all."
                )
        return [message for _, _, message in heard]


def check_alike(descriptions: Sequence[str]) -> None:
    """Refuses hosts that describe their states differently. An empty string matches any."""
    given = [(host, description) for host, description in enumerate(descriptions) if description]
    for host, description in given:
        if description != given[0][1]:
            raise GrainmixError(
                f"host {given[0][0]} is at {printable(given[0][1])} and host {host} at "
                f"{printable(description)}. Give all hosts the same mixture, data, settings and "
                "checkpoint."
            )


def _places(sharding: Any, shape: tuple[int, int]) -> Any:
    """For each device, its rows and columns of a batch."""
    try:
        return sharding.devices_indices_map(shape)
    except (AttributeError, ValueError, IndexError) as error:
        raise GrainmixError(
            f"sharding does not fit batches of {shape[0]} × {shape[1]} ({printable(error)}). "
            "Give a jax.sharding.Sharding whose mesh axes divide those."
        ) from error


def duplicate_warnings() -> list[str]:
    """Warns a process that was given no place among hosts if PyTorch runs copies of it."""
    warnings, data = [], sys.modules.get("torch.utils.data")
    if data and (worker := data.get_worker_info()) and worker.num_workers > 1:
        warnings.append(
            f"this is one of {worker.num_workers} PyTorch workers, and each delivers the same "
            f"data. Use grainmix.torch.DataLoader, with workers={worker.num_workers}."
        )
    if (ranks := os.environ.get("WORLD_SIZE", "")).isdecimal() and int(ranks) > 1:
        warnings.append(
            f"WORLD_SIZE is {ranks} and no hosts were given, so every rank gets the same data. "
            "Use grainmix.torch.DataLoader, or pass host_index and host_count."
        )
    return warnings


def _this_process(agree: Agree | None) -> tuple[int, int, Agree | None]:
    import jax

    count = jax.process_count()
    return jax.process_index(), count, agree or (all_gather if count > 1 else None)
