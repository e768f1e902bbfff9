"""Mixing laws: one task's loss as a function of the shares.

A law is `floor + exp(c - Σ α benefit(share) + Σ β harm(epochs))`, with a term for each source and
no negative α or β. Two laws are fitted for each task. In the linear law, as in Olmix, the benefit
is the share itself. In the saturating law, as in MARINER, each further token of a source helps
less. The saturating law fits small models better and the linear law carries over better to large
models, so a prediction blends the two.

In both laws a repeated token counts for less than a new one, and for less with each epoch
(Muennighoff et al., arXiv:2305.16264, who found repeats to be worth at most 15 epochs).
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, optimize

Array = NDArray[np.float64]


class Scales(NamedTuple):
    """What is known of each source's size."""

    relative: Array
    """The size, as a multiple of the mean size."""
    epochs: Array
    """The epochs that a share of 1 would make. All are 0 if the budget is unknown."""
    repeats: NDArray[np.bool_]
    """Whether some run repeats the source, so that the harm of that can be fitted."""


class Curve(NamedTuple):
    """The numbers of a law that are found by search. Regression gives the others."""

    gap: float = 2
    """How far the floor lies below the lowest loss, in standard deviations of the losses."""
    ridge: float = 0.01
    onset: float = math.inf
    """The epochs at which the harm of repeats sets in."""
    patience: float = math.inf
    """The most that all repeats of a source are worth, in epochs of new data."""
    rate: float = 0
    """How soon the benefit saturates. 0 makes the law linear."""
    power: float = 1
    by_size: float = 0
    """At 1, the benefit saturates with a source's epochs. At 0, it saturates with the share."""

    def terms(self, shares: Array, scales: Scales) -> Array:
        """A row for each mixture: the benefits, negated, and then the harms."""
        benefit, epochs = shares, shares * scales.epochs
        if self.patience < math.inf:
            again = np.maximum(epochs - 1, 0)
            benefit = shares * (1 - self.patience * np.expm1(-again / self.patience)) / (1 + again)
        if self.rate:
            amount = self.rate * benefit * shares.shape[1] / scales.relative**self.by_size
            benefit = -np.expm1(-(amount**self.power))
        if self.onset == math.inf:
            return -benefit
        return np.hstack([-benefit, np.log1p((1 + epochs[:, scales.repeats]) / self.onset) ** 2])


class Law(NamedTuple):
    """A fitted law."""

    curve: Curve
    floor: float
    intercept: float
    slopes: Array
    error: float
    """The mean squared error of a run's loss, had the run been left out of the regression."""

    def predict(self, shares: Array, scales: Scales) -> Array:
        exponent = self.intercept + self.curve.terms(shares, scales) @ self.slopes
        return np.asarray(self.floor + np.exp(np.minimum(exponent, 50)))


_COMMON = {"gap": (0.1, 0.25, 0.5, 1, 2, 4, 16), "ridge": (1e-6, 1e-4, 1e-3, 0.01, 0.1, 1)}
_SATURATING = {"rate": (0.001, 0.01, 0.03, 0.1, 0.3, 1, 3), "power": (0.2, 0.3, 0.4, 0.5, 0.7, 1)}
_REPEATING = {"onset": (math.inf, 256, 64, 16, 4, 1), "patience": (math.inf, 15, 4, 1)}
_SWEEPS = 3

BLEND = np.array([1 / 3, 2 / 3])
"""The weights of the linear and the saturating law. Cross-validation on RegMix's training runs
puts these level with the saturating law alone, and equal weights below it."""


def fit_laws(shares: Array, losses: Array, scales: Scales) -> tuple[Law, Law]:
    """The linear and the saturating law of one task, from a row of `shares` for each loss."""
    common = _COMMON | (_REPEATING if scales.repeats.any() else {})
    sized = {"by_size": (0, 0.5, 1)} if np.ptp(scales.relative) else {}
    linear = Curve(patience=15)
    saturating = linear._replace(rate=0.1, power=0.5)
    return (
        _search(linear, common, shares, losses, scales),
        _search(saturating, _SATURATING | sized | common, shares, losses, scales),
    )


def _search(
    start: Curve, grid: Mapping[str, Sequence[float]], shares: Array, losses: Array, scales: Scales
) -> Law:
    """The law with the least error, found by varying one number of the curve at a time."""
    fitted = functools.cache(lambda curve: _regress(curve, shares, losses, scales))
    best = fitted(start)
    for _ in range(_SWEEPS):
        for key, values in grid.items():
            tried = (fitted(best.curve._replace(**{key: value})) for value in values)
            best = min(best, *tried, key=lambda law: law.error)
    return best


def _regress(curve: Curve, shares: Array, losses: Array, scales: Scales) -> Law:
    """Non-negative ridge regression of ln(loss - floor) on the curve's terms."""
    floor = losses.min() - curve.gap * (losses.std() or 1)
    terms, heights = curve.terms(shares, scales), losses - floor
    weights = heights / heights.sum()  # the logarithm would magnify the noise of low losses
    centre, level = weights @ terms, weights @ np.log(heights)
    x, y = terms - centre, np.log(heights) - level
    gram = (weighted := x.T * weights) @ x
    typical = gram.diagonal()[: shares.shape[1]].mean()
    gram[np.diag_indices_from(gram)] += curve.ridge * typical + 1e-12 * (1 + gram.diagonal())
    root = np.linalg.cholesky(gram)
    goal = linalg.solve_triangular(root, weighted @ y, lower=True, check_finite=False)
    slopes = optimize.nnls(root.T, goal, maxiter=50 * len(goal))[0]

    used = slopes > 0
    spread = (x[:, used] @ np.linalg.inv(gram[np.ix_(used, used)]) * x[:, used]).sum(axis=1)
    left_out = (y - x @ slopes) / np.maximum(1 - weights * (1 + spread), 1e-3)
    error = np.square(heights * np.expm1(np.minimum(-left_out, 50))).mean()
    return Law(curve, floor, level - centre @ slopes, slopes, error)
