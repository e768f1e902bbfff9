"""Block order: a shuffle that reads runs of neighbouring records, and each run on one lane only.

A pass permutes the source's blocks, and cuts that sequence into one contiguous stream for each
lane. A lane shuffles the records within one window of its stream at a time.
"""

import base64
import zlib

import numpy as np

from grainmix.state.eras import Int64s
from grainmix.state.shuffle import derive_seed, keys_of, permute

WINDOW_BYTES = 1 << 30
"""Stored bytes in the windows of one lane, over all sources. Each window has at least a block."""

_BLOCKS_OF_MIX = 32
"""The blocks in a window of `mix()`, which has no batch size to go by."""


def encode_blocks(firsts: Int64s) -> str:
    """The first record of each block, as text. The state keeps these, since a file may be lost."""
    return base64.b64encode(
        zlib.compress(np.diff(firsts, prepend=0).astype("<i8").tobytes())
    ).decode()


def decode_blocks(text: str) -> Int64s:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), "<i8").cumsum()


def window_size(blocks: int, records: int, size: int, rows: int | None, part: float) -> int:
    """The records in a lane's window: one block for each of the lane's rows, if those fit.

    Args:
        size: The source's stored bytes.
        part: How much of `WINDOW_BYTES` the source may take.
    """
    fitting = int(part * WINDOW_BYTES * blocks) // max(size, 1)
    return max(1, min(rows or _BLOCKS_OF_MIX, fitting, blocks)) * -(-records // blocks)


class BlockOrder:
    """One pass over `records`, in blocks that begin at `firsts`."""

    def __init__(self, records: range, firsts: Int64s, seed: int, lanes: int, window: int) -> None:
        inside = firsts[
            firsts.searchsorted(records.start, "right") : firsts.searchsorted(records.stop)
        ]
        edges = np.concatenate([[records.start], inside, [records.stop]])
        count = len(edges) - 1
        chosen = permute(np.arange(count), keys_of(seed, np.zeros(count, np.int64)), count)
        self._ends = np.diff(edges)[chosen].cumsum()  # of the blocks, once laid end to end
        self._shifts = edges[chosen + 1] - self._ends
        self._size, self._lanes = len(records), lanes
        self._window = max(window, len(records) // count)
        self._seed = derive_seed(seed, "windows")

    def indices(self, places: Int64s) -> Int64s:
        """Place `p` is in stream `p % lanes`."""
        turns, streams = np.divmod(places, self._lanes)
        length, longer = divmod(self._size, self._lanes)
        starts, lengths = (
            streams * length + np.minimum(streams, longer),
            length + (streams < longer),
        )
        inside = turns % self._window
        passed = turns - inside
        sizes = np.minimum(self._window, lengths - passed)
        slots = starts + passed + permute(inside, keys_of(self._seed, starts + passed), sizes)
        indices: Int64s = slots + self._shifts[self._ends.searchsorted(slots, "right")]
        return indices
