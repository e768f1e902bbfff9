"""Block order: a shuffle that reads runs of neighbouring records, and each run on one lane only.

A pass permutes the source's blocks, and cuts that sequence into one contiguous stream for each
lane. A lane shuffles the records within one window of its stream at a time.
"""

import base64
import zlib
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from grainmix.order.eras import Era, Int64s
from grainmix.order.shuffle import derive_seed, keys_of, permute, unpermute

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
    """One pass in blocks that begin at `firsts`. Each era's new records are shuffled apart.

    Args:
        seed: The source's seed.
        number: The pass's number.
        eras: The eras of the pass.
    """

    def __init__(self, firsts: Int64s, seed: int, number: int, eras: Sequence[Era]) -> None:
        ends, shifts, rows, seeds = [], [], [], []
        for start, era in zip([0, *(era.size for era in eras)], eras, strict=False):
            own_seed, size = derive_seed(seed, "blocks", number, start), era.size - start
            inside = firsts[firsts.searchsorted(start, "right") : firsts.searchsorted(era.size)]
            edges = np.concatenate([[start], inside, [era.size]])
            count = len(edges) - 1
            chosen = permute(np.arange(count), keys_of(own_seed, np.zeros(count, np.int64)), count)
            ends.append(start + np.diff(edges)[chosen].cumsum())  # once they are laid end to end
            shifts.append(edges[chosen + 1] - ends[-1])
            window = max(eras[0].window * size // era.size, size // count)
            rows.append((start, era.lanes, *divmod(size, era.lanes), window))
            seeds.append(derive_seed(own_seed, "windows"))
        self._ends, self._shifts = np.concatenate(ends), np.concatenate(shifts)
        self._eras, self._seeds = np.array(rows).T, np.array(seeds, np.uint64)

    def indices(self, places: Int64s, owners: Int64s) -> Int64s:
        """Place `p` among the records of its era, given in `owners`, is in stream `p % lanes`."""
        offsets, lanes, length, longer, window = self._eras[:, owners]
        turns, streams = np.divmod(places, lanes)
        inside = turns % window
        passed = turns - inside
        sizes = np.minimum(window, length + (streams < longer) - passed)
        starts = streams * length + np.minimum(streams, longer) + passed
        slots = offsets + starts + permute(inside, keys_of(self._seeds[owners], starts), sizes)
        indices: Int64s = slots + self._shifts[self._ends.searchsorted(slots, "right")]
        return indices

    def places(self, indices: Int64s, owners: Int64s) -> Int64s:
        """The inverse of `indices`."""
        offsets, lanes, length, longer, window = self._eras[:, owners]
        stops, shifts = self._as_stored
        ranks = indices - shifts[stops.searchsorted(indices, "right")] - offsets
        in_longer = ranks < longer * (length + 1)
        streams, turns = np.divmod(np.where(in_longer, ranks, ranks - longer), length + in_longer)
        inside = turns % window
        passed = turns - inside
        sizes = np.minimum(window, length + in_longer - passed)
        turns = passed + unpermute(inside, keys_of(self._seeds[owners], ranks - inside), sizes)
        places: Int64s = turns * lanes + streams
        return places

    @cached_property
    def _as_stored(self) -> tuple[Int64s, Int64s]:
        """Where each block ends in the files, in ascending order, and the block's shift."""
        stops = self._ends + self._shifts
        by_stop = stops.argsort(kind="stable")
        return stops[by_stop], self._shifts[by_stop]
