"""Reading ahead of one lane in one source.

A source's order does not depend on the weights, so what was read ahead stays valid through any
change. When `update()` takes a lane back to the last delivered step, only the gap is read again.
"""

import math
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from grainmix.engine.loads import Collator, Load
from grainmix.engine.tables import Pieces
from grainmix.formats.file import TooMuch
from grainmix.order.eras import Int64s
from grainmix.order.positions import Order
from grainmix.sources.inheritance import Inheritance, Owed
from grainmix.sources.reader import Reader
from grainmix.sources.source import Loaded, OpenSource

HOST_BUDGET_BYTES = 256 << 20
"""Decoded records that one host holds ahead of need, over all its lanes and sources."""

_LOAD_BYTES = 2 << 20
_SLACK_BYTES = 1 << 20
_LOAD_RECORDS = 2048
_LOAD_SECONDS = 0.25
_FIRST_LOAD = 16
_RECORD_OVERHEAD = 200
_HEIR_SCALE = 8
"""A source that inherits takes more positions at a time, as most may have been delivered."""

Upcoming = Callable[[int, int], Int64s]
"""Takes a count and a number to skip, and gives the positions that the lane will want."""


@dataclass
class _Request:
    """Positions that are to be read together, and the result once the lane has needed it."""

    positions: Int64s
    indices: Int64s
    future: Future[tuple[Loaded, Owed]] | None = None
    load: Load | None = None


class Window:
    """Prefetches one source's records for one lane, and holds them until the lane has used them."""

    def __init__(
        self,
        source: OpenSource,
        order: Order,
        reader: Reader,
        collator: Collator,
        lanes: int,
        inheritance: Inheritance | None = None,
    ) -> None:
        self.source = source
        self.order = order
        self.inheritance = inheritance
        self.budget = HOST_BUDGET_BYTES
        self._reader = reader
        self._collator, self._lanes = collator, lanes
        self._requests: list[_Request] = []
        self._scale = _HEIR_SCALE if inheritance else 1
        self._ceiling = _FIRST_LOAD * self._scale
        fingerprint = source.fingerprint
        self._record_bytes = 2 * sum(fingerprint.sizes) // sum(fingerprint.counts)
        self._stored_bytes = 0
        """A record's size before decoding, when a read was last too large. It fades."""

    def take(self, upcoming: Upcoming, count: int) -> tuple[Pieces, Load]:
        """The pieces of the next records, from 1 to `count` of them, and the load they are in."""
        wanted = upcoming(count, 0)
        while True:
            request, at = self._find(wanted[0]) or (self._fill_gap(upcoming), 0)
            self.read_ahead(upcoming, at)
            try:
                load = request.load or self._finish(request, self._max_bytes())
                break
            except TooMuch as error:  # the records have grown, so ask for fewer
                self._stored_bytes, self._requests = error.record_bytes, []
                self._ceiling = max(1, len(request.indices) // 2)
        held = request.positions[at : at + len(wanted)]
        differing = np.flatnonzero(held != wanted[: len(held)])
        return load.pieces[at : at + (differing[0] if len(differing) else len(held))], load

    def read_now(self, positions: Int64s) -> Load:
        """Records that lie behind the lane, such as those of its pending pieces."""
        return self._finish(_Request(positions, self.order.indices(positions)), math.inf)

    def read_ahead(self, upcoming: Upcoming, used: int = 0) -> None:
        """Keeps loads running in the background, where those can overlap with packing."""
        depth = self._depth()
        while depth and len(self._requests) <= depth:
            ahead = sum(len(request.positions) for request in self._requests) - used
            if not len(positions := upcoming(self._load_size(), ahead)):
                break
            indices = self.order.indices(positions)
            future = self._reader.jobs.submit(self._read, positions, indices, self._max_bytes())
            self._requests.append(_Request(positions, indices, future))

    def _find(self, position: int) -> tuple[_Request, int] | None:
        """The request that holds a position, and where. Earlier requests are let go."""
        for number, request in enumerate(self._requests):
            if len(places := np.flatnonzero(request.positions == position)):
                del self._requests[:number]
                return request, int(places[0])
        return None

    def _fill_gap(self, upcoming: Upcoming) -> _Request:
        """A request for the next positions, up to the first that a later request holds."""
        positions = upcoming(self._load_size(), 0)
        ends = [request.positions[-1] for request in self._requests]
        if ends and max(ends) >= positions.min():
            held = np.isin(positions, np.concatenate([r.positions for r in self._requests]))
            positions = positions[: held.argmax() or None]
            self._requests *= bool(held.any())
        else:
            self._requests = []
        self._requests.insert(0, _Request(positions, self.order.indices(positions)))
        return self._requests[0]

    def _read(self, positions: Int64s, indices: Int64s, max_bytes: float) -> tuple[Loaded, Owed]:
        """The stored order reads whole blocks too, unless lanes would each fetch every one."""
        is_stored = self.order.seed is None and self._lanes == 1
        by_blocks = is_stored or self.order.is_in_blocks(int(positions[0]))

        def read(source: OpenSource, indices: Int64s, passes: Int64s | None) -> Loaded:
            passes = passes if source.decoder.takes_rng else None
            return self._reader.load(source, indices, by_blocks, passes, max_bytes)

        passes = self.order.passes.numbers(positions)
        if self.inheritance:
            return self.inheritance.load(positions, indices, passes, read)
        return read(self.source, indices, passes), {}

    def _finish(self, request: _Request, max_bytes: float) -> Load:
        # A job that is still queued may be behind thousands that are less urgent.
        if request.future and not request.future.cancel():
            loaded, owed = request.future.result()
        else:
            loaded, owed = self._read(request.positions, request.indices, max_bytes)
        load = request.load = Load(self.source, loaded, request.indices, self._collator)
        load.pieces["position"], load.owed = request.positions, owed
        # Loads start small, so that the first batch is quick, and grow to their limits.
        count = len(request.indices)
        self._record_bytes = (self._record_bytes + 3 * load.nbytes // count) // 4
        self._stored_bytes -= self._stored_bytes // 16
        in_time = int(_LOAD_SECONDS * count / (loaded.seconds + 1e-9))
        most = _LOAD_RECORDS * self._scale
        self._ceiling = max(_FIRST_LOAD, min(most, 4 * self._ceiling, in_time))
        return load

    def _depth(self) -> int:
        """How many loads to keep in the background. On local files, a thread would only cost."""
        tokenizer = self.source.decoder.reading.tokenizer
        if self._reader.workers.count or not self._reader.jobs.limit:
            return self._reader.workers.count
        if tokenizer is not None and tokenizer.threaded:
            return 2  # one is read and parsed while the other is tokenized
        return int(self._reader.slow.get(self.source.storage, False))

    def _room(self) -> int:
        """The bytes that a load should take."""
        return min(_LOAD_BYTES, self.budget // (2 * self._depth() + 1))

    def _max_bytes(self) -> int:
        """The bytes at which a read is given up, since its records are larger than expected."""
        return 4 * self._room() + _SLACK_BYTES

    def _load_size(self) -> int:
        record_bytes = max(self._record_bytes, self._stored_bytes // 2) + _RECORD_OVERHEAD
        size = max(1, min(self._ceiling, self._room() // record_bytes))
        if self.source.is_remote and self.order.eras and (shuffled := self.order.eras[-1].window):
            # What is read ahead is fetched again after a re-deal, so keep to the next few blocks.
            return min(size, max(_FIRST_LOAD, shuffled // 2))
        return size
