"""Opening the sources of a mixture: their files, record counts, fingerprints and selectors."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

from grainmix.errors import GrainmixError
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.source import Source
from grainmix.sources.catalog import counting
from grainmix.sources.catalog.checks import check_distinct, check_misses, check_tokenizers
from grainmix.sources.catalog.ends import hash_of_dataset, kept_records, read_ends
from grainmix.sources.catalog.source_files import SourceFiles, list_source
from grainmix.sources.reader import Reader
from grainmix.sources.select.attach import with_selector
from grainmix.sources.select.fields import Pools
from grainmix.sources.select.holdouts import with_shared_holdouts
from grainmix.sources.source import OpenSource
from grainmix.state.fingerprint import Fingerprint
from grainmix.text.decode import Decoder
from grainmix.text.reading import Reading

T = TypeVar("T")
Sources = dict[str, OpenSource]
Errors = dict[str, GrainmixError]

_OF_USE = {"weight", "max_epochs", "overflow", "tokens"}
"""The keys of a source that play no part in opening it."""
_OF_SELECTION = {"filter", "sample", "holdout"}


def open_sources(
    mixture: Mixture, names: Sequence[str], reading: Reading, reader: Reader, **known: Any
) -> Sources:
    """Opens the sources `names`, and reports all faults at once. See `Catalog` for `known`."""
    sources, errors = Catalog(mixture, reading, reader, **known).open(names)
    raise_all(errors)
    check_distinct(list(sources.values()))
    check_misses(mixture, sources)
    check_tokenizers(list(sources.values()), reading.tokenizer, reader)
    return with_shared_holdouts(sources)


def raise_all(errors: Errors) -> None:
    if failures := list(dict.fromkeys(errors.values())):
        more = [f"... and {len(failures) - 20:,} more."] * (len(failures) > 20)
        raise GrainmixError("\n".join([*map(str, failures[:20]), *more])) from failures[0].__cause__


@dataclass(frozen=True)
class Catalog:
    """Opens each source of a mixture on its own. The fields after `reader` come from a run."""

    mixture: Mixture
    reading: Reading
    reader: Reader
    saved: Mapping[str, Fingerprint] = field(default_factory=dict)
    """The sources that keep to their saved files."""
    adopted: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For some of those, the names of files to put after the saved ones."""
    opened: Mapping[str, OpenSource] = field(default_factory=dict)
    """Sources from an earlier call. Each is reused if its options for reading are equal."""
    in_blocks: Collection[str] = ()
    """The saved sources whose files must be opened for their blocks."""
    peers: counting.Peers | None = None
    """The hosts that make the same call now, and share the counting of records."""
    accepted: Mapping[str, Collection[str]] | None = None
    """The entries of each source's `exclude.files` that need not match. None means that those of
    saved sources need not."""
    selections: Mapping[str, str] = field(default_factory=dict)
    """Each source's `SourceState.selection`."""

    @cached_property
    def pools(self) -> Pools:
        return Pools(self.mixture.folder, self.reader)

    def open(self, names: Sequence[str]) -> tuple[Sources, Errors]:
        """The sources that open, and the errors of the others, both in the order of `names`."""
        errors: Errors = {}

        def each(step: Callable[[str], T], names: Collection[str]) -> dict[str, T]:
            def attempt(name: str) -> T | None:
                try:
                    return step(name)
                except GrainmixError as error:
                    errors[name] = error
                    return None

            results = zip(names, self.reader.jobs.map(attempt, names), strict=True)
            return {name: result for name, result in results if result is not None}

        sources = {name: self.opened[name] for name in names if self._is_reusable(name)}
        firsts: dict[object, str] = {}
        like = {n: firsts.setdefault(self._key(n), n) for n in names if n not in sources}
        try:
            choices = each(self._list, firsts.values())
            # A filter decides which partitions are listed, and a fault may be one source's own.
            alone = [n for n, a in like.items() if a not in choices or choices[a][0].partitions]
            choices |= each(self._list, [name for name in alone if like.pop(name) != name])
        except Exception:
            counting.count_together([], self.reader, self.peers)  # the other hosts are waiting
            raise
        counting.count_together([first for first, *_ in choices.values()], self.reader, self.peers)
        sources |= each(lambda name: self._open_best(choices[name]), choices)
        for name, first in like.items():
            if first in errors:
                errors[name] = errors[first]
            elif name != first:
                sources[name] = _as_member(sources[first], name, self.mixture.leaves[name])
        sources = each(lambda name: self._select(sources[name]), sources)
        return _in_order(sources, names), _in_order(errors, names)

    def _key(self, name: str) -> object:
        """Equal for sources that differ only in what they select. Their files are opened once."""
        entry, saved = self.mixture.leaves[name], self.saved.get(name)
        if not entry.path:
            return name
        keys = sorted(Source.model_fields.keys() - _OF_USE - _OF_SELECTION)
        values = [getattr(entry, key) for key in keys]
        return (
            *(v if isinstance(v, tuple | str | int | None) else id(v) for v in values),
            "shuffle" in entry.model_fields_set,
            bool(entry.filter),
            saved and (saved.digest, saved.sizes, saved.samples, saved.adopted),
            tuple(self.adopted.get(name, ())),
            name in self.in_blocks,
            None if self.accepted is None else tuple(self.accepted.get(name, ())),
        )

    def _select(self, source: OpenSource) -> OpenSource:
        own, leaves = self.mixture.leaves[source.name], self.mixture.leaves
        others = [
            selection
            for name, selection in (self.selections.items() if own.attributes else ())
            if name in self.saved and leaves.get(name, own).attributes == own.attributes
        ]
        saved = self.selections.get(source.name, "")
        return with_selector(source, self.mixture, self.reader, self.pools, saved, others)

    def _is_reusable(self, name: str) -> bool:
        if name not in self.opened or name in self.in_blocks or name in self.adopted:
            return False
        old, new = self.opened[name].decoder.source, self.mixture.leaves[name]
        keys = Source.model_fields.keys() - _OF_USE - {"data"}
        return old.data is new.data and all(getattr(old, key) == getattr(new, key) for key in keys)

    def _list(self, name: str) -> list[SourceFiles]:
        """A source's files, with the counts that need no file to be opened."""
        source, saved = self.mixture.leaves[name], self.saved.get(name)
        accepted: Collection[str] = source.excluded_files if saved else ()
        accepted = accepted if self.accepted is None else self.accepted.get(name, ())
        known = (saved, self.adopted.get(name, ()), accepted)
        choices = list_source(name, source, self.mixture.folder, self.reader.files, *known)
        for files in choices:
            files.needs_blocks = name in self.in_blocks
            counting.use_index(files, self.reader)
            if saved and name in self.opened:
                _take_counts(files, self.opened[name])
            counting.check_countable(files, self.reader, self.peers)
        return choices

    def _open_best(self, choices: Sequence[SourceFiles]) -> OpenSource:
        """Of several folders that have the saved names, takes the one with the saved content."""
        for files in choices[:-1]:
            with contextlib.suppress(GrainmixError):
                found = (source := self._open(files)).fingerprint
                if files.saved and (found == files.saved or found.extends(files.saved)):
                    return source
        return self._open(choices[-1])

    def _open(self, files: SourceFiles) -> OpenSource:
        """Counts a source's files and makes its fingerprint, which the planner then checks."""
        counted = counting.count_rest(files, self.reader)
        was_compressed = bool(files.as_saved and files.saved and files.saved.is_compressed)
        is_compressed = was_compressed or not all(file.random_access for file in counted)
        if files.as_saved and is_compressed != was_compressed and not files.needs_blocks:
            # An adopted file makes block order the default, so the others' blocks are needed now.
            known = {p: c for p, c in files.counted.items() if c.runs or p in files.excluded}
            return self._open(replace(files, counted=known, needs_blocks=True))
        records, first_place, last_place = kept_records(files)
        first, ends, is_opaque = read_ends(files, first_place, last_place, self.reader.files)
        decoder = Decoder.of(
            files.source, files.opener.format, self.reading, first, files.name, files.folder
        )
        samples = tuple(file.sample for file in counted)
        if not files.source.path:
            samples = () if is_opaque else hash_of_dataset(files, ends, self.reader.files)
        fingerprint = Fingerprint(
            files.names,
            tuple(file.records for file in counted),
            records.start,
            records.stop,
            decoder.describe(),
            ends,
            tuple(file.size for file in counted),
            samples,
            files.adopted,
            is_compressed,
        )
        refs = tuple(map(files.file, files.paths))
        notes = [f"{ref} {c.warning}" for ref, c in zip(refs, counted, strict=True) if c.warning]
        return OpenSource(
            files.name,
            tuple(files.paths),
            fingerprint,
            decoder,
            (*files.warnings, *notes[:1]),
            files=refs,
            counted=tuple(counted),
            excluded_files=frozenset(k for k, p in enumerate(files.paths) if p in files.excluded),
            is_opaque=is_opaque,
            misses=frozenset(files.misses),
            partitions=tuple(files.partitions[p] for p in files.paths if files.partitions),
        )


def _as_member(opened: OpenSource, name: str, entry: Source) -> OpenSource:
    """The open files of another source, for the source `name`."""
    own = {key: getattr(entry, key) for key in _OF_USE | _OF_SELECTION}
    source = opened.decoder.source.model_copy(update=own)
    decoder = replace(opened.decoder, name=name, source=source)
    return replace(opened, name=name, decoder=decoder, warnings=())


def _take_counts(files: SourceFiles, known: OpenSource) -> None:
    """Reuses the counts of files that the running job has already opened."""
    if known.files[0].open == files.opener and known.fingerprint == files.saved:
        for number, (path, counted) in enumerate(zip(known.paths, known.counted, strict=True)):
            is_enough = counted.runs is not None or not files.needs_blocks
            if path in files.as_saved and number not in known.excluded_files and is_enough:
                files.counted.setdefault(path, counted)


def _in_order(values: Mapping[str, T], names: Sequence[str]) -> dict[str, T]:
    return {name: values[name] for name in names if name in values}
