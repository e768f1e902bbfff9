"""Which rows of the global batch are this host's, and how hosts hear from each other."""

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grainmix.errors import GrainmixError, printable, whole_number

Agree = Callable[[str], Sequence[str]]
"""Takes this host's message and returns every host's, in the order of their indices."""

_FRAME = 64
_HEADER = struct.Struct(">II")
"""The sender, big-endian so that frames sort by it, and the length of its message."""


@dataclass(frozen=True, eq=False)
class Hosts:
    index: int
    count: int
    rows: NDArray[np.int64]
    """This host's rows of the global batch, ascending."""
    lowest: NDArray[np.int64]
    """For each row of the global batch, the lowest host that has it."""
    agree: Agree | None = None
    """None where hosts cannot hear each other, or there is only one."""

    @classmethod
    def in_blocks(
        cls, index: int | None, count: int | None, batch: int | None, agree: Agree | None = None
    ) -> "Hosts":
        """Host k has the k-th equal block of rows. With no `batch`, a block is one row."""
        if (index is None) != (count is None):
            raise GrainmixError("only one of host_index and host_count is given. Give both.")
        if index is None or count is None:
            index, count, agree = _this_process(agree)
        count, index = whole_number("host_count", count), whole_number("host_index", index, 0)
        if index >= count:
            raise GrainmixError(f"host_index is {index}. Give one from 0 to {count - 1}.")
        block, left = divmod(batch or count, count)
        if left:
            raise GrainmixError(
                f"global_batch_size {batch} cannot be divided among {count} hosts. "
                f"Use a multiple of {count}."
            )
        lowest = np.arange(count).repeat(block)
        return cls(index, count, np.flatnonzero(lowest == index), lowest, agree)

    @classmethod
    def of_sharding(cls, sharding: Any, shape: tuple[int, int], agree: Agree | None) -> "Hosts":
        """A host has the rows of its devices, which may be shared and need not be contiguous."""
        index, count, agree = _this_process(agree)
        try:
            places = sharding.devices_indices_map(shape)
        except (AttributeError, ValueError, IndexError) as error:
            raise GrainmixError(
                f"sharding does not fit batches of {shape[0]} × {shape[1]} ({printable(error)}). "
                "Give a jax.sharding.Sharding whose mesh axes divide those."
            ) from error
        lowest, mine = np.full(shape[0], count), np.zeros(shape[0], bool)
        for device, (rows, _) in places.items():
            lowest[rows] = np.minimum(lowest[rows], device.process_index)
            mine[rows] |= device.process_index == index
        if not mine.any():
            raise GrainmixError(f"sharding has no device of host {index}. Use all hosts' devices.")
        return cls(index, count, np.flatnonzero(mine), lowest, agree)

    def lanes(self, count: int) -> tuple[int, ...]:
        """Of `count` lanes, those that this host's rows fall in."""
        return tuple(np.unique(self.rows // (len(self.lowest) // count)).tolist())

    def owned(self, count: int) -> tuple[int, ...]:
        """Of `count` lanes, those that no lower host runs."""
        return tuple(np.flatnonzero(self.lowest.reshape(count, -1).min(1) == self.index).tolist())

    def default_lanes(self, saved: int | None = None) -> int:
        """A run keeps its lanes, and so its batches, unless over 4 hosts would share each."""
        if saved and len(self.lowest) % saved == 0 and 4 * saved >= self.count:
            return saved
        return math.gcd(self.count, len(self.lowest))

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


def _this_process(agree: Agree | None) -> tuple[int, int, Agree | None]:
    import jax

    count = jax.process_count()
    return jax.process_index(), count, agree or (_jax_agree if count > 1 else None)


def _jax_agree(message: str) -> list[str]:
    """One all-gather of a small frame, and a second if some message does not fit in it.

    A frame names its sender, since JAX gathers in the order of devices and not of processes.
    """
    import jax
    from jax.experimental import multihost_utils

    text, size = message.encode(errors="replace"), _FRAME
    data = _HEADER.pack(jax.process_index(), len(text)) + text
    while True:
        with jax.transfer_guard("allow"):
            own = np.frombuffer(data[:size].ljust(size, b"\0"), np.uint8)
            frames = sorted(row.tobytes() for row in multihost_utils.process_allgather(own))
        ends = [_HEADER.size + _HEADER.unpack_from(frame)[1] for frame in frames]
        if max(ends) <= size:
            return [f[_HEADER.size : end].decode() for f, end in zip(frames, ends, strict=True)]
        size = 1 << max(ends).bit_length()  # few sizes, as each is compiled
