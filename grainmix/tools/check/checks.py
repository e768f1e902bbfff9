"""Everything that is wrong with a mixture and its data, found in one go."""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from grainmix.change.late_starts import check_new_schedule
from grainmix.change.steering import with_unit_of
from grainmix.errors import GrainmixError, listing, printable, quote
from grainmix.limits import MAX_RECORDS
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.source import Source
from grainmix.sources.catalog.checks import check_distinct, check_tokenizers, costly_shuffles
from grainmix.sources.reader import Reader
from grainmix.sources.source import OpenSource
from grainmix.storage.paths import expand
from grainmix.tools.check.show import Shown, first_records
from grainmix.tools.editing import as_typed, entries_of, folder_of, top_level
from grainmix.tools.forecast.rates import Rates
from grainmix.tools.setup import load_setup, reading_of, shape_of
from grainmix.tools.sizes import Fallback, Size, reading_warnings, survey

FAR_OFF = 1.5
"""A warning is given if a source's shares of records and of tokens differ by over this factor."""


@dataclass
class Findings:
    """What `check` reports, under the keys of its JSON."""

    unit: str | None = None
    sources: dict[str, dict[str, Any]] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    records: list[Shown] = field(default_factory=list)

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Adds an error to the findings in place of raising it."""
        try:
            yield
        except GrainmixError as error:
            self.errors.append(str(error))


def check_mixture(
    file: str,
    given: Mapping[str, Any],
    split: str | None = None,
    sample: int | None = None,
    deep: bool = False,
    show: int = 0,
) -> Findings:
    """Parses `file`, opens its sources and reads some of their records, or all if `deep`.

    `given` holds arguments of `Loader`. The findings hold the first `show` records of each source.
    """
    found = Findings()
    try:
        mixture, arguments, _ = load_setup(file, split, needs_shapes=False)
        is_whole = True
    except GrainmixError as error:
        found.errors += str(error).split("\n")
        if (salvaged := _salvage(file)) is None:
            return found
        mixture, arguments, is_whole = salvaged, {}, False
    reading = reading_of(arguments := arguments | dict(given))
    sizes, errors = survey(
        mixture, sorted(mixture.needed()), reading, MAX_RECORDS if deep else sample
    )
    found.errors += errors.values()
    found.warnings += reading_warnings(reading)
    for name in sorted(mixture.needed() - sizes.keys() - errors.keys()):
        found.warnings.append(f"source {quote(name)} has no share, as all its files are excluded.")
    pairs = [name for name in sizes if mixture.leaves[name].chosen is not None]
    if 0 < len(pairs) < len(sizes):
        found.warnings.append(
            f"only {listing(map(quote, pairs))} hold preference pairs, and a Loader takes either "
            "pairs or other sources. Divide the mixture, or use mix()."
        )
    for name, size in sizes.items():
        found.sources[name] = _describe(size)
        _check_source(name, size, found)
        with found.noting():
            size.check_fits(shape_of(arguments, mixture))
    opened = [size.opened for size in sizes.values() if size.opened]
    by_name = {source.name: source for source in opened}
    found.warnings += costly_shuffles(by_name)
    _check_overlaps(opened, found)
    own = None if isinstance(reading.tokenizer, Fallback) else reading.tokenizer
    with found.noting(), Reader() as reader:
        check_tokenizers(opened, own, reader)
    found.records = first_records(opened, show)
    if is_whole:
        with found.noting():
            mixture = with_unit_of(mixture, by_name)
            found.unit = "tokens" if mixture.counts_tokens else "records"
            check_new_schedule(mixture, by_name)
    if found.unit and not errors and all(size.measured for size in sizes.values()):
        _add_shares(mixture, sizes, found)
    return found


def _salvage(file: str) -> Mixture | None:
    """The sources of a faulty file whose paths can still be tried."""
    try:
        fields = as_typed(expand(file))
    except GrainmixError:
        return None
    sound: dict[str, Source] = {}
    known = Source.model_fields.keys() - {"weight", "max_epochs", "overflow"}
    for name, entry in entries_of(top_level(fields) if isinstance(fields, dict) else {}):
        is_source = "sources" not in entry and isinstance(entry.get("path"), str | list)
        if is_source and entry.get("weight") != 0:
            options = {key: entry[key] for key in entry.keys() & known}
            try:
                sound |= Mixture.parse({"sources": {name: options}}).sources
            except GrainmixError:
                continue
    origin = os.path.join(folder_of(expand(file)), os.path.basename(file))
    fields = {"sources": {name: source.options() for name, source in sound.items()}}
    return Mixture.parse(fields, origin) if sound else None


def _describe(size: Size) -> dict[str, Any]:
    assert size.opened is not None
    assert size.lengths is not None
    kept = size.lengths.read - size.lengths.excluded - size.lengths.filtered
    return {
        "files": len(size.opened.paths),
        "records": size.records,
        "records_read": size.lengths.read + size.lengths.bad,
        "bad_records": size.lengths.bad,
        **size.left_out,
        "mean_length": size.lengths.mean() * size.lengths.read / max(kept, 1),
        "longest": int(size.lengths.values.max(initial=0)),
        "tokens": round(size.measured),
        "estimated": size.is_sampled,
        "error": size.error,
        "record_share": None,
        "token_share": None,
    }


def _check_source(name: str, size: Size, found: Findings) -> None:
    assert size.opened is not None
    assert size.lengths is not None
    who, lengths = f"source {quote(name)}", size.lengths
    of_read = f"of the {lengths.read + lengths.bad:,} records read"
    found.warnings += size.opened.warnings
    if lengths.bad and not lengths.read:
        found.errors.append(f"{lengths.faults[0]} None {of_read} can be used.")
        return
    found.errors += lengths.faults
    if lengths.bad > len(lengths.faults):
        found.errors.append(f"{who}: {lengths.bad:,} {of_read} are bad, those above included.")
    omitted = lengths.excluded + lengths.filtered
    if omitted == lengths.read:
        report = found.warnings if size.is_sampled else found.errors
        report.append(f"{who}: all {of_read} are excluded or filtered out. Check both keys.")
    elif not lengths.mean():
        found.errors.append(f"{who}: all {of_read} are empty. Check its field.")
    elif empty := int(lengths.counts[lengths.values == 0].sum()) - omitted:
        found.warnings.append(f"{who}: {empty:,} {of_read} are empty, and would be dropped.")
    selector = size.opened.selector
    if selector and not size.is_sampled and lengths.excluded == selector.absent:
        for listed, exclude in zip(selector.lists, size.opened.decoder.source.lists, strict=True):
            if listed.key in selector.keys and len(listed.hashes) and exclude.owner is None:
                example, _ = next(listed.entries())
                found.warnings.append(
                    f"{who}: no record has one of the {len(listed.hashes):,} keys that it "
                    f"excludes, such as {quote(example)}. Compare them with the field "
                    f"{quote(listed.key)}."
                )
    if size.declared and abs(size.measured / size.declared - 1) > 0.05 + 4 * size.error:
        found.warnings.append(
            f'{who} declares {size.declared:,} "tokens" and holds about {size.measured:,.0f}. '
            "Correct the number, or plans will be wrong."
        )


def _check_overlaps(sources: list[OpenSource], found: Findings) -> None:
    by_name = {source.name: source for source in sources}
    pairs = dict(_overlaps(sources))
    for names, (count, path) in pairs.items():
        try:
            check_distinct([by_name[name] for name in names])
        except GrainmixError as error:
            found.errors.append(str(error))
        else:
            found.warnings.append(
                f"sources {quote(names[0])} and {quote(names[1])} share {count:,} records, as in "
                f'{printable(path)}. Narrow a path or a "slice", or those records come twice as '
                "often."
            )
    originals: dict[str, str] = {}
    for source in sources:
        first = originals.setdefault(source.fingerprint.digest + source.selection, source.name)
        if first != source.name and (first, source.name) not in pairs and source.paths[0]:
            found.warnings.append(
                f"sources {quote(first)} and {quote(source.name)} look like copies: their files "
                "have the same names, counts, and first and last records. Keep one."
            )


def _overlaps(sources: list[OpenSource]) -> Iterator[tuple[tuple[str, str], tuple[int, str]]]:
    """Pairs of sources that read the same records alike, with a running count and a file."""
    uses: dict[object, list[tuple[int, int, str]]] = defaultdict(list)
    shared: dict[tuple[str, str], int] = defaultdict(int)
    for source in sources:
        mark = source.fingerprint
        fields = tuple(sorted(item for item in mark.reading.items() if item[0] != "shuffle"))
        firsts = itertools.accumulate(mark.counts, initial=0)
        for path, first, count in zip(source.paths, firsts, mark.counts, strict=False):
            start, stop = max(mark.start - first, 0), min(mark.stop - first, count)
            if path and start < stop:
                earlier = uses[os.path.realpath(path), fields, source.selection]
                for other_start, other_stop, other in earlier:
                    common = min(stop, other_stop) - max(start, other_start)
                    if common > 0 and other != source.name:
                        shared[other, source.name] += common
                        yield (other, source.name), (shared[other, source.name], path)
                        break
                earlier.append((start, stop, source.name))


def _add_shares(mixture: Mixture, sizes: Mapping[str, Size], found: Findings) -> None:
    """Adds each source's shares of records and of tokens at step 0."""
    measured = {name: Size(None, s.records, s.opened, s.lengths) for name, s in sizes.items()}
    rates = Rates(mixture, measured, shape_of({}))
    reads = rates.reads(rates.shares(0))
    records, tokens = reads * rates.kept / (reads @ rates.kept), reads * rates.tokens
    far = []
    for name, by_records, by_tokens in zip(sizes, records.tolist(), tokens.tolist(), strict=True):
        found.sources[name] |= {"record_share": by_records, "token_share": by_tokens}
        if max(by_records, by_tokens) > FAR_OFF * min(by_records, by_tokens):
            text = f"{quote(name)} is {by_records:.1%} of records and {by_tokens:.1%} of tokens"
            far.append((-abs(by_records - by_tokens), text))
    if far and found.unit == "records" and not mixture.is_union:
        found.warnings.append(
            f"the weights count records, which differ in length: "
            f"{listing((text for _, text in sorted(far)), 3)}. For shares of tokens, write "
            '"unit": "tokens".'
        )
