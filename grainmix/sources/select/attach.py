"""Giving an open source its selector, once the rules have been tried on the source's records."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from grainmix.errors import GrainmixError, quote
from grainmix.formats.chunk import Int64s
from grainmix.formats.records import Fault, Skip
from grainmix.recipe.mixture import Mixture
from grainmix.sources.reader import Reader
from grainmix.sources.select.exclusions import RecordList
from grainmix.sources.select.fields import Pools
from grainmix.sources.select.known import with_known
from grainmix.sources.select.matches import with_lists
from grainmix.sources.select.sampling import with_sample
from grainmix.sources.select.scan import batches, is_small, judge, own_batches, plain_selector
from grainmix.sources.select.selector import KEPT, Selector
from grainmix.sources.select.tokens import kept_tokens
from grainmix.sources.source import OpenSource
from grainmix.state.holdout import before_adoption

MAX_PROBED = 200_000
"""A filter is refused if none of this many records from all over the source passes."""

_FIRST_RECORDS = 2048
_RUNS, _RUN = 32, 128


def with_selector(
    source: OpenSource,
    mixture: Mixture,
    reader: Reader,
    pools: Pools,
    saved: str = "",
    others: Collection[str] = (),
) -> OpenSource:
    """`source` with its exclusions, filter and holdout. If those are unchanged, the same object.

    Args:
        saved: The source's selection in the run's state.
        others: Those of the sources that have been read, whose attributes must not have changed.

    Raises:
        GrainmixError: The list cannot be read or matches nothing, a field is missing, or the filter
            passes nothing.
    """
    entry, old = mixture.leaves[source.name], source.selector
    lists = tuple(
        one.read(source.name, reader.files) for one in RecordList.of(entry, mixture.folder)
    )
    by_size = _goes_by_size(mixture, source.name)
    by_tokens = by_size and mixture.counts_tokens
    has_rules = lists or entry.filter or source.excluded_files or entry.holdout or entry.sample
    if not (has_rules or entry.attributes or by_tokens):
        return replace(source, selector=None) if old and old.tokens else source
    is_same_list = old and [one.part for one in old.lists] == [one.part for one in lists]
    was_sized = old and (old.by_size, bool(old.tokens), source.decoder.source.tokens)
    if is_same_list and was_sized == (by_size, by_tokens, entry.tokens):
        return source  # any other edit has the source opened anew
    if entry.holdout >= (size := before_adoption(source.fingerprint).size):
        raise GrainmixError(
            f'source {quote(source.name)} has {size:,} records, and a "holdout" of '
            f'{entry.holdout:,} leaves none to train on. Give this source a smaller "holdout" of '
            "its own."
        )
    selector = replace(plain_selector(source), filter=entry.filter, by_size=by_size)
    selector = replace(selector, lists=lists)
    if not source.fingerprint.is_sequential:
        selector = with_known(source, selector, pools, others)
        selector = _tried(source, selector, mixture, reader, pools, saved)
    source = replace(source, selector=selector)
    if by_tokens:
        tokens = kept_tokens(source, entry.tokens, reader, pools)
        source = replace(source, selector=replace(selector, tokens=tokens))
    return source


def _goes_by_size(mixture: Mixture, name: str) -> bool:
    """Whether the source, or a group that it is in, has siblings and no weight."""
    siblings: Any = mixture.sources
    for step in (*mixture.entries[name].groups, name):
        if siblings[step].weight is None and len(siblings) > 1:
            return True
        siblings = siblings[step].sources
    return False


def _tried(
    source: OpenSource,
    selector: Selector,
    mixture: Mixture,
    reader: Reader,
    pools: Pools,
    saved: str,
) -> Selector:
    """`selector` with the source's holdout and sample, what its lists match, and what it keeps."""
    entry, by_size = mixture.leaves[source.name], selector.by_size
    if entry.filter:
        _try_filter(source, replace(selector, lists=()), reader)
    selector = replace(selector, holdout=entry.holdout)
    selector = with_sample(source, selector, reader, saved) if entry.sample else selector
    selector = with_lists(source, selector, mixture.folder, reader, lambda: pools.of(source))
    if selector.kept is not None:
        return replace(selector, passing=selector.passing * bool(len(selector.kept)))
    if (entry.filter or selector.keys) and not _keeps_any(source, selector, reader):
        selector = replace(selector, passing=0.0)
    elif (
        (entry.filter or selector.keys)
        and by_size
        and (selector.keys or not isinstance(entry.sample, int))
    ):
        selector = replace(selector, passing=_passing(source, selector, reader))
    return selector


def _try_filter(source: OpenSource, selector: Selector, reader: Reader) -> None:
    """Reads until a record passes, so that a mistake is refused before it changes the run."""
    read, faults = 0, list[Fault]()
    is_settled = selector.meeting and not selector.columns
    if is_settled and any(meeting is not None and len(meeting) for meeting in selector.meeting):
        return
    for indices in () if is_settled else _tries(source, selector):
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
    which = (
        f"{MAX_PROBED:,} records from all over it"
        if size > MAX_PROBED and not is_settled
        else "its records"
    )
    raise GrainmixError(
        f'source {quote(source.name)}: its "filter" passes none of {which}. Loosen the filter, or '
        "give the source weight 0."
    )


def _keeps_any(source: OpenSource, selector: Selector, reader: Reader) -> bool:
    """Reads until a record is kept, which a lane would have to do for its first record too."""
    tried = own_batches(source, selector.sample)
    if not selector.sample:
        tried = itertools.chain(
            _tries(source, selector), tried if selector.size > MAX_PROBED else ()
        )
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


def _tries(source: OpenSource, selector: Selector) -> Iterator[Int64s]:
    """Indices to try: the first records, which are cheap to read, then others at random."""
    if selector.sieve:
        yield from batches(source, selector.all_kept(), MAX_PROBED)
        return
    fingerprint = source.fingerprint
    lost = itertools.takewhile(source.excluded_files.__contains__, itertools.count())
    first = max(fingerprint.start, sum(fingerprint.counts[number] for number in lost))
    rest = range(min(first + _FIRST_RECORDS, fingerprint.stop), fingerprint.stop)
    yield from batches(source, range(first, rest.start))
    yield from batches(source, rest, MAX_PROBED)
