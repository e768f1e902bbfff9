"""Which files a source reads: those that its path matches, or else those of its checkpoint."""

import functools
import json
import os
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from grainmix.change.refusals import AFRESH
from grainmix.errors import GrainmixError, listing, printable, quote
from grainmix.formats.counted import Counted, Expected
from grainmix.formats.find import format_of_all, relative_names
from grainmix.formats.index import Index
from grainmix.formats.partitions import Partition
from grainmix.formats.table import FORMATS, Opener
from grainmix.recipe.source import Source
from grainmix.sources.catalog import paths as matched
from grainmix.sources.catalog.named_files import Miss, hint, missed
from grainmix.state.fingerprint import Fingerprint
from grainmix.storage import fs
from grainmix.storage.files import FileRef, Files
from grainmix.storage.paths import expand, locate


class AllExcluded(GrainmixError):
    """Every file or every record of a source is excluded, so the source gives nothing."""


@dataclass(eq=False)
class SourceFiles:
    """The files of one source, and what is known of them while the source is being opened."""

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
    partitions: Mapping[str, Partition] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    misses: set[Miss] = field(default_factory=set)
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
        """Opening the file checks it against what the index, this run or the checkpoint says."""
        known = path and (self.counted.get(path) or self.as_saved.get(path))
        origin = (printable(self.index_path), self.command) if path in self.indexed else ()
        check = Expected(known, *origin) if known else None
        opener = self.opener.counted_as(known.records) if known else self.opener
        return FileRef(self.name, path, opener, self._advice.get(path, ""), check)

    @cached_property
    def as_saved(self) -> dict[str, Counted]:
        """By path, what the checkpoint says of each file that it lists."""
        saved = self.saved
        if not (saved and self.source.path and self.names[: len(saved.files)] == saved.files):
            return {}
        files = zip(self.paths, saved.counts, saved.stamps, strict=False)
        return {path: Counted(s.size, count, sample=s.digest) for path, count, s in files}

    @property
    def adopted(self) -> int:
        """How many of the last files were adopted, now or earlier in the run."""
        if not (self.saved and self.as_saved):
            return 0
        return self.saved.adopted + len(self.paths) - len(self.as_saved)

    @cached_property
    def index_path(self) -> str | None:
        return self.source.index and locate(self.source.index, self.folder)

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

    @cached_property
    def _advice(self) -> dict[str, str]:
        if len(self.paths) - len(self.excluded) < 2:
            return {}
        advice = (_how_to_exclude(self.source, [name]) for name in self.names)
        return dict(zip(self.paths, advice, strict=True))


def list_source(
    name: str,
    source: Source,
    folder: str | None,
    files: Files,
    saved: Fingerprint | None = None,
    adopted: Sequence[str] = (),
    accepted: Collection[str] = (),
) -> list[SourceFiles]:
    """A source's files. A resume keeps to its saved files, which several folders may have.

    Args:
        adopted: The names of files to put after the saved ones.
        accepted: Entries of `exclude.files` that the run has had before. Their files may be gone.
    """
    if source.data is not None:
        return [SourceFiles(name, source, folder, [""], ("",), Opener.of("memory", source), saved)]

    def attempt() -> list[SourceFiles]:
        found = matched.matching(source, folder, saved.files if saved else ())
        own = (*saved.files, *adopted) if saved else ()
        if not (roots := matched.roots_of(found, own, source)):  # the planner refuses a resume
            own, roots = (), [found[0].removesuffix(relative_names(found)[0])]
        return [under(root, own, found) for root in roots]

    def under(root: str, own: tuple[str, ...], found: Sequence[str]) -> SourceFiles:
        known = matched.files_under(root, own, found)
        skipped, gone = matched.left_out(source, folder, known), set(known.values()) - set(found)
        excluded = matched.excluded(source, folder, known)
        names = own or tuple(name for name in known if name not in skipped)
        if missing := [n for n in names if known[n] in gone and n not in excluded]:
            raise GrainmixError(
                f"the path no longer matches {listing(missing)}. Restore what is missing, {AFRESH}"
                + _how_to_exclude(source, missing) * (len(missing) <= 100)
            )
        warnings, misses = _check_entries(source, folder, known, accepted)
        if not (used := [known[name] for name in names if name not in excluded]):
            if names or skipped == excluded:
                raise AllExcluded('"exclude" leaves none of its files. Give the source weight 0.')
            raise GrainmixError('its "filter" passes none of its partitions. Loosen the filter.')
        opener = Opener.of(source.format or format_of_all(used), source)
        if FORMATS[opener.format].is_converts_output and not (own and source.new_files == "adopt"):
            _check_finished(used)
        paths, lost = [known[n] for n in names], frozenset(known[n] for n in excluded & {*names})
        chosen = SourceFiles(name, source, folder, paths, names, opener, saved, lost)
        chosen.misses = misses
        chosen.partitions = matched.partitions_of(source, known)
        chosen.counted = {path: chosen.as_saved[path] for path in lost & chosen.as_saved.keys()}
        if source.new_files != "adopt" and (new := sorted(known.keys() - names - skipped)):
            warnings.append(
                f"it goes on over its {len(paths):,} saved files and leaves out what is new: "
                f'{listing(map(os.path.basename, new))}. To read new files, set "new_files": '
                '"adopt".'
            )
        chosen.warnings = [f"source {quote(name)}: {text}" for text in warnings]
        return chosen

    try:
        return files.retry(FileRef(name, ""), attempt)
    except GrainmixError as error:
        kind = AllExcluded if isinstance(error, AllExcluded) else GrainmixError
        raise kind(f"source {quote(name)}: {error}") from error.__cause__


def _check_entries(
    source: Source, folder: str | None, files: Mapping[str, str], accepted: Collection[str]
) -> tuple[list[str], set[Miss]]:
    """Refuses an excluded file that matches nothing. One that the run has had gets a warning."""
    idle = {name for name, found in matched.exclusions(source, folder, files).items() if not found}
    if idle:  # a file that the path spells out may be gone
        gone = {*map(os.path.basename, source.path or ())} - {*map(os.path.basename, files)}
        idle = {entry for entry in idle if os.path.basename(entry) not in gone}

    def details(entry: str) -> str:
        return f"{hint(entry, files)} If the file is gone, remove the entry."

    misses, own = set[Miss](), list[str]()
    for exclude in (exclude for exclude in source.exclude if not exclude.shared):
        for entry in (entry for entry in exclude.files if entry in idle):
            if entry not in accepted:
                what = f"no file matches {quote(entry)}, so that data could be trained on"
                misses |= missed(exclude, what, functools.partial(details, entry))
            elif exclude.owner is None:
                own.append(quote(entry))
    return [f'in "exclude", no file matches {listing(own)} any more.'] * bool(own), misses


def _check_finished(paths: Sequence[str]) -> None:
    for parent in {os.path.dirname(path) for path in paths}:
        if matched.is_unfinished(parent):
            mark = os.path.join(parent, matched.UNFINISHED)
            raise GrainmixError(
                f"the conversion into {printable(parent)} is not finished, so records are missing. "
                f"Run every part of `grainmix convert` to its end, or delete {printable(mark)}."
            )


def _how_to_exclude(source: Source, names: Sequence[str]) -> str:
    """A sentence, after a space, with the edit that lets a run go on without these files."""
    listed = printable(json.dumps(list(names), ensure_ascii=False))
    edit = f'this to the source: "exclude": {{"files": {listed}}}'
    own = [exclude for exclude in source.exclude if exclude.owner is None]
    if own:
        edit = f'this inside the source\'s "exclude": "files": {listed}'
    if own and own[0].files:
        edit = f'this to "files" in the source\'s "exclude": {listed[1:-1]}'
    return f" To go on without {'them' if len(names) > 1 else 'the file'}, add {edit}"
