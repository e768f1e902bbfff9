"""Summarising a checkpoint: the run's progress, and the history of its weights."""

import functools
import json
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

from grainmix.change.steering import decode_shares, timeline_of
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.timeline import Shape, Timeline
from grainmix.state.mixtures import outline
from grainmix.state.model import Change, Counts, Run, State
from grainmix.state.selection import kept_size
from grainmix.state.stats import source_stats
from grainmix.tools.editing import folder_of


def describe(state: State) -> dict[str, Any]:
    """The step, settings, sources and log, as JSON data."""
    run, sources = state.run, source_stats(state)
    for name, stats in sources.items():
        source = run.sources[name]
        live = "exhausted" if stats["exhausted"] else "active"
        stats["status"] = live if source.share else "parked" if source.started else "waiting"
        stats |= {"size": source.size, "files": len(source.fingerprint.files)}
        stats["cap"] = source.cap

    def total(members: list[str]) -> dict[str, Any]:
        parts = [sources[name] for name in members]
        sums = {key: sum(part[key] for part in parts) for key in ("share", "size", *Counts._fields)}
        passes = sum(part["passes"] * part["size"] for part in parts) / sums["size"]
        return {**sums, "passes": passes, "sources": members}

    mixture = outline(run.log[-1].mixture)
    groups = {g: [name for name in names if name in sources] for g, names in mixture.groups.items()}
    tokens, shapes = run.tokens(state.step), []
    if run.settings.positions:
        shapes = timeline_of(mixture, run.settings, state.step, tokens).shapes
    return {
        "step": state.step,
        "tokens": sum(stats["tokens"] for stats in sources.values()),
        "tokens_with_padding": tokens if shapes else None,
        "unit": run.unit,
        "stop": run.stop,
        "settings": dict(vars(run.settings)),
        "shapes": [shape._asdict() for shape in shapes],
        "sources": sources,
        "groups": {name: total(members) for name, members in groups.items() if members},
        "fixed_shares": bool(run.shares),
        "extra": json.loads(run.extra or "{}"),
        "log": [{"step": c.step, "cause": c.cause, "summary": c.summary} for c in run.log],
    }


class Period(NamedTuple):
    """The steps over which one entry of the log was in force."""

    change: Change
    stop: float
    mixture: Mixture
    names: dict[str, str]
    """Maps each source's name in this period to its name in the checkpoint."""
    sizes: dict[str, int]
    folder: str | None
    timeline: Timeline | None = None
    """None where batches have no known shape."""

    def tokens(self, step: int) -> int:
        return self.timeline.tokens_at(step) if self.timeline else 0

    def shapes(self) -> list[Shape]:
        """The shape of the period's first batch, and the later shapes that the schedule sets."""
        if self.timeline is None:
            return []
        step = self.change.step
        first = self.timeline.shape_at(step)._replace(step=step, tokens=self.tokens(step))
        return [first, *(s for s in self.timeline.shapes if step < s.step < self.stop)]

    def steps(self) -> Iterator[int]:
        """The period's first step, and the steps at which the schedule changes something."""
        step: float = self.change.step
        while step < self.stop:
            yield int(step)
            positions = self.timeline.shape_at(step).positions if self.timeline else None
            step = self.mixture.next_change(int(step), self.tokens(int(step)), positions)

    def shares(self, step: int) -> dict[str, Fraction]:
        shares = self.mixture.shares(step, self.sizes, tokens=self.tokens(step))
        return {self.names[name]: share for name, share in shares.items()}


def periods(run: Run) -> list[Period]:
    """A period for each entry of the log except skips. The last period has no end."""
    changes = [c for number, c in enumerate(run.log) if c.cause != "skip" or not number]
    now = {name: name for name in run.sources}
    found: list[Period] = []
    parse = functools.cache(outline)
    for change in reversed(changes):
        mixture = parse(change.mixture)
        names = {name: now.get(name, name) for name in mixture.leaves}
        known = {n: run.sources[names[n]] for n in names if names[n] in run.sources}
        sizes = {name: kept_size(s.fingerprint.size, s.selection) for name, s in known.items()}
        mixture = mixture.with_fixed_shares(decode_shares(change.shares, known))
        stop = found[-1].change.step if found else math.inf
        folder = folder_of(change.file) if change.file else None
        found.append(Period(change, stop, mixture, names, sizes, folder))
        for old, new in change.renamed.items():
            now.pop(new, None)
            now[old] = names[new]
    return list(_with_timelines(found[::-1]))


def _with_timelines(history: list[Period]) -> Iterator[Period]:
    """Fills in token counts, which the log holds only where a schedule needs them."""
    timeline = None
    for period in history:
        change = period.change
        if change.settings.positions and not (timeline and change.cause == "set_shares"):
            earlier = timeline or timeline_of(period.mixture, change.settings)
            tokens = change.at_tokens or earlier.tokens_at(change.step)
            timeline = timeline_of(period.mixture, change.settings, change.step, tokens)
        yield period._replace(timeline=timeline)


def places(history: list[Period]) -> dict[str, list[tuple[tuple[str, ...], str | None]]]:
    """The paths that each source has had, with the folders they are relative to, latest first."""
    found: dict[str, list[tuple[tuple[str, ...], str | None]]] = {}
    for period in reversed(history):
        for name, source in period.mixture.leaves.items():
            if source.path:
                found.setdefault(period.names[name], []).append((source.path, period.folder))
    return {name: list(dict.fromkeys(had)) for name, had in found.items()}
