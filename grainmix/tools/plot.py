"""Pictures of a run: stacked shares over its steps, and the epochs of each source."""

import io
import itertools
import os
import warnings
from typing import Any, NamedTuple

import numpy as np

from grainmix.errors import GrainmixError, printable, require
from grainmix.state.model import State
from grainmix.storage import fs
from grainmix.tools.forecast.forecast import Forecast, Moment
from grainmix.tools.forecast.rates import Floats
from grainmix.tools.history.log import periods
from grainmix.tools.words import amount

FORMATS = ("png", "svg", "pdf")

_COLOURS = (
    *("#4e79a7", "#f28e2b", "#59a14f", "#e15759", "#b07aa1", "#76b7b2"),
    *("#edc948", "#9c755f", "#ff9da7", "#a0cbe8"),
)
_GREYS = ("#c9c9c9", "#dedede")
_GREY_BANDS = 100
_BARS = 20
_LABELLED_MARKS = 8
_STYLE = {
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
}


class Chart(NamedTuple):
    title: str
    axis: str
    names: list[str]
    edges: list[float]
    shares: Floats
    """A row for each span between `edges`, and a column for each of `names`."""
    marks: list[tuple[float, str]]
    epochs: dict[str, float]


def chart_of_plan(plan: Forecast) -> Chart:
    def place(moment: Moment) -> float:
        return moment.tokens if moment.step is None else moment.step

    edges = [*(place(moment) for moment, _ in plan.phases), place(plan.end)]
    shares = np.array([shares for _, shares in plan.phases] or np.zeros((0, 0)))
    marks = [(float(e.step), "ramp" if e.ramp else "new weights") for e in plan.mixture.schedule]
    marks += [
        (place(s.runs_out), f"{_label(n)} runs out") for n, s in plan.sources.items() if s.runs_out
    ]
    axis = "tokens" if plan.end.step is None else "step"
    epochs = {name: source.epochs for name, source in plan.sources.items()}
    names = list(plan.sources)[: shares.shape[1]]
    return Chart("Share of the tokens", axis, names, edges, shares, marks, epochs)


def chart_of_run(state: State) -> Chart:
    """The log holds the weights, and not when a source reached its cap."""
    run, end = state.run, max(state.step, state.run.log[0].step + 1)
    names, edges, rows = list(run.sources), [], []
    marks = [(float(change.step), change.cause) for change in run.log[1:]]
    for period in periods(run):
        for step in itertools.takewhile(lambda step: step < end, period.steps()):
            shares = period.shares(step)
            edges.append(float(step))
            rows.append([float(shares.get(name, 0)) for name in names])
        entries = [e for e in period.mixture.schedule if period.change.step < e.step < period.stop]
        marks += [(e.step, "ramp" if e.ramp else "schedule") for e in entries]
    epochs = {name: state.progress(name) / s.fingerprint.size for name, s in run.sources.items()}
    title = f"Weights in force, by {run.unit}"
    return Chart(title, "step", names, [*edges, end], np.array(rows), marks, epochs)


def check_format(path: str) -> str:
    format = os.path.splitext(path)[1][1:].lower()
    if format not in FORMATS:
        raise GrainmixError(f"cannot draw {printable(path)}. End its name in .png, .svg or .pdf.")
    return format


def draw(chart: Chart, path: str) -> None:
    format = check_format(path)
    matplotlib = require("matplotlib", "plot", "--plot")
    figures = require("matplotlib.figure", "plot", "--plot")
    weight = dict(zip(chart.names, np.diff(chart.edges) @ chart.shares, strict=True))
    ranked = sorted((name for name in weight if weight[name]), key=lambda name: -weight[name])
    colours = dict(zip(ranked, _COLOURS, strict=False))
    picture = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        is_crowded = len(chart.epochs) > _BARS
        size = (10, 5 if len(chart.epochs) > len(_COLOURS) else 3.6)
        figure = figures.Figure(figsize=size, dpi=110, layout="constrained")
        grid = figure.add_gridspec(2, 2, width_ratios=(3, 1), height_ratios=(3, 1))
        shares = figure.add_subplot(grid[:, 0])
        _draw_shares(shares, chart, ranked, colours)
        _draw_marks(shares, chart)
        bars = figure.add_subplot(grid[0, 1] if is_crowded else grid[:, 1])
        _draw_epochs(bars, chart.epochs, colours)
        if is_crowded:
            _draw_all_epochs(figure.add_subplot(grid[1, 1]), chart.epochs)
        figure.savefig(picture, format=format)
    fs.write_bytes(path, picture.getvalue())


def _draw_shares(axes: Any, chart: Chart, ranked: list[str], colours: dict[str, str]) -> None:
    """The largest sources get a colour. The others are grey bands, or one if they are many."""
    columns = {name: number for number, name in enumerate(chart.names)}
    groups = [[columns[name]] for name in ranked]
    rest = groups[len(colours) :]
    if len(rest) > _GREY_BANDS:
        groups[len(colours) :] = [[column for (column,) in rest]]
    fills = [*colours.values(), *_GREYS * len(rest)]
    shares = np.concatenate([chart.shares, chart.shares[-1:]])
    heights = [shares[:, group].sum(1) for group in groups]
    labels = [_label(name) for name in colours] + [f"{len(rest):,} more"] * bool(rest)
    if labels:
        bands = axes.stackplot(chart.edges, heights, colors=fills, step="post", lw=0)
        across = min(6, 120 // (8 + max(map(len, labels))))
        # A legend drops a label that begins with "_".
        padded = [f" {label}" for label in labels]
        style = {"loc": "outside lower left", "frameon": False, "handletextpad": 0.3}
        axes.figure.legend(bands[: len(labels)], padded, ncols=across, **style)
        axes.set_xlim(chart.edges[0], chart.edges[-1])
    axes.set(ylim=(0, 1), xlabel=chart.axis, title=chart.title)
    axes.xaxis.set_major_formatter(lambda value, _: amount(value))
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:.0%}")


def _draw_marks(axes: Any, chart: Chart) -> None:
    """A few are lines with words. Many would hide the shares, and are ticks along the top."""
    first, last = chart.edges[0], chart.edges[-1]
    marks = sorted(mark for mark in chart.marks if first <= mark[0] < last)
    crowded = len(marks) > _LABELLED_MARKS
    ticks = [place for place, words in marks if crowded and words.endswith("runs out")]
    if ticks:
        axes.vlines(ticks, 0.98, 1, color="black", lw=0.5)
        axes.set_title(f"{chart.title} (ticks: {len(ticks):,} sources run out)")
    free = first
    for place, words in marks:
        if not (crowded and words.endswith("runs out")):
            axes.axvline(place, color="black", lw=0.8, ls=(0, (3, 2)))
            if place >= free:
                box = {"facecolor": "white", "alpha": 0.85, "pad": 1.5, "lw": 0}
                side = -12 if place > last - (last - first) * 0.03 else 4
                style = {"rotation": 90, "va": "bottom", "size": 8, "bbox": box}
                axes.annotate(words, (place, 0.03), (side, 0), textcoords="offset points", **style)
                free = place + (last - first) * 0.035


def _draw_epochs(axes: Any, epochs: dict[str, float], colours: dict[str, str]) -> None:
    shown = sorted(epochs, key=lambda name: -epochs[name])
    shown = shown if len(shown) <= _BARS else shown[: _BARS // 2]
    values = [epochs[name] for name in shown]
    fills = [colours.get(name, _GREYS[0]) for name in shown]
    bars = axes.barh(range(len(shown)), values, 0.7, color=fills)
    axes.bar_label(bars, [f"{value:,.2f}" for value in values], padding=3, size=8)
    axes.set_yticks(range(len(shown)), map(_label, shown))
    axes.set(xlim=(0, max(values) * 1.3 or 1), ylim=(max(len(shown), 6) - 0.5, -0.6), xticks=[])
    axes.set_title("Epochs" if len(shown) == len(epochs) else "Most epochs")
    axes.spines[["bottom", "left"]].set_visible(False)
    axes.tick_params(length=0)


def _draw_all_epochs(axes: Any, epochs: dict[str, float]) -> None:
    values = sorted(epochs.values(), reverse=True)
    axes.fill_between(range(len(values) + 1), [*values, 0], step="post", color="#9a9a9a", lw=0)
    axes.set(xlim=(0, len(values)), ylim=(0, None), xlabel="sources", title=f"All {len(values):,}")
    axes.locator_params(axis="x", nbins=4, integer=True)


def _label(name: str) -> str:
    """Names that are paths differ at their ends."""
    name = printable(name)
    return name if len(name) <= 24 else f"{name[:8]}…{name[-15:]}"
