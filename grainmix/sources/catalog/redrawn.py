"""Telling when a source that has been read takes the files that its path matches now.

Such a source otherwise keeps to its saved files, wherever they have moved.
"""

import functools
import os
from collections import Counter
from collections.abc import Collection, Sequence

from grainmix.change.handover import may_inherit
from grainmix.change.views import view_of
from grainmix.errors import GrainmixError
from grainmix.recipe.source import Source
from grainmix.sources.catalog.opening import Catalog, Sources
from grainmix.sources.catalog.source_files import list_source
from grainmix.state.fingerprint import Fingerprint
from grainmix.state.mixtures import outline
from grainmix.state.model import Run
from grainmix.state.overlap import same_files
from grainmix.state.selection import part_of

earlier_mixture = functools.lru_cache(2)(outline)


def with_other_files(catalog: Catalog, names: Collection[str], run: Run) -> set[str]:
    """Those of the sources `names` that restart, trade files, or must let files in by a redraw."""
    leaves, earlier = catalog.mixture.leaves, earlier_mixture(run.log[-1].mixture).leaves
    known = {n: s for n, s in run.sources.items() if n in names and run.is_bound(n)}
    anew = {
        name
        for name, source in known.items()
        if source.lineage.is_handed_over or source.lineage.restart != leaves[name].restart
    }
    edited = [
        name
        for name in known.keys() - anew
        if leaves[name].path
        if name not in earlier
        or (earlier[name].path, earlier[name].exclude) != (leaves[name].path, leaves[name].exclude)
    ]

    @functools.cache
    def listed(name: str) -> Counter[str]:
        return Counter(map(os.path.basename, _paths(catalog, name, leaves[name])))

    anew |= {
        name
        for name in (known.keys() & earlier.keys()) - anew
        if _lets_files_in(catalog, name, earlier[name], known[name].fingerprint)
    }
    heirs = [name for name in names if name in edited or name in anew or name not in known]
    donors = [
        (name, source)
        for name, source in run.sources.items()
        if name in edited or name not in names or part_of(source.selection, "files").size
    ]
    donors += [("", view.source) for view in run.formers]
    for name in edited:
        source, others = known[name], [other for other in heirs if other != name]
        if not (others or len(donors) > 1) or not listed(name):
            continue
        saved = _names(source.fingerprint.files)
        gained, lost = listed(name) - saved, saved - listed(name)
        is_moved = name not in earlier or earlier[name].path != leaves[name].path
        takes = is_moved and any(
            gained & _names(s.fingerprint.files) for n, s in donors if n != name
        )
        is_narrowed = lost.total() > part_of(source.selection, "files").size
        if takes or (is_narrowed and any(lost & listed(other) for other in others)):
            anew.add(name)
    return anew


def with_taken_files(catalog: Catalog, sources: Sources, run: Run) -> set[str]:
    """The sources that keep places for excluded files, which another source takes in this change.

    A source that also has files which the first one still reads only overlaps it.
    """
    takers = [n for n in sources if n not in catalog.saved or not run.is_bound(n)]
    givers = sources.keys() - takers

    @functools.cache
    def counts(taker: str) -> set[int]:
        return set(sources[taker].fingerprint.counts)

    def is_taken(name: str, taker: str) -> bool:
        giver, source = sources[name], sources[taker]
        if counts(taker).isdisjoint(giver.fingerprint.counts[k] for k in giver.excluded_files):
            return False  # a quick test, which spares comparing all files at each resume
        common = same_files(source.fingerprint, giver.fingerprint)
        read = {own for at, own in common.items() if at not in source.excluded_files}
        if not read or not read <= giver.excluded_files:
            return False
        return may_inherit(view_of(catalog.mixture.leaves[taker], source), run.sources[name])

    return {n for n in givers if sources[n].excluded_files and any(is_taken(n, t) for t in takers)}


def _lets_files_in(catalog: Catalog, name: str, before: Source, saved: Fingerprint) -> bool:
    """Whether an edit of `exclude` or of a filter adds files to a source that cannot adopt."""
    entry = catalog.mixture.leaves[name]
    is_refiltered = entry.filter != before.filter and any("=" in file for file in saved.files)
    is_edited = is_refiltered or entry.excluded_files != before.excluded_files
    if not (entry.path and (entry.slice or entry.sample) and is_edited):
        return False
    unedited = entry.model_copy(update={"exclude": before.exclude, "filter": before.filter})
    gained = set(_paths(catalog, name, entry)) - set(_paths(catalog, name, unedited))
    endings = {f"/{file}" for file in saved.files}
    lengths = set(map(len, endings))
    return any(endings.isdisjoint(path[-length:] for length in lengths) for path in gained)


def _paths(catalog: Catalog, name: str, entry: Source) -> Sequence[str]:
    """The files that a source has without its saved state. Opening reports any fault."""
    folder, files = catalog.mixture.folder, catalog.reader.files
    try:
        return list_source(name, entry, folder, files, accepted=entry.excluded_files)[0].paths
    except GrainmixError:
        return ()


def _names(files: Collection[str]) -> Counter[str]:
    return Counter(map(os.path.basename, files))
