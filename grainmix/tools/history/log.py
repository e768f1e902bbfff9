"""What a checkpoint says of its run: where it stands, and how its weights moved."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

from grainmix.errors import listing
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.schedule import weights_at
from grainmix.recipe.values import exact
from grainmix.state.mixtures import outline
from grainmix.state.model import Change, Run, State
from grainmix.state.stats import source_stats
from grainmix.tools.editing import entries_of, folder_of, moved


def describe(state: State) -> dict[str, Any]:
    """The step, settings, sources and log, as JSON data."""
    run, sources = state.run, source_stats(state)
    for name, stats in sources.items():
        source = run.sources[name]
        live = "exhausted" if stats["exhausted"] else "active"
        stats["status"] = live if source.share else "parked" if source.started else "waiting"
        stats |= {"size": source.fingerprint.size, "files": len(source.fingerprint.files)}
        stats["cap"] = source.cap
    return {
        "step": state.step,
        "tokens": sum(stats["tokens"] for stats in sources.values()),
        "unit": run.unit,
        "stop": run.stop,
        "settings": dict(vars(run.settings)),
        "sources": sources,
        "log": [{"step": c.step, "cause": c.cause, "summary": c.summary} for c in run.log],
    }


class Period(NamedTuple):
    """The steps over which one entry of the log was in force."""

    change: Change
    stop: float
    mixture: Mixture
    names: dict[str, str]
    """From the names of its sources to those that they have now."""
    sizes: dict[str, int]
    folder: str | None

    def steps(self) -> Iterator[int]:
        """Its first step, and those at which its schedule moves the weights."""
        step: float = self.change.step
        while step < self.stop:
            yield int(step)
            step = self.mixture.next_change(int(step))

    def shares(self, step: int) -> dict[str, Fraction]:
        return {self.names[n]: share for n, share in self.mixture.shares(step, self.sizes).items()}


def periods(run: Run) -> list[Period]:
    """One for each entry of the log but skips. The last has no end."""
    changes = [c for number, c in enumerate(run.log) if c.cause != "skip" or not number]
    now = {name: name for name in run.sources}
    found: list[Period] = []
    for change in reversed(changes):
        mixture = outline(change.mixture)
        names = {name: now.get(name, name) for name in mixture.leaves}
        known = {n: run.sources[names[n]] for n in names if names[n] in run.sources}
        sizes = {name: source.fingerprint.size for name, source in known.items()}
        stop = found[-1].change.step if found else math.inf
        folder = folder_of(change.file) if change.file else None
        found.append(Period(change, stop, mixture, names, sizes, folder))
        for old, new in change.renamed.items():
            now.pop(new, None)
            now[old] = names[new]
    return found[::-1]


def places(history: list[Period]) -> dict[str, list[tuple[tuple[str, ...], str | None]]]:
    """The paths that each source has had, and the folders that they go by, latest first."""
    found: dict[str, list[tuple[tuple[str, ...], str | None]]] = {}
    for period in reversed(history):
        for name, source in period.mixture.leaves.items():
            if source.path:
                found.setdefault(period.names[name], []).append((source.path, period.folder))
    return {name: list(dict.fromkeys(had)) for name, had in found.items()}


def as_schedule(run: Run) -> tuple[dict[str, Any], list[str]]:
    """A mixture file whose schedule makes the run's changes of weight, and what it cannot make.

    Groups are flattened. Sources have their first names, from which their order is derived.
    `unit` and `stop` are those that the run began with.
    """
    history = periods(run)
    first_names: dict[str, str] = {}
    entries: dict[str, dict[str, Any]] = {}
    for period in history:
        typed = dict(entries_of(period.mixture.to_dict()["sources"]))
        for name in period.mixture.needed(period.change.step):
            unique = f"{name} (from step {period.change.step})" if name in entries else name
            first = first_names.setdefault(period.names[name], unique)
            entry = {k: v for k, v in typed[name].items() if k != "data" and not callable(v)}
            if "path" in entry:
                entry["path"] = moved(entry["path"], period.folder)
            if cap := period.mixture.entries[name].max_epochs:
                entry["max_epochs"] = cap
            entries[first] = entry | {"weight": 0}

    schedule: list[dict[str, Any]] = []
    current = dict.fromkeys(entries, 0.0)
    for period in history:
        for step, weights, ramp in _turns(period):
            named = {first_names[period.names[name]]: w for name, w in weights.items() if w}
            wanted = dict.fromkeys(entries, 0.0) | named
            changed = {name: _short(w) for name, w in wanted.items() if w != current[name]}
            if step == history[0].change.step and not ramp:
                for name, weight in changed.items():
                    entries[name]["weight"] = weight
            elif changed:
                schedule.append(
                    {"step": step, "weights": changed, **({"ramp": ramp} if ramp else {})}
                )
            current = wanted
    start = history[0].mixture
    options: dict[str, str] = {"unit": "records" if start.is_union else start.unit}
    options |= {} if start.stop == "never_exhausted" else {"stop": start.stop}
    fields = {**options, "sources": entries, **({"schedule": schedule} if schedule else {})}
    return fields, _left_out(run, history)


def _turns(period: Period) -> Iterator[tuple[int, dict[str, float], int]]:
    """Each step, weights and ramp. A ramp that groups or an edit cut up comes stair by stair."""
    mixture = period.mixture
    is_flat = len(mixture.entries) == len(mixture.leaves) and not mixture.is_union
    start = {name: exact(source.weight or 0) for name, source in mixture.leaves.items()}

    def weights(step: int) -> dict[str, float]:
        if is_flat:
            return _as_floats(weights_at(step, start, mixture.schedule))
        return _as_floats(mixture.shares(step, period.sizes))

    turns = dict.fromkeys(period.steps())
    ramps = []
    for entry in mixture.schedule:
        end = entry.step + entry.ramp
        is_free = entry.step not in turns or entry.step == 0
        is_whole = period.change.step <= entry.step < end <= period.stop
        if is_flat and is_free and is_whole:
            earlier = [e for e in mixture.schedule if e.step <= entry.step]
            ramps.append((entry.step, _as_floats(weights_at(end, start, earlier)), entry.ramp))
            follows = any(e.step == end and not e.ramp for e in mixture.schedule)
            for stair in entry.stairs()[: -1 if follows else None]:
                turns.pop(stair, None)
    plain = [(step, weights(step), 0) for step in turns]
    yield from sorted(plain + ramps, key=lambda turn: (turn[0], turn[2]))


def _as_floats(weights: Mapping[str, Fraction]) -> dict[str, float]:
    """In the very same ratios if floats can hold them, since the last digit can move a record."""
    if any(exact(float(weight)) != weight for weight in weights.values()):
        scale = math.lcm(*(weight.denominator for weight in weights.values()))
        if scale * max(weights.values()) < 2**53:
            return {name: float(weight * scale) for name, weight in weights.items()}
    return {name: float(weight) for name, weight in weights.items()}


def _short(weight: float) -> float:
    return int(weight) if weight.is_integer() else weight


def _left_out(run: Run, history: list[Period]) -> list[str]:
    rules: dict[str, set[object]] = defaultdict(set)
    objects = set()
    for period in history:
        mixture = period.mixture
        unit = "records" if mixture.is_union else mixture.unit
        found = {**vars(period.change.settings.essential), "unit": unit, "stop": mixture.stop}
        for name, source in mixture.leaves.items():
            found[f"max_epochs of {period.names[name]}"] = mixture.entries[name].max_epochs
            found[f"overflow of {period.names[name]}"] = source.overflow
            if source.data is not None or callable(source.transform):
                objects.add(period.names[name])
        for key, value in found.items():
            rules[key].add(value)
    warnings = []
    if changed := [key for key, values in rules.items() if len(values) > 1]:
        warnings.append(
            f"a schedule holds only weights, and the run also changed {listing(changed)}."
        )
    if any(change.cause == "skip" for change in run.log):
        warnings.append("the run skipped batches, which a schedule cannot do.")
    if run.log[0].step:
        warnings.append(f"the log begins at step {run.log[0].step:,}. Earlier weights are unknown.")
    if objects:
        warnings.append(
            f"the data or transform of {listing(sorted(objects))} is a Python object. Add it."
        )
    return warnings
