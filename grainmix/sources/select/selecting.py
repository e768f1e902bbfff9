"""Giving an open source its selector, checked against its data."""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from grainmix.errors import GrainmixError, listing, printable, quote
from grainmix.formats.chunk import Int64s
from grainmix.formats.records import Fault
from grainmix.formats.table import FORMATS
from grainmix.order.positions import Order
from grainmix.recipe.source import Source
from grainmix.sources.catalog.arrivals import is_quiet
from grainmix.sources.reader import Reader
from grainmix.sources.select.exclusions import NO_HASHES, Listing, RecordList
from grainmix.sources.select.selector import KEPT, Selector
from grainmix.sources.source import OpenSource
from grainmix.state.holdout import before_adoption
from grainmix.state.selection import part_of
from grainmix.storage import fs

MAX_PROBED = 200_000
"""A filter is refused if none of this many records from all over the source passes."""

_FIRST_RECORDS = (32, 256, 2048)
_BATCH = 2048
_BATCH_BYTES = 16 << 20


def selected(source: OpenSource, entry: Source, folder: str | None, reader: Reader) -> OpenSource:
    """`source` with the exclusions, filter and holdout of `entry`. If unchanged, the same object.

    Raises:
        GrainmixError: The list cannot be read, a field is missing, or the filter passes nothing.
    """
    named = Listing.of(entry, folder)
    records = RecordList.read(named, source.name, reader.files) if named else None
    old, selector = source.selector, None
    if records or entry.filter or source.excluded_files or entry.holdout:
        _check_holdout(source, entry.holdout)
        rules = (source.excluded_files, records, entry.filter, entry.holdout)
        selector = Selector(source.fingerprint, FORMATS[source.decoder.format].parse, *rules)
    if selector is None:
        return source if old is None else dataclasses.replace(source, selector=None)
    if old and old.fingerprint is source.fingerprint and old.digest == selector.digest:
        return source
    if selector.absent == source.fingerprint.size:
        raise GrainmixError(
            f'source {quote(source.name)}: "exclude" leaves none of its records. Exclude fewer, or '
            "give the source weight 0."
        )
    warnings = (*(source.warnings if old is None else ()), *_unknown_places(source.name, selector))
    source = dataclasses.replace(source, selector=selector, warnings=warnings)
    if selector.columns and not source.fingerprint.is_sequential:
        _probe(source, selector, reader)
    return source


def list_was_edited(
    name: str, entry: Source, folder: str | None, saved: str, reader: Reader
) -> bool:
    """Whether the file of excluded records differs from `saved`, and is no longer being written."""
    named = Listing.of(entry, folder)
    assert named is not None
    path = str(named.where)
    if not fs.is_remote(path) and fs.exists(path) and not is_quiet(path):
        return False
    now, before = RecordList.read(named, name, reader.files).part, part_of(saved, "records")
    return bool(now.size or before.size) and now != before


def _check_holdout(source: OpenSource, count: int) -> None:
    if count >= (size := before_adoption(source.fingerprint).size):
        raise GrainmixError(
            f'source {quote(source.name)} has {size:,} records, and a "holdout" of {count:,} '
            'leaves none to train on. Give this source a smaller "holdout" of its own.'
        )


def _probe(source: OpenSource, selector: Selector, reader: Reader) -> None:
    """Reads until a record passes, so that a mistake is refused before it changes the run."""
    unlisted = selector.records and dataclasses.replace(selector.records, hashes=NO_HASHES)
    selector, read, faults = dataclasses.replace(selector, records=unlisted), 0, list[Fault]()
    for indices in _samples(source):
        indices = indices[selector.by_place(indices) == KEPT]
        # The first records are read whole, so that a message can list their fields.
        stored = reader.stored(source, indices, selector.columns if read else None)
        (chunk,), reasons = selector.by_content(stored)
        if len(chunk.starts) > len(chunk.faults):
            return
        if not faults:
            chunk = source.with_places(chunk, indices[reasons == KEPT], reader.files)
        read, faults = read + len(indices), faults + list(chunk.faults.values())
        if len(faults) == read > _BATCH:
            break
    if faults and len(faults) == read:
        raise GrainmixError(faults[0].message)
    if read:
        size = source.fingerprint.size
        which = f"{MAX_PROBED:,} records from all over it" if size > MAX_PROBED else "its records"
        raise GrainmixError(
            f'source {quote(source.name)}: its "filter" passes none of {which}. Loosen the '
            "filter, or give the source weight 0."
        )


def _samples(source: OpenSource) -> Iterator[Int64s]:
    """Indices to try: the first records, which are cheap to read, then others at random."""
    fingerprint, most = source.fingerprint, batch_size(source)
    lost = itertools.takewhile(source.excluded_files.__contains__, itertools.count())
    first = max(fingerprint.start, sum(fingerprint.counts[number] for number in lost))
    for start, stop in itertools.pairwise([0, *_FIRST_RECORDS]):
        for at in range(first + start, min(first + stop, fingerprint.stop), most):
            yield np.arange(at, min(at + most, first + stop, fingerprint.stop))
    order, done = Order(range(fingerprint.start, fingerprint.stop), 0), 0
    while done < (limit := min(fingerprint.size, MAX_PROBED)):
        stop = min(done + most, 2 * done + 4, limit)
        yield np.sort(order.indices(np.arange(done, stop)))
        done = stop


def batch_size(source: OpenSource) -> int:
    """How many stored records to read at once."""
    fingerprint = source.fingerprint
    return min(_BATCH, 1 + _BATCH_BYTES * sum(fingerprint.counts) // (sum(fingerprint.sizes) + 1))


def _unknown_places(name: str, selector: Selector) -> list[str]:
    """Warns of entries that name no record. Their file may yet be adopted."""
    records, fingerprint = selector.records, selector.fingerprint
    if records is None or selector.key:
        return []
    counts = np.array(fingerprint.counts)
    if not (unknown := len(records.hashes) - int(selector.listed(0 * counts, counts).sum())):
        return []
    sizes = dict(zip(fingerprint.files, fingerprint.counts, strict=True))
    places = ((entry, *entry.rpartition(":")) for entry, _ in records.listing.entries())
    example = next((e for e, file, _, index in places if int(index) >= sizes.get(file, 0)), "")
    return [
        f"source {quote(name)}: {unknown:,} of the {len(records.hashes):,} places that it excludes "
        f"are not among its records, such as {quote(example)}. Records count from 0, and its files "
        f"are named {printable(listing(map(quote, fingerprint.files), 2))}."
    ]
