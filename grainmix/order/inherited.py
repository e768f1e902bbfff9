"""The order of the passes that a run took over from MaxText, which is Grain's `index_shuffle`.

That is four rounds of the Simon cipher, applied again until the result is a record's index. Grain
has no inverse, so the rounds are undone here.
"""

import math
from typing import Any

import numpy as np

from grainmix.compiled import kernel
from grainmix.order.eras import Int64s

_ROUNDS = 4
_WORD = 1 << 32


def inherited_indices(places: Int64s, seeds: Int64s, size: int) -> list[int]:
    """The record at each place of a pass that has the seed beside the place."""
    from grain.experimental import index_shuffle  # imports JAX, so only when needed

    pairs = zip(places.tolist(), seeds.tolist(), strict=True)
    return [index_shuffle(place, size - 1, seed % _WORD, _ROUNDS) for place, seed in pairs]


def inherited_places(indices: Int64s, seed: int, size: int) -> Int64s:
    """The inverse of `inherited_indices`, for one pass."""
    places = np.array(indices, np.int64)
    if size > 1:
        half = max(8, -(-math.ceil(math.log2(size - 1)) // 2))
        _decipher(places, np.array(_round_keys(seed % _WORD)), half, size)
    return places


def _round_keys(seed: int) -> list[int]:
    """The four words that C++'s `std::seed_seq` makes of one seed."""
    words = [0x8B8B8B8B] * _ROUNDS
    for k, added in enumerate([1, 1 + seed, 2, 3]):
        mixed = words[k] ^ words[k - 3] ^ words[k - 1]
        mixed = 1664525 * (mixed ^ mixed >> 27)
        words[k] = (mixed + added) % _WORD
        words[k - 3] = (words[k - 3] + mixed) % _WORD
        words[k - 2] = (words[k - 2] + words[k]) % _WORD
    for k in range(_ROUNDS):
        mixed = (words[k] + words[k - 3] + words[k - 1]) % _WORD
        mixed = 1566083941 * (mixed ^ mixed >> 27) % _WORD
        words[k] = (mixed - k) % _WORD
        words[k - 3] ^= mixed
        words[k - 2] ^= words[k]
    return words


@kernel
def _decipher(cells: Int64s, keys: Any, half: int, size: int) -> None:
    mask = (1 << half) - 1
    for k, cell in enumerate(cells):
        while True:
            changed, other = cell & mask, cell >> half & mask
            for key in keys[::-1]:
                twice = other << half | other  # so that a shift is a rotation
                noise = (twice >> half - 1) & (twice >> half - 8) ^ (twice >> half - 2)
                changed, other = other, (changed ^ noise ^ key) & mask
            cell = other << half | changed
            if cell < size:
                break
        cells[k] = cell
