"""Writing a run's log of changes as one mixture file with a schedule."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

from grainmix.errors import listing
from grainmix.recipe.schedule import SHAPE, weights_at
from grainmix.recipe.values import exact
from grainmix.state.mixtures import recipe_digest
from grainmix.state.model import Run
from grainmix.state.selection import lists_of, part_of
from grainmix.tools.editing import entries_of, move_paths
from grainmix.tools.history.log import Period, periods


def as_schedule(run: Run) -> tuple[dict[str, Any], list[str]]:
    """A mixture file whose schedule makes the run's changes, and warnings of any left out.

    Groups are flattened. Sources have their first names, from which their order is derived.
    `unit`, `stop` and each source's keys are those that the run or the source began with.
    """
    history = periods(run)
    first_names: dict[str, str] = {}
    entries: dict[str, dict[str, Any]] = {}
    began: dict[str, float] = {}
    redrawn: set[str] = set()
    turns = [list(_turns(period)) for period in history]
    for period, own in zip(history, turns, strict=True):
        for step, weights, _ in own:
            began = {period.names[name]: step for name, w in weights.items() if w} | began
    for period in history:
        if period.change.cause == "set_shares" and first_names.keys() >= set(period.names.values()):
            continue
        typed = dict(entries_of(period.mixture.spelled_out().to_dict()["sources"]))
        for name in period.mixture.needed(period.change.step, period.tokens(period.change.step)):
            unique = f"{name} (from step {period.change.step})" if name in entries else name
            first = first_names.setdefault(period.names[name], unique)
            entry = {k: v for k, v in typed[name].items() if k != "data" and not callable(v)}
            move_paths(entry, period.folder)
            if cap := period.mixture.entries[name].max_epochs:
                entry["max_epochs"] = cap
            has_begun = began.get(period.names[name], math.inf) < period.change.step
            if not (has_begun and first in entries):
                entries[first] = entry | {"weight": 0}
            elif name in period.change.redrawn:
                redrawn.add(first)
            elif first not in redrawn:
                entries[first] |= _moved_paths(entries[first], entry)

    schedule: list[dict[str, Any]] = []
    current = dict.fromkeys(entries, 0.0)
    for period, own in zip(history, turns, strict=True):
        for step, weights, ramp in own:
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
    schedule += [{"step": c.step, "skip": c.skipped} for c in run.log if c.skipped]
    schedule = sorted(schedule + _shape_entries(history), key=lambda entry: entry["step"])
    start = history[0].mixture
    options: dict[str, str] = {"unit": "tokens" if start.counts_tokens else "records"}
    options |= {} if start.stop == "never_exhausted" else {"stop": start.stop}
    fields = {**options, "sources": entries, **({"schedule": schedule} if schedule else {})}
    return fields, _left_out(run, history)


def _moved_paths(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of a source's later entry that only say where its files are now."""
    lists = {recipe_digest(json.dumps({"exclude": e.get("exclude", [])})) for e in (old, new)}
    keys = ["path", "index", "attributes", *["exclude"] * (len(lists) == 1)]
    return {key: new[key] for key in keys if key in old and key in new}


def _shape_entries(history: list[Period]) -> list[dict[str, Any]]:
    """An entry for each change from the shape that the loader was first given."""
    shapes = {shape.step: shape for period in history for shape in period.shapes()}
    given = next((p.change.settings for p in history if p.timeline), None)
    return [
        {"step": new.step, **changed}
        for old, new in zip([given, *shapes.values()], shapes.values(), strict=False)
        if (changed := {k: getattr(new, k) for k in SHAPE if getattr(new, k) != getattr(old, k)})
    ]


def _turns(period: Period) -> Iterator[tuple[int, dict[str, float], int]]:
    """Each change as (step, weights, ramp). Under groups or an edit, a ramp becomes its stairs."""
    mixture = period.mixture
    is_flat = len(mixture.entries) == len(mixture.leaves) and not mixture.is_union
    is_flat &= not mixture.fixed_shares and all(e.clock == "step" for e in mixture.schedule)
    schedule = [entry for entry in mixture.full_schedule if "weights" in entry.subjects]
    start = {name: exact(source.weight or 0) for name, source in mixture.leaves.items()}

    def weights(step: int) -> dict[str, float]:
        if mixture.fixed_shares:
            return dict(mixture.fixed_shares)
        if is_flat:
            return _as_floats(mixture.weights(step))
        return _as_floats(mixture.shares(step, period.sizes, tokens=period.tokens(step)))

    stairs = {period.change.step, *(stair for entry in schedule for stair in entry.stairs())}
    turns = dict.fromkeys(step for step in period.steps() if step in stairs or not is_flat)
    ramps = []
    for entry in schedule if is_flat else ():
        end = entry.start + entry.ramp
        is_free = entry.start not in turns or entry.start == 0
        if is_free and period.change.step <= entry.start < end <= period.stop:
            earlier = [e for e in schedule if e.start <= entry.start]
            ramps.append((entry.start, _as_floats(weights_at(end, 0, start, earlier)), entry.ramp))
            follows = any(e.start == end and not e.ramp for e in schedule)
            for stair in entry.stairs()[: -1 if follows else None]:
                turns.pop(stair, None)
    plain = [(step, weights(step), 0) for step in turns]
    yield from sorted(plain + ramps, key=lambda turn: (turn[0], turn[2]))


def _as_floats(weights: Mapping[str, Fraction]) -> dict[str, float]:
    """Keeps the ratios exact if floats allow, since a rounded weight can change the order."""
    if any(exact(float(weight)) != weight for weight in weights.values()):
        scale = math.lcm(*(weight.denominator for weight in weights.values()))
        if scale * max(weights.values()) < 2**53:
            return {name: float(weight * scale) for name, weight in weights.items()}
    return {name: float(weight) for name, weight in weights.items()}


def _short(weight: float) -> float:
    return int(weight) if weight.is_integer() else weight


def _changes_of_data(history: list[Period]) -> Iterator[str]:
    """Files arrive and lists grow without an edit of the mixture, so only the log shows these."""
    excluded: dict[str, object] = {}
    for period in history:
        change = period.change
        yield from (f"the files of {period.names[name]}" for name in change.adopted)
        for name in period.mixture.needed(change.step, period.tokens(change.step)):
            final = period.names[name]
            if name in change.selected or final not in excluded:
                selection = change.selected.get(name, "")
                parts = [part_of(selection, "files"), *lists_of(selection)]
                if excluded.setdefault(final, parts) != parts:
                    yield f"the exclusions of {final}"


def _left_out(run: Run, history: list[Period]) -> list[str]:
    rules: dict[str, set[object]] = defaultdict(set)
    objects = set()
    for period in history:
        mixture = period.mixture
        unit = "tokens" if mixture.counts_tokens else "records"
        found = {**vars(period.change.settings.essential), "unit": unit, "stop": mixture.stop}
        del found["even_end"]  # it is saved only where a cap or a stop rule makes it matter
        for name, source in mixture.leaves.items():
            for key in ("filter", "holdout", "sample", "mask_repeats"):
                found[f"{key} of {period.names[name]}"] = getattr(source, key)
            found[f"max_epochs of {period.names[name]}"] = mixture.entries[name].max_epochs
            found[f"overflow of {period.names[name]}"] = source.overflow
            if source.data is not None or callable(source.transform):
                objects.add(period.names[name])
        for key, value in found.items():
            rules[key].add(None if key in SHAPE else value)
    warnings = []
    changed = [key for key, values in rules.items() if len(values) > 1]
    if changed := changed + list(dict.fromkeys(_changes_of_data(history))):
        warnings.append(
            f"a schedule holds only weights and shapes. The run also changed {listing(changed)}."
        )
    if any(change.redrawn for change in run.log):
        warnings.append("the run redrew its sources, which a schedule cannot do.")
    if any(period.mixture.kept_groups for period in history):
        warnings.append('groups are flattened, so "keep_share" is lost.')
    if run.log[0].step:
        warnings.append(f"the log begins at step {run.log[0].step:,}. Earlier weights are unknown.")
    if objects:
        warnings.append(
            f"the data or transform of {listing(sorted(objects))} is a Python object. Add it."
        )
    return warnings
