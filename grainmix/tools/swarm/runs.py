"""The shares and losses that a caller gives, checked and made into arrays."""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from grainmix.errors import GrainmixError, listing, quote, shown, suggest
from grainmix.tools.swarm.laws import Array, Scales

Numbers = Mapping[str, float]

LEAST_MIXTURES = 6


class Runs(NamedTuple):
    """A row of `shares` and a row of `losses` for each run. A loss that is unknown is NaN."""

    sources: list[str]
    tasks: list[str]
    shares: Array
    losses: Array

    @classmethod
    def of(cls, shares: Iterable[Numbers], losses: Iterable[Mapping[str, float | None]]) -> "Runs":
        given, measured = rows_of("shares", shares), rows_of("losses", losses)
        if len(given) != len(measured):
            raise GrainmixError(
                f"there are shares of {len(given):,} runs and losses of {len(measured):,}. Give "
                "both for every run, in the same order."
            )
        sources, tasks = (list({k: 0 for row in rows for k in row}) for rows in (given, measured))
        if len(sources) < 2 or not tasks:
            raise GrainmixError("a fit needs the shares of two sources or more, and a loss.")
        table = np.full((len(given), len(tasks)), np.nan)
        for run, row in enumerate(measured):
            for task, loss in row.items():
                if not (loss is None or isinstance(loss, numbers.Real | np.ndarray)):
                    raise GrainmixError(
                        f"losses[{run}]: {quote(task)} is {shown(loss)}. Give a float."
                    )
            table[run] = [np.nan if row.get(task) is None else row[task] for task in tasks]
        return cls(sources, tasks, shares_of(given, sources), table)

    def scales(self, sizes: Numbers | None, tokens: float | None) -> Scales:
        if tokens is not None and not (sizes and is_amount(tokens) and tokens):
            raise GrainmixError(
                f"tokens is {shown(tokens)}. Give a number above 0 together with sizes, or neither."
            )
        sizes = dict.fromkeys(self.sources, 1) if sizes is None else sizes
        if lacking := [n for n in self.sources if not (is_amount(sizes.get(n)) and sizes[n])]:
            raise GrainmixError(f"sizes has no number above 0 for {listing(lacking)}. Add one.")
        amounts = np.array([sizes[name] for name in self.sources], float)
        epochs = (tokens or 0) / amounts
        return Scales(amounts / amounts.mean(), epochs, epochs * self.shares.max(axis=0) > 1)

    def mixtures(self) -> NDArray[np.intp]:
        """A number for each run, which the run has in common with its repeats."""
        return np.unique(self.shares.round(5), axis=0, return_inverse=True)[1].ravel()

    def check_enough(self, kept: NDArray[np.bool_]) -> None:
        mixtures = self.mixtures()
        for task, losses in zip(self.tasks, self.losses.T, strict=True):
            if (count := len(set(mixtures[kept & np.isfinite(losses)]))) < LEAST_MIXTURES:
                raise GrainmixError(
                    f"{quote(task)} has a loss for {count} different mixtures, and a fit needs "
                    f"{LEAST_MIXTURES}. Make more runs, about 5 for each source, or leave it out."
                )


def is_amount(value: Any) -> bool:
    return isinstance(value, numbers.Real) and 0 <= float(value) < math.inf


def rows_of(what: str, rows: Any) -> list[Mapping[str, Any]]:
    listed: list[Any] = list(rows) if isinstance(rows, Iterable) else [None]
    if not all(isinstance(row, Mapping) for row in listed):
        raise GrainmixError(f"{what} is {shown(rows)}. Give a list, with a dict for each run.")
    return listed


def vector(what: str, named: Numbers, names: Sequence[str], default: float = 0) -> Array:
    """The numbers in the order of `names`."""
    known = set(names)
    for name, value in named.items():
        if not is_amount(value):
            raise GrainmixError(f"{what}: {quote(name)} is {shown(value)}. Give 0 or more.")
        if name not in known and value:
            raise GrainmixError(f"{what}: no run has {quote(name)}. {suggest(name, names)}")
    return np.array([named.get(name, default) for name in names], float)


def proportions(what: str, named: Numbers, names: Sequence[str]) -> Array:
    """The numbers in the order of `names`, scaled to sum to 1."""
    if not (amounts := vector(what, named, names)).any():
        raise GrainmixError(f"{what}: every number is 0. Give one above 0.")
    return amounts / float(amounts.sum())


def shares_of(rows: Iterable[Numbers], sources: Sequence[str]) -> Array:
    listed = enumerate(rows_of("shares", rows))
    scaled = [proportions(f"shares[{run}]", row, sources) for run, row in listed]
    return np.array(scaled).reshape(-1, len(sources))
