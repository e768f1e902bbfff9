"""A second, plain version of the arithmetic that gives seeds and the order of records."""

import hashlib
import math

MASK, GOLDEN = 2**64 - 1, 0x9E3779B97F4A7C15
FIRST, SECOND = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def derive_seed(*parts):
    digest = hashlib.sha256("\0".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 11


def index_at(position, size, seed):
    """The record at a position of a source. Each pass is a Feistel permutation with its own key."""
    passes, cell = divmod(position, size)
    if seed is None:
        return cell
    key = (passes * GOLDEN + seed) & MASK
    key = (key ^ key >> 30) * FIRST & MASK
    key = (key ^ key >> 27) * SECOND & MASK
    key ^= key >> 31
    height = math.isqrt(size - 1) + 1
    width = math.ceil(size / height)
    while True:
        row, column = divmod(cell, width)
        for number, side in enumerate([height, width] * 3, 1):
            noise = (column ^ key ^ GOLDEN * number & MASK) * FIRST & MASK
            noise = ((noise ^ noise >> 29) * SECOND & MASK) >> 24
            row, column = column, (row + noise) % side
        if (cell := row * width + column) < size:
            return cell
