"""Reading ahead of one lane in one source.

A source's order does not depend on the weights, so what was read ahead stays valid through any
change. Records are kept by position: after `update()` steps back, only the gap is read again.
"""

import operator
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np

from grainmix.engine.reader import Reader
from grainmix.engine.source import Loaded, OpenSource
from grainmix.formats.records import Fault, Item
from grainmix.state.order import Order

HOST_BUDGET_BYTES = 256 << 20
"""Decoded records that one host holds ahead of need, split among its sources by weight."""

_CHUNK_BYTES = 2 << 20
_CHUNK_RECORDS = 1024
_CHUNK_SECONDS = 0.25
_FIRST_CHUNK = 16
_RECORD_OVERHEAD = 200
_NBYTES = operator.attrgetter("nbytes")

Upcoming = Callable[[int], list[int]]
"""Gives the next so many positions that the lane will want."""


class Window:
    def __init__(self, source: OpenSource, order: Order, reader: Reader) -> None:
        self.source = source
        self.order = order
        self.ready: dict[int, Any] = {}
        """Decoded records by position. The lane pops from here, and calls `fetch` on a miss."""
        self.budget = HOST_BUDGET_BYTES
        self._reader = reader
        self._coming: dict[int, tuple[list[int], Future[Loaded]]] = {}
        self._is_new = True
        self._ceiling = _FIRST_CHUNK
        mark = source.fingerprint
        self._record_bytes = 2 * sum(mark.sizes) // sum(mark.counts) + _RECORD_OVERHEAD

    def fetch(self, position: int, upcoming: Upcoming) -> Any:
        """The record at `position`, which is the first of `upcoming` and is not ready."""
        if position in self._coming:
            positions, future = self._coming[position]
            self.read_ahead(upcoming)
            for taken in positions:
                del self._coming[taken]
            # A job that is still queued may be behind thousands that are less urgent.
            loaded = self._load(positions) if future.cancel() else future.result()
        else:
            positions = self._missing(upcoming(self._chunk_size()))
            loaded = self._load(positions)
        self.ready.update(zip(positions, records := self._records(loaded, positions), strict=True))
        self._learn(loaded, records)
        self.read_ahead(upcoming)
        return self.ready.pop(position)

    def read_now(self, positions: list[int]) -> dict[int, Any]:
        """Records that lie behind the lane, such as those of its pending pieces."""
        return dict(zip(positions, self._records(self._load(positions), positions), strict=True))

    def read_ahead(self, upcoming: Upcoming) -> None:
        """Keeps chunks loading in the background, where that can overlap with packing."""
        if not (depth := self._depth()):
            return
        size = self._chunk_size()
        ahead = len(self.ready) + len(self._coming)
        if ahead > size * depth:
            return
        wanted = self._missing(upcoming(ahead + size * (depth + 1 - ahead // size)))
        for at in range(0, len(wanted), size):
            positions = wanted[at : at + size]
            indices = np.array(
                self.order.indices(positions)
            )  # a job's NumPy would wait for the GIL
            future = self._reader.jobs.submit(self._reader.load, self.source, indices)
            self._coming.update(dict.fromkeys(positions, (positions, future)))

    def _depth(self) -> int:
        """How many chunks to keep in the background. On local files, a thread would only cost."""
        tokenizer = self.source.decoder.reading.tokenizer
        if self._reader.workers.count or not self._reader.jobs.limit:
            return self._reader.workers.count
        if tokenizer is not None and tokenizer.threaded:
            return 2  # one is read and parsed while the other is tokenized
        return int(self.source.storage in self._reader.slow)

    def _chunk_size(self) -> int:
        room = min(_CHUNK_BYTES, self.budget // (2 * self._depth() + 1))
        return max(1, min(self._ceiling, room // self._record_bytes))

    def _missing(self, positions: list[int]) -> list[int]:
        return [
            p for p in dict.fromkeys(positions) if p not in self.ready and p not in self._coming
        ]

    def _load(self, positions: list[int]) -> Loaded:
        return self._reader.load(self.source, np.array(self.order.indices(positions)))

    def _records(self, loaded: Loaded, positions: list[int]) -> list[Any]:
        if not self.source.decoder.reading.whole:
            return loaded.records()
        lengths = loaded.chunks[0].stops[loaded.slots].tolist()
        found = zip(self.order.indices(positions), loaded.records(), lengths, strict=True)
        return [v if type(v) is Fault else Item(i, v, None if n < 0 else n) for i, v, n in found]

    def _learn(self, loaded: Loaded, records: list[Any]) -> None:
        """Chunks start small, so that the first batch is quick, and grow to their limits."""
        count = len(records)
        mean = sum(map(_NBYTES, records)) // count + _RECORD_OVERHEAD
        self._record_bytes = mean if self._is_new else (self._record_bytes + mean) // 2
        in_time = int(_CHUNK_SECONDS * count / (loaded.seconds + 1e-9))
        self._ceiling = max(_FIRST_CHUNK, min(_CHUNK_RECORDS, 4 * self._ceiling, in_time))
        self._is_new = False
