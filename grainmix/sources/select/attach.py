"""Giving an open source its selector, once the rules have been tried on the source's records."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from grainmix.errors import GrainmixError, quote
from grainmix.formats.chunk import Int64s
from grainmix.formats.records import Fault, Skip
from grainmix.recipe.mixture import Mixture
from grainmix.sources.reader import Reader
from grainmix.sources.select.exclusions import RecordList
from grainmix.sources.select.matches import with_lists
from grainmix.sources.select.sampling import with_sample
from grainmix.sources.select.scan import batches, is_small, judge, own_batches, plain_selector
from grainmix.sources.select.selector import KEPT, Selector
from grainmix.sources.source import OpenSource
from grainmix.state.holdout import before_adoption

MAX_PROBED = 200_000
"""A filter is refused if none of this many records from all over the source passes."""

_FIRST_RECORDS = 2048
_RUNS, _RUN = 32, 128


def with_selector(
    source: OpenSource, mixture: Mixture, reader: Reader, saved: str = ""
) -> OpenSource:
    """`source` with its exclusions, filter and holdout. If those are unchanged, the same object.

    Raises:
        GrainmixError: The list cannot be read or matches nothing, a field is missing, or the filter
            passes nothing.
    """
    entry, old = mixture.leaves[source.name], source.selector
    lists = tuple(
        one.read(source.name, reader.files) for one in RecordList.of(entry, mixture.folder)
    )
    if not (lists or entry.filter or source.excluded_files or entry.holdout or entry.sample):
        return source
    is_same_list = old and [one.part for one in old.lists] == [one.part for one in lists]
    by_size = entry.weight is None and len(mixture.leaves) > 1
    if is_same_list and by_size == (old and old.by_size):
        return source  # any other edit has the source opened anew
    if entry.holdout >= (size := before_adoption(source.fingerprint).size):
        raise GrainmixError(
            f'source {quote(source.name)} has {size:,} records, and a "holdout" of '
            f'{entry.holdout:,} leaves none to train on. Give this source a smaller "holdout" of '
            "its own."
        )
    selector = replace(plain_selector(source), filter=entry.filter, by_size=by_size)
    if source.fingerprint.is_sequential:
        return replace(source, selector=replace(selector, lists=lists))
    if entry.filter:
        _try_filter(source, selector, reader)
    selector = replace(selector, lists=lists, holdout=entry.holdout)
    selector = with_sample(source, selector, reader, saved) if entry.sample else selector
    selector = with_lists(source, selector, mixture.folder, reader)
    if (entry.filter or selector.keys) and not _keeps_any(source, selector, reader):
        selector = replace(selector, passing=0.0)
    elif (
        (entry.filter or selector.keys)
        and by_size
        and (selector.keys or not isinstance(entry.sample, int))
    ):
        selector = replace(selector, passing=_passing(source, selector, reader))
    return replace(source, selector=selector)


def _try_filter(source: OpenSource, selector: Selector, reader: Reader) -> None:
    """Reads until a record passes, so that a mistake is refused before it changes the run."""
    read, faults = 0, list[Fault]()
    for indices in _samples(source):
        reasons, kept = judge(source, selector, indices, reader, whole=not read)
        if (reasons == KEPT).sum() > len(kept.faults):
            return
        if not faults:
            kept = source.with_places(kept, indices[reasons == KEPT], reader.files)
        read += int((selector.by_place(indices) == KEPT).sum())
        faults += kept.faults.values()
        if len(faults) == read > _FIRST_RECORDS:
            break
    if faults and len(faults) == read:
        raise GrainmixError(faults[0].message)
    size = source.fingerprint.size
    which = f"{MAX_PROBED:,} records from all over it" if size > MAX_PROBED else "its records"
    raise GrainmixError(
        f'source {quote(source.name)}: its "filter" passes none of {which}. Loosen the filter, or '
        "give the source weight 0."
    )


def _keeps_any(source: OpenSource, selector: Selector, reader: Reader) -> bool:
    """Reads until a record is kept, which a lane would have to do for its first record too."""
    tried = own_batches(source, selector.sample)
    if not selector.sample:
        tried = itertools.chain(_samples(source), tried if selector.size > MAX_PROBED else ())
    return any((judge(source, selector, some, reader)[0] == KEPT).any() for some in tried)


def _passing(source: OpenSource, selector: Selector, reader: Reader) -> float:
    """`Selector.passing`: exact for a small source, and otherwise from runs of its records."""
    starts, length, reasons = [0], selector.size, Counter[int]()
    if length > _RUNS * _RUN and not is_small(source):
        runs = _RUNS if selector.columns else _RUNS * _RUN
        starts = np.linspace(0, length - _RUN, runs, dtype=int).tolist()
        length = _RUNS * _RUN // runs
    ranks = np.add.outer(starts, np.arange(length)).ravel()
    wanted = source.fingerprint.start + (
        selector.sample.indices(ranks) if selector.sample else ranks
    )
    for indices in batches(source, wanted[selector.by_place(wanted) != Skip.EXCLUDED]):
        reasons.update(judge(source, selector, indices, reader)[0].tolist())
    return max(reasons[KEPT], 1) / max(reasons.total(), 1)


def _samples(source: OpenSource) -> Iterator[Int64s]:
    """Indices to try: the first records, which are cheap to read, then others at random."""
    fingerprint = source.fingerprint
    lost = itertools.takewhile(source.excluded_files.__contains__, itertools.count())
    first = max(fingerprint.start, sum(fingerprint.counts[number] for number in lost))
    rest = range(min(first + _FIRST_RECORDS, fingerprint.stop), fingerprint.stop)
    yield from batches(source, range(first, rest.start))
    yield from batches(source, rest, MAX_PROBED)
