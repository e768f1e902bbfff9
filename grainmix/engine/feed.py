"""One source as one lane sees it: a cursor that moves as pieces are cut from its records."""

import itertools
import math
from collections import deque
from collections.abc import Iterator
from typing import Any

from numpy import ndarray

from grainmix.engine.window import Window
from grainmix.errors import GrainmixError, quote
from grainmix.formats.records import Fault, Tokens
from grainmix.state.model import Counts, Cursor, Run

Piece = tuple[int, "Feed", int, int, int, Any]
"""Its length in a row, its feed, the position, first and stop of its `Span`, and the record.

The span of a truncated piece includes the tokens that will be cut, since they stay owed until it
is delivered. This is a plain tuple because one is made for every record.
"""

_MAX_BARREN = 200_000


class Feed:
    def __init__(
        self, name: str, run: Run, cursor: Cursor, window: Window, max_bad_records: int
    ) -> None:
        source = run.sources[name]
        self.name = name
        self.id = source.id
        self.source = source
        self.window = window
        limit = run.limit(source)
        self.limit = math.inf if limit is None else limit
        self.next = cursor.next
        self.credit = cursor.credit
        self.records, self.tokens = cursor.counts[:2]
        self._losses = cursor.counts
        self._stride = run.settings.lanes
        self._pieces = deque(cursor.pieces)
        self._strides = [range(*stride) for stride in cursor.strides]
        self._open: tuple[int, int, int, Any] | None = None  # a span and its record, part cut
        self._by_tokens = run.unit == "tokens"
        self._row = run.settings.seq_len or 0
        self._overflow = source.overflow or run.settings.overflow
        self._never_cut = source.overflow not in (None, "split")
        self._max_bad = max_bad_records
        self.barren = 0
        """Records in a row that gave nothing."""
        self.last_fault = ""
        self.pass_begun = max(0, (self.next - self._stride) // source.fingerprint.size)
        self.calm_until: float = -1
        """Until `next` gets here, the lane need not look for a cap or a new pass."""

    def cursor(self) -> Cursor:
        pieces = (self._open[:3], *self._pieces) if self._open else tuple(self._pieces)
        strides = tuple((r.start, r.stop, r.step) for r in self._strides)
        counts = Counts(self.records, self.tokens, *self._losses[2:])
        return Cursor(self.next, pieces, strides, self.credit, counts)

    @property
    def has_backlog(self) -> bool:
        return bool(self._open or self._pieces or self._strides)

    def owes_below(self, limit: float) -> bool:
        """Whether any position below `limit` is unread, or partly read."""
        begun = (span[0] for span in (self._open, *self._pieces) if span)
        unread = (stride.start for stride in self._strides)
        return self.next < limit or any(p < limit for p in itertools.chain(begun, unread))

    @property
    def is_exhausted(self) -> bool:
        """A record that was begun is finished, whatever the cap."""
        return not (self._open or self._pieces or self.owes_below(self.limit))

    def upcoming(self, count: int) -> list[int]:
        """The positions that the next `count` reads will ask for."""

        def runs() -> Iterator[Any]:
            yield (span[0] for span in self._pieces)
            for r in (
                *self._strides,
                range(self.next, self.next + count * self._stride, self._stride),
            ):
                yield range(r.start, int(min(r.stop, self.limit)), r.step)

        return list(itertools.islice(itertools.chain.from_iterable(runs()), count))

    def cut(self, room: int) -> Piece | None:
        """The next piece, of at most `room` tokens, charged to the credit.

        None means that a record was dropped. A piece of length 0 means that the next record may
        not be cut and does not fit; it stays first in line.
        """
        if not (self._open or self._pieces or self._strides):
            # Nearly always, the next record is fresh, read, and fits whole.
            record = self.window.ready.get(position := self.next)
            if type(record) is ndarray and 0 < (size := len(record)) <= room:
                del self.window.ready[position]
                self.next += self._stride
                self.credit -= size if self._by_tokens else 1
                self.barren = 0
                return (size, self, position, 0, size, record)
        if self._open is None:
            position, first, stop, record = self._claim()
            if record is None:
                return None
            if stop < 0:
                stop = len(record)
        else:
            position, first, stop, record = self._open
            self._open = None
        size = stop - first
        if not 0 < size <= room or (first and self._overflow != "split"):
            size = self.length_of(first, stop)
            if not size or self._is_dropped(record, first + size):
                self.drop(first, stop, len(record))
                return None
            if size > room:
                size = 0 if self._never_cut else room
                self._open = (position, first + size, stop, record)
                stop = first + size
        self.credit -= size if self._by_tokens else self._open is None
        self.barren = 0
        return (size, self, position, first, stop, record)

    def whole(self, room: int) -> Piece | None:
        """`cut` for `mix()`, whose records are never cut."""
        position, _, _, item = self._claim()
        if item is None:
            return None
        if item.length is None and self._by_tokens:
            raise self.no_length()
        size = item.length or 0
        self.credit -= max(size, 1) if self._by_tokens else 1
        return (size, self, position, 0, size, item)

    def length_of(self, first: int, stop: int) -> int:
        """How many tokens of a span are delivered."""
        return (
            max(0, min(stop, self._row) - first) if self._overflow == "truncate" else stop - first
        )

    def drop(self, first: int, stop: int, length: int) -> None:
        """Counts a span of a record of `length` tokens as given up."""
        if first and self._overflow == "truncate":
            last = int(stop == length)
            self.records += last
            self.lose(truncated_records=last, truncated_tokens=stop - first)
        else:
            self.lose(dropped_records=int(stop == length), dropped_tokens=stop - first)
        self._note_barren()

    def lose(self, **more: int) -> None:
        """Adds to the counts of what was given up."""
        self._losses = self._losses._replace(
            **{key: getattr(self._losses, key) + count for key, count in more.items()}
        )

    def no_length(self) -> GrainmixError:
        return GrainmixError(
            f"source {quote(self.name)}: tokens must be counted, and its records are not lists "
            "of ids. Give mix() a length= function or a tokenizer=."
        )

    def recall(self, positions: list[int]) -> dict[int, Any]:
        """Reads the records of pending pieces again."""
        records = self.window.read_now(positions)
        for record in records.values():
            if type(record) is Fault:
                raise GrainmixError(record.message) from record.cause
        return records

    def check_span(self, position: int, stop: int, record: Any) -> None:
        if self._row and stop > len(record):
            raise GrainmixError(
                f"source {quote(self.name)}: record {self.window.order.index(position):,} had at "
                f"least {stop:,} tokens when saved and has {len(record):,} now. Restore its data "
                "and transform, or give the source a new name to start it afresh."
            )

    def _claim(self) -> tuple[int, int, int, Any]:
        """Reads the next record and moves past it. A stop of -1 is the record's end."""
        first, stop, stride = 0, -1, None
        position = self.next
        if self._pieces:
            position, first, stop = self._pieces[0]
        elif self._strides:
            stride = next((k for k, r in enumerate(self._strides) if r.start < self.limit), None)
            position = position if stride is None else self._strides[stride].start
        record = self.window.ready.pop(position, None)
        if record is None:
            record = self.window.fetch(position, self.upcoming)
        if type(record) is Fault:
            self._skip(record, position)
            record = None
        if stop >= 0:
            self._pieces.popleft()
            if record is not None:
                self.check_span(position, stop, record)
        elif stride is None:
            self.next += self._stride
        else:
            rest = self._strides[stride][1:]
            self._strides[stride : stride + 1] = [rest] if rest else []
        return position, first, stop, record

    def _is_dropped(self, record: Any, end: int) -> bool:
        if len(record) <= self._row or self._overflow == "split":
            return False
        return self._overflow == "drop" or (
            type(record) is Tokens and not record.trains_before(end)
        )

    def _skip(self, fault: Fault, position: int) -> None:
        allowed = self._max_bad * (position // self.source.fingerprint.size + 1)
        if not fault.skippable or not allowed:
            hint = ' To pass over such records, use on_bad_record="skip".' * fault.skippable
            raise GrainmixError(fault.message + hint) from fault.cause
        if self._losses.bad_records >= allowed:
            raise GrainmixError(
                f"{fault.message} That is over the limit of {self._max_bad:,} bad records a pass "
                "in one lane. Mend the data, or raise max_bad_records."
            )
        self.last_fault = fault.message
        self.lose(bad_records=1)
        self._note_barren()

    def _note_barren(self) -> None:
        self.barren += 1
        endless = self.limit == math.inf
        if endless and self.barren > min(_MAX_BARREN, 1000 + 20 * self.source.fingerprint.size):
            raise GrainmixError(
                f"source {quote(self.name)}: {self.barren:,} records in a row were empty, bad or "
                "too long, so it can give nothing. Check its field, allow longer records, or "
                "remove it."
            )
