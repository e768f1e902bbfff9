"""Recognising a renamed source whose files are no longer those that it began with.

Opened anew, such a source has another fingerprint: its adopted files are sorted among the others,
and its excluded files have no positions. So it is opened again, over the files of its former name.
"""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace

from grainmix.change.renames import find_renames
from grainmix.errors import quote
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.source import Source
from grainmix.sources.catalog.listing import is_excluded
from grainmix.sources.catalog.opening import try_sources
from grainmix.sources.reader import Reader
from grainmix.sources.source import OpenSource
from grainmix.state.fingerprint import Fingerprint, is_same_file
from grainmix.state.model import Run, SourceState
from grainmix.text.reading import Reading


def reopen_renamed(
    run: Run, mixture: Mixture, sources: Mapping[str, OpenSource], reading: Reading, reader: Reader
) -> dict[str, OpenSource]:
    """The sources that turn out to be renamed, each reopened over its former name's files."""
    gone = [source for n, source in run.sources.items() if n not in sources and run.is_bound(n)]
    gone.sort(key=lambda source: not source.share)

    def candidates(name: str) -> Iterator[OpenSource]:
        entry, found = mixture.leaves[name], sources[name].fingerprint
        for former in gone:
            if _may_continue(entry, found, former):
                saved = {name: former.fingerprint}
                in_blocks = [name] * (entry.shuffle == "blocks" and not former.blocks)
                again, _ = try_sources(mixture, [name], reading, reader, saved, None, in_blocks)
                if name in again and again[name].fingerprint == former.fingerprint:
                    yield _with_warning(again[name], sources[name], entry)

    new = (name for name in sources if mixture.leaves[name].path and not run.is_bound(name))
    reopened = {name: source for name in new if (source := next(candidates(name), None))}
    renames = find_renames(run, {**sources, **reopened}, mixture) if reopened else {}
    return {name: reopened[name] for name in renames.values() if name in reopened}


def _may_continue(entry: Source, found: Fingerprint, former: SourceState) -> bool:
    """Whether each saved file is among those found, or is excluded.

    Without `adopt` or `exclude`, a new name is the way to start over a longer list of files.
    """
    saved, is_altered = former.fingerprint, entry.exclude and entry.exclude.files
    if found == saved or not (saved.adopted or is_altered or entry.new_files == "adopt"):
        return False
    present: dict[tuple[str, int], list[tuple[int, str]]] = {}
    for name, count, content in _files(found):
        present.setdefault((os.path.basename(name), count), []).append(content)
    return all(
        any(is_same_file(*was, *now) for now in present.get((os.path.basename(name), count), ()))
        for name, count, was in _files(saved)
        if not is_excluded(entry, name)
    )


def _files(fingerprint: Fingerprint) -> Iterator[tuple[str, int, tuple[int, str]]]:
    """Each file's name, its count of records, and its size and sample."""
    contents = zip(
        fingerprint.sizes, fingerprint.samples or [""] * len(fingerprint.files), strict=True
    )
    return zip(fingerprint.files, fingerprint.counts, contents, strict=True)


def _with_warning(source: OpenSource, anew: OpenSource, entry: Source) -> OpenSource:
    """Warns that new files must wait, since hosts looked for them only under the old names."""
    if entry.new_files != "adopt" or set(anew.paths) <= set(source.paths):
        return source
    warning = (
        f"source {quote(source.name)} was renamed, so it adopts its new files only at the next "
        "resume or update(), or when watch next checks."
    )
    return replace(source, warnings=(*source.warnings, warning))
