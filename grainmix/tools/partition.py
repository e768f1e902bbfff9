"""`weights --by`: turns a source into a group with a member for each value of some fields."""

import datetime
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from grainmix.errors import GrainmixError, listing, quote, shown, suggest
from grainmix.formats.chunk import Int64s
from grainmix.limits import MAX_SOURCES
from grainmix.recipe.load import load_mixture
from grainmix.recipe.mixture import Mixture
from grainmix.sources.catalog.opening import open_sources
from grainmix.sources.reader import Reader
from grainmix.sources.select.fields import Fields
from grainmix.sources.select.scan import Kept
from grainmix.sources.select.tokens import measured_tokens
from grainmix.sources.source import OpenSource
from grainmix.text.reading import Reading
from grainmix.tools.editing import entries_of, relocated, top_level
from grainmix.tools.forecast.reweigh import Reweighed, Rule
from grainmix.tools.sizes import SAMPLE, reading_warnings

_SAMPLES_IN_ALL = 200_000
_LEAST_SAMPLE = 64


def partition(
    mixture: Mixture,
    name: str | None,
    by: Sequence[str],
    rule: Rule | None,
    reading: Reading,
    unit: str | None = None,
    folder: str | None = None,
    sample: int | None = None,
) -> Reweighed:
    """Divides the source `name` by the fields `by`. Without a `rule`, members get no weights.

    Args:
        folder: Where the file will be. With none, its paths work from anywhere.
    """
    name, unit = _chosen(mixture, name), unit or mixture.unit
    sizes, members, estimated = dict[str, float](), dict[str, dict[str, Any]](), set[str]()
    with Reader() as reader:
        source = open_sources(mixture, [name], reading, reader)[name]
        if unit == "by_format":
            unit = "tokens" if source.is_token_file else "records"
        fields = Fields(source, mixture.folder, reader)
        fields.check_names(by)
        parts = _parts(source, fields, by, Kept(source, reader, 0).stored())
        most = sample or max(_LEAST_SAMPLE, min(SAMPLE, _SAMPLES_IN_ALL // max(len(parts), 1)))
        for values, indices in parts:
            member = _unused("/".join([name, *map(_word, values)]), mixture.entries, members)
            if source.has_lengths:
                tokens = int(fields.lengths(indices).sum())
            else:
                tokens = measured_tokens(source, indices, most, reader)
                estimated.update([member] * (len(indices) > most and unit == "tokens"))
            members[member] = {"filter": list(map(_condition, by, values))}
            if tokens and not reading_warnings(reading):  # bytes must not pass for tokens
                members[member]["tokens"] = tokens
            sizes[member] = max(tokens, 1) if unit == "tokens" else len(indices)
    shares = rule(sizes) if rule else {n: size / sum(sizes.values()) for n, size in sizes.items()}
    for member in members if rule else ():
        members[member]["weight"] = float(f"{shares[member]:.12g}")

    written = relocated(mixture, folder, unit)
    group = dict(entries_of(top_level(written)))[name]
    group.pop("tokens", None)
    group["sources"] = members
    load_mixture(written)
    warnings = reading_warnings(reading) * (unit == "tokens")
    if unknown := [field for field in by if field not in fields.names]:
        warnings.append(
            f'each member must read all records of {quote(name)}. Give it an "index", and run '
            f"`grainmix index` with --fields {','.join(unknown)}."
        )
    return Reweighed(written, unit, sizes, estimated, shares, warnings)


def _chosen(mixture: Mixture, name: str | None) -> str:
    if name is None and len(mixture.leaves) > 1:
        raise GrainmixError(
            f"--by divides one source. Name one of {listing(mixture.leaves)} with --source."
        )
    if (name := name or next(iter(mixture.leaves))) not in mixture.leaves:
        raise GrainmixError(f"no source is named {quote(name)}. {suggest(name, mixture.leaves)}")
    if isinstance(mixture.leaves[name].sample, int):
        raise GrainmixError(
            f'source {quote(name)} has a count as its "sample", which each member would take for '
            "itself. Give a percentage."
        )
    return name


def _parts(
    source: OpenSource, fields: Fields, by: Sequence[str], kept: Int64s
) -> list[tuple[list[Any], Int64s]]:
    """Each combination of values that the `kept` records have, and those records."""
    who, columns = f"source {quote(source.name)}", list(map(fields.column, by))
    if not len(kept):
        raise GrainmixError(f"{who} keeps no record. Exclude fewer.")
    codes = np.stack([column.codes[kept] for column in columns])
    order = np.lexsort(codes[::-1])
    firsts = np.flatnonzero(np.append(True, np.diff(codes[:, order]).any(0)))
    if len(firsts) > MAX_SOURCES:
        raise GrainmixError(
            f"{who} has {len(firsts):,} values of {listing(map(quote, by))}, and a mixture may "
            f"have {MAX_SOURCES:,} sources. Name a field with fewer, such as a score's percentile."
        )
    return [
        ([column.values[int(column.codes[indices[0]])].as_py() for column in columns], indices)
        for indices in np.split(kept[order], firsts[1:])
    ]


def _condition(field: str, value: Any) -> list[Any]:
    if value is None:
        return [field, "in", [None]]
    if isinstance(value, datetime.date):
        return [field, "==", value.isoformat()]
    if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return [field, "==", value]
    raise GrainmixError(
        f"the field {quote(field)} holds {shown(value)}, which no filter can name. Store null or "
        'another value in its place, or leave such records out with a "filter".'
    )


def _word(value: Any) -> str:
    text = "null" if value is None else str(value)[:40]
    return "".join(c if c.isalnum() or c in "-." else "_" for c in text) or "_"


def _unused(name: str, *taken: Any) -> str:
    while any(name in names for names in taken):
        name += "_"
    return name
