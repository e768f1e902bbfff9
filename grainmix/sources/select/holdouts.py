"""A record that any source holds out is trained on by none.

Two sources have the same record if they have the same file, by its path or by its content, and the
same index in that file. A source that has left the mixture keeps its holdout.
"""

import functools
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from grainmix.change.handover import AllLanes, may_have_read
from grainmix.errors import GrainmixError, printable, quote
from grainmix.formats.chunk import Int64s
from grainmix.sources.inheritance import Filters
from grainmix.sources.reader import Reader
from grainmix.sources.select.fields import Pools
from grainmix.sources.select.scan import plain_selector
from grainmix.sources.select.selector import NO_INDICES
from grainmix.sources.source import OpenSource
from grainmix.state.fingerprint import Fingerprint
from grainmix.state.holdout import draw, has_same_draw, holdout_of, ranks_of
from grainmix.state.ledger import Ledger, Mask
from grainmix.state.model import Run, State, View
from grainmix.state.overlap import stretches
from grainmix.state.selection import Part, part_of
from grainmix.storage import fs
from grainmix.storage.stamp import Stamp


class _View(NamedTuple):
    """A source's records, as an open source or the run's state tells them."""

    name: str
    fingerprint: Fingerprint
    holdout: Part
    source: OpenSource | None = None


class _Holdouts:
    """The records that some sources hold out, by file."""

    def __init__(self, views: Iterable[_View]) -> None:
        self._resolved = functools.cache(fs.resolved)
        self._held: dict[object, list[tuple[_View, int, Stamp, Int64s]]] = defaultdict(list)
        for view in (view for view in views if view.holdout.size):
            held = holdout_of(view.fingerprint, *view.holdout)
            for number, first, stamp, keys in self._files(view):
                low, high = held.searchsorted([first, first + view.fingerprint.counts[number]])
                for key in keys if low < high else ():
                    self._held[key].append((view, number, stamp, held[low:high] - first))

    def among(self, view: _View, but: Collection[str]) -> dict[str, Int64s]:
        """The indices of the records of `view` that each source holds out, `but` for some."""
        own, found = view.fingerprint, defaultdict(list)
        for number, first, stamp, keys in self._files(view) if self._held else ():
            for key in keys:
                for holder, at, other, indices in self._held.get(key, ()):
                    if holder.name in but or not (isinstance(key, str) or stamp.fits(other)):
                        continue
                    if own.counts[number] == holder.fingerprint.counts[at]:
                        found[holder.name].append(first + indices)
                    elif view.source and holder.source and number not in view.source.excluded_files:
                        raise _divided_otherwise(view.source, number, holder.name)
        joined = {name: np.unique(np.concatenate(parts)) for name, parts in found.items()}
        return {
            name: all_[(all_ >= own.start) & (all_ < own.stop)] for name, all_ in joined.items()
        }

    def _files(self, view: _View) -> Iterator[tuple[int, int, Stamp, list[object]]]:
        """Each file's number, its first record, its stamp, and the keys that it is known by."""
        own, source, first = view.fingerprint, view.source, 0
        for number, (count, stamp) in enumerate(zip(own.counts, own.stamps, strict=True)):
            keys: list[object] = [stamp.key] if stamp.digest else []
            if source and source.paths[number]:
                folder, name = os.path.split(source.paths[number])
                keys.append(os.path.join(self._resolved(folder), name))
            elif not own.files[number]:  # a dataset in memory
                keys += [f"object {id(source.decoder.source.data)}"] if source else []
                keys += [f"{count} {own.start} {own.ends}"] * (not (source and source.is_opaque))
            yield number, first, stamp, keys
            first += count


def with_shared_holdouts(
    sources: Mapping[str, OpenSource], run: Run | None = None, renames: Mapping[str, str] = {}
) -> dict[str, OpenSource]:
    """The sources, each without the records that the others, or those of `run`, hold out."""
    views = _open_views(sources)
    parked = [v for v in _saved_views(run) if not _goes_on(v, sources, renames)]
    parked = [view._replace(name=f" {view.name}") for view in parked + _former_views(run, views)]
    holdouts, shared = _Holdouts(views + parked if len(views + parked) > 1 else ()), dict(sources)
    for view in (view for view in views if not view.fingerprint.is_sequential):
        source = sources[view.name]
        held = _union(holdouts.among(view, but=[view.name]).values())
        held = (
            np.setdiff1d(held, holdout_of(view.fingerprint, *view.holdout)) if len(held) else held
        )
        selector = source.selector or plain_selector(source)
        if not np.array_equal(held, selector.held_elsewhere):
            shared[view.name] = replace(source, selector=replace(selector, held_elsewhere=held))
    return shared


def with_late_holdouts(
    sources: Mapping[str, OpenSource],
    state: State,
    renames: Mapping[str, str],
    others: AllLanes,
    reader: Reader,
    pools: Pools,
) -> dict[str, OpenSource]:
    """The sources, each with the holdout that the run has for it, or with one drawn now."""
    run, found = state.run, dict(sources)
    saved = {renames.get(view.name, view.name): view for view in _saved_views(run)}
    for name, source in sources.items():
        selector, old = source.selector, saved.get(name)
        if not (selector and selector.holdout):
            continue
        count, drawn = old.holdout if old and _goes_on(old, sources, renames) else Part()
        if selector.holdout > count and (readers := _readers(source, state, others)):
            drawn = _drawn_unread(
                source, ranks_of(count, drawn), readers, run, Filters(source, reader, pools)
            )
        if drawn != selector.drawn:
            found[name] = replace(source, selector=replace(selector, drawn=drawn))
    return found


def _readers(source: OpenSource, state: State, others: AllLanes) -> list[View]:
    """The views that may have delivered records of `source`."""
    run = state.run
    present = [
        others.view_of(state, name, -1 - own.id)
        for name, own in run.sources.items()
        if may_have_read(state) and run.is_bound(name) and not own.lineage.is_handed_over
        if stretches(source.fingerprint, own.fingerprint)
    ]
    return [*run.formers, *present]


def _drawn_unread(
    source: OpenSource, kept: Int64s, readers: list[View], run: Run, filters: Filters
) -> str:
    """Enlarges a holdout with records that are wholly undelivered, or are held out already."""
    mark, count = source.fingerprint, source.decoder.source.holdout
    holdouts = _Holdouts([*_saved_views(run), *_former_views(run, [])])
    held = _union(holdouts.among(_View(source.name, mark, Part(), source), ()).values())

    def is_free(indices: Int64s) -> Mask:
        times, debts = Ledger(readers, mark, indices, filters.passes).total()
        times[list(debts)] += 1
        free: Mask = np.isin(indices, held) | (times == 0)
        return free

    drawn, size = draw(mark, kept, count, is_free)
    if size < count:
        raise GrainmixError(
            f'source {quote(source.name)} has a "holdout" of {count:,}, and only {size:,} of its '
            f'records surely have not been trained on. Give this source "holdout": {size}, or '
            "validate on other files."
        )
    return drawn


def _goes_on(saved: _View, sources: Mapping[str, OpenSource], renames: Mapping[str, str]) -> bool:
    """Whether an open source has the same records, so that its `holdout` replaces the saved one."""
    source = sources.get(renames.get(saved.name, saved.name))
    return source is not None and has_same_draw(source.fingerprint, saved.fingerprint)


def _open_views(sources: Mapping[str, OpenSource]) -> list[_View]:
    return [_View(n, s.fingerprint, part_of(s.selection, "holdout"), s) for n, s in sources.items()]


def _saved_views(run: Run | None) -> list[_View]:
    saved = run.sources.items() if run else ()
    return [_View(n, s.fingerprint, part_of(s.selection, "holdout")) for n, s in saved]


def _former_views(run: Run | None, present: Collection[_View]) -> list[_View]:
    """The former views, but for those whose holdout a `present` source has taken over."""
    return [
        _View(view.name, view.source.fingerprint, holdout)
        for view in (run.formers if run else ())
        if (holdout := part_of(view.source.selection, "holdout")).size
        if not any(
            own.name == view.name and has_same_draw(own.fingerprint, view.source.fingerprint)
            for own in present
        )
    ]


def _union(parts: Iterable[Int64s]) -> Int64s:
    return np.unique(np.concatenate([NO_INDICES, *parts]))


def _divided_otherwise(source: OpenSource, number: int, holder: str) -> GrainmixError:
    path, name = printable(source.paths[number]), quote(source.name)
    return GrainmixError(
        f"sources {quote(holder)} and {name} divide {path} into different records, so {name} could "
        f"train on what {quote(holder)} holds out. Read the file in one way, exclude it from one "
        f'source, or give {quote(holder)} "holdout": 0.'
    )
