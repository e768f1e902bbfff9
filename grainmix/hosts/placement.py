"""Which rows of the global batch are this host's."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grainmix.errors import GrainmixError, printable, shown, whole_number
from grainmix.hosts.messages import Peers
from grainmix.hosts.processes import Agree, all_gather, has_coordinator, meetings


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

    @cached_property
    def peers(self) -> Peers:
        return Peers(self.index, self.count, self.agree)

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

    def own_part(
        self, arrays: Mapping[str, Any], numbers: Sequence[range], lanes: int
    ) -> dict[str, Any]:
        """This host's rows of `arrays`, or with a `sharding` the global batch on its devices.

        Args:
            numbers: For each of this host's lanes, the numbers of its rows in the global batch.
        """
        hosts = self.resized(len(numbers[0]) * lanes)
        if len(numbers) * len(numbers[0]) > len(hosts.rows):  # the host shares a lane with another
            own = np.concatenate(numbers).searchsorted(hosts.rows)
            arrays = {name: array[own] for name, array in arrays.items()}
        if self.sharding is None:
            return dict(arrays)

        import jax

        def part(array: Any, index: tuple[slice, slice]) -> Any:
            start, stop, _ = index[0].indices(len(hosts.lowest))
            at = int(np.searchsorted(hosts.rows, start))
            return array[at : at + stop - start, index[1]]

        return {
            name: jax.make_array_from_callback(
                (len(hosts.lowest), array.shape[1]), self.sharding, functools.partial(part, array)
            )
            for name, array in arrays.items()
        }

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

    @cached_property
    def _blocks(self) -> int:
        return len(np.unique(self.lowest))

    @cached_property
    def _resized(self) -> dict[int, "Hosts"]:
        return {}


def _places(sharding: Any, shape: tuple[int, int]) -> Any:
    """For each device, its rows and columns of a batch."""
    try:
        return sharding.devices_indices_map(shape)
    except (AttributeError, ValueError, IndexError) as error:
        raise GrainmixError(
            f"sharding does not fit batches of {shape[0]} × {shape[1]} ({printable(error)}). "
            "Give a jax.sharding.Sharding whose mesh axes divide those."
        ) from error


def _this_process(agree: Agree | None) -> tuple[int, int, Agree | None]:
    import jax

    count = jax.process_count()
    if agree is None and count > 1:
        agree = meetings() if has_coordinator() else all_gather
    return jax.process_index(), count, agree
