"""Fetching a source's stored records: in runs from each file, and on threads if storage is slow."""

import itertools
import math
import resource
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any

import numpy as np

from grainmix.errors import GrainmixError, printable
from grainmix.formats.chunk import Chunk, Int64s
from grainmix.formats.file import File, TooMuch
from grainmix.formats.partitions import with_fields
from grainmix.formats.records import Fault
from grainmix.formats.tokens.file import read_together
from grainmix.limits import MAX_RECORD_BYTES
from grainmix.sources.source import OpenSource
from grainmix.storage.faults import Corrupt
from grainmix.storage.files import Files
from grainmix.storage.threads import Threads

_SLOW_READ_SECONDS = 0.0003
_FIRST_RUN, _LONGEST_RUN = 8, 128
_OURS = (GrainmixError, CancelledError)


@dataclass
class Fetcher:
    """Fetches the stored records of one load."""

    source: OpenSource
    files: Files
    threads: Threads
    slow: bool | None
    """Whether the storage keeps reads waiting, or None if unknown. `fetch` finds out."""
    by_blocks: bool = False
    """Whether the source is in block order, so that remote files fetch whole blocks."""
    max_bytes: float = math.inf
    """`fetch` raises `TooMuch` once it sees that several records would take more."""

    def fetch(self, indices: Int64s, columns: Sequence[str] | None) -> list[Chunk]:
        """Reads runs of records one after another, until two in a row have waited on the storage.

        The rest then run on threads, as all do if the storage is known to be slow. While that is
        not known, the first two runs are of one record.
        """
        if not len(indices):
            return []
        numbers = self.source.firsts.searchsorted(indices, "right") - 1
        local = indices - self.source.firsts[numbers]
        runs = numbers.copy()  # a run is in one file, and ascends
        runs[1:] += (indices[1:] <= indices[:-1]).cumsum() * len(self.source.paths)
        chunks: list[Chunk] = []
        at, used, waits = 0, 0, 2 * bool(self.slow)
        together = self.source.is_token_file and not self.source.is_remote
        while at < len(indices) and (waits < 2 or self.threads.limit < 2):
            idle, faults = time.perf_counter() - time.thread_time(), together and _page_faults()
            stop = len(indices) if at > 1 or self.slow is False else at + 1
            run = (numbers[at:stop], local[at:stop], columns)
            if together and (chunk := self._read_together(*run)):
                chunks.append(chunk)
            else:
                number, together = int(numbers[at]), False
                stop = min(stop, int(runs.searchsorted(runs[at], "right")), at + self._run(number))
                chunks += self._read(number, local[at:stop], columns)
                used += self.source.record_bytes[number] * (stop - at)
                if used > self.max_bytes and stop < len(indices):
                    raise TooMuch(self.source.record_bytes[number])
            waited = time.perf_counter() - time.thread_time() - idle
            if together and _page_faults() == faults:  # it waited for a core or the GIL
                waited = 0
            at, waits = stop, waits + 1 if waited > _SLOW_READ_SECONDS * (stop - at) else 0
        self.slow = None if waits == 1 else waits > 1
        if at < len(indices):
            chunks += self._read_on_threads(numbers[at:], local[at:], runs[at:], columns)
        return list(map(_within_limit, chunks))

    def _run(self, number: int) -> int:
        """How many records to read from a file at once. A file's first run shows their size."""
        if (size := self.source.record_bytes.get(number)) is None:
            return _FIRST_RUN
        return int(max(1, min(_LONGEST_RUN, self.max_bytes / (size + 1))))

    def _read_on_threads(
        self, numbers: Int64s, local: Int64s, runs: Int64s, columns: Sequence[str] | None
    ) -> list[Chunk]:
        """A run is one record, or all those of a file that fetches many at once."""
        source, mark = self.source, self.source.fingerprint
        known = source.record_bytes

        def read(run: tuple[int, int]) -> list[Chunk]:
            return self._read(int(numbers[run[0]]), local[slice(*run)], columns)

        # A compressed file's size says little, so one record is read before many of a new file.
        files, firsts, counts = (a.tolist() for a in np.unique(numbers, True, return_counts=True))
        is_new = [n not in known and c > _FIRST_RUN for n, c in zip(files, counts, strict=True)]
        probes = [(at, at + 1) for at in itertools.compress(firsts, is_new)]
        found = dict(zip(probes, self.threads.map(read, probes), strict=True))
        size = sum(known.get(n) or mark.sizes[n] // mark.counts[n] for n in numbers.tolist())
        if size > self.max_bytes and len(local) > 1:
            raise TooMuch(size // len(local))

        by_file = self.by_blocks or source.is_remote
        cuts = (np.flatnonzero(np.diff(runs)) + 1).tolist() if by_file else range(1, len(local))
        every = [*itertools.pairwise(sorted({0, *cuts, *itertools.chain(*probes), len(local)}))]
        rest = [run for run in every if run not in found]
        found.update(zip(rest, self.threads.map(read, rest), strict=True))
        return [chunk for run in every for chunk in found[run]]

    def _read_together(
        self, numbers: Int64s, local: Int64s, columns: Sequence[str] | None
    ) -> Chunk | None:
        """Documents of many token files in one call. None if each must be read by itself."""
        is_new = np.empty(len(numbers), bool)
        is_new[0], is_new[1:] = True, numbers[1:] != numbers[:-1]
        refs = [self.source.files[number] for number in numbers[is_new].tolist()]

        def read(files: list[Any]) -> Chunk | None:
            if len({file.kind for file in files}) > 1 or files[0].ids.file.may_stall:
                return None
            return read_together(files, is_new.cumsum() - 1, local, self.max_bytes, columns)

        return self.files.use_all(refs, read)

    def _read(self, number: int, indices: Int64s, columns: Sequence[str] | None) -> list[Chunk]:
        """Records of one file. A damaged record becomes a fault, and the others are still read."""
        source, ref = self.source, self.source.files[number]

        def read(file: File) -> Chunk:
            return file.read(indices, columns, self.by_blocks)

        try:
            chunk = self.files.use(ref, read, int(indices[0]))
        except Exception as error:
            from_dataset = not ref.path and not isinstance(error, _OURS)
            if not (from_dataset or isinstance(error, Corrupt)):
                raise
            if len(indices) > 1:
                return [self._read(number, one, columns)[0] for one in indices[:, None]]
            fault = Fault(str(error), skippable=True)
            if from_dataset:
                cause = f"the dataset raised {type(error).__name__}: {printable(error)}. Mend it."
                fault = Fault(cause, isinstance(error, OSError), error)
            chunk = Chunk.of_values([fault])
        source.record_bytes[number] = _size(chunk) // len(indices)
        return [
            with_fields(chunk, source.partitions[number], columns) if source.partitions else chunk
        ]


def _page_faults() -> int:
    """How often the process has waited for a page of a mapped file."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt


def weigh(value: Any, depth: int = 8) -> int:
    """About how many bytes a Python value holds, down to `depth` levels of nesting."""
    if depth and isinstance(value, Mapping):
        return sum(weigh(item, depth - 1) for item in value.values())
    if depth and isinstance(value, list | tuple):
        return len(value) * weigh(value[0], depth - 1) if value else 0
    return getattr(value, "nbytes", None) or sys.getsizeof(value)


def _size(chunk: Chunk) -> int:
    if (values := chunk.values) is None:
        return int((chunk.stops - chunk.starts).sum()) * chunk.ids.itemsize
    if type(values[0]) is bytes:
        return sum(map(sys.getsizeof, values))
    return max(weigh(values[0]), weigh(values[-1])) * len(values)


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
