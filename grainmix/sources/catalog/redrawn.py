"""Telling when a source that has been read takes the files that its path matches now.

Such a source otherwise keeps to its saved files, wherever they have moved.
"""

import functools
import os
from collections import Counter
from collections.abc import Collection

from grainmix.errors import GrainmixError
from grainmix.sources.catalog.opening import Catalog
from grainmix.sources.catalog.source_files import list_source
from grainmix.state.mixtures import outline
from grainmix.state.model import Run
from grainmix.state.selection import part_of

earlier_mixture = functools.lru_cache(2)(outline)


def with_other_files(catalog: Catalog, names: Collection[str], run: Run) -> set[str]:
    """Those of the sources `names` that restart, or that trade files with another source."""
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
        """The file names that a source has without its saved state. Opening reports any fault."""
        entry, folder = leaves[name], catalog.mixture.folder
        accepted = [file for one in entry.exclude for file in one.files]
        try:
            found = list_source(name, entry, folder, catalog.reader.files, accepted=accepted)
        except GrainmixError:
            return Counter()
        return _names(found[0].names)

    heirs = [name for name in names if name in edited or name in anew or name not in known]
    donors = [(n, s) for n, s in run.sources.items() if n in edited or n not in names]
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


def _names(files: Collection[str]) -> Counter[str]:
    return Counter(map(os.path.basename, files))
