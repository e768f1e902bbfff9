"""`fit_mixture`: laws fitted to many runs' losses, how well they predict, and the best shares."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from grainmix.errors import GrainmixError, listing, shown
from grainmix.progress import progress
from grainmix.tools.swarm import simplex
from grainmix.tools.swarm.laws import BLEND, Array, Law, Scales, fit_laws
from grainmix.tools.swarm.runs import Numbers, Runs, is_amount, proportions, shares_of, vector

_Laws = list[tuple[Law, Law]]
"""The two laws of each task."""

_SIGNIFICANCE = 0.01
_FAR = 8
"""A loss is far from what was expected at this many standard deviations."""


class Score(NamedTuple):
    """How well a fit predicts the mean loss of runs that it has not seen."""

    rank_correlation: float
    """Spearman's, between `predicted` and `measured`."""
    beats_noise: bool
    """Whether the correlation is significant at 1%, and the errors less than a constant's."""
    noise: float | None
    """The standard deviation among runs of the same shares, or None if there are no such runs."""
    predicted: list[float]
    """For each run that has every loss, the prediction of a fit without the run or its repeats."""
    measured: list[float]
    """The losses of the same runs."""


class MixtureFit:
    """What `fit_mixture` returns.

    Attributes:
        diverged: The numbers of the runs, from 0, that were left out for losses that are not
            finite, or that are far above both the other runs' and the prediction.
    """

    def __init__(self, runs: Runs, scales: Scales) -> None:
        self._runs, self._scales = runs, scales
        finite = np.asarray(np.isfinite(runs.losses).any(1) & ~np.isinf(runs.losses).any(1))
        runs.check_enough(finite)
        usual = np.nanmedian(runs.losses[finite], axis=0)
        self._fit(finite & ~_far_above(runs.losses - usual, finite, usual))
        # A high loss may be the true cost of many epochs, which the other runs then foretell.
        errors = runs.losses - self._unseen
        unexplained = np.where(errors > (runs.losses - usual) / 2, errors, np.minimum(errors, 0))
        kept = finite & ~_far_above(unexplained, self._kept, usual, errors)
        if (kept != self._kept).any():
            self._fit(kept)
        self.diverged: list[int] = np.flatnonzero(~kept).tolist()

    def predict(self, shares: Iterable[Numbers]) -> list[dict[str, float]]:
        """A dict of each task's loss, for each mixture.

        Args:
            shares: A dict of shares for each mixture.
        """
        losses = self._losses(self._laws, shares_of(shares, self._runs.sources)) @ BLEND
        return [dict(zip(self._runs.tasks, row, strict=True)) for row in losses.tolist()]

    def score(self, tasks: Numbers | None = None) -> Score:
        """The result of cross-validation.

        Args:
            tasks: As in `propose`.
        """
        weights = self._weights(tasks)
        used, losses = weights > 0, self._runs.losses
        whole = self._kept & np.isfinite(losses[:, used]).all(axis=1)
        predicted, measured = (x[whole][:, used] @ weights[used] for x in (self._unseen, losses))
        _, mixtures = np.unique(self._runs.mixtures()[whole], return_inverse=True)
        counts = np.bincount(mixtures)
        means = np.bincount(mixtures, measured) / counts
        repeats = len(measured) - len(counts)
        noise = math.dist(measured, means[mixtures]) / math.sqrt(repeats) if repeats else None
        rank, is_better = 0.0, False
        if len(counts) > 2 and np.ptp(measured) > 1e-9 and np.ptp(predicted) > 1e-9:
            rank = float(stats.spearmanr(predicted, measured).statistic)
            t = rank * math.sqrt((len(counts) - 2) / max(1 - rank**2, 1e-12))
            is_closer = np.abs(predicted - measured).mean() < np.abs(measured - means.mean()).mean()
            is_better = bool(is_closer and stats.t.sf(t, len(counts) - 2) < _SIGNIFICANCE)
        return Score(rank, is_better, noise, predicted.tolist(), measured.tolist())

    def propose(
        self,
        tasks: Numbers | None = None,
        *,
        max_epochs: float | Numbers | None = None,
        fixed: Numbers | None = None,
    ) -> dict[str, float]:
        """The shares with the lowest predicted mean loss. A fit that is only noise is refused.

        Each share stays within the range that the runs tried, unless the limits rule that out.

        Args:
            tasks: The weights of the tasks in the mean loss. A task that is left out has none. By
                default all tasks count equally.
            max_epochs: A limit for every source, or a dict of limits for some.
            fixed: Shares of the whole, from 0 to 1, that some sources must have.
        """
        weights, (least, most) = self._weights(tasks), self._limits(max_epochs, fixed or {})
        if not (score := self.score(tasks)).beats_noise:
            raise GrainmixError(
                f"the fit is no better than noise (rank correlation {score.rank_correlation:.2f} "
                f"over {len(score.measured):,} runs), so no mixture is proposed. Make more runs or "
                "longer runs, or hold out more records."
            )
        tried = self._runs.shares[self._kept]
        low, high = (np.clip(x, least, most) for x in (tried.min(axis=0), tried.max(axis=0)))
        if low.sum() > 1 or high.sum() < 1:
            low, high = least, most
        laws = [pair for pair, weight in zip(self._laws, weights, strict=True) if weight]
        scaled = weights[weights > 0] / np.std(score.measured)

        def cost(shares: Array) -> Array:
            return np.asarray(self._losses(laws, shares) @ BLEND @ scaled)

        starts = [tried.mean(axis=0), *tried[np.argsort(cost(tried))[:3]]]
        best = simplex.lowest(cost, low, high, starts)
        return dict(zip(self._runs.sources, best.tolist(), strict=True))

    def gain(
        self, shares: Numbers, over: Numbers, tasks: Numbers | None = None
    ) -> tuple[float, float]:
        """How much lower the mean loss is with `shares` than with `over`, and the uncertainty.

        The uncertainty joins the jackknife's standard error with half the difference between the
        two laws. It does not cover what changes with the size of the model.

        Args:
            shares: The new mixture's.
            over: Those of the mixture to compare with.
            tasks: As in `propose`.
        """
        both, weights = shares_of([over, shares], self._runs.sources), self._weights(tasks)
        losses = np.array([weights @ self._losses(x, both) for x in (self._laws, *self._folds)])
        by_law, *by_fold = losses[:, 0] - losses[:, 1]
        jackknife = np.std(by_fold @ BLEND) * math.sqrt(len(by_fold) - 1)
        return float(by_law @ BLEND), math.hypot(jackknife, np.ptp(by_law) / 2)

    def _fit(self, kept: NDArray[np.bool_]) -> None:
        """Fits the `kept` runs, and again without each fold of them. Repeats share a fold."""
        self._runs.check_enough(kept)
        _, _, shares, losses = self._runs
        known, mixtures = np.isfinite(losses), self._runs.mixtures()
        order = list(dict.fromkeys(mixtures[kept][np.lexsort(known[kept].T)]))
        count = min(len(order), 10 if len(order) <= 100 else 5)
        folds = [kept & np.isin(mixtures, order[k::count]) for k in range(count)]
        fits: list[_Laws] = []
        with progress("Fitting", (count + 1) * len(losses.T)) as advance:
            for rows in (kept, *(kept & ~fold for fold in folds)):
                fits.append([])
                for column, has in zip(losses.T, known.T & rows, strict=True):
                    fits[-1].append(fit_laws(shares[has], column[has], self._scales))
                    advance(1)
        self._kept, self._laws, self._folds = kept, fits[0], fits[1:]
        self._unseen = self._losses(self._laws, shares) @ BLEND
        for laws, fold in zip(self._folds, folds, strict=True):
            self._unseen[fold] = self._losses(laws, shares[fold]) @ BLEND

    def _losses(self, laws: _Laws, shares: Array) -> Array:
        """The predictions by mixture, task and law."""
        predicted = [[law.predict(shares, self._scales) for law in pair] for pair in laws]
        return np.array(predicted).transpose(2, 0, 1)

    def _weights(self, tasks: Numbers | None) -> Array:
        names = self._runs.tasks
        return proportions("tasks", dict.fromkeys(names, 1) if tasks is None else tasks, names)

    def _limits(self, max_epochs: float | Numbers | None, fixed: Numbers) -> tuple[Array, Array]:
        """The least and the most that each share may be."""
        names = self._runs.sources
        most = np.ones(len(names))
        if max_epochs is not None:
            if not self._scales.epochs.any():
                raise GrainmixError("max_epochs needs sizes and tokens. Give both to the fit.")
            if not isinstance(max_epochs, Mapping):
                if not is_amount(max_epochs):
                    raise GrainmixError(f"max_epochs is {shown(max_epochs)}. Give a number.")
                max_epochs = dict.fromkeys(names, max_epochs)
            limits = vector("max_epochs", max_epochs, names, math.inf)
            most = np.minimum(limits / self._scales.epochs, 1)
        least = vector("fixed", fixed, names)
        if least.sum() > 1 + 1e-9:
            raise GrainmixError(f"the fixed shares sum to {least.sum():g}. Keep the sum within 1.")
        if over := [name for k, name in enumerate(names) if least[k] > most[k] + 1e-9]:
            raise GrainmixError(
                f"the fixed share of {listing(over)} passes the limit on epochs. Lower the share, "
                "or raise the limit."
            )
        most = np.where([name in fixed for name in names], least, most)
        if most.sum() < 1 - 1e-9:
            raise GrainmixError(
                f"the limits on epochs and the fixed shares fill only {most.sum():.1%} of the "
                "budget. Allow more epochs, or fix fewer shares."
            )
        return least, most


def _far_above(
    excess: Array, rows: NDArray[np.bool_], usual: Array, errors: Array | None = None
) -> NDArray[np.bool_]:
    """The runs with a large `excess` in most tasks, given the spread of `errors` over `rows`."""
    deviation = functools.partial(stats.median_abs_deviation, scale="normal", nan_policy="omit")
    spread = deviation((excess if errors is None else errors)[rows])
    is_far = excess > np.maximum(_FAR * spread, 0.1 * np.abs(usual))
    return np.asarray(is_far.sum(axis=1) > 0.75 * np.isfinite(excess).sum(axis=1))


def fit_mixture(
    shares: Iterable[Numbers],
    losses: Iterable[Mapping[str, float | None]],
    sizes: Numbers | None = None,
    tokens: float | None = None,
) -> MixtureFit:
    """Fits each task's loss as a function of the shares, from the results of many small runs.

    Args:
        shares: For each run, the shares of its tokens by source. They are scaled to sum to 1, and
            a source that is left out had none.
        losses: For each run, the losses by task. A run may lack some tasks.
        sizes: The tokens in each source.
        tokens: The budget that the runs stand for. With `sizes`, it gives each source's epochs,
            from which the fit learns what repeats cost.

    Examples:
        >>> shares = [{"web": k, "code": 10 - k} for k in range(1, 10)]
        >>> losses = [{"web": s["web"] ** -0.5, "code": s["code"] ** -0.5} for s in shares]
        >>> round(fit_mixture(shares, losses).propose()["web"], 2)
        0.5
    """
    runs = Runs.of(shares, losses)
    return MixtureFit(runs, runs.scales(sizes, tokens))
