"""The two ways in which JAX processes exchange messages.

A meeting goes through JAX's coordinator. It never waits for the devices, and any thread may hold
one. Processes that have no coordinator use an all-gather, which runs on the devices.
"""

import functools
import itertools
import struct
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from grainmix import limits
from grainmix.errors import GrainmixError, printable

Agree = Callable[[str], Sequence[str]]
"""Takes this host's message and returns every host's, in the order of their indices."""

_FRAME = 64
_HEADER = struct.Struct(">II")
"""The sender, big-endian so that frames sort by it, and the length of its message."""

_SIDE_MEETINGS: dict[str, "itertools.count[int]"] = defaultdict(itertools.count)


def has_coordinator() -> bool:
    """Whether this is one of several processes that `jax.distributed` has connected."""
    import jax

    return bool(jax.distributed.is_initialized() and jax.process_count() > 1)


def all_gather(message: str) -> list[str]:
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


@functools.cache
def meetings() -> Agree:
    """The `Agree` of a job's steps and changes. Each host's n-th meeting is the same meeting."""
    return _Meetings("grainmix/hosts")


def side_meeting(topic: str) -> Agree:
    """An `Agree` for one use, beside those of `meetings`, as in a save in the background."""
    return _Meetings(f"grainmix/{topic!a}/{next(_SIDE_MEETINGS[topic])}")


class _Meetings:
    """A host that would repeat its last message says nothing, so most steps cost two calls."""

    def __init__(self, key: str) -> None:
        self._key, self._count = key, 0
        self._heard: dict[int, str] = {}
        self._said: str | None = None

    def __call__(self, message: str) -> list[str]:
        import jax
        import orbax.checkpoint as ocp

        client, seconds = ocp.multihost.get_jax_distributed_client(), limits.MAX_HOST_WAIT_SECONDS
        folder, index = f"{self._key}/{self._count}/", jax.process_index()
        self._count, message = self._count + 1, message.encode(errors="replace").decode()
        try:
            if is_new := message != self._heard.get(index):
                client.key_value_set(f"{folder}{index}", message)
            client.wait_at_barrier(self._key, 1000 * seconds)
            for key, text in client.key_value_dir_get(folder):
                self._heard[int(key.rpartition("/")[2])] = text
            if self._said:  # every host has read the last meeting, or it would not be at this one
                client.key_value_delete(self._said)
        except jax.errors.JaxRuntimeError as error:
            own_failure = f" This host failed: {message[1:]}" * message.startswith("!")
            raise GrainmixError(
                f"some host has stopped, or did not come within {seconds:,} s "
                f"({printable(error)}). Every host must take its batches, save and restore at the "
                f"same points of the job.{own_failure}"
            ) from error
        self._said = f"{folder}{index}" if is_new else None
        return [text for _, text in sorted(self._heard.items())]
