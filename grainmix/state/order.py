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

_MASK = (1 << 64) - 1
_GOLDEN = 0x9E3779B97F4A7C15
_ROUND_KEYS = tuple(_GOLDEN * n & _MASK for n in range(1, 7))
_VECTORISE_FROM = 12  # fewer positions are quicker as Python ints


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

    def indices(self, positions: Sequence[int]) -> list[int]:
        """The index of the record at each of `positions`."""
        size = len(self.records)
        if len(positions) < _VECTORISE_FROM or self._inherits(min(positions)):
            return [self.index(position) for position in positions]
        passes, places = np.divmod(np.array(positions, np.uint64), size)
        if self.seed is not None:
            keys = self._key(passes)
            places = _encrypt(places, keys, size)
            for stray in np.flatnonzero(places >= size).tolist():
                places[stray] = _permute(int(places[stray]), int(keys[stray]), size)
        return (places + self.records.start).tolist()  # type: ignore[no-any-return]

    def index(self, position: int) -> int:
        """The index of the record at `position`."""
        size = len(self.records)
        passes, place = divmod(position, size)
        if self.inherited and self._inherits(position):
            from grain.experimental import index_shuffle  # imports JAX, so only when needed

            seed = (self.inherited[0] + passes) % 2**32
            place = index_shuffle(place, max_index=size - 1, seed=seed, rounds=4)
        elif self.seed is not None:
            place = _permute(place, self._key(passes), size)
        return self.records[place]

    def _inherits(self, position: int) -> bool:
        return self.inherited is not None and position < self.inherited[1] * len(self.records)

    def _key(self, passes: Any) -> Any:
        return scramble((passes * _GOLDEN + self.seed) & _MASK)


def _permute(place: int, key: int, size: int) -> int:
    while (place := _encrypt(place, key, size)) >= size:
        pass
    return place


def _encrypt(cell: Any, key: Any, size: int) -> Any:
    """A permutation of the grid's cells, for an int or a uint64 array alike."""
    height = math.isqrt(size - 1) + 1
    width = -(-size // height)
    row, column = divmod(cell, width)
    for round_key in _ROUND_KEYS:
        noise = (column ^ key ^ round_key) * 0xBF58476D1CE4E5B9 & _MASK
        noise = ((noise ^ (noise >> 29)) * 0x94D049BB133111EB & _MASK) >> 24
        row, column = column, (row + noise) % height
        height, width = width, height
    return row * width + column
