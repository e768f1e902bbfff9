"""A source whose files are known: how to fetch and decode its records by index."""

import itertools
import operator
import os
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from grainmix.change.refusals import AFRESH, count_changed
from grainmix.errors import GrainmixError, printable
from grainmix.formats.chunk import Chunk, Int64s
from grainmix.formats.counted import Counted, block_starts
from grainmix.formats.file import File
from grainmix.formats.partitions import Partition
from grainmix.formats.records import Fault
from grainmix.formats.tokens.file import TOKEN_FORMATS
from grainmix.limits import MAX_RECORD_BYTES
from grainmix.order.shuffle import derive_seed
from grainmix.sources.select.selector import KEPT, Reasons, Selector, with_stand_ins
from grainmix.state.fingerprint import Fingerprint
from grainmix.storage.faults import Corrupt
from grainmix.storage.files import FileRef, Files
from grainmix.storage.listing import is_remote
from grainmix.storage.threads import Threads
from grainmix.text.decode import COLUMNAR, Decoder
from grainmix.text.transform import Entropy

_SLOW_READ_SECONDS = 0.0003
_RUN = 512
_OURS = (GrainmixError, CancelledError)


class Loaded(NamedTuple):
    """The result of one load: the records that were asked for, each read once."""

    chunks: list[Chunk]
    slots: Int64s
    """For each index that was asked for, its record's number among those of all `chunks`."""
    slow: bool | None
    """Whether the storage kept reads waiting. None if too few were made to tell."""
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
    counted: tuple[Counted, ...]
    selector: Selector | None = None
    """None if the source leaves no record out."""
    excluded_files: frozenset[int] = frozenset()
    """The numbers of the files that keep their places in the order, and must not be read."""
    is_opaque: bool = False
    """Whether the records are objects whose content the fingerprint cannot hash."""
    partitions: tuple[Partition, ...] = ()
    """For each file, the fields that its folders' names give. Empty if there are none."""

    @property
    def selection(self) -> str:
        """See `SourceState.selection`."""
        return self.selector.digest if self.selector else ""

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
        return self.decoder.format in TOKEN_FORMATS

    @property
    def is_remote(self) -> bool:
        return is_remote(self.paths[0])

    @cached_property
    def storage(self) -> object:
        """Equal for sources whose reads are likely to wait alike."""
        if self.is_remote:
            return "remote"
        try:
            return (
                os.stat(self.paths[0]).st_dev if self.paths[0] else type(self.decoder.source.data)
            )
        except OSError:
            return None  # the read will tell

    @cached_property
    def _firsts(self) -> Int64s:
        return np.cumsum([0, *self.fingerprint.counts])

    @property
    def keeps_records_whole(self) -> bool:
        return self.decoder.keeps_records_whole

    def locate(self, index: int) -> tuple[int, int]:
        """The number of the file that holds a record, and the record's index in it."""
        number = int(self._firsts.searchsorted(index, "right")) - 1
        return number, index - int(self._firsts[number])

    def file(self, number: int) -> FileRef:
        return self.files[number]

    def load(
        self,
        indices: Int64s,
        files: Files,
        threads: Threads,
        slow: bool | None,
        by_blocks: bool = False,
        passes: Int64s | None = None,
    ) -> Loaded:
        """Reads and decodes the records at `indices`. One that is left out becomes a `Fault`.

        Args:
            passes: For a transform that takes `rng`, the pass of each index. The default is 0.
        """
        began = time.perf_counter()
        wanted, passes, slots = _distinct(indices, passes)

        def fetch(some: Int64s, columns: Sequence[str] | None) -> list[Chunk]:
            nonlocal slow
            if not len(some):
                return []
            chunks, slow = self.fetch(some, columns, files, threads, slow, by_blocks)
            return chunks

        if self.selector:
            chunks, reasons = self._fetch_kept(self.selector, wanted, fetch)
            wanted, passes = wanted[reasons == KEPT], passes[reasons == KEPT]
        else:
            chunks = fetch(wanted, self.decoder.columns)
        chunks = self.decoder.decode(chunks, self._entropy(wanted, passes)) if len(wanted) else []
        first = 0
        for k, chunk in enumerate(chunks):
            if chunk.faults:
                chunks[k] = self.with_places(chunk, wanted[first:], files)
            first += len(chunk.starts)
        if self.selector and reasons.any():
            chunks, numbers = with_stand_ins(chunks, reasons, self.decoder.reading.whole)
            slots = numbers[slots]
        return Loaded(chunks, slots, slow, time.perf_counter() - began)

    def fetch(
        self,
        wanted: Int64s,
        columns: Sequence[str] | None,
        files: Files,
        threads: Threads,
        slow: bool | None,
        by_blocks: bool = False,
    ) -> tuple[list[Chunk], bool | None]:
        """The stored records at `wanted`, and whether the storage was slow. See `Loaded.slow`.

        Reads run one after another until two runs of them in a row have waited on the storage.
        The rest then run on `threads`, as all do if the storage is known to be `slow`. While
        that is not known, the first two runs are of one record. On a thread, a run is one record,
        or all those of a file that fetches many at once: a remote one, or one read `by_blocks`.
        """
        numbers = self._firsts.searchsorted(wanted, "right") - 1
        runs = numbers.copy()  # a run is in one file, and ascends
        runs[1:] += (wanted[1:] <= wanted[:-1]).cumsum() * len(self.paths)
        local, ends = wanted - self._firsts[numbers], runs.searchsorted(runs, "right")
        read = partial(self._read, files, columns, by_blocks)
        chunks: list[Chunk] = []
        at, waits = 0, 2 * bool(slow)
        while at < len(wanted) and (waits < 2 or threads.limit < 2):
            stop = min(int(ends[at]), at + (_RUN if at > 1 or slow is False else 1))
            idle = time.perf_counter() - time.thread_time()
            chunks += read(int(numbers[at]), local[at:stop])
            waited = time.perf_counter() - time.thread_time() - idle
            at, waits = stop, waits + 1 if waited > _SLOW_READ_SECONDS * (stop - at) else 0

        def read_run(run: tuple[int, int]) -> list[Chunk]:
            return read(int(numbers[run[0]]), local[slice(*run)])

        by_file = by_blocks or self.is_remote
        stops = np.unique(ends[at:]).tolist() if by_file else range(at + 1, len(wanted) + 1)
        chunks += itertools.chain(*threads.map(read_run, itertools.pairwise([at, *stops])))
        return list(map(_within_limit, chunks)), None if waits == 1 else waits > 1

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
        if self.decoder.format in COLUMNAR:
            (judged,), reasons[unsure] = selector.by_content(
                fetch(wanted[unsure], selector.columns)
            )
            if not judged.faults:
                return fetch(wanted[reasons == KEPT], columns), reasons
        stored = fetch(wanted[unsure], columns and (*selector.columns, *columns))
        chunks, reasons[unsure] = selector.by_content(stored)
        return chunks, reasons

    def _entropy(self, indices: Int64s, passes: Int64s) -> Iterable[Entropy]:
        """Each record's seed for a transform's `rng`. A rename of the source does not change it."""
        if not self.decoder.takes_rng:
            return ()
        seed = derive_seed(self.decoder.reading.seed, "rng", self.fingerprint.ends)
        return [(seed, *pair) for pair in zip(passes.tolist(), indices.tolist(), strict=True)]

    def _read(
        self,
        files: Files,
        columns: Sequence[str] | None,
        by_blocks: bool,
        number: int,
        indices: Int64s,
    ) -> list[Chunk]:
        """Records of one file. A damaged record becomes a fault, and the others are still read."""
        ref, saved = self.file(number), self.fingerprint.counts[number]

        def read(file: File) -> Chunk:
            if file.count != saved:
                changed = count_changed(ref.path, saved, file.count)
                raise GrainmixError(f"{ref._replace(path='')}: {changed}, {AFRESH}{ref.advice}")
            return file.read(indices, columns, by_blocks)

        try:
            return [files.use(ref, read, int(indices[0]))]
        except Exception as error:
            from_dataset = not ref.path and not isinstance(error, _OURS)
            if not (from_dataset or isinstance(error, Corrupt)):
                raise
            if len(indices) > 1:
                return [
                    self._read(files, columns, by_blocks, number, one)[0]
                    for one in indices[:, None]
                ]
            if from_dataset:
                cause = f"the dataset raised {type(error).__name__}: {printable(error)}. Mend it."
                return [Chunk.of_values([Fault(cause, isinstance(error, OSError), error)])]
            return [Chunk.of_values([Fault(str(error), skippable=True)])]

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


def _within_limit(chunk: Chunk) -> Chunk:
    values = chunk.values
    if not values or (
        set(map(type, values)) == {bytes} and max(map(len, values)) <= MAX_RECORD_BYTES
    ):
        return chunk
    limit = f"over the limit of {MAX_RECORD_BYTES >> 20} MB. Split it into several."
    return Chunk.of_values(
        [
            Fault(f"it has {len(v):,} bytes, {limit}", True)
            if type(v) is bytes and len(v) > MAX_RECORD_BYTES
            else v
            for v in values
        ]
    )
