"""A source whose files are listed, with what an index or a checkpoint says about them."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from grainmix.errors import GrainmixError, listing, printable, quote
from grainmix.formats.counted import Counted, Promise
from grainmix.formats.find import find_files, fitting_saved, format_of_all, relative_names
from grainmix.formats.index import Index, locate_index
from grainmix.formats.table import Opener
from grainmix.recipe.source import Source
from grainmix.recipe.text import expand
from grainmix.state.model import Fingerprint
from grainmix.storage import fs
from grainmix.storage.files import FileRef, Files

UNFINISHED = ".convert/unfinished"
"""Stands in a folder until `grainmix convert` has written all of its shards."""


@dataclass(eq=False)
class Listed:
    """The files of one source, before they are counted."""

    name: str
    source: Source
    folder: str | None
    """The mixture's folder."""
    paths: Sequence[str]
    names: tuple[str, ...]
    """The files' names in the fingerprint."""
    opener: Opener
    saved: Fingerprint | None = None
    warnings: list[str] = field(default_factory=list)
    index_path: str | None = None
    index: Index | None = None
    indexed: dict[str, str] = field(default_factory=dict)
    """For each path whose count comes from the index, its name there."""
    counted: dict[str, Counted] = field(default_factory=dict)
    """By path, the files whose counts are known so far."""
    needs_blocks: bool = False
    """Whether a resume must find every file's blocks, and so cannot go by the saved counts."""
    error: GrainmixError | None = None
    """The first failure to count one of its files."""

    def file(self, path: str) -> FileRef:
        """If the file's count came from the index, opening it checks that count."""
        if path not in self.indexed:
            return FileRef(self.name, path, self.opener)
        promise = Promise(self.counted[path], printable(self.index_path), self.command)
        return FileRef(self.name, path, replace(self.opener, check=promise.check))

    @property
    def is_resumed(self) -> bool:
        return self.saved is not None and self.saved.files == self.names

    @property
    def new_index(self) -> str:
        """A name to suggest for its index."""
        stem = "".join(c if c.isalnum() else "_" for c in self.name).strip("_")[-40:]
        return f"{stem or 'data'}.index.json"

    @cached_property
    def command(self) -> str:
        """The `grainmix index` command for this source."""
        source, home = self.source, self.folder or ""
        is_home = bool(home) and self.paths[0].startswith(home)
        words = [
            pattern if fs.is_remote(pattern) or not is_home else os.path.join(home, pattern)
            for pattern in map(expand, source.path or ())
        ]
        words += ["--out", self.index_path or os.path.join(home, self.new_index)]
        for key, value in (("format", self.opener.format), *self.opener.options):
            words += [f"--{key}", str(value)] * (value is not None)
        return printable(shlex.join(["grainmix", "index", *words]))


def list_source(
    name: str, source: Source, folder: str | None, files: Files, saved: Fingerprint | None = None
) -> list[Listed]:
    """A source's files. A resume keeps to its saved files, which several folders may have."""
    if source.data is not None:
        return [Listed(name, source, folder, [""], ("",), Opener.of("memory", source), saved)]
    try:
        return files.retry(FileRef(name, ""), lambda: _list(name, source, folder, saved))
    except GrainmixError as error:
        raise GrainmixError(f"source {quote(name)}: {error}") from error.__cause__


def _list(name: str, source: Source, folder: str | None, saved: Fingerprint | None) -> list[Listed]:
    if source.path is None:
        raise GrainmixError(
            'it declares "tokens" and no "path", which serves planning only. Add one.'
        )
    index_path = source.index and locate_index(source.index, folder)
    paths = find_files(source.path, folder, source.format, saved.files if saved else ())
    paths = [path for path in paths if path != index_path] or paths
    opener = Opener.of(source.format or format_of_all(paths), source)
    if opener.format == "array_record":
        _check_finished(paths)
    fitting = fitting_saved(paths, saved.files) if saved else []
    choices = []
    for kept in fitting or [paths]:
        names = saved.files if saved and fitting else relative_names(paths)
        listed = Listed(name, source, folder, kept, names, opener, saved, index_path=index_path)
        if new := sorted(set(paths) - set(kept)):
            listed.warnings.append(
                f"source {quote(name)} goes on over its {len(kept):,} saved files and leaves out "
                f"what is new: {listing(map(os.path.basename, new))}. Add new files as a source "
                "of their own."
            )
        choices.append(listed)
    return choices


def use_index(listed: Listed, files: Files) -> None:
    """Takes counts from the source's index, if it names one. No data file is opened."""
    if not (path := listed.index_path):
        return
    index = files.retry(FileRef(listed.name, path), lambda: Index.read(path))
    who, where = f"source {quote(listed.name)}", f"index {printable(path)}"
    if index is None or not index.fits(listed.opener):
        cause = "is missing" if index is None else 'has another "format", "dtype" or "separator"'
        listed.warnings.append(
            f"{who}: its {where} {cause}, so every file is counted. Run: {listed.command}"
        )
        return
    saved = listed.saved.counts if listed.saved and listed.is_resumed else ()
    saved_counts = dict(zip(listed.paths, saved, strict=False))
    names = index.names_of(path, listed.paths)
    for file, name in names.items():
        entry = index.files[name]
        # A file without records is never read, so nothing else would notice that it has grown.
        stat = None if entry.records else files.retry(listed.file(file), partial(fs.stat, file))
        has_grown = stat and stat.size != entry.size
        if not has_grown and saved_counts.get(file, entry.records) == entry.records:
            listed.indexed[file], listed.counted[file] = name, entry
    listed.index = index
    if new := [os.path.basename(file) for file in listed.paths if file not in listed.indexed]:
        listed.warnings.append(
            f"{who}: its {where} has no valid entry for {listing(new, 3)}, which must be counted "
            f"at every start. Run: {listed.command}"
        )


def _check_finished(paths: Sequence[str]) -> None:
    for parent in {os.path.dirname(path) for path in paths}:
        if fs.exists(mark := os.path.join(parent, UNFINISHED)):
            raise GrainmixError(
                f"the conversion into {printable(parent)} is not finished, so records are missing. "
                f"Run every part of `grainmix convert` to its end, or delete {printable(mark)}."
            )
