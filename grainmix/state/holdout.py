"""Which records a source holds out. This is part of the checkpoint format: never change it.

They are the first records of one fixed shuffle, so a smaller holdout is a part of a larger one.
Adopted files take no part in that shuffle.
"""

import functools
from dataclasses import replace

import numpy as np

from grainmix.state.eras import Int64s
from grainmix.state.fingerprint import Fingerprint
from grainmix.state.order import Order
from grainmix.state.shuffle import derive_seed

SEED = derive_seed("holdout")


def before_adoption(fingerprint: Fingerprint) -> Fingerprint:
    """The fingerprint, cut to the records that the source began with."""
    first_files = fingerprint.counts[: len(fingerprint.counts) - fingerprint.adopted]
    return replace(fingerprint, stop=min(fingerprint.stop, sum(first_files)))


@functools.lru_cache(4096)
def held_out(records: range, count: int) -> Int64s:
    """The `count` of these `records` that are held out, in ascending order."""
    return np.sort(Order(records, SEED).indices(np.arange(count)))
