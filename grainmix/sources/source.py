"""A source whose files are known: where each record is, and how to select and decode it."""

import operator
import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from grainmix.formats.chunk import Chunk, Int64s
from grainmix.formats.counted import Counted, block_starts
from grainmix.formats.file import RecordKind
from grainmix.formats.partitions import Partition
from grainmix.order.positions import Order
from grainmix.order.sample import Sample
from grainmix.order.shuffle import derive_seed
from grainmix.sources.catalog.named_files import Miss
from grainmix.sources.select.selector import KEPT, Reasons, Selector, with_stand_ins
from grainmix.sources.select.sieve import Sieve, positions_of
from grainmix.state import holdout
from grainmix.state.fingerprint import Fingerprint
from grainmix.storage.files import FileRef, Files
from grainmix.storage.listing import is_remote
from grainmix.text.decode import Decoder
from grainmix.text.transform import Entropy

_WORTH_A_BLOCK = 8
"""A block is fetched whole if at least one of this many of its records is kept."""


class Stored(Protocol):
    """Gives a source's records as they are stored."""

    @property
    def files(self) -> Files: ...

    def fetch(self, indices: Int64s, columns: Sequence[str] | None) -> list[Chunk]:
        """See `File.read`. The indices are counted through all files, and may start over."""


class Loaded(NamedTuple):
    """The result of one load: the records that were asked for, each read once."""

    chunks: list[Chunk]
    slots: Int64s
    """For each index that was asked for, its record's number among those of all `chunks`."""
    seconds: float

    def records(self) -> list[Any]:
        """A Python object for each index that was asked for. See `Chunk.records`."""
        found = [
            chunk.faults.get(k, record)
            for chunk in self.chunks
            for k, record in enumerate(chunk.records())
        ]
        return [found[slot] for slot in self.slots.tolist()]


@dataclass(frozen=True, eq=False)
class OpenSource:
    """A source whose files are listed and counted, so that its records can be read by index."""

    name: str
    paths: tuple[str, ...]
    fingerprint: Fingerprint
    decoder: Decoder
    warnings: tuple[str, ...]
    files: tuple[FileRef, ...]
    """Sources that differ only in what they select share these, under the first one's name."""
    counted: tuple[Counted, ...]
    selector: Selector | None = None
    """None if the source leaves no record out."""
    excluded_files: frozenset[int] = frozenset()
    """The numbers of the files that keep their places in the order, and must not be read."""
    is_opaque: bool = False
    """Whether the records are objects whose content the fingerprint cannot hash."""
    partitions: tuple[Partition, ...] = ()
    """For each file, the fields that its folders' names give. Empty if there are none."""
    misses: frozenset[Miss] = frozenset()
    """The files that a group excludes and this source lacks."""
    seeded_as: tuple[str, int] | None = None
    """To draw `rng` as a former view did: its `Fingerprint.ends`, and its indices less these."""
    record_bytes: dict[int, int] = field(default_factory=dict)
    """By file number, the mean size of the records that were last read from the file."""

    @property
    def selection(self) -> str:
        """See `SourceState.selection`."""
        return self.selector.digest if self.selector else ""

    @property
    def sample(self) -> Sample | None:
        return self.selector.sample if self.selector else None

    @property
    def size(self) -> int:
        """The records of the source's sample, or else of its slice."""
        return self.sample.size if self.sample else self.fingerprint.size

    @property
    def sieve(self) -> Sieve | None:
        return self.selector.sieve if self.selector else None

    @cached_property
    def is_scattered(self) -> bool:
        """Whether the source keeps so little of its blocks that records are fetched one by one."""
        if not (self.sieve and self.random_access):
            return False
        touched = np.unique(self.blocks.searchsorted(self.sieve.indices, "right") - 1)
        held = np.diff(self.blocks, append=self.firsts[-1])[touched].sum()
        return bool(len(self.sieve.indices) * _WORTH_A_BLOCK < held)

    def exact_cap(self, order: Order, cap: Callable[[int], int | None]) -> int | None:
        """The position at which a part of a pass has given its count of records, if that is known.

        Args:
            cap: From a source's size to the records that it may give.
        """
        kept = self.selector.kept if self.selector else None
        if kept is None or order.seed == holdout.SEED:  # validation reads the first positions
            return None
        if not len(kept) or not (count := cap(len(kept))) or not count % len(kept):
            return None
        number, rest = divmod(count, len(kept))
        positions = positions_of(order, kept, number)
        return int(positions[rest * len(positions) // len(kept)]) if len(positions) else None

    @cached_property
    def blocks(self) -> Int64s:
        """The first record of every block, counted through all files. See `open_sources`."""
        return block_starts(list(self.counted))

    @property
    def random_access(self) -> bool:
        """False if reading one record of some file costs as much as reading the whole file."""
        return not self.fingerprint.is_compressed

    @property
    def is_token_file(self) -> bool:
        """Whether the format holds bare token ids, as Megatron's does."""
        return self.decoder.record_kind is RecordKind.TOKENS

    @property
    def has_lengths(self) -> bool:
        """Whether the files tell how many tokens each record gives."""
        return self.is_token_file and not self.decoder.transform

    @property
    def is_remote(self) -> bool:
        return is_remote(self.paths[0])

    @cached_property
    def storage(self) -> object:
        """Equal for sources whose reads are likely to wait alike."""
        if self.is_remote:
            return "remote"
        try:
            path, data = self.paths[0], self.decoder.source.data
            return (os.stat(path).st_dev, self.is_token_file) if path else type(data)
        except OSError:
            return None  # the read will tell

    @cached_property
    def firsts(self) -> Int64s:
        """The first record of each file, and then the number of records."""
        return np.cumsum([0, *self.fingerprint.counts])

    @property
    def keeps_records_whole(self) -> bool:
        return self.decoder.keeps_records_whole

    def locate(self, index: int) -> tuple[int, int]:
        """The number of the file that holds a record, and the record's index in it."""
        number = int(self.firsts.searchsorted(index, "right")) - 1
        return number, index - int(self.firsts[number])

    def file(self, number: int) -> FileRef:
        return self.files[number]._replace(source=self.name)

    def read(self, indices: Int64s, stored: Stored, passes: Int64s | None = None) -> Loaded:
        """Selects and decodes the records at `indices`. One that is left out becomes a `Fault`.

        Args:
            passes: For a transform that takes `rng`, the pass of each index. The default is 0.
        """
        began = time.perf_counter()
        wanted, passes, slots = _distinct(indices, passes)
        if self.selector:
            chunks, reasons = self._fetch_kept(self.selector, wanted, stored.fetch)
            wanted, passes = wanted[reasons == KEPT], passes[reasons == KEPT]
        else:
            chunks = stored.fetch(wanted, self.decoder.columns)
        chunks = self.decoder.decode(chunks, self._entropy(wanted, passes)) if len(wanted) else []
        first = 0
        for k, chunk in enumerate(chunks):
            if chunk.faults:
                chunks[k] = self.with_places(chunk, wanted[first:], stored.files)
            first += len(chunk.starts)
        if self.selector and reasons.any():
            chunks, numbers = with_stand_ins(chunks, reasons, self.decoder.reading.whole)
            slots = numbers[slots]
        return Loaded(chunks, slots, time.perf_counter() - began)

    def _fetch_kept(
        self,
        selector: Selector,
        wanted: Int64s,
        fetch: Callable[[Int64s, Sequence[str] | None], list[Chunk]],
    ) -> tuple[list[Chunk], Reasons]:
        """The stored records that are kept, and a reason for each of `wanted`.

        Of a columnar file, the records that are left out cost only the selector's columns.
        """
        reasons, columns = selector.by_place(wanted), self.decoder.columns
        unsure = reasons == KEPT
        if not selector.columns:
            return fetch(wanted[unsure], columns), reasons
        if self.decoder.record_kind is RecordKind.ROWS:
            (judged,), reasons[unsure] = selector.by_content(
                fetch(wanted[unsure], selector.columns), wanted[unsure]
            )
            if not judged.faults:
                return fetch(wanted[reasons == KEPT], columns), reasons
        stored = fetch(wanted[unsure], columns and (*selector.columns, *columns))
        chunks, reasons[unsure] = selector.by_content(stored, wanted[unsure])
        return chunks, reasons

    def _entropy(self, indices: Int64s, passes: Int64s) -> Iterable[Entropy]:
        """Each record's seed for a transform's `rng`. A rename of the source does not change it."""
        if not self.decoder.takes_rng:
            return ()
        ends, shift = self.seeded_as or (self.fingerprint.ends, 0)
        seed, indices = derive_seed(self.decoder.reading.seed, "rng", ends), indices + shift
        return [(seed, *pair) for pair in zip(passes.tolist(), indices.tolist(), strict=True)]

    def with_places(self, chunk: Chunk, indices: Int64s, files: Files) -> Chunk:
        """Puts the file and the place in it before the message of each fault."""
        faults = {}
        for k, fault in chunk.faults.items():
            number, local = self.locate(int(indices[k]))
            place = files.use(self.file(number), operator.methodcaller("where", local))
            faults[k] = fault._replace(message=f"{self.file(number)}, {place}: {fault.message}")
        return chunk._replace(faults=faults)


def _distinct(indices: Int64s, passes: Int64s | None) -> tuple[Int64s, Int64s, Int64s]:
    """Each pair of an index and a pass once, in order of pass, and where the given ones went."""
    if passes is None:
        wanted, slots = np.unique(indices, return_inverse=True)
        return wanted, np.zeros_like(wanted), slots
    pairs, slots = np.unique(np.stack([passes, indices], 1), return_inverse=True, axis=0)
    return pairs[:, 1], pairs[:, 0], slots.ravel()
