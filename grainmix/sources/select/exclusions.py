"""The list of records that a source excludes, held as one sorted 64-bit hash for each entry.

A key's hash is that of its text. A place's hash is that of its file's name, plus its index in the
file, so that many places are looked up at once. The hashes of a list file are kept in the cache
and memory-mapped, so a host's worker processes share them.
"""

import json
import unicodedata
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import xxhash
from numpy.typing import NDArray

from grainmix.errors import GrainmixError, printable, quote, shown
from grainmix.recipe.source import Source
from grainmix.sources.select.list_file import PADDING, normalised, open_list, read_entries
from grainmix.state.selection import Part
from grainmix.storage import fs
from grainmix.storage.entries import Entry
from grainmix.storage.files import FileRef, Files
from grainmix.storage.paths import locate

Hashes = NDArray[np.uint64]

_SLICE = 1 << 20
_LOADED: weakref.WeakValueDictionary[object, "RecordList"] = weakref.WeakValueDictionary()


def hash_of(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))


def hash_of_file(name: str) -> int:
    """The hash of a file's first place. The top bit is clear, so that no later place wraps."""
    return hash_of(unicodedata.normalize("NFC", name.lstrip(PADDING))) >> 1


def is_among(values: NDArray[Any], ascending: NDArray[Any]) -> NDArray[np.bool_]:
    if not len(ascending):
        return np.zeros(len(values), bool)
    return np.asarray(ascending.take(ascending.searchsorted(values), mode="clip") == values)


def spellings(key: str) -> tuple[str, ...]:
    """The entries that name a record with this key. pandas and Excel rewrite whole numbers."""
    key = normalised(key)
    if not key.removeprefix("-").isdecimal():
        return (key,)
    number = key.lstrip("0") or "0"
    return (key, f"{key}.0") if number == key else (key, number, f"{number}.0")


@dataclass(frozen=True)
class RecordList:
    """The entries of `exclude.records`."""

    where: str | tuple[str | int, ...]
    """The path of a file, or the entries themselves."""
    kind: Literal["keys", "places", "indices"]
    """A dataset in memory has no file name, so its places are bare indices."""
    key: str | None = None
    version: str = ""
    """The version of the file, once the list is `read`."""

    @classmethod
    def of(cls, source: Source, folder: str | None) -> list["RecordList"]:
        """One for each of `source.lists`. They are not read yet."""
        bare: Literal["places", "indices"] = "places" if source.data is None else "indices"
        return [
            cls(
                locate(one.records, folder) if isinstance(one.records, str) else one.records,
                "keys" if one.key else bare,
                one.key or None,
            )
            for one in source.lists
        ]

    def read(self, source: str, files: Files) -> "RecordList":
        """The list as it is now. A file that has not changed is not read again."""
        path = self.where if isinstance(self.where, str) else ""

        def attempt() -> RecordList:
            if path and not fs.exists(path):
                raise GrainmixError(
                    f'"records" names the file {printable(path)}, which does not exist. Correct '
                    "the path, or put single entries in a list."
                )
            now = replace(self, version=open_list(path).version() if path else "")
            now = _LOADED.setdefault(replace(now), now)  # the key must not keep the list alive
            len(now.hashes)  # so that a fault of the file is raised here
            return now

        try:
            return files.retry(FileRef(source, path), attempt)
        except GrainmixError as error:
            who = f"source {quote(source)}: "
            raise GrainmixError(who + str(error).removeprefix(who)) from error.__cause__

    def entries(self) -> Iterator[tuple[str, int]]:
        """Each entry and its hash, in the order written."""
        numbered: Iterable[tuple[int, str]]
        if isinstance(self.where, str):
            numbered, where = read_entries(self.where, self.key or "place"), f"{self.where}, line"
        else:
            texts = (normalised(str(entry)) for entry in self.where)
            numbered, where = enumerate(texts, 1), '"records", entry'
        files: dict[str, int] = {}
        for number, entry in numbered:
            if self.kind == "keys":
                if entry:
                    yield entry, hash_of(entry)
            elif entry and not entry.startswith("#") and (number, entry) != (1, "place"):
                file, _, index = entry.rpartition(":")
                index = index.lstrip().removesuffix(".0")
                if not (index.isdecimal() and len(index) < 16 and (file or self.kind == "indices")):
                    raise GrainmixError(
                        f"{printable(where)} {number:,}: {shown(entry)} is not a place, such as "
                        '"part-0.parquet:17". If the entries are values of a field, name that '
                        'field as the "key" of "exclude".'
                    )
                first = files.get(file) or files.setdefault(file, hash_of_file(file))
                yield entry, first + int(index)

    @cached_property
    def hashes(self) -> Hashes:
        """The distinct hashes of the entries, in ascending order."""

        def build() -> Iterator[Hashes]:
            found = np.frombuffer(array("Q", (hashed for _, hashed in self.entries())), np.uint64)
            found.sort()
            yield found[:1]
            for start in range(0, len(found), _SLICE):
                some = found[start : start + _SLICE + 1]
                yield some[1:][some[1:] != some[:-1]]

        return self._cached("hashes", build).view(np.uint64)

    @cached_property
    def files(self) -> dict[str, int]:
        """The files that the places name, as written, each with its highest index."""

        def build() -> Iterator[NDArray[np.uint8]]:
            highest: dict[str, int] = {}
            for entry, _ in self.entries():
                file, _, index = entry.rpartition(":")
                highest[file] = max(highest.get(file, 0), int(float(index)))
            yield np.frombuffer(json.dumps(highest).encode(), np.uint8)

        return dict(json.loads(self._cached("files", build).tobytes()))

    @cached_property
    def part(self) -> Part:
        """The order of the entries and their repeats do not count."""
        digest = xxhash.xxh3_64_hexdigest(self.hashes.data, hash_of(self.key or ""))
        return Part(len(self.hashes), digest)

    def has(self, hashes: Hashes) -> NDArray[np.bool_]:
        return is_among(hashes, self.hashes)

    def indices_in(self, file: str) -> NDArray[np.int64]:
        """The indices of the places in one of `files`."""
        first = np.uint64(hash_of_file(file))
        low, high = self.hashes.searchsorted([first, first + np.uint64(self.files[file] + 1)])
        return (self.hashes[low:high] - first).astype(np.int64)

    def _cached(self, what: str, build: Callable[[], Iterable[Any]]) -> NDArray[np.uint8]:
        """The bytes of the arrays that `build` makes of this version of the list."""
        if not isinstance(path := self.where, str):
            return np.concatenate(list(build())).view(np.uint8)

        def checked() -> Iterator[Any]:
            yield from build()
            if open_list(path).version() != self.version:
                raise GrainmixError(
                    f"{printable(path)} was edited while it was being read. Call update(), or "
                    "resume."
                )

        entry = Entry(("exclusions", what, fs.resolved(path), self.version, self.kind, self.key))
        return np.asarray(entry.get(checked, np.asarray))

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker process maps the hashes itself."""
        return RecordList, (self.where, self.kind, self.key, self.version)
