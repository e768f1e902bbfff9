"""Drawing a chart: stacked shares, the shape of a batch, and the epochs of each source."""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np

from grainmix.errors import printable
from grainmix.tools.chart import Chart
from grainmix.tools.figure import figure_in
from grainmix.tools.words import amount

_HUES = (
    *("#4e79a7", "#f28e2b", "#59a14f", "#e15759", "#b07aa1", "#4fa8a2"),
    *("#e0b82e", "#9c755f", "#e87fa8", "#6b5fc7", "#9aa83a", "#3aa0d8"),
)
_GREY = "#c9c9c9"
_BANDS = 120
"""The members of a larger group share one band."""
_BARS = 20
_LABELLED_MARKS = 8
_STAGE_LINES = 3


class Band(NamedTuple):
    """One layer of the stack. Only a band with a label is in the legend."""

    names: list[str]
    colour: Any
    label: str = ""


def draw(chart: Chart, path: str) -> None:
    bands = _bands(chart)
    colours = {name: band.colour for band in bands for name in band.names}
    is_reshaped = len({shape[1:] for shape in chart.shapes}) > 1
    is_crowded = len(chart.epochs) > _BARS
    height = (5 if len(chart.epochs) > 10 else 3.6) + 1.6 * is_reshaped
    with figure_in(path, 10, height) as figure:
        grid = figure.add_gridspec(2, 2, width_ratios=(3, 1), height_ratios=(5, 2))
        lowest = shares = figure.add_subplot(grid[0, 0] if is_reshaped else grid[:, 0])
        _draw_shares(shares, chart, bands)
        _draw_marks(shares, chart)
        _draw_stages(shares, chart)
        if is_reshaped:
            shares.tick_params(labelbottom=False)
            _draw_shapes(lowest := figure.add_subplot(grid[1, 0], sharex=shares), chart)
        lowest.set_xlabel(chart.axis)
        bars = figure.add_subplot(grid[0, 1] if is_crowded else grid[:, 1])
        _draw_epochs(bars, chart.epochs, colours)
        if is_crowded:
            _draw_all_epochs(figure.add_subplot(grid[1, 1]), chart.epochs)


def _bands(chart: Chart) -> list[Band]:
    """A hue for each of the largest groups and lone sources, and a tint of it for each member."""
    areas = np.array(chart.amounts) @ chart.shares
    totals = dict(zip(chart.names, areas / (areas.sum() or 1), strict=True))
    families = defaultdict(list)
    for name in sorted((name for name in totals if totals[name]), key=lambda name: -totals[name]):
        families[chart.groups.get(name, name)].append(name)

    def total(names: list[str]) -> float:
        return float(sum(totals[name] for name in names))

    def label(name: str, names: list[str]) -> str:
        share = total(names)
        return f"{name} {share:.{0 if share >= 0.095 else 1}%}"

    def peak(family: str) -> float:
        """Gives a hue to what is large in a short stage too."""
        return float(chart.shares[:, [columns[name] for name in families[family]]].sum(1).max())

    columns = {name: number for number, name in enumerate(chart.names)}
    ranked, bands = sorted(families, key=lambda family: -total(families[family])), []
    if len(ranked) > len(_HUES):
        coloured = set(sorted(ranked, key=lambda family: -peak(family))[: len(_HUES)])
        ranked.sort(key=lambda family: family not in coloured)
    for family, hue in zip(ranked, _HUES, strict=False):
        names = families[family]
        title = _label(family) + (f" ({len(names):,})" if names != [family] else "")
        parts = [[name] for name in names] if len(names) <= _BANDS else [names]
        for k, part in enumerate(parts):
            tint = 0.6 * k / max(len(parts) - 1, 2) if len(parts) <= 4 else 0.17 * (k % 4)
            bands.append(Band(part, _tinted(hue, tint), "" if k else label(title, names)))
    others = [name for family in ranked[len(_HUES) :] for name in families[family]]
    title = label(f"{len(others):,} more", others)
    return bands + [Band(others, _GREY, title)] * bool(others)


def _tinted(hue: str, white: float) -> tuple[float, ...]:
    return tuple(white + (1 - white) * part / 255 for part in bytes.fromhex(hue[1:]))


def _draw_shares(axes: Any, chart: Chart, bands: list[Band]) -> None:
    columns = {name: number for number, name in enumerate(chart.names)}
    shares = np.concatenate([chart.shares, chart.shares[-1:]])
    heights = [shares[:, [columns[name] for name in band.names]].sum(1) for band in bands]
    if bands:
        fills = [band.colour for band in bands]
        layers = axes.stackplot(chart.edges, heights, colors=fills, step="post", lw=0)
        # A legend drops a label that begins with "_".
        keys = {layer: f" {b.label}" for layer, b in zip(layers, bands, strict=True) if b.label}
        across = min(7, 135 // (8 + max(map(len, keys.values()))))
        style = {"loc": "outside lower left", "frameon": False, "handletextpad": 0.3}
        axes.figure.legend(keys, keys.values(), ncols=across, **style)
        axes.set_xlim(chart.edges[0], chart.edges[-1])
    axes.set(ylim=(0, 1), title=chart.title)
    axes.xaxis.set_major_formatter(lambda value, _: amount(value))
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:.0%}")


def _draw_marks(axes: Any, chart: Chart) -> None:
    """Draws marks as labelled lines. If there are many, the commonest kinds become ticks."""
    first, last = chart.edges[0], chart.edges[-1]
    marks = sorted(mark for mark in chart.marks if first <= mark.place < last)
    counts, ticked = Counter(mark.kind for mark in marks), {}
    while counts.total() > _LABELLED_MARKS:
        ((kind, _),) = counts.most_common(1)
        ticked[kind] = counts.pop(kind)
    if ticked:
        places = [mark.place for mark in marks if mark.kind in ticked]
        axes.vlines(places, 1, 1.015, color="black", lw=0.5, clip_on=False)
        words = ", ".join(f"{count:,} × {kind}" for kind, count in ticked.items())
        axes.set_title(f"{chart.title} (ticks: {words})", pad=10)
    free, named = first, {place for place, name in chart.stages if name}
    for place, kind, source in (mark for mark in marks if mark.kind not in ticked):
        axes.axvline(place, color="black", lw=0.8, ls=(0, (3, 2)))
        if place >= free and (source or place not in named):
            box = {"facecolor": "white", "alpha": 0.85, "pad": 1.5, "lw": 0}
            side = -12 if place > last - (last - first) * 0.03 else 4
            style = {"rotation": 90, "va": "bottom", "size": 8, "bbox": box}
            words = f"{_label(source)} {kind}".strip()
            axes.annotate(words, (place, 0.03), (side, 0), textcoords="offset points", **style)
            free = place + (last - first) * 0.025


def _draw_stages(axes: Any, chart: Chart) -> None:
    """Names each stage above its span. A name that would run into the last goes a line higher."""
    first, last = chart.edges[0], chart.edges[-1]
    ends = [*(place for place, _ in chart.stages[1:]), last]
    free: list[float] = []  # for each line, where its last name ends
    for (start, name), end in zip(chart.stages, ends, strict=False):
        if not name:
            continue
        half = (len(_label(name)) + 2) * (last - first) / 235
        middle = min(max((start + end) / 2, first + half), last - half)
        line = next((k for k, at in enumerate(free) if at <= middle - half), len(free))
        if line < _STAGE_LINES:
            free[line : line + 1] = [middle + half]
            style = {"ha": "center", "va": "bottom", "size": 8, "textcoords": "offset points"}
            axes.annotate(_label(name), (middle, 1), (0, 6 + 10 * line), **style)
        bar = {"color": "black", "lw": 0.8, "marker": "|", "ms": 5, "clip_on": False}
        axes.plot([start, end], [1.01, 1.01], scalex=False, scaley=False, **bar)
    if free:
        axes.set_title(axes.get_title("left"), pad=12 + 10 * len(free))


def _draw_shapes(axes: Any, chart: Chart) -> None:
    """Batch size and length, on one logarithmic scale."""
    places, *series = zip(*chart.shapes, strict=True)
    edges = [*places, chart.edges[-1]]
    styles = [("batch size", "#222222", "-"), ("length", "#4e79a7", (0, (4, 1)))]
    for (label, colour, line), values in zip(styles, series, strict=True):
        axes.step(edges, [*values, values[-1]], where="post", label=label, color=colour, ls=line)
    sizes = sorted({size for values in series for size in values})
    ticks = sizes[:1]
    for size in sizes:
        ticks += [size] * (size / ticks[-1] > (sizes[-1] / sizes[0]) ** 0.12)
    axes.set_yscale("log", base=2)
    axes.set_yticks(ticks, [f"{size:,}" for size in ticks], size=8)
    axes.set(ylim=(sizes[0] / 1.5, sizes[-1] * 1.5), title="Shape of a batch")
    axes.minorticks_off()
    axes.grid(axis="y", color="#eeeeee")
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False, borderaxespad=0)


def _draw_epochs(axes: Any, epochs: dict[str, float], colours: dict[str, Any]) -> None:
    shown = sorted(epochs, key=lambda name: -epochs[name])
    shown = shown if len(shown) <= _BARS else shown[: _BARS // 2]
    values = [epochs[name] for name in shown]
    fills = [colours.get(name, _GREY) for name in shown]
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
    """Shortens a long name in the middle, since names that are paths differ at their ends."""
    name = printable(name)
    return name if len(name) <= 24 else f"{name[:8]}…{name[-15:]}"
