"""The data that `--plot` draws for a planned or a past run."""

import itertools
import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from grainmix.recipe.mixture import Mixture
from grainmix.recipe.schedule import ScheduleEntry
from grainmix.state.model import State
from grainmix.state.passes import passes_of
from grainmix.tools.forecast.flow import Moment
from grainmix.tools.forecast.forecast import Forecast
from grainmix.tools.forecast.rates import Floats
from grainmix.tools.history.log import Period, periods

_FEW_SOURCES = 12
"""So many can each have a hue of their own."""


class Mark(NamedTuple):
    """An event at one place of the x-axis."""

    place: float
    kind: str
    source: str = ""


class Chart(NamedTuple):
    """The data of one picture. Places are in the unit that `axis` names."""

    title: str
    axis: str
    names: list[str]
    edges: list[float]
    shares: Floats
    """A row for each span between `edges`, and a column for each of `names`."""
    amounts: list[float]
    """The tokens, or for a run of `mix()` the steps, in each of those spans."""
    marks: list[Mark]
    stages: list[tuple[float, str]]
    """Where each stage begins, with its name or ""."""
    epochs: dict[str, float]
    groups: dict[str, str]
    """For each source in a group or with a common prefix, the group whose hue it gets."""
    shapes: list[tuple[float, int, int]]
    """Each change of batch shape, as its place, the batch size and the sequence length."""


def chart_of_plan(plan: Forecast) -> Chart:
    def place(moment: Moment) -> float:
        return moment.tokens if plan.in_tokens or moment.step is None else moment.step

    shares = np.array([shares for _, shares in plan.phases] or np.zeros((0, 0)))
    marks = [Mark(place(moment), _kind(entry)) for moment, entry in plan.entries if entry.weights]
    marks += [Mark(place(s.runs_out), "runs out", n) for n, s in plan.sources.items() if s.runs_out]
    return Chart(
        title="Share of the tokens",
        axis="tokens" if plan.in_tokens else "step",
        names=list(plan.sources)[: shares.shape[1]],
        edges=[*(place(moment) for moment, _ in plan.phases), place(plan.end)],
        shares=shares,
        amounts=np.diff([*(moment.tokens for moment, _ in plan.phases), plan.end.tokens]).tolist(),
        stages=[(place(stage.start), stage.name or "") for stage in plan.stages],
        marks=marks,
        epochs={name: source.epochs for name, source in plan.sources.items()},
        groups=_groups(plan.mixture),
        shapes=[(place(moment), s.global_batch_size, s.seq_len) for moment, s in plan.shapes],
    )


def chart_of_run(state: State) -> Chart:
    """Charts the logged weights. The log does not record when a source reached its cap."""
    run, end = state.run, max(state.step, state.run.log[0].step + 1)
    history = periods(run)
    in_tokens = any(entry.clock == "tokens" for entry in history[-1].mixture.schedule)

    def place(period: Period, step: int) -> float:
        return period.tokens(step) if in_tokens else step

    names, edges, rows, shapes, marks = list(run.sources), [], [], [], []
    done, stages = list[int](), list[tuple[float, str]]()
    for period in history:
        for step in itertools.takewhile(lambda step: step < end, period.steps()):
            shares = period.shares(step)
            edges.append(place(period, step))
            done.append(period.tokens(step) or step)
            rows.append([float(shares.get(name, 0)) for name in names])
        shapes += [(place(period, s.step), *s[2:]) for s in period.shapes() if s.step < end]
        first = period.change.step
        marks += [Mark(place(period, first), period.change.cause)] * (period is not history[0])
        for entry in () if period.mixture.fixed_shares else period.mixture.schedule:
            step = period.timeline.step_of(entry) if period.timeline else entry.start
            if entry.weights and first < step < period.stop:
                marks.append(Mark(place(period, step), _kind(entry)))
            if (entry.name or entry.weights) and first <= step < min(period.stop, end):
                stages.append((place(period, step), entry.name or ""))
    for skip in (change for change in run.log[1:] if change.cause == "skip"):
        period = next(p for p in history if skip.step < p.stop)
        marks.append(Mark(place(period, skip.step), "skip"))
    return Chart(
        title=f"Weights in force, by {run.unit}",
        axis="tokens" if in_tokens else "step",
        names=names,
        edges=[*edges, place(history[-1], end)],
        shares=np.array(rows),
        amounts=np.diff([*done, history[-1].tokens(end) or end]).tolist(),
        stages=sorted(stages),
        marks=marks,
        epochs={name: passes_of(state, name) for name in names},
        groups=_groups(history[-1].mixture),
        shapes=shapes,
    )


def _kind(entry: ScheduleEntry) -> str:
    return "ramp" if entry.ramp else "new weights"


def _groups(mixture: Mixture) -> dict[str, str]:
    """The outermost groups, or those inside a group that holds every source."""
    count = len(mixture.leaves)
    dividing = [group for group, members in mixture.groups.items() if len(members) < count]
    groups = {name: group for group in reversed(dividing) for name in mixture.groups[group]}
    lone = [name for name in mixture.leaves if name not in groups]
    return groups | (_by_prefix(lone) if len(lone) > _FEW_SOURCES else {})


def _by_prefix(names: list[str]) -> dict[str, str]:
    """Puts "fw2-deu" under "fw2-*", if several names but not most of them begin that way."""
    prefixes = {name: [name[: m.end()] for m in re.finditer(r"[-_/.]", name)] for name in names}
    counts = Counter(itertools.chain(*prefixes.values()))
    common = {
        n: [p for p in own if 3 <= counts[p] <= len(names) / 2] for n, own in prefixes.items()
    }
    return {name: f"{own[-1]}*" for name, own in common.items() if own}
