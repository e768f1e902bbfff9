"""Seeds, hashes and permutations. These are part of the checkpoint format: never change them.

A permutation is a Feistel network over a grid of about √n by √n cells. In the rare case that the
network lands on a cell past `n`, it is applied again.
"""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grainmix.compiled import kernel
from grainmix.order.eras import Int64s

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


def keys_of(seed: int | NDArray[np.uint64], numbers: Int64s) -> NDArray[np.uint64]:
    """One key for each of `numbers`, such as those of passes."""
    keys: NDArray[np.uint64] = scramble(numbers.astype(np.uint64) * _GOLDEN + (seed & _MASK))
    return keys


def permute(places: Int64s, keys: NDArray[np.uint64], sizes: Int64s | int) -> Int64s:
    """Where each place goes in the permutation of `range(size)` that its key chooses."""
    permuted = np.array(places, np.int64)
    _feistel(permuted, keys, np.full(len(places), sizes, np.uint64))
    return permuted


def unpermute(places: Int64s, keys: NDArray[np.uint64], sizes: Int64s | int) -> Int64s:
    """The inverse of `permute`."""
    restored = np.array(places, np.int64)
    _feistel_back(restored, keys, np.full(len(places), sizes, np.uint64))
    return restored


@kernel
def _feistel(places: Int64s, keys: Any, sizes: Any) -> None:
    u64 = np.uint64
    for k, key in enumerate(keys):
        size = sizes[k]
        height: Any = u64(np.sqrt(size - u64(1))) + u64(1)  # exact, as sizes are below 2**52
        width: Any = (size + height - u64(1)) // height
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
        places[k] = cell


@kernel
def _feistel_back(places: Int64s, keys: Any, sizes: Any) -> None:
    u64 = np.uint64
    for k, key in enumerate(keys):
        size = sizes[k]
        height: Any = u64(np.sqrt(size - u64(1))) + u64(1)
        width: Any = (size + height - u64(1)) // height
        cell: Any = u64(places[k])
        while True:
            row, column = cell // width, cell % width
            for round_key in _ROUND_KEYS[::-1]:
                height, width = width, height
                noise = (row ^ key ^ round_key) * u64(0xBF58476D1CE4E5B9)
                noise = ((noise ^ (noise >> u64(29))) * u64(0x94D049BB133111EB)) >> u64(24)
                row, column = (column + height - noise % height) % height, row
            cell = row * width + column
            if cell < size:
                break
        places[k] = cell
