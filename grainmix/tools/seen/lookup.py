"""From places and keys, as a person lists them, to the indices of stored records."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from grainmix.errors import GrainmixError, listing, printable, quote, shown, suggest
from grainmix.formats.records import BadRecord, Fault
from grainmix.order.eras import Int64s
from grainmix.progress import progress
from grainmix.sources.catalog.named_files import NamedFiles
from grainmix.sources.catalog.paths import excluded
from grainmix.sources.inheritance import Filters
from grainmix.sources.select.exclusions import RecordList, spellings
from grainmix.sources.select.fields import Pools
from grainmix.sources.select.list_file import normalised
from grainmix.sources.select.scan import batches, plain_selector
from grainmix.sources.select.selector import KEPT, key_text
from grainmix.sources.source import OpenSource
from grainmix.state.overlap import reads_alike, same_files
from grainmix.storage import fs
from grainmix.storage.paths import locate
from grainmix.tools.seen.spells import Past, Spell

log = logging.getLogger("grainmix")


class Shelf:
    """The files that a source had, and the records of those that were asked about."""

    def __init__(self, spell: Spell) -> None:
        assert spell.source
        mark = spell.source.fingerprint
        self.spell, self.fingerprint = spell, replace(mark, start=0, stop=sum(mark.counts))
        self.firsts: list[int] = np.cumsum([0, *mark.counts]).tolist()
        self.entries: list[int] = []
        self.indices: list[int] = []
        """For each match, the number of the entry and the index of the record."""
        self._numbers = {name: number for number, name in enumerate(mark.files)}

    @cached_property
    def opened(self) -> OpenSource:
        """With the files that the source excluded, if those can still be read."""
        try:
            return self.spell.open(exclude=[], filter=[])[1]
        except GrainmixError:
            return self.spell.open()[1]

    @cached_property
    def pools(self) -> Pools:
        return Pools(self.spell.period.folder, self.spell.past.reader)

    @cached_property
    def filters(self) -> Filters:
        return Filters(self.opened, self.spell.past.reader, self.pools)

    def file(self, entry: str, by_path: bool) -> int | None:
        """The number of the file that the first half of a place names."""
        name = (self._by_path if by_path else self._by_name).exactly(entry)
        return None if name is None else self._numbers[name]

    def place(self, index: int) -> str:
        number = self.opened.locate(index)[0]
        return f"{self.fingerprint.files[number]}:{index - self.firsts[number]}".removeprefix(":")

    @cached_property
    def _by_name(self) -> NamedFiles:
        return NamedFiles(dict.fromkeys(self.fingerprint.files, ""), None)

    @cached_property
    def _by_path(self) -> NamedFiles:
        paths = dict(zip(self.fingerprint.files, self.opened.paths, strict=True))
        return NamedFiles(paths, self.spell.period.folder)


def shelves_of(past: Past, source: str | None) -> list[Shelf]:
    """Each set of files that a source or group has had, latest first. None means all sources."""
    found, names = {}, set[str]()
    for period in past.data.periods:
        names.update(period.names, period.mixture.groups)
    if source is not None and source not in names:
        raise GrainmixError(f"the run has no source {quote(source)}. {suggest(source, names)}")
    finals = {
        period.names[name]
        for period in past.data.periods
        for name in period.mixture.groups.get(source or "", [source] if source else period.names)
        if name in period.names
    }
    for spell in reversed(past.spells):
        mark = spell.source and spell.source.fingerprint
        if mark and not mark.is_sequential and spell.period.names[spell.name] in finals:
            reading = (*mark.reading.items(), spell.entry.attributes)
            key = (mark.files, mark.counts, mark.samples, reading)
            if key not in found:
                found[key] = Shelf(spell)
    if not found:
        raise GrainmixError(
            f"{quote(source) if source else 'every source'} is a stream or has not been read "
            "from, so the checkpoint knows no places in it. Ask about a source that has been."
        )
    return list(found.values())


def entries_of(records: Any, key: str | None) -> list[str]:
    """The entries of a list, or of the file that `records` names."""
    where: Any
    if isinstance(records, str | os.PathLike):
        if not fs.exists(where := locate(os.fspath(records), None)):
            raise GrainmixError(
                f"the list {printable(where)} does not exist. Correct the path, or put single "
                "entries in a list."
            )
        texts = [text for text, _ in RecordList(where, "keys" if key else "indices", key).entries()]
        return texts[bool(key and texts and texts[0].casefold() == key.casefold()) :]
    if not isinstance(records, Iterable):
        raise GrainmixError(f"records is {shown(records)}. Give a list, or the path of a file.")
    return [normalised(str(entry)) for entry in records]


def find_places(shelves: list[Shelf], entries: list[str]) -> None:
    """Adds each place to the shelf that has its file."""
    files: dict[str, tuple[Shelf, int] | None] = {}
    for at, entry in enumerate(entries):
        file, _, text = entry.rpartition(":")
        if not ((text := text.lstrip().removesuffix(".0")).isdecimal() and len(text) < 16):
            raise GrainmixError(
                f'{shown(entry)} is not a place, such as "part-0.parquet:17". If the entries are '
                "values of a field, name that field as the key."
            )
        if file not in files:
            files[file] = _find_file(shelves, file)
        if (found := files[file]) is None:
            continue
        shelf, number = found
        if (index := int(text)) >= (count := shelf.fingerprint.counts[number]):
            raise GrainmixError(
                f"no record is at {quote(entry)}. There are {count:,} records, counted from 0."
            )
        shelf.entries.append(at)
        shelf.indices.append(shelf.firsts[number] + index)


def _find_file(shelves: list[Shelf], file: str) -> tuple[Shelf, int] | None:
    """None for a file that was excluded from the start."""
    for by_path in (False, True)[: 1 + bool(file)]:
        found = [(s, number) for s in shelves if (number := s.file(file, by_path)) is not None]
        if found:
            shelf, number = found[0]
            for other, own in found[1:]:
                if not _is_same_file(shelf, number, other, own):
                    names = listing(dict.fromkeys(quote(s.spell.name) for s, _ in found))
                    raise GrainmixError(
                        f"{quote(file)} names different data in {names}. Name one source, or give "
                        "the file's path."
                    )
            return shelf, number
        if any(excluded(shelf.spell.entry, None, [file]) for shelf in shelves):
            return None
    example = shelves[0].fingerprint.files[0]
    raise GrainmixError(
        f"the run read no file {quote(file)} in {listing({s.spell.name: 0 for s in shelves})}. "
        f"Give a place such as {quote(f'{example}:0'.removeprefix(':'))}, or a key."
    )


def _is_same_file(one: Shelf, number: int, other: Shelf, own: int) -> bool:
    marks = (one.fingerprint, other.fingerprint)
    return reads_alike(*marks) and same_files(*marks).get(number) == own


def find_keys(shelves: list[Shelf], entries: list[str], key: str) -> list[str]:
    """Adds every record whose field `key` is listed. This reads that field of all records.

    Returns the names of the sources that have files in which no key could be looked for.
    """
    wanted, faults = defaultdict[str, list[int]](list), dict[Shelf, str]()
    for at, entry in enumerate(entries):
        wanted[entry].append(at)
    searched: list[Shelf] = []

    def unsearched(shelf: Shelf) -> set[int]:
        mark = shelf.fingerprint
        return set(range(len(mark.files))) - {
            number
            for other in searched
            if reads_alike(mark, other.fingerprint)
            for number, own in same_files(mark, other.fingerprint).items()
            if own not in other.opened.excluded_files
        }

    for shelf in shelves:
        if not (files := unsearched(shelf)):
            continue
        try:
            for index, value in _keys(shelf, key, files):
                found = [at for text in spellings(value) for at in wanted.get(text, ())]
                shelf.entries += found
                shelf.indices += [index] * len(found)
        except _NoSuchField as error:
            faults[shelf] = f"source {quote(shelf.spell.name)} has no keys to look through: {error}"
            continue
        searched.append(shelf)
        if lost := [
            shelf.fingerprint.files[n] for n in sorted(files & shelf.opened.excluded_files)
        ]:
            faults[shelf] = f"source {quote(shelf.spell.name)}: no key is read in {listing(lost)}"
    faults = {shelf: fault for shelf, fault in faults.items() if unsearched(shelf)}
    keyless = [fault for shelf, fault in faults.items() if shelf not in searched]
    if keyless and not any(shelf.entries for shelf in shelves):
        raise GrainmixError(keyless[0])
    for fault in faults.values():
        log.warning("warning: %s", fault)
    return sorted({shelf.spell.name for shelf in faults})


class _NoSuchField(GrainmixError):
    """No record of a source has the key's field."""


def _keys(shelf: Shelf, key: str, files: set[int]) -> Iterator[tuple[int, str]]:
    """The index and the key of each record in some of a shelf's files."""
    source, reader = shelf.opened, shelf.spell.past.reader
    selector, fault, has_any = plain_selector(source), "", False
    selector = replace(selector, files=selector.files | (set(range(len(source.paths))) - files))
    try:
        column = shelf.pools.unstored(source, key)
    except GrainmixError as error:
        raise _NoSuchField(str(error)) from None

    def records(indices: Int64s) -> Iterable[Any]:
        if column:
            return ({key: value} for value in column.at(indices))
        chunks = reader.stored(source, indices, (key.split(".")[0], key)) if len(indices) else []
        return (record for chunk in chunks for record in chunk.records())

    with progress(f"Finding keys in {shelf.spell.name}", shelf.firsts[-1]) as advance:
        for some in batches(source, range(shelf.firsts[-1])):
            own: Int64s = some[selector.by_place(some) == KEPT]
            for index, record in zip(own.tolist(), records(own), strict=True):
                try:
                    if record is not None and type(record) is not Fault:
                        fields = record if column else selector.parse(record)
                        value, has_any = key_text(fields, key, "--key"), True
                        yield from [(index, value)] * bool(value)
                except BadRecord as error:
                    fault = fault or str(error)
            advance(len(some))
    if fault and not has_any:
        raise _NoSuchField(fault)
