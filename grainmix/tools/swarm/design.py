"""The small runs that stand for a large run: their shares, and their mixture files."""

import collections
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from grainmix.errors import GrainmixError, listing, quote
from grainmix.limits import MAX_HOLDOUT
from grainmix.recipe.mixture import Mixture
from grainmix.tools.editing import entries_of
from grainmix.tools.sizes import Size
from grainmix.tools.swarm import simplex
from grainmix.tools.swarm.laws import Array
from grainmix.tools.swarm.target import Target
from grainmix.tools.words import amount

_HOLDOUT = 1000
_FEW_RECORDS = 10
_NEVER = "1000T"
_EARLY_REPEATS = (3, 7)
_REPEAT_PERIOD = 16


class Run(NamedTuple):
    """A row of the table of shares."""

    name: str
    kind: str
    seed: Any
    """A number, unless the user has added the row."""
    shares: dict[str, float]


def extended(runs: Sequence[Run], target: Target, count: int) -> list[Run]:
    """`runs`, and after them the first runs of the design that they lack, up to `count`."""

    def key(shares: Mapping[str, float]) -> frozenset[tuple[str, float]]:
        return frozenset(item for item in shares.items() if item[1])

    runs, had = list(runs), collections.Counter(key(run.shares) for run in runs)
    names = {run.name for run in runs}
    numbers = (k for k in itertools.count(len(runs)) if f"run-{k:03}" not in names)
    for kind, point in _design(target):
        if len(runs) >= count:
            break
        shares = {name: float(f"{x:.7g}") for name, x in zip(target.parts, point, strict=True)}
        had[key(shares)] -= 1
        if had[key(shares)] < 0:
            runs.append(Run(f"run-{(number := next(numbers)):03}", kind, number, shares))
    return runs


def _design(target: Target) -> Iterator[tuple[str, Array]]:
    """Without end, the kind and the shares of each run. No source passes its cap."""
    parts = target.parts.values()
    present, sizes, most = np.array([(part.present, part.tokens, part.most) for part in parts]).T
    proportional, even = sizes / sizes.sum(), np.full(len(sizes), 1 / len(sizes))
    # Uniform points alone would seldom come near a mixture in which a few sources dominate.
    families = ((even, 1), (0.8 * present + 0.2 * even, 2), (even, 0.4), (sizes**0.5, 1))
    drawn = [simplex.spread(mean / mean.sum(), c, k) for k, (mean, c) in enumerate(families)]
    turns = itertools.cycle(drawn)
    for kind, shares in ("present", present), ("proportional", proportional), ("even", even):
        yield kind, simplex.capped(shares, most)
    for number in itertools.count(3):
        if number in _EARLY_REPEATS or (number + 1) % _REPEAT_PERIOD == 0:
            yield "repeat", simplex.capped(present, most)
        else:
            yield "spread", simplex.capped(next(next(turns)), most)


def scaled_down(target: Target, sizes: Mapping[str, Size], tokens: int) -> tuple[Target, list[str]]:
    """The run of `tokens` that stands for `target`, and warnings.

    Each source has a holdout, and a sample that the run repeats as often as the target would.
    """
    mixture = Mixture.parse(target.fields)
    ratio, keys, few = tokens / target.tokens, {}, []
    for name, size in sizes.items():
        records = size.kept or math.inf
        if records * ratio < 1:
            raise GrainmixError(
                f"source {quote(name)} has {records:,} records, so a run of {amount(tokens)} "
                "tokens would get less than one. Join the source to another, or raise --tokens to "
                f"{target.tokens // int(records) + 1:,}."
            )
        few += [name] * (records * ratio < _FEW_RECORDS)
        keys[name] = _sample_and_holdout(mixture, name, size, ratio)
    schedule = []
    for number, entry in enumerate(mixture.schedule, 1):
        if entry.step is None:
            times = {"tokens": entry.start, "ramp": entry.ramp}
            scaled = {key: at * tokens // target.tokens for key, at in times.items() if at}
            schedule.append(entry.to_dict() | scaled)
        elif entry.weights or entry.shape:
            raise GrainmixError(
                f"schedule entry {number} begins at a step, which does not tell how far into the "
                'run that is. Give its start and its "ramp" in "tokens".'
            )
    fields = mixture.with_keys(keys, schedule=schedule, stop="never_exhausted").to_dict()
    rough = f"the samples of {listing(few)} have under {_FEW_RECORDS} records. Raise --tokens."
    return Target(fields, target.folder, tokens, target.parts), [rough] * bool(few)


def _sample_and_holdout(mixture: Mixture, name: str, size: Size, ratio: float) -> dict[str, Any]:
    source, keys = mixture.leaves[name], dict[str, Any]()
    stored = size.opened.fingerprint.size if size.opened else math.inf
    if not source.holdout:
        passing = 1 - size.left_out["filtered_records"] / (size.records or 1)
        wanted = min(_HOLDOUT / max(passing, 1e-9), stored / 10, MAX_HOLDOUT)
        keys["holdout"] = max(round(wanted), 1)
    if source.tokens:
        keys["tokens"] = math.ceil(source.tokens * ratio)
    if source.new_files == "adopt":
        keys["new_files"] = "ignore"
    if isinstance(source.sample, int):
        return keys | {"sample": max(round(source.sample * ratio), 1)}
    # A percentage is of the records outside the holdout, and is rounded down.
    percent = float((source.sample or "100%")[:-1]) * ratio
    if size.opened:
        wanted = round((stored - source.holdout) * percent / 100)
        percent = 100 * (wanted + 0.5) / max(stored - keys.get("holdout", source.holdout), 1)
    digits = np.format_float_positional(min(percent, 100), 6, fractional=False, trim="-")
    return keys | {"sample": f"{digits}%"}


def run_fields(small: Target, run: Run) -> dict[str, Any]:
    """The mixture file of one run."""
    fields = small.with_shares(run.shares)
    mixture = Mixture.parse(fields)
    absent = set(Mixture.parse(small.fields).needed()) - set(mixture.needed())
    # Validation covers the sources that have a weight at some point, however late.
    wanted = {key for name in absent for key in (name, *mixture.entries[name].groups)}
    if weights := {name: 1e-6 for name, _ in entries_of(fields["sources"]) if name in wanted}:
        fields["schedule"] = [*fields.get("schedule", ()), {"tokens": _NEVER, "weights": weights}]
    return fields
