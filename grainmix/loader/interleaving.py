"""A finite interleaving of sources with exact counts, computed from the index alone."""

import itertools
import math
from collections.abc import Mapping
from fractions import Fraction

from grainmix.order.shuffle import scramble

_MASK = (1 << 64) - 1


def apportion(shares: Mapping[str, Fraction], size: int) -> dict[str, int]:
    """Whole counts that sum to `size`, by largest remainder. Ties go by name.

    >>> apportion({"a": Fraction(1, 2), "b": Fraction(3, 10), "c": Fraction(1, 5)}, 7)
    {'a': 4, 'b': 2, 'c': 1}
    """
    counts = {name: math.floor(share * size) for name, share in shares.items()}
    ranked = sorted(shares, key=lambda name: (counts[name] - shares[name] * size, name))
    for name in ranked[: size - sum(counts.values())]:
        counts[name] += 1
    return counts


class Interleaving:
    """Places each source's draws evenly and in order, at random within that.

    The sources are halved again and again. At each level the places are cut into as many equal
    strata as the smaller half has draws, and a hash picks its one place in each. A fixed pattern
    would not do: under `[host::hosts]`, some hosts would never see some sources.
    """

    def __init__(self, counts: Mapping[str, int]) -> None:
        self._names = [name for name, count in counts.items() if count]
        self._sums = [0, *itertools.accumulate(counts[name] for name in self._names)]

    def draw(self, place: int, key: int) -> tuple[str, int]:
        """The source at `place`, and how many of its draws come before."""
        low, high, sums = 0, len(self._names), self._sums
        while high - low > 1:
            middle = (low + high) // 2
            total, left = sums[high] - sums[low], sums[middle] - sums[low]
            few = min(left, total - left)
            stratum = ((place + 1) * few - 1) // total
            start, stop = stratum * total // few, (stratum + 1) * total // few
            noise = scramble((scramble((key + middle) & _MASK) + stratum) & _MASK)
            chosen = start + noise % (stop - start)
            goes_left = (place == chosen) == (few == left)
            place = stratum if place == chosen else place - stratum - (place > chosen)
            low, high = (low, middle) if goes_left else (middle, high)
        return self._names[low], place
