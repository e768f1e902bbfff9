"""Telling which sources begin a new view of their records, and which views they can inherit."""

import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from grainmix.change import refusals
from grainmix.change.facts import SourceFacts
from grainmix.errors import GrainmixError, listing, printable, quote
from grainmix.order.shuffle import derive_seed
from grainmix.recipe.source import Source
from grainmix.state.fingerprint import Fingerprint, digest_of
from grainmix.state.mixtures import outline
from grainmix.state.model import Lineage, Run, SourceState
from grainmix.state.overlap import conditions, filter_text, may_overlap, reads_alike, same_files
from grainmix.state.selection import part_of, sample_of

_MOST_PAIRS = 2000
"""How many pairs of sources with a common file the report compares."""


def source_seed(
    seed: int | None, name: str, fingerprint: Fingerprint, lineage: Lineage | None = None
) -> int | None:
    """The seed that a new view gets in a run with `seed`, or None if it is not shuffled."""
    if fingerprint.reading.get("shuffle") == "false":
        return None
    marks = (lineage.restart, lineage.reshuffle, lineage.number) if lineage else ()
    return derive_seed(seed, "source", name, *(marks if any(marks) else ()))


def view_of(entry: Source, found: SourceFacts) -> SourceState:
    """The records that a source asks for. The planner fills in its id, seed and order."""
    return SourceState(
        -1,
        None,
        found.fingerprint,
        selection=found.selection,
        sample=sample_of(found.fingerprint.size, found.selection),
        filter=filter_text(entry.filter),
        lineage=Lineage(entry.restart, entry.reshuffle),
    )


def differences(old: SourceState, new: SourceState) -> list[str]:
    """The keys whose edits the old view cannot follow. Adopted files are no such edit."""
    saved, found = old.fingerprint, new.fingerprint
    if old.lineage.restart != new.lineage.restart:
        return ["restart"]
    if saved.is_sequential:  # a stream has no other order, so it keeps its place
        return []
    has_files = found.files[: len(saved.files)] == saved.files
    is_listed_anew = len(found.files) - found.adopted != len(saved.files) - saved.adopted
    has_files &= not is_listed_anew or found == saved or found.extends(saved)
    is_longer = len(found.files) > len(saved.files) and saved.stop == sum(saved.counts)
    changed = {
        "path": not has_files,
        "slice": has_files
        and (saved.start != found.start or (saved.stop != found.stop and not is_longer)),
        "filter": part_of(old.selection, "filter") != part_of(new.selection, "filter"),
        "sample": part_of(old.selection, "sample").size != part_of(new.selection, "sample").size,
        "reshuffle": old.seed is not None and old.lineage.reshuffle != new.lineage.reshuffle,
        **{k: saved.reading.get(k) != found.reading.get(k) for k in ("transform", "shuffle")},
    }
    return [key for key, is_changed in changed.items() if is_changed]


def check_change(
    name: str, old: SourceState, entry: Source, views: Mapping[str, SourceState]
) -> None:
    """Refuses what is no other view of the same data: changed or lost files, or other fields."""
    saved, found = old.fingerprint, views[name].fingerprint
    keys = differences(old, views[name])
    if "restart" in keys or found == saved or found.extends(saved):
        return
    if saved.is_sequential or found.is_sequential:
        refusals.check_fingerprint(name, saved, found)
    own = {key: saved.reading[key] for key in ("shuffle",) if key in saved.reading}
    reading = {key: value for key, value in found.reading.items() if key != "shuffle"} | own
    like = replace(found, reading=saved.reading if "transform" in keys else reading)
    kept = same_files(saved, found).keys()
    if "path" not in keys and len(kept) == len(saved.files):
        like = replace(like, start=saved.start, stop=saved.stop)
        like = replace(like, ends=saved.ends) if "slice" in keys else like
        like = replace(like, files=saved.files, counts=saved.counts)
    elif "path" in keys:
        taken = {at for view in views.values() for at in same_files(saved, view.fingerprint)}
        lost = {os.path.basename(f) for at, f in enumerate(saved.files) if at not in taken}
        paired = set(same_files(found, saved))
        others = {os.path.basename(f) for at, f in enumerate(found.files) if at not in paired}
        excludes = part_of(old.selection, "files").size or any(one.files for one in entry.exclude)
        if not lost or (kept and excludes and lost.isdisjoint(others)):
            like = replace(saved, reading=like.reading)
        elif kept and lost.isdisjoint(others):  # so that the error names only those
            left = (saved.files[at] if at in taken else "" for at in range(len(saved.files)))
            like = replace(saved, files=tuple(left))
    elif like == saved:  # only the stamps differ
        like = replace(like, ends="")
    refusals.check_fingerprint(name, saved, like)


def has_same_data(one: SourceState, other: SourceState) -> bool:
    """For sources of different names. Datasets in memory need a hash to show that they are one."""
    ours, theirs = one.fingerprint, other.fingerprint
    if ours.files != ("",) or (any(ours.samples) and any(theirs.samples)):
        return may_overlap(one, other)
    is_equal = (ours.start, ours.stop, ours.ends) == (theirs.start, theirs.stop, theirs.ends)
    return is_equal and any(ours.samples) and may_overlap(one, other)


def with_known_filter(run: Run, name: str) -> SourceState:
    """A source with a `filter` that all its deliveries pass, even if it began in an older format.

    There, a source kept its cursors through an edit of its filter, and only the log has filters.
    """
    source, wanted = run.sources[name], part_of(run.sources[name].selection, "filter")
    alternatives = conditions(source.filter)
    if wanted.size and not source.filter:
        filters, typed = [], name
        leaves = functools.cache(lambda text: outline(text).leaves)
        for change in reversed(run.log):
            filters += (
                [leaves(change.mixture)[typed].filter] if typed in leaves(change.mixture) else []
            )
            typed = {new: old for old, new in change.renamed.items()}.get(typed, typed)
        if wanted.digest not in map(digest_of, filters):
            raise GrainmixError(
                f"the filter of source {quote(name)} is no longer in the run's log, so it cannot "
                "hand its records over. Put it back in the mixture for one step first."
            )
        alternatives = tuple(dict.fromkeys(a for one in filters for a in one or ((),)))
    return replace(source, filter="" if () in alternatives else filter_text(alternatives))


def overlaps(views: Mapping[str, SourceState], new: Mapping[str, object]) -> list[str]:
    """A note for the report on each of the sources `new` that has records of another."""
    found = defaultdict[str, list[str]](list)
    for one, other in itertools.islice(_pairs_with_a_file(views, new), _MOST_PAIRS):
        marks = views[one].fingerprint, views[other].fingerprint
        if reads_alike(*marks) and has_same_data(views[one], views[other]):
            found[one].append(printable(other))
    return [
        f"{printable(name)} overlaps {listing(others)}, and each reads the common records by itself"
        for name, others in found.items()
    ][:5]


def _pairs_with_a_file(
    views: Mapping[str, SourceState], new: Mapping[str, object]
) -> Iterator[tuple[str, str]]:
    readers, by_mark = defaultdict[object, list[str]](list), defaultdict[int, list[str]](list)
    for name, view in views.items():
        by_mark[id(view.fingerprint)].append(name)
    for names in by_mark.values() if len(views) > 1 else ():
        mark = views[names[0]].fingerprint
        for key in dict.fromkeys(stamp.key for stamp in mark.stamps if stamp.digest):
            readers[key] += names
    seen = set()
    for group in dict.fromkeys(tuple(names) for names in readers.values() if len(names) > 1):
        for first, second in itertools.combinations(sorted(group), 2):
            if (first in new or second in new) and (first, second) not in seen:
                seen.add((first, second))
                yield (second, first) if second in new else (first, second)
