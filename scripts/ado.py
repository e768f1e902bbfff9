"""Adaptive Data Optimization (Jiang et al., arXiv:2410.11820): shares from the training loss.

Each source's loss is fitted as `floor + scale * tokens ** -exponent`. Sources whose loss is falling
fastest get more. All state is JSON in the iterator's `extra`, so a resume continues it exactly.
"""

import dataclasses
import itertools
from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.special import huber

import grainmix

LEAST_SHARE = 0.01
MAX_POINTS = 512
"""A source's loss curve is thinned to this many points, so that checkpoints stay small."""

_LEAST_POINTS = 4
_HUBER_WIDTH = 1e-3


@dataclasses.dataclass(frozen=True)
class Ado:
    """The controller's settings, under the names that they have in a job config."""

    ado_ignore_steps: int = 50
    """The loss of these first steps follows the learning rate's warm-up, and is not fitted."""
    ado_warmup_steps: int = 150
    """The mixture's own weights apply until this step. Their shares then become the prior."""
    ado_update_period: int = 10
    ado_fit_period: int = 100

    def observe(self, batches: grainmix.MixtureIterator, losses: Any, targets: Any) -> None:
        """Takes the `source_losses` of the last batch. Every host must call this at every step."""
        if batches.step <= self.ado_ignore_steps:
            return
        state = batches.extra.setdefault("ado", {"sums": {}, "curves": {}, "laws": {}})
        for name, number in batches.source_ids.items():
            if count := int(targets[number]):
                total, seen = state["sums"].get(name, (0.0, 0))
                state["sums"][name] = [total + float(losses[number]) * count, seen + count]
        if batches.step % self.ado_update_period:
            return
        for name, (total, seen) in state["sums"].items():
            curve = [*state["curves"].get(name, ()), [batches.tokens, total / seen]]
            state["curves"][name] = _thinned(curve)
        state["sums"] = {}
        if batches.step < self.ado_warmup_steps:
            return
        if not state["laws"] or batches.step - state["fitted_at"] >= self.ado_fit_period:
            curves = state["curves"].items()
            state["laws"] = {name: fit(c) for name, c in curves if len(c) >= _LEAST_POINTS}
            state["fitted_at"] = batches.step
        if state["laws"]:
            batches.set_shares(_next_shares(state, batches))


def fit(curve: list[list[float]]) -> list[float]:
    """The floor, scale and exponent that best fit points of tokens and loss."""
    log_tokens, log_losses = np.log(np.maximum(curve, 1e-9)).T
    last = log_tokens[-1]  # measuring from here keeps the three numbers of like size

    def error(guess: Any) -> tuple[float, Any]:
        """The Huber loss of the fit to the logarithms, and its gradient."""
        log_floor, log_scale, exponent = guess
        fitted = np.logaddexp(log_floor, log_scale - exponent * (log_tokens - last))
        misses, of_floor = fitted - log_losses, np.exp(log_floor - fitted)
        slopes = np.stack([of_floor, 1 - of_floor, (of_floor - 1) * (log_tokens - last)])
        gradient = slopes @ np.clip(misses, -_HUBER_WIDTH, _HUBER_WIDTH)
        loss = huber(_HUBER_WIDTH, misses).sum()
        return loss / _HUBER_WIDTH, gradient / _HUBER_WIDTH

    level = log_losses[-1]
    starts = itertools.product((level - 2, level - 0.2), (level - 2, level - 0.2), (0.1, 0.5))
    bounds = [(level - 10, level + 1), (level - 10, level + 1), (0, 0.8)]
    # L-BFGS-B finds the same fits, but its BLAS threads make it ten times slower on a busy host.
    fits = (minimize(error, x, method="TNC", jac=True, bounds=bounds) for x in starts)
    log_floor, log_scale, exponent = min(fits, key=lambda result: result.fun).x.tolist()
    return [float(np.exp(log_floor)), float(np.exp(log_scale + exponent * last)), exponent]


def _next_shares(state: dict[str, Any], batches: grainmix.MixtureIterator) -> dict[str, float]:
    """One update of the policy. A source that an edit has removed is left out."""
    if "policy" not in state:
        shares = {name: stats["share"] for name, stats in batches.stats().items()}
        state["policy"] = {name: [share] * 3 for name, share in shares.items() if share}
        state["updates"] = 0
    names = sorted(state["policy"].keys() & batches.mixture.leaves.keys())
    prior, recent, average = np.array([state["policy"][name] for name in names]).T
    _, scale, exponent = np.array([state["laws"].get(name, [np.nan] * 3) for name in names]).T
    speed = exponent * scale * float(batches.tokens) ** -exponent
    # A source too rare to have been fitted yet is taken to learn as fast as the others.
    speed = np.nan_to_num(speed, nan=np.nanmean(speed)) + 1e-12
    preference = _floored(prior * np.sqrt(recent) * speed)
    policy = _floored(0.9 * average + 0.1 * preference)
    state["updates"] += 1
    recent = 0.9 * recent + 0.1 * policy
    average += (preference - average) / (state["updates"] + 1)
    state["policy"] = dict(zip(names, np.stack([prior, recent, average], 1).tolist(), strict=True))
    return dict.fromkeys(batches.mixture.leaves, 0.0) | dict(
        zip(names, policy.tolist(), strict=True)
    )


def _floored(weights: Any) -> Any:
    """Shares that sum to 1, none below the floor. With over 50 sources, the floor is lower."""
    least = min(LEAST_SHARE, 0.5 / len(weights))
    excess = np.maximum(weights / weights.sum() - least, 0)
    return least + excess / excess.sum() * (1 - least * len(weights))


def _thinned(curve: list[list[float]]) -> list[list[float]]:
    """Merges the two neighbours that are closest on a logarithmic scale, if the curve is full."""
    if len(curve) > MAX_POINTS:
        at = int(np.diff(np.log([tokens for tokens, _ in curve])).argmin())
        curve[at : at + 2] = [np.mean(curve[at : at + 2], axis=0).tolist()]
    return curve
