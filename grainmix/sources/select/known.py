"""Settling a filter from the fields that are known, so that it reads no record that it rejects."""

from collections.abc import Collection
from dataclasses import replace

from grainmix.errors import GrainmixError, quote
from grainmix.formats.records import BadRecord
from grainmix.recipe.defaults import Alternatives
from grainmix.sources.select.columns import meeting
from grainmix.sources.select.fields import Pools
from grainmix.sources.select.scan import plain_selector
from grainmix.sources.select.selector import Selector
from grainmix.sources.source import OpenSource
from grainmix.state.fingerprint import digest_of
from grainmix.state.selection import Part, part_of


def filter_only(
    source: OpenSource, filter: Alternatives, pools: Pools, saved: Collection[str] = ()
) -> Selector:
    """A selector with which `judge` tries any filter, such as an earlier one, on `source`."""
    return with_known(source, replace(plain_selector(source), filter=filter), pools, saved)


def with_known(
    source: OpenSource, selector: Selector, pools: Pools, saved: Collection[str] = ()
) -> Selector:
    """`selector` with the records that meet its conditions on known fields.

    Args:
        saved: The selections, in the run's state, that the attributes must still agree with.
    """
    entry, who = source.decoder.source, f"source {quote(source.name)}"
    names = [condition[0] for some in selector.filter for condition in some]
    names += [records.key for records in selector.lists if records.key]
    if not (entry.attributes or (names and (entry.index or source.is_token_file))):
        return selector
    fields = pools.of(source)
    fields.check_names(names)
    columns = {name: fields.column(name) for name in names if name in fields.names}
    settled = [[c for c in some if c[0] in columns] for some in selector.filter]
    try:
        met = [meeting(some, columns) if some else None for some in settled if any(settled)]
    except BadRecord as error:
        raise GrainmixError(f"{who}: {error}") from None
    digests = {}
    for name in sorted(filter(fields.is_attribute, columns)):
        files = source.fingerprint.files[: len(source.paths) - source.fingerprint.adopted]
        kind = f"attribute-{digest_of([name, len(files), source.fingerprint.ends])[:8]}"
        digests[kind] = part = Part(1, fields.digest(name))
        if any(kind in one and part_of(one, kind) != part for one in saved):
            raise GrainmixError(
                f'{who}: the column {quote(name)} of its "attributes" has other values than when '
                "saved, so records could be lost or repeated. Restore the column. To use the new "
                "values, add them under another name, and name that in the mixture."
            )
    return replace(selector, known=frozenset(columns), meeting=tuple(met), attributes=digests)
