"""Which records a source holds out. This is part of the checkpoint format: never change it.

They are the first records of one fixed shuffle, so a smaller holdout is a part of a larger one.
Adopted files take no part in that shuffle.
"""

import functools
from dataclasses import replace

import numpy as np

from grainmix.order.eras import Int64s
from grainmix.order.positions import Order
from grainmix.order.shuffle import derive_seed
from grainmix.state.fingerprint import Fingerprint

SEED = derive_seed("holdout")


def before_adoption(fingerprint: Fingerprint) -> Fingerprint:
    """The fingerprint, cut to the records that the source began with."""
    first_files = fingerprint.counts[: len(fingerprint.counts) - fingerprint.adopted]
    return replace(fingerprint, stop=min(fingerprint.stop, sum(first_files)))


def holdout_of(fingerprint: Fingerprint, count: int) -> Int64s:
    """The indices of the `count` records that a source holds out, in ascending order."""
    if not count:
        return np.zeros(0, np.int64)
    return _first_of_shuffle(range(fingerprint.start, before_adoption(fingerprint).stop), count)


@functools.lru_cache(4096)
def _first_of_shuffle(records: range, count: int) -> Int64s:
    return np.sort(Order(records, SEED).indices(np.arange(count)))
