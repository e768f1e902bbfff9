"""A mixture file with weights that follow from the sizes of its sources."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from grainmix.change.steering import with_unit_of
from grainmix.errors import GrainmixError, listing
from grainmix.recipe.load import load_mixture
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.source import Source
from grainmix.text.reading import Reading
from grainmix.tools.editing import entries_of, relocated, top_level
from grainmix.tools.sizes import sizes_for_planning, survey

Rule = Callable[[dict[str, float]], dict[str, float]]
"""From sizes to shares."""


class Reweighed(NamedTuple):
    """A mixture with new weights, and the sizes that the weights come from."""

    fields: dict[str, Any]
    """The content of the new mixture file."""
    unit: str
    sizes: dict[str, float]
    estimated: set[str]
    shares: dict[str, float]
    warnings: list[str]


def reweigh(
    mixture: Mixture,
    rule: Rule,
    reading: Reading,
    unit: str | None = None,
    folder: str | None = None,
    sample: int | None = None,
) -> Reweighed:
    """Weighs the sources that have a share at step 0, by their sizes in `unit`.

    Args:
        unit: By default the mixture's own, or "tokens" if only those are known.
        folder: Where the file will be. With none, its paths work from anywhere.
    """
    names, own = list(mixture.shares(0)), mixture.unit
    if own == "by_format" and not unit:
        opened = {n: s.opened for n, s in survey(mixture, names, reading, 1)[0].items() if s.opened}
        own = with_unit_of(mixture, opened).unit
    by_records = (unit or own) == "records"
    found, warnings = sizes_for_planning(
        mixture, names, reading, 1 if by_records else sample, by_records=by_records
    )
    if by_records and (uncounted := [n for n, size in found.items() if size.records is None]):
        cause = f"no files tell how many records {listing(uncounted, 3)} have"
        if unit:
            raise GrainmixError(f"{cause}. Correct their paths, or use --unit tokens.")
        done = reweigh(mixture, rule, reading, "tokens", folder, sample)
        return done._replace(warnings=[f'{cause}, so "unit" is now "tokens".', *done.warnings])
    unit = "records" if by_records else "tokens"
    kept = {name: (s.records or 0) - sum(s.left_out.values()) for name, s in found.items()}
    sizes = {n: float(kept[n]) if by_records else s.tokens for n, s in found.items() if s.kept != 0}
    try:
        shares = rule(sizes)
    except GrainmixError as error:
        raise GrainmixError(f"{error} Sizes are in {unit}; --unit changes that.") from None

    fields = relocated(mixture, folder, unit)
    weights = _weights(mixture.sources, shares, keep_scale=bool(mixture.schedule))
    for name, entry in entries_of(top_level(fields)):
        if name in weights:
            entry["weight"] = float(f"{weights[name]:.12g}")
    load_mixture(fields)
    warnings = [] if by_records else warnings
    warnings += ["the schedule is kept, and moves these weights later."] * bool(mixture.schedule)
    estimated = {name for name, size in found.items() if size.is_estimate and not by_records}
    return Reweighed(fields, unit, sizes, estimated, shares, warnings)


def _weights(
    members: Mapping[str, Source], shares: Mapping[str, float], keep_scale: bool
) -> dict[str, float]:
    """A weight for each of `members` and for all below them. Siblings sum to 1.

    With `keep_scale`, siblings keep their old sum, so that a schedule's weights still fit.
    """

    def share_of(name: str, source: Source) -> float:
        if source.sources is None:
            return shares.get(name, 0.0)
        return sum(share_of(*member) for member in source.sources.items())

    parts = {name: share_of(name, source) for name, source in members.items()}
    before = sum(members[name].weight or 0 for name in parts if parts[name])
    scale = (before if keep_scale and before else 1) / sum(parts.values())
    weights = {n: part * scale for n, part in parts.items() if part or members[n].weight is None}
    for name, source in members.items():
        if source.sources is not None and parts[name]:
            weights |= _weights(source.sources, shares, keep_scale)
    return weights
