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

from grainmix.errors import GrainmixError, printable, quote
from grainmix.formats.chunk import Int64s
from grainmix.sources.select.scan import plain_selector
from grainmix.sources.select.selector import NO_INDICES
from grainmix.sources.source import OpenSource
from grainmix.state.fingerprint import Fingerprint
from grainmix.state.holdout import holdout_of
from grainmix.state.model import Run
from grainmix.state.selection import part_of
from grainmix.storage import fs
from grainmix.storage.stamp import Stamp


class _View(NamedTuple):
    """A source's records, as an open source or the run's state tells them."""

    name: str
    fingerprint: Fingerprint
    holdout: int
    source: OpenSource | None = None


class _Holdouts:
    """The records that some sources hold out, by file."""

    def __init__(self, views: Iterable[_View]) -> None:
        self._resolved = functools.cache(fs.resolved)
        self._held: dict[object, list[tuple[_View, int, Stamp, Int64s]]] = defaultdict(list)
        for view in (view for view in views if view.holdout):
            held = holdout_of(view.fingerprint, view.holdout)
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
    parked = [v for v in _saved_views(run) if v.name not in sources and v.name not in renames]
    holdouts, shared = _Holdouts(views + parked if len(views + parked) > 1 else ()), dict(sources)
    for view in (view for view in views if not view.fingerprint.is_sequential):
        source = sources[view.name]
        held = _union(holdouts.among(view, but=[view.name]).values())
        held = np.setdiff1d(held, holdout_of(view.fingerprint, view.holdout)) if len(held) else held
        selector = source.selector or plain_selector(source)
        if not np.array_equal(held, selector.held_elsewhere):
            shared[view.name] = replace(source, selector=replace(selector, held_elsewhere=held))
    return shared


def check_unread(sources: Mapping[str, OpenSource], run: Run, renames: Mapping[str, str]) -> None:
    """Refuses a new holdout of records that another source of `run` may have trained on."""
    saved = {renames.get(view.name, view.name): view for view in _saved_views(run)}
    before = {name: view.holdout for name, view in saved.items()}
    grown = [view for view in _open_views(sources) if view.holdout > before.get(view.name, 0)]
    if not grown:
        return
    new, old = _Holdouts(grown), _Holdouts(saved.values())
    for name, view in saved.items():
        if not run.is_bound(view.name):
            continue
        for holder, held in new.among(view._replace(source=sources.get(name)), [name]).items():
            if count := len(np.setdiff1d(held, _union(old.among(view, ()).values()))):
                raise GrainmixError(
                    f"source {quote(holder)} would hold out {count:,} records that source "
                    f"{quote(name)} has too, and that may have been trained on. Give "
                    f'{quote(holder)} "holdout": {before.get(holder, 0)}, and validate on other '
                    "files or start a new run."
                )


def _open_views(sources: Mapping[str, OpenSource]) -> list[_View]:
    return [_View(n, s.fingerprint, s.decoder.source.holdout, s) for n, s in sources.items()]


def _saved_views(run: Run | None) -> list[_View]:
    saved = run.sources.items() if run else ()
    return [_View(n, s.fingerprint, part_of(s.selection, "holdout").size) for n, s in saved]


def _union(parts: Iterable[Int64s]) -> Int64s:
    return np.unique(np.concatenate([NO_INDICES, *parts]))


def _divided_otherwise(source: OpenSource, number: int, holder: str) -> GrainmixError:
    path, name = printable(source.paths[number]), quote(source.name)
    return GrainmixError(
        f"sources {quote(holder)} and {name} divide {path} into different records, so {name} could "
        f"train on what {quote(holder)} holds out. Read the file in one way, exclude it from one "
        f'source, or give {quote(holder)} "holdout": 0.'
    )
