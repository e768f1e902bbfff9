"""Which records a source holds out. This is part of the checkpoint format: never change it.

They are the first records of one fixed shuffle, so a smaller holdout is a part of a larger one.
Adopted files take no part in that shuffle. A holdout that is drawn during a run passes over the
records that the run has come to, and the state keeps one bit for each record that was tried.
"""

import base64
import functools
import zlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from grainmix.order.eras import Int64s
from grainmix.order.positions import Order
from grainmix.order.shuffle import derive_seed
from grainmix.state.fingerprint import Fingerprint

SEED = derive_seed("holdout")

_TRIES = 1000
"""A draw gives up after this many tries for each record that it needs, and a million more."""


def before_adoption(fingerprint: Fingerprint) -> Fingerprint:
    """The fingerprint, cut to the records that the source began with."""
    first_files = fingerprint.counts[: len(fingerprint.counts) - fingerprint.adopted]
    return replace(fingerprint, stop=min(fingerprint.stop, sum(first_files)))


def holdout_of(fingerprint: Fingerprint, count: int, drawn: str = "") -> Int64s:
    """The indices of the `count` records that a source holds out, in ascending order.

    Args:
        drawn: The result of `draw`, for a holdout that was added or enlarged during the run.
    """
    if not count:
        return np.zeros(0, np.int64)
    return _held(order_of(fingerprint).records, count, drawn)


def order_of(fingerprint: Fingerprint) -> Order:
    """The fixed shuffle."""
    return Order(range(fingerprint.start, before_adoption(fingerprint).stop), SEED)


def ranks_of(count: int, drawn: str) -> Int64s:
    """The places of the held-out records in the fixed shuffle."""
    if not drawn:
        return np.arange(count)
    bits = np.frombuffer(zlib.decompress(base64.b64decode(drawn)), np.uint8)
    return np.flatnonzero(np.unpackbits(bits))[:count]


def draw(
    fingerprint: Fingerprint,
    kept: Int64s,
    count: int,
    is_free: Callable[[Int64s], NDArray[np.bool_]],
) -> tuple[str, int]:
    """Adds free records to those at the ranks `kept`, up to `count`. Gives the bits and a count."""
    order, ranks, done = order_of(fingerprint), kept, int(kept.max(initial=-1)) + 1
    most = min(len(order.records), done + _TRIES * (count + _TRIES))
    while len(ranks) < count and done < most:
        tried = np.arange(done, done := min(most, done + 4 * count + 4096))
        ranks = np.append(ranks, tried[is_free(order.indices(tried))])[:count]
    bits = np.zeros(done, bool)
    bits[ranks] = True
    packed = np.packbits(bits).tobytes().rstrip(b"\0")
    return base64.b64encode(zlib.compress(packed)).decode(), len(ranks)


@functools.lru_cache(4096)
def _held(records: range, count: int, drawn: str) -> Int64s:
    return np.sort(Order(records, SEED).indices(ranks_of(count, drawn)))


def has_same_draw(one: Fingerprint, other: Fingerprint) -> bool:
    """Whether a rank in the fixed shuffle is the same record in both."""
    marks = [before_adoption(mark) for mark in (one, other)]
    return (
        len({(m.start, m.stop, m.ends, m.counts[: len(m.counts) - m.adopted]) for m in marks}) == 1
    )
