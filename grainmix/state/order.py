"""Which record stands at a position. This is part of the checkpoint format: never change it.

A source is an endless run of positions. Position `p` of a source of `n` records is place `p % n`
of pass `p // n`, and each pass has its own permutation: a Feistel network over a grid of about
√n by √n cells, applied again in the rare case that it lands on a cell past `n`.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grainmix.compiled import kernel

Int64s = NDArray[np.int64]

_MASK = (1 << 64) - 1
_GOLDEN = 0x9E3779B97F4A7C15
_ROUND_KEYS = np.array([_GOLDEN * n & _MASK for n in range(1, 7)], np.uint64)


def derive_seed(*parts: object) -> int:
    """A seed from a run's seed and names. It has 53 bits, so that any JSON reader keeps it."""
    text = "\0".join(map(str, parts)).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.sha256(text).digest()[:8], "little") >> 11


def scramble(x: Any) -> Any:
    """Hashes an int, or each element of a uint64 array, to 64 bits."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9 & _MASK
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB & _MASK
    return x ^ (x >> 31)


@dataclass(frozen=True, slots=True)
class Order:
    """The order in which one source gives its records."""

    records: range
    seed: int | None
    """None keeps the stored order."""
    inherited: tuple[int, int] | None = None
    """For a run begun in MaxText: its seed, and how many passes keep its order."""

    def indices(self, positions: Sequence[int] | Int64s) -> Int64s:
        """The index of the record at each of `positions`."""
        size = len(self.records)
        passes, places = np.divmod(np.asarray(positions, np.int64), size)
        indices = places
        if self.seed is not None:
            keys = scramble(passes.astype(np.uint64) * _GOLDEN + self.seed % 2**64)
            indices = permute(places, keys, size)
        if self.inherited:
            from grain.experimental import index_shuffle  # imports JAX, so only when needed

            for k in np.flatnonzero(passes < self.inherited[1]):
                seed = (self.inherited[0] + int(passes[k])) % 2**32
                indices[k] = index_shuffle(int(places[k]), max_index=size - 1, seed=seed, rounds=4)
        return indices + self.records.start


def permute(places: Int64s, keys: NDArray[np.uint64], size: int) -> Int64s:
    """Where each of `places` goes in the permutation of `range(size)` that its key chooses."""
    height = math.isqrt(size - 1) + 1
    return _feistel(places, keys, *np.array([size, height, -(-size // height)], np.uint64))


@kernel
def _feistel(places: Int64s, keys: Any, size: Any, height: Any, width: Any) -> Int64s:
    u64, permuted = np.uint64, np.empty_like(places)
    for k, key in enumerate(keys):
        cell: Any = u64(places[k])
        while True:
            row, column = cell // width, cell % width
            for round_key in _ROUND_KEYS:  # an even number, so height and width end as they began
                noise = (column ^ key ^ round_key) * u64(0xBF58476D1CE4E5B9)
                noise = ((noise ^ (noise >> u64(29))) * u64(0x94D049BB133111EB)) >> u64(24)
                row, column = column, (row + noise) % height
                height, width = width, height
            cell = row * width + column
            if cell < size:
                break
        permuted[k] = cell
    return permuted
