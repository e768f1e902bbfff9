"""Shares, which sum to 1: points that spread over them, limits on them, and a search among them."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from scipy import optimize, stats

from grainmix.tools.swarm.laws import Array

_NUDGE = 1e-6
_ABSENT = 0.02
"""A drawn share below this part of its mean becomes 0, so that some runs lack a source."""


def capped(weights: Array, most: Array) -> Array:
    """Shares in proportion to `weights`, in which others fill in for those that reach `most`.

    Sources without weight fill in last. `most` must sum to 1 or more.

    >>> capped(np.array([6, 3, 1]), np.array([0.2, 1, 1])).round(3)
    array([0.2, 0.6, 0.2])
    """
    shares, free = np.zeros(len(weights)), np.ones(len(weights), bool)
    while free.any() and (left := 1 - shares[~free].sum()) > 1e-12:
        claims = weights[free] if weights[free].any() else np.ones(free.sum())
        shares[free] = left * claims / claims.sum()
        if not (over := free & (shares > most)).any():
            break
        shares[over], free = most[over], free & ~over
    return shares


def spread(centre: Array, concentration: float, seed: int) -> Iterator[Array]:
    """An endless Sobol sequence of Dirichlet points whose mean is `centre`.

    About an even centre, a `concentration` of 1 is uniform, and a lower one favours the edges.
    """
    sobol = stats.qmc.Sobol(len(centre), rng=seed)
    shapes = np.maximum(concentration * len(centre) * centre, 0.05)
    for point in itertools.chain.from_iterable(sobol.random(64) for _ in itertools.count()):
        drawn = stats.gamma.ppf(point, shapes) + 1e-300
        drawn[drawn / drawn.sum() < _ABSENT * centre] = 0
        yield drawn / drawn.sum()


def lowest(
    cost: Callable[[Array], Array], least: Array, most: Array, starts: Sequence[Array]
) -> Array:
    """The shares between `least` and `most` with the lowest cost, searched from each of `starts`.

    Args:
        cost: Gives a number for each row of shares. Its differences should be about 1.
    """
    room = 1 - least.sum()
    if room < 1e-9:
        return least

    def within(shares: Array) -> Array:
        return least + float(room) * capped(np.maximum(shares - least, 0), (most - least) / room)

    # The search is over square roots, since a loss is infinitely steep in a share of 0.
    def with_gradient(roots: Array) -> tuple[float, Array]:
        costs = cost(np.vstack([roots, roots + _NUDGE * np.eye(len(roots))]) ** 2)
        return costs[0], (costs[1:] - costs[0]) / _NUDGE

    found = [within(start) for start in starts]
    for start in list(found):
        roots = optimize.minimize(
            with_gradient,
            np.sqrt(start),
            jac=True,
            method="SLSQP",
            bounds=optimize.Bounds(np.sqrt(least), np.sqrt(most)),
            constraints={"type": "eq", "fun": lambda r: r @ r - 1, "jac": lambda r: 2 * r},
            options={"maxiter": 300, "ftol": 1e-9},
        ).x
        found.append(within(np.where(roots < 1e-4, 0, roots**2)))
    return found[int(np.nanargmin(cost(np.array(found))))]
