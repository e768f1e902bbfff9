"""The two ways in which JAX processes exchange messages.

An all-gather is quick enough for every step, but it runs on the devices. So it must not be called
while another thread runs collectives, as Orbax's threads do, and the first one gives up on a late
host after 30 seconds. A meeting goes through JAX's coordinator, and has neither drawback.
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

_MEETINGS: dict[str, "itertools.count[int]"] = defaultdict(itertools.count)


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

    _wait_for_all_once()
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


def next_meeting(topic: str) -> Agree:
    """An `Agree` for one use on any thread. Each host's n-th meeting on a topic is the same."""
    return functools.partial(_meet, f"grainmix/{topic!a}/{next(_MEETINGS[topic])}")


def _meet(key: str, message: str) -> list[str]:
    import jax
    import orbax.checkpoint as ocp

    client, own = ocp.multihost.get_jax_distributed_client(), f"{key}/{jax.process_index():06}"
    seconds = limits.MAX_HOST_WAIT_SECONDS
    try:
        client.key_value_set(own, message.encode(errors="replace").decode())
        client.wait_at_barrier(f"{key}/said", 1000 * seconds)
        heard = sorted(client.key_value_dir_get(f"{key}/"))
        client.wait_at_barrier(f"{key}/heard", 1000 * seconds)
        client.key_value_delete(own)
    except jax.errors.JaxRuntimeError as error:
        own_failure = f" This host failed: {message[1:]}" * message.startswith("!")
        raise GrainmixError(
            f"some host has stopped, or did not come within {seconds:,} s ({printable(error)}). "
            f"Every host must start, save and restore at the same point of the job.{own_failure}"
        ) from error
    return [text for _, text in heard]


@functools.cache
def _wait_for_all_once() -> None:
    if has_coordinator():
        next_meeting("first all-gather")("=")
