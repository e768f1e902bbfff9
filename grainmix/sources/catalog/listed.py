"""A source whose files are listed, with what an index or a checkpoint says about them."""

import json
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, repeat

from grainmix.errors import GrainmixError, listing, printable, quote
from grainmix.formats.counted import Counted, IndexEntry, Unchanged
from grainmix.formats.index import Index
from grainmix.formats.table import Opener
from grainmix.recipe.source import Source
from grainmix.recipe.text import expand
from grainmix.state.fingerprint import Fingerprint
from grainmix.storage import fs
from grainmix.storage.files import FileRef, Files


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
    excluded: frozenset[str] = frozenset()
    """The paths of saved files that keep their places in the order, and are never opened."""
    adopted: int = 0
    """How many of the last files were adopted, now or earlier in the run."""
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
        """Opening the file checks it against its entry in the index, or else in the checkpoint."""
        check = self.as_saved[path].check if path in self.as_saved else None
        if path in self.indexed:
            check = IndexEntry(self.counted[path], printable(self.index_path), self.command).check
        opener = replace(self.opener, check=check) if check else self.opener
        return FileRef(self.name, path, opener, self._advice.get(path, ""))

    @cached_property
    def as_saved(self) -> dict[str, Unchanged]:
        """By path, what the checkpoint says of each file that it lists."""
        saved = self.saved
        if not (saved and self.source.path and self.names[: len(saved.files)] == saved.files):
            return {}
        samples = chain(saved.samples, repeat(""))
        return dict(
            zip(self.paths, map(Unchanged, saved.counts, saved.sizes, samples), strict=False)
        )

    @cached_property
    def _advice(self) -> dict[str, str]:
        if len(self.paths) - len(self.excluded) < 2:
            return {}
        advice = (how_to_exclude(self.source, [name]) for name in self.names)
        return dict(zip(self.paths, advice, strict=True))

    @property
    def new_index(self) -> str:
        """A file name to suggest for the source's index."""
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


def how_to_exclude(source: Source, names: Sequence[str]) -> str:
    """A sentence, after a space, with the edit that lets a run go on without these files."""
    listed = printable(json.dumps(list(names), ensure_ascii=False))
    edit = f'this to the source: "exclude": {{"files": {listed}}}'
    if source.exclude:
        edit = f'this inside the source\'s "exclude": "files": {listed}'
    if source.exclude and source.exclude.files:
        edit = f'this to "files" in the source\'s "exclude": {listed[1:-1]}'
    return f" To go on without {'them' if len(names) > 1 else 'the file'}, add {edit}"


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
    wanted = [file for file in listed.paths if file not in listed.excluded]
    for file, name in index.names_of(path, wanted).items():
        entry, saved = index.files[name], listed.as_saved.get(file)
        # A file without records is never read, so nothing else would notice that it has grown.
        stat = None if entry.records else files.retry(listed.file(file), partial(fs.stat, file))
        has_grown = stat and stat.size != entry.size
        if not has_grown and (saved is None or saved.fits(entry)):
            listed.indexed[file], listed.counted[file] = name, entry
    listed.index = index
    if new := [os.path.basename(file) for file in wanted if file not in listed.indexed]:
        listed.warnings.append(
            f"{who}: its {where} has no valid entry for {listing(new, 3)}, which must be counted "
            f"at every start. Run: {listed.command}"
        )
