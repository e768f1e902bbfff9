"""Recognising a renamed source whose files are no longer those that it began with.

Opened anew, such a source has another fingerprint: its adopted files are sorted among the others,
and its excluded files have no positions. So it is opened again, over the files of its former name.
"""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from grainmix.change.renames import find_renames
from grainmix.errors import quote
from grainmix.recipe.mixture import Mixture
from grainmix.sources.catalog.opening import Catalog
from grainmix.sources.catalog.paths import excluded, files_under, roots_of
from grainmix.sources.reader import Reader
from grainmix.sources.source import OpenSource
from grainmix.state.fingerprint import Fingerprint
from grainmix.state.model import Run
from grainmix.text.reading import Reading


def reopen_renamed(
    run: Run, mixture: Mixture, sources: Mapping[str, OpenSource], reading: Reading, reader: Reader
) -> dict[str, OpenSource]:
    """The sources that turn out to be renamed, each reopened over its former name's files."""
    gone = [source for n, source in run.sources.items() if n not in sources and run.is_bound(n)]
    gone.sort(key=lambda source: not source.share)

    def candidates(name: str) -> Iterator[OpenSource]:
        for former in gone:
            if _may_continue(mixture, sources[name], former.fingerprint):
                blocks = [name] * (mixture.leaves[name].shuffle == "blocks" and not former.blocks)
                saved = {name: former.fingerprint}
                again, _ = Catalog(mixture, reading, reader, saved, in_blocks=blocks).open([name])
                if name in again and again[name].fingerprint == former.fingerprint:
                    yield _with_warning(again[name], sources[name])

    new = (name for name in sources if mixture.leaves[name].path and not run.is_bound(name))
    reopened = {name: source for name in new if (source := next(candidates(name), None))}
    renames = find_renames(run, {**sources, **reopened}, mixture) if reopened else {}
    return {name: reopened[name] for name in renames.values() if name in reopened}


def _may_continue(mixture: Mixture, source: OpenSource, saved: Fingerprint) -> bool:
    """Whether each saved file is among those of `source`, or is excluded.

    Without `adopt` or `exclude`, a new name is the way to start over a longer list of files.
    """
    entry, found = mixture.leaves[source.name], source.fingerprint
    if found == saved or not (saved.adopted or entry.excluded_files or entry.new_files == "adopt"):
        return False
    roots = roots_of(source.paths, saved.files, entry)
    lost = excluded(entry, mixture.folder, files_under(roots[0], saved.files, ()) if roots else ())
    present = defaultdict(list)
    for name, count, stamp in zip(found.files, found.counts, found.stamps, strict=True):
        present[os.path.basename(name), count].append(stamp)
    return all(
        any(map(stamp.fits, present[os.path.basename(name), count]))
        for name, count, stamp in zip(saved.files, saved.counts, saved.stamps, strict=True)
        if name not in lost
    )


def _with_warning(source: OpenSource, anew: OpenSource) -> OpenSource:
    """Warns that new files must wait, since hosts looked for them only under the old names."""
    if source.decoder.source.new_files != "adopt" or set(anew.paths) <= set(source.paths):
        return source
    warning = (
        f"source {quote(source.name)} was renamed, so it adopts its new files only at the next "
        "resume or update(), or when watch next checks."
    )
    return replace(source, warnings=(*source.warnings, warning))
