"""What `grainmix fit` computes: from tables of runs to a report and a proposed mixture."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from grainmix.errors import GrainmixError, listing, quote, suggest
from grainmix.recipe.mixture import Mixture
from grainmix.tools.figure import figure_in
from grainmix.tools.swarm import simplex
from grainmix.tools.swarm.fit import fit_mixture
from grainmix.tools.swarm.results import Results, matching, read_losses
from grainmix.tools.swarm.runs import LEAST_MIXTURES
from grainmix.tools.swarm.tables import Table, words
from grainmix.tools.swarm.target import Target, moves_weights

Shares = dict[str, float]


@dataclass
class Report:
    """What `--json` prints. The fields from `proposed` on are empty if the fit is only noise."""

    runs: int
    missing: list[str]
    unfinished: list[str]
    diverged: list[str]
    unknown: list[str]
    """Names in the results that the table of shares lacks."""
    tasks: dict[str, dict[str, float]]
    """Each task's weight and rank correlation, and then its present and proposed loss."""
    rank_correlation: float
    noise: float | None
    present: Shares
    """The mixture's shares, or without a mixture the mean shares of the runs."""
    proposed: Shares | None = None
    epochs: Shares = field(default_factory=dict)
    untried: list[str] = field(default_factory=list)
    """The sources that no run has read, which keep their present shares."""
    gain: float | None = None
    uncertainty: float | None = None


class Study:
    """A fit of the runs in a table of results.

    Args:
        shares: Those of every run that was planned, by the run's name.
        patterns: Name the columns of losses.
        weights: For some of the tasks. The others have weight 1.
    """

    def __init__(
        self,
        shares: Mapping[str, Shares],
        table: Table,
        target: Target | None,
        patterns: Sequence[str],
        weights: Mapping[str, float],
    ) -> None:
        self._target, parts = target, target.parts if target else {}
        sources = [*parts] or list({name: 0 for run in shares.values() for name in run})
        leaves = [name for part in parts.values() for name in part.members]
        found = read_losses(table, shares, {*sources, *leaves}, patterns)
        missing = [r for r in shares if r not in found.losses and r not in found.unfinished]
        _check_enough(found, missing, table)
        names = list(found.losses)
        self._tasks = {task: 1.0 for losses in found.losses.values() for task in losses}
        for pattern, weight in weights.items():
            self._tasks |= dict.fromkeys(matching(pattern, list(self._tasks), table), weight)
        self._tasks = {task: weight for task, weight in self._tasks.items() if weight}
        if not self._tasks:
            raise GrainmixError("every task has weight 0. Give one a --weight above 0.")

        runs = [dict.fromkeys(sources, 0.0) | shares[run] for run in names]
        losses = [{task: found.losses[run].get(task) for task in self._tasks} for run in names]
        sizes = {name: part.epoch for name, part in parts.items()} or None
        self._fit = fit_mixture(runs, losses, sizes, target.tokens if target else None)
        kept = [run for k, run in enumerate(runs) if k not in self._fit.diverged]
        means = np.mean([[run[n] / sum(run.values()) for n in sources] for run in kept], axis=0)
        self._untried = [name for name, mean in zip(sources, means, strict=True) if not mean]
        if target:
            means = simplex.capped(*np.array([(p.present, p.most) for p in parts.values()]).T)
        self._score = self._fit.score(self._tasks)
        self.report = Report(
            len(kept),
            missing,
            found.unfinished,
            [names[k] for k in self._fit.diverged],
            found.strangers,
            {
                task: {"weight": weight, "rank_correlation": self._fit.score({task: 1})[0]}
                for task, weight in self._tasks.items()
            },
            self._score.rank_correlation,
            self._score.noise,
            dict(zip(sources, means.tolist(), strict=True)),
        )

    def draw(self, path: str) -> None:
        """Plots each run's mean loss, as predicted from the other runs, against that measured."""
        rank, _, _, predicted, measured = self._score
        with figure_in(path, 5, 4.6) as figure:
            axes = figure.add_subplot(xlabel="measured loss", ylabel="predicted loss")
            axes.set_title(f"Cross-validated rank correlation {rank:.3f}")
            axes.scatter(measured, predicted, s=16, color="#4e79a7", alpha=0.8, lw=0)
            axes.axline(2 * [min(measured, default=0)], slope=1, color="grey", lw=0.8, zorder=0)

    def propose(self, max_epochs: float | None, fixed: Shares) -> None:
        """Completes the report, or raises if the fit is only noise or the limits cannot hold."""
        report, target, limits = self.report, self._target, None
        if unknown := [name for name in fixed if name not in report.present]:
            hint = suggest(unknown[0], report.present)
            raise GrainmixError(f"--fix: the runs have no share of {quote(unknown[0])}. {hint}")
        report.untried = [n for n in self._untried if report.present[n] and n not in fixed]
        held = {name: report.present[name] for name in report.untried}
        if target:
            whole = {name: target.tokens / part.epoch for name, part in target.parts.items()}
            most = math.inf if max_epochs is None else max_epochs
            limits = {n: min(part.most * whole[n], most) for n, part in target.parts.items()}
            held = {name: min(share, limits[name] / whole[name]) for name, share in held.items()}
        proposed = self._fit.propose(self._tasks, max_epochs=limits, fixed=held | fixed)
        report.proposed = proposed
        report.epochs = {name: share * whole[name] for name, share in proposed.items() if target}
        report.gain, report.uncertainty = self._fit.gain(proposed, report.present, self._tasks)
        before, after = self._fit.predict([report.present, proposed])
        for task, row in report.tasks.items():
            row |= {"present": before[task], "proposed": after[task]}


def _check_enough(found: Results, missing: list[str], table: Table) -> None:
    if len(found.losses) < LEAST_MIXTURES:
        lists = {"Missing": missing, "Unfinished": found.unfinished, "Unknown": found.strangers}
        details = "".join(f" {kind}: {listing(runs)}." for kind, runs in lists.items() if runs)
        raise table.fault(
            f"has the losses of {len(found.losses)} finished runs, and a fit needs "
            f"{LEAST_MIXTURES}.{details} Finish more runs."
        )


def proposed_fields(target: Target, shares: Shares, max_epochs: float | None) -> dict[str, Any]:
    """The mixture file of a proposal. Under a schedule, only a cap can hold the limit on epochs."""
    fields = target.with_shares(shares)
    if max_epochs is None or not moves_weights(mixture := Mixture.parse(fields)):
        return fields
    caps = {name: mixture.entries[name].max_epochs or math.inf for name in mixture.leaves}
    keys = {name: {"max_epochs": max_epochs} for name, cap in caps.items() if cap > max_epochs}
    return mixture.with_keys(keys).to_dict()


def names_in(mixture: Mixture, columns: Sequence[str]) -> dict[str, str]:
    """The source or group that each column of shares stands for: the longest name that ends it."""
    found: dict[str, str] = {}
    for column in columns:
        ends = [n for n in mixture.entries if words(column)[-len(words(n)) :] == words(n)]
        name = column if column in mixture.entries else max(ends, key=len, default=None)
        if name is None or name in found.values():
            raise GrainmixError(
                f"the column {quote(column)} of shares has no source of its own in the mixture. "
                f'Rename the column, or add the source, with "tokens" if you lack its files.'
            )
        found[column] = name
    return found


def check_known(shares: Mapping[str, Shares], target: Target) -> None:
    if odd := sorted({name for run in shares.values() for name in run} - target.parts.keys()):
        raise GrainmixError(
            f"the runs have shares of {listing(odd)}, which the mixture does not vary. Give each a "
            "weight above 0 in the mixture, and list either a group or its members."
        )
