"""Keeping the files that a job evaluates on out of its training mixture."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from typing import Any

from grainmix import credentials
from grainmix.errors import GrainmixError, printable, quote
from grainmix.formats.find import find_files, relative_names
from grainmix.formats.records import BadRecord
from grainmix.recipe.conditions import MEMBERSHIPS, Condition
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.source import Source
from grainmix.recipe.values import slice_bounds
from grainmix.sources.catalog.paths import left_out
from grainmix.sources.select.predicate import Predicate
from grainmix.storage import fs

_BUCKET_PREFIX = re.compile(r"(gs|s3)://[^*?\[$]*")


def without_evaluation(training: Mixture, evaluation: Mixture, remedy: str) -> Mixture:
    """`training`, in which each source excludes the files that `evaluation` reads.

    A source keeps such a file if slices or filters give the two different records.

    Args:
        remedy: Ends the message for a source that cannot do without the files.
    """
    evaluated = [
        (source, set(_files(source, evaluation.folder).values()))
        for source in map(evaluation.leaves.__getitem__, evaluation.needed())
    ]
    everything = {path for _, paths in evaluated for path in paths}
    keys, needed = {}, set(training.needed())
    for name, source in training.leaves.items():
        files = (
            _files(source, training.folder, everything) if _may_match(source, everything) else {}
        )
        own, shared = set(files.values()), set[str]()
        for other, paths in evaluated:
            if own & paths and not _are_apart(source, other, own == paths):
                shared |= own & paths
                if name in needed and (shared == own or other.slice or other.filter):
                    raise GrainmixError(
                        f"source {quote(name)} would train on the evaluation records in "
                        f"{printable(min(own & paths))}. {remedy}"
                    )
        if shared:
            exclude, *more = [one.options() for one in source.exclude if one.owner is None] or [{}]
            paths_to_add = (path for path, real in files.items() if real in shared)
            exclude["files"] = list(dict.fromkeys([*exclude.get("files", ()), *paths_to_add]))
            keys[name] = {"exclude": [exclude, *more]}
    return training.with_keys(keys) if keys else training


def _files(source: Source, folder: str | None, evaluated: Set[str] = frozenset()) -> dict[str, str]:
    """The path of each file that is read, with its real path. The loader reports any fault.

    Args:
        evaluated: Files that are about to be excluded, so that a folder may hold them as a split.
    """

    def unread(files: Mapping[str, str]) -> set[str]:
        is_evaluated = (name for name, path in files.items() if fs.resolved(path) in evaluated)
        return left_out(source, folder, files).union(is_evaluated)

    with suppress(GrainmixError):
        paths = find_files(source.path, folder, source.format, (), unread) if source.path else []
        named = dict(zip(relative_names(paths), paths, strict=True)) if paths else {}
        own = left_out(source, folder, named)
        return {path: fs.resolved(path) for name, path in named.items() if name not in own}
    return {}


def _may_match(source: Source, paths: Set[str]) -> bool:
    """Spares the listing of a place in a bucket that holds none of `paths`."""
    prefixes = (_BUCKET_PREFIX.match(credentials.public(path)) for path in source.path or ())
    return any(p is None or any(path.startswith(p[0]) for path in paths) for p in prefixes)


def _are_apart(one: Source, other: Source, have_same_files: bool) -> bool:
    """Whether no record can be in both sources, whatever their files hold."""
    if have_same_files:
        slices = ([slice_bounds(s.slice, 1 << bits) for s in (one, other)] for bits in range(49))
        if not any(max(a.start, b.start) < min(a.stop, b.stop) for a, b in slices):
            return True
    alternatives = itertools.product(one.filter or [()], other.filter or [()])
    return not any(_can_hold([*a, *b]) for a, b in alternatives)


def _can_hold(conditions: Sequence[Condition]) -> bool:
    """Whether a record could meet all conditions. Values at and next to their own are tried."""

    def passes(field: str, value: Any) -> bool:
        with suppress(BadRecord):
            return Predicate([[c for c in conditions if c[0] == field]])({field: value})
        return False

    tried: dict[str, list[Any]] = {}
    for field, operator, given in conditions:
        values = tried.setdefault(field, [None, "", 0, True, False])
        for value in given if operator in MEMBERSHIPS else [given]:
            if isinstance(value, str):
                values += [value, value + "\0"]
            elif value is not None:
                values += [value, *(math.nextafter(value, way) for way in (-math.inf, math.inf))]
    return all(any(passes(field, value) for value in values) for field, values in tried.items())
