"""The list of records that a source excludes, held as one sorted 64-bit hash for each entry.

A key's hash is that of its text. A place's hash is that of its file's name, plus its index in the
file, so that many places are looked up at once. The hashes of a list file are kept in the cache
and memory-mapped, so a host's worker processes share them.
"""

import io
import itertools
import json
import os
import re
import unicodedata
import weakref
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import xxhash
from numpy.typing import NDArray

from grainmix.errors import GrainmixError, printable, quote, shown
from grainmix.recipe.source import Source
from grainmix.recipe.text import expand
from grainmix.state.selection import Part
from grainmix.storage import fs
from grainmix.storage.datafile import DataFile
from grainmix.storage.entries import Entry
from grainmix.storage.files import FileRef, Files

Hashes = NDArray[np.uint64]
NO_HASHES = np.zeros(0, np.uint64)

_MAX_LINE = 1 << 16
_SLICE = 1 << 20
_LOADED: weakref.WeakValueDictionary[object, "RecordList"] = weakref.WeakValueDictionary()


def hash_of(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))


def hash_of_file(name: str) -> int:
    """The hash of a file's first place. The top bit is clear, so that no later place wraps."""
    return hash_of(unicodedata.normalize("NFC", name)) >> 1


@dataclass(frozen=True)
class Listing:
    """Where the entries of `exclude.records` are, and what they name."""

    where: str | tuple[str | int, ...]
    """The path of a file, or the entries themselves."""
    kind: Literal["keys", "places", "indices"]
    """A dataset in memory has no file name, so its places are bare indices."""
    key: str | None = None

    @classmethod
    def of(cls, source: Source, folder: str | None) -> "Listing | None":
        if not (source.exclude and (where := source.exclude.records)):
            return None
        where = locate_list(where, folder) if isinstance(where, str) else where
        if key := source.exclude.key:
            return cls(where, "keys", key)
        return cls(where, "places" if source.data is None else "indices")

    def entries(self) -> Iterator[tuple[str, int]]:
        """Each entry and its hash, in the order written."""
        is_file, files = isinstance(self.where, str), dict[str, int]()
        lines = _lines(self.where, self.key) if isinstance(self.where, str) else self.where
        for number, line in enumerate(lines, 1):
            entry = str(line).strip()
            if is_file and entry.startswith('"') and entry.endswith('"'):
                entry = _unquoted(entry)
            if self.kind == "keys":
                if entry:
                    yield entry, hash_of(entry)
            elif entry and not entry.startswith("#"):
                file, _, index = entry.rpartition(":")
                index = index.lstrip()
                if not (index.isdecimal() and len(index) < 16 and (file or self.kind == "indices")):
                    where = f"{printable(self.where)}, line" if is_file else '"records", entry'
                    raise GrainmixError(
                        f"{where} {number:,}: {shown(entry)} is not a place, such as "
                        '"part-0.parquet:17". If the entries are values of a field, name that '
                        'field as the "key" of "exclude".'
                    )
                first = files.get(file) or files.setdefault(file, hash_of_file(file))
                yield entry, first + int(index)

    def hashes(self) -> Iterator[Hashes]:
        """The distinct hashes in ascending order, a slice at a time."""
        found = np.frombuffer(array("Q", (hashed for _, hashed in self.entries())), np.uint64)
        found.sort()
        yield found[:1]
        for start in range(0, len(found), _SLICE):
            some = found[start : start + _SLICE + 1]
            yield some[1:][some[1:] != some[:-1]]


@dataclass(frozen=True, eq=False)
class RecordList:
    """One version of a `Listing`."""

    listing: Listing
    version: str
    hashes: Hashes

    @classmethod
    def read(cls, listing: Listing, source: str, files: Files) -> "RecordList":
        """The list as it is now. A file that has not changed is not read again."""
        path = listing.where if isinstance(listing.where, str) else ""

        def attempt() -> RecordList:
            if path and not fs.exists(path):
                raise GrainmixError(
                    f'"records" names the file {printable(path)}, which does not exist. Correct '
                    "the path, or put single entries in a list."
                )
            return _load(listing, _open(path).version() if path else "")

        try:
            return files.retry(FileRef(source, path), attempt)
        except GrainmixError as error:
            who = f"source {quote(source)}: "
            raise GrainmixError(who + str(error).removeprefix(who)) from error.__cause__

    @cached_property
    def part(self) -> Part:
        """The order of the entries and their repeats do not count."""
        digest = xxhash.xxh3_64_hexdigest(self.hashes.data, hash_of(self.listing.key or ""))
        return Part(len(self.hashes), digest)

    def has(self, hashes: Hashes) -> NDArray[np.bool_]:
        if not len(self.hashes):
            return np.zeros(len(hashes), bool)
        nearest = self.hashes.take(self.hashes.searchsorted(hashes), mode="clip")
        found: NDArray[np.bool_] = nearest == hashes
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, (self.listing, self.version)


def locate_list(path: str, folder: str | None) -> str:
    """As for data, a relative path is tried from the mixture's folder, then from here."""
    path = expand(path)
    beside = path if fs.is_remote(path) else os.path.join(folder or "", path)
    is_here = not fs.is_remote(beside) and not os.path.exists(beside) and os.path.exists(path)
    return fs.absolute(path if is_here else beside)


def _load(listing: Listing, version: str) -> RecordList:
    path = listing.where

    def build() -> Iterable[Hashes]:
        yield from listing.hashes()
        if _open(str(path)).version() != version:
            raise GrainmixError(
                f"{printable(path)} was edited while it was being read. Call update(), or resume."
            )

    if (found := _LOADED.get((listing, version))) is None:
        if isinstance(path, str):
            entry = Entry(("exclusions", fs.resolved(path), version, listing.kind, listing.key))
            hashes = entry.get(build, lambda data: data.view(np.uint64))
        else:
            hashes = np.concatenate(list(listing.hashes()))
        found = _LOADED[listing, version] = RecordList(listing, version, hashes)
    return found


def _open(path: str) -> DataFile:
    file = DataFile(path)
    file.may_stall = True  # not mapped, as truncating a mapped file would cause a SIGBUS
    return file


def _lines(path: str, key: str | None) -> Iterator[str]:
    """The lines of a text file in UTF-8 or UTF-16, which may be compressed."""
    problem = ""
    with _open(path).unpacked() as stream:
        data: Any = io.BufferedReader(stream)
        text = io.TextIOWrapper(data, json.detect_encoding(data.peek(4)[:4]))
        try:
            for number in itertools.count(1):
                if not (line := text.readline(_MAX_LINE)):
                    return
                if number == 1 and (problem := _other_form(line.strip(), key)):
                    break
                if len(line) == _MAX_LINE or "\0" in line:
                    problem = f"has no text of under {_MAX_LINE:,} characters on line {number:,}"
                    break
                yield line.lstrip("\ufeff")  # files that were joined have one at each seam
        except UnicodeError:
            problem = "is not UTF-8 or UTF-16 text"
    raise GrainmixError(f"{printable(path)} {problem}. Save it as text, with one entry a line.")


def _other_form(first_line: str, key: str | None) -> str:
    """Recognises JSON and tables, whose lines would pass for keys and match no record."""
    if re.match(r'\[\s*($|["\]{]|-?\d+\s*(,|\]$))|\{\s*($|")', first_line):
        return "holds JSON"
    names = [name.strip('" ').casefold() for name in re.split(r"[,;\t]", first_line)]
    has_header = key and (key.casefold() in names or not names[0])  # pandas' index has no name
    is_table = len(names) > 1 and (has_header or (key and "\t" in first_line))
    return "is a table of several columns" if is_table else ""


def _unquoted(entry: str) -> str:
    """An entry in quotes, as jq and CSV writers put it."""
    try:
        return str(json.loads(entry)).strip()
    except ValueError:
        return entry[1:-1].replace('""', '"').strip()
