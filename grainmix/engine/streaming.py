"""Reading a sequential source in one lane.

A stream has no index, so positions count its records as they come, and a pass is as long as the
largest source. A lane saves the stream's own state from just before its oldest undelivered record.
After a resume the lane reads forward from there, so no record's content needs to be saved.
"""

import bisect
import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from grainmix.engine.loads import Collator, Load
from grainmix.engine.tables import Pieces
from grainmix.engine.window import HOST_BUDGET_BYTES, Upcoming
from grainmix.errors import GrainmixError, printable, quote
from grainmix.formats.chunk import Chunk
from grainmix.formats.hashing import content_hash
from grainmix.formats.sequential import Stream, open_stream
from grainmix.order.eras import Int64s
from grainmix.sources.reader import Reader
from grainmix.sources.source import OpenSource
from grainmix.state.fingerprint import STREAM_SIZE
from grainmix.storage.files import Files

_RUN = 128
"""Records from one saved state of the stream to the next."""


class _Run(NamedTuple):
    """Records that follow one another. Fewer than `_RUN` end their pass."""

    position: int
    records: list[Any]
    bookmark: str
    """The value of `Cursor.stream` once every record before these is delivered."""


class _Held(NamedTuple):
    """The records of one load, by their indices."""

    records: dict[int, Any]
    files: Files

    def fetch(self, indices: Int64s, columns: Sequence[str] | None) -> list[Chunk]:
        values = [self.records[index] for index in indices.tolist()]
        return [Chunk.of_values(values)] if values else []


class StreamWindow:
    """Does for a sequential source what `Window` does for one with random access."""

    def __init__(
        self,
        source: OpenSource,
        reader: Reader,
        collator: Collator,
        lanes: int,
        lane: int,
        bookmark: str,
    ) -> None:
        self.source, self.budget = source, HOST_BUDGET_BYTES
        self._reader, self._collator, self._lanes, self._lane = reader, collator, lanes, lane
        self._bookmark = bookmark
        self._runs: list[_Run] = []
        self._stream: Stream | None = None

    def take(self, upcoming: Upcoming, count: int) -> tuple[Pieces, Load] | None:
        """The pieces of the next records and their load, or None at the end of a pass."""
        wanted = upcoming(min(count, _RUN), 0)
        run = self._run_of(int(wanted[0]))
        end = run.position + len(run.records) * self._lanes
        held = np.append((wanted >= run.position) & (wanted < end), False).argmin()
        if not (held or run.records or run.position % STREAM_SIZE > self._lane):
            raise GrainmixError(
                f"source {quote(self.source.name)}: its stream has no record for lane "
                f"{self._lane} of {self._lanes}. Use fewer lanes, or a longer stream."
            )
        load = self.read_now(wanted[:held]) if held else None
        return (load.pieces, load) if load else None

    def read_now(self, positions: Int64s) -> Load:
        """Records of one pass. Another pass may have other records at the same indices."""
        records = []
        for position in positions.tolist():
            run = self._run_of(position)
            records.append(run.records[(position - run.position) // self._lanes])
        indices = positions % STREAM_SIZE
        held = _Held(dict(zip(indices.tolist(), records, strict=True)), self._reader.files)
        passes = positions // STREAM_SIZE if self.source.decoder.takes_rng else None
        loaded = self.source.read(indices, held, passes)
        load = Load(self.source, loaded, indices, self._collator)
        load.pieces["position"] = positions
        return load

    def read_ahead(self, upcoming: Upcoming) -> None:
        """A stream is read only by the lane's own thread."""

    def bookmark(self, oldest: int) -> str:
        """The state to save if `oldest` is the first undelivered position. Frees older records."""
        if self._runs:
            at = bisect.bisect_right(self._runs, oldest, key=lambda run: run.position)
            del self._runs[: max(0, at - 1)]
            self._bookmark = self._runs[0].bookmark
        return self._bookmark

    def _run_of(self, position: int) -> _Run:
        while not self._runs or self._following(self._runs[-1]) <= position:
            try:
                self._runs.append(self._read_run())
            except GrainmixError:
                raise
            except Exception as error:
                raise GrainmixError(
                    f"source {quote(self.source.name)}: its stream raised {type(error).__name__}: "
                    f"{printable(error)}. Mend it, then go on: nothing was lost."
                ) from error
        return self._runs[bisect.bisect_right(self._runs, position, key=lambda r: r.position) - 1]

    def _following(self, run: _Run) -> int:
        if len(run.records) == _RUN:
            return run.position + _RUN * self._lanes
        return (run.position // STREAM_SIZE + 1) * STREAM_SIZE + self._lane

    def _read_run(self) -> _Run:
        position, state, expected = json.loads(self._bookmark or f"[{self._lane}, null, null]")
        if self._runs and self._stream:
            position, expected = self._following(self._runs[-1]), None
            state = self._stream.get_state() if len(self._runs[-1].records) == _RUN else None
        if state is None or self._stream is None:
            place = (self._lane, self._lanes, position // STREAM_SIZE)
            self._stream = open_stream(self.source.decoder.source.data, *place, state)
        saved = json.loads(json.dumps(state))  # before the stream moves on and changes it
        records = list(itertools.islice(self._stream.records, _RUN))
        found = content_hash(records[:1])
        if expected not in (None, found):
            raise GrainmixError(
                f"source {quote(self.source.name)}: its stream no longer gives the saved record at "
                'the saved place. Restore its data, or change its "restart" to start it afresh.'
            )
        return _Run(position, records, json.dumps([position, saved, found]))
