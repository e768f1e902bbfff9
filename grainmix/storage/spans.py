"""Ranges of arrays: sorting them into blocks, and copying them out."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grainmix.compiled import kernel

Int64s = NDArray[np.int64]
Spans = tuple[NDArray[Any], Int64s, Int64s]
"""An array, and the starts and stops of ranges in it."""


def split(firsts: Int64s, indices: Int64s) -> dict[int, slice]:
    """For each block that some of the ascending `indices` fall in, which of them do."""
    numbers = firsts.searchsorted(indices, "right") - 1
    cuts = [0, *(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1).tolist(), len(indices)]
    return {int(numbers[a]): slice(a, b) for a, b in itertools.pairwise(cuts) if a < b}


def gather(data: NDArray[Any], starts: Int64s, stops: Int64s) -> Spans:
    """A copy of the ranges of `data`, end to end."""
    return joined([(data, starts, stops)], data.dtype)


def joined(parts: Iterable[Spans], dtype: Any) -> Spans:
    """A copy of the ranges of several arrays, end to end. Each array is let go before the next."""
    copies, lengths = [np.zeros(0, np.uint8)], [np.zeros(1, np.int64)]
    for data, starts, stops in parts:
        copies.append(_copy(data.view(np.uint8), starts, stops, data.itemsize))
        lengths.append(stops - starts)
    edges = np.concatenate(lengths).cumsum()
    whole = copies[1] if len(copies) == 2 else np.concatenate(copies)
    return whole.view(dtype), edges[:-1], edges[1:]


@kernel
def _copy(data: NDArray[np.uint8], starts: Int64s, stops: Int64s, width: int) -> NDArray[np.uint8]:
    out, at = np.empty((stops - starts).sum() * width, np.uint8), 0
    for k in range(len(starts)):
        if not 0 <= starts[k] <= stops[k] <= len(data) // width:
            raise IndexError("a range lies outside its array")
        source = data[starts[k] * width : stops[k] * width]
        target = out[at : at + len(source)]
        for i in range(len(source)):  # slice assignment is several times slower in Numba
            target[i] = source[i]
        at += len(source)
    return out
