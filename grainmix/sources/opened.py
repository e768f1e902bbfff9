"""A source whose files are known: how to fetch and decode its records by index."""

import bisect
import itertools
import os
import time
from collections.abc import Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from grainmix.errors import GrainmixError, printable
from grainmix.limits import MAX_RECORD_BYTES
from grainmix.sources.decode import Decoder
from grainmix.sources.files import File, Files
from grainmix.sources.listing import is_remote
from grainmix.sources.records import Fault
from grainmix.sources.shard import Corrupt, Shard
from grainmix.sources.threads import Threads
from grainmix.state.model import Fingerprint
from grainmix.state.order import Order
from grainmix.state.refusals import AFRESH, count_changed
from grainmix.state.surgery import source_seed

_SLOW_READ_SECONDS = 0.0003
_RUN = 256
_OURS = (GrainmixError, CancelledError)


class Loaded(NamedTuple):
    records: list[Any]
    slow: bool | None
    """Whether the storage kept reads waiting. None if too few were made to tell."""
    seconds: float


@dataclass(frozen=True, eq=False)
class OpenSource:
    name: str
    paths: tuple[str, ...]
    fingerprint: Fingerprint
    decoder: Decoder
    warnings: tuple[str, ...] = ()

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
    def _firsts(self) -> list[int]:
        return [0, *itertools.accumulate(self.fingerprint.counts)]

    def order(self, seed: int) -> Order:
        """The order that it gets in a new run with `seed`."""
        mark = self.fingerprint
        return Order(range(mark.start, mark.stop), source_seed(seed, self.name, mark))

    def overflow(self, own: str | None, default: str | None) -> str | None:
        """Its rule if that is not `default`: an answer is cut from its prompt only on request."""
        if own or not self.decoder.keeps_records_whole:
            return own
        return "drop" if default == "drop" else "truncate"

    def locate(self, index: int) -> tuple[int, int]:
        """The number of the file that holds a record, and the record's index in it."""
        number = bisect.bisect_right(self._firsts, index) - 1
        return number, index - self._firsts[number]

    def file(self, number: int) -> File:
        return File(self.name, self.decoder.format, self.paths[number], self.decoder.source.data)

    def load(
        self, indices: Sequence[int], files: Files, threads: Threads, patient: bool = False
    ) -> Loaded:
        """Reads and decodes the records at `indices`. One that is bad comes back as a `Fault`.

        Reads run one after another until two runs of them in a row have waited on the storage.
        The rest then run at once, as all do for a `patient` caller.
        """
        began = time.perf_counter()
        wanted = sorted(set(indices))
        raws: list[Any] = []
        waits = 2 if patient else 0
        while len(raws) < len(wanted) and (waits < 2 or threads.limit < 2):
            at = len(raws)
            end = self._firsts[self.locate(wanted[at])[0] + 1]
            stop = bisect.bisect_left(
                wanted, end, at, min(len(wanted), at + (_RUN if at > 1 else 1))
            )
            idle = time.perf_counter() - time.thread_time()
            raws += self._read(wanted[at:stop], files, patient or self.is_remote)
            waited = time.perf_counter() - time.thread_time() - idle
            waits = waits + 1 if waited > _SLOW_READ_SECONDS * (stop - at) else 0
        raws += threads.map(lambda index: self._read([index], files, True)[0], wanted[len(raws) :])

        if set(map(type, raws)) != {bytes} or max(map(len, raws)) > MAX_RECORD_BYTES:
            raws = [_within_limit(raw) for raw in raws]
        records = dict(zip(wanted, self.decoder.decode(raws, wanted), strict=True))
        if Fault in set(map(type, records.values())):
            records |= {
                i: self._placed(r, i, files) for i, r in records.items() if type(r) is Fault
            }
        slow = None if waits == 1 else waits > 1
        return Loaded(list(map(records.get, indices)), slow, time.perf_counter() - began)

    def _read(self, indices: Sequence[int], files: Files, patient: bool) -> list[Any]:
        """The stored records at `indices`, which are all in one file."""
        number, first = self.locate(indices[0])
        file, saved, offset = self.file(number), self.fingerprint.counts[number], indices[0] - first

        def read(shard: Shard) -> list[Any]:
            if shard.count != saved:
                changed = count_changed(self.paths[number], saved, shard.count)
                raise GrainmixError(f"{file._replace(path='')}: {changed}, {AFRESH}")
            return shard.read([index - offset for index in indices], patient)

        try:
            return files.use(file, read, first)
        except Exception as error:
            from_dataset = file.data is not None and not isinstance(error, _OURS)
            if not (from_dataset or isinstance(error, Corrupt)):
                raise
            if len(indices) > 1:
                return [self._read([index], files, True)[0] for index in indices]
            if from_dataset:
                cause = f"{type(error).__name__}: {printable(error)}"
                return [Fault(f"the dataset raised {cause}. Mend it.", False, error)]
            return [Fault(str(error), skippable=True)]

    def _placed(self, fault: Fault, index: int, files: Files) -> Fault:
        number, local = self.locate(index)
        place = files.use(self.file(number), lambda shard: shard.where(local))
        return fault._replace(message=f"{self.file(number)}, {place}: {fault.message}")


def _within_limit(raw: Any) -> Any:
    if type(raw) is bytes and len(raw) > MAX_RECORD_BYTES:
        limit = f"over the limit of {MAX_RECORD_BYTES >> 20} MB"
        return Fault(f"it has {len(raw):,} bytes, {limit}. Split it into several.", True)
    return raw
