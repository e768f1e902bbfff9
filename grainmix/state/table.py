"""A lane's cursors as columns of integers.

A checkpoint has a cursor for each lane and source, so a large one has millions. As columns they
take a few bytes each, and can be summed and dealt without making an object of any.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grainmix.state.model import Counts, Cursor, State

Integers = NDArray[np.signedinteger[Any]]


@dataclass(frozen=True, eq=False)
class CursorTable(Mapping[str, Cursor]):
    """One lane's cursors. `Cursor` objects are made only if some source is looked up."""

    rows: Mapping[str, int]
    """The row of each source. Lanes that were loaded together share this object."""
    numbers: Mapping[str, Integers]
    """A column for each number of `Cursor` and `Counts`. Only `next` is kept if it is all 0."""
    pieces: Integers
    strides: Integers
    """For each piece or stride: its source's row, then its three numbers. Rows ascend."""
    streams: Mapping[int, str]

    @classmethod
    def of_columns(cls, rows: Mapping[str, int], columns: Mapping[str, Any]) -> "CursorTable":
        """`columns` has a value for each row, under the fields of `Cursor` and `Counts`."""
        numbers = {
            key: _narrow(np.array(values, np.int64))
            for key, values in columns.items()
            if key == "next" or (key not in ("pieces", "strides", "stream") and any(values))
        }
        streams = dict(itertools.compress(enumerate(columns["stream"]), columns["stream"]))
        return cls(rows, numbers, _flat(columns["pieces"]), _flat(columns["strides"]), streams)

    @classmethod
    def of(cls, rows: Mapping[str, int], cursors: Mapping[str, Cursor]) -> "CursorTable":
        """`rows` numbers the sources from 0, in its own order."""
        by_field = zip(*map(cursors.__getitem__, rows), strict=True)
        columns = dict(zip(Cursor._fields, by_field, strict=True))
        counts = zip(Counts._fields, zip(*columns.pop("counts"), strict=True), strict=True)
        return cls.of_columns(rows, columns | dict(counts))

    def __getitem__(self, name: str) -> Cursor:
        return self._cursors[self.rows[name]]

    def __iter__(self) -> Iterator[str]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def _cursors(self) -> list[Cursor]:
        size = len(self.numbers["next"])

        def column(key: str) -> list[int]:
            return self.numbers[key].tolist() if key in self.numbers else [0] * size

        def triples(flat: Integers) -> list[Any]:
            by_row: list[Any] = [()] * size
            for row, group in itertools.groupby(flat.tolist(), key=lambda part: part[0]):
                by_row[row] = tuple(tuple(part[1:]) for part in group)
            return by_row

        unread = (column("next"), triples(self.pieces), triples(self.strides))
        counts = map(Counts, *map(column, Counts._fields))
        streams = (self.streams.get(row, "") for row in range(size))
        bad = (column("bad_pass"), column("bad_in_pass"))
        return list(map(Cursor, *unread, column("credit"), counts, column("needs"), streams, *bad))


class Tally:
    """Sums and extremes over a state's lanes, worked out for all sources when first asked for."""

    def __init__(self, state: State) -> None:
        self._state = state

    @cached_property
    def tables(self) -> list[CursorTable]:
        """The lanes' cursors in the order of the lanes' numbers, all with the same `rows`."""
        cursors = [lane.cursors for _, lane in sorted(self._state.lanes.items())]
        tables = [table for table in cursors if isinstance(table, CursorTable)]
        if len(tables) == len(cursors) and all(table.rows is tables[0].rows for table in tables):
            return tables
        rows = {name: row for row, name in enumerate(cursors[0])}
        return [CursorTable.of(rows, lane) for lane in cursors]

    def counts(self, name: str) -> Counts:
        """A source's counts in these lanes, without those from before a re-deal."""
        return Counts(*self._counts[self.tables[0].rows[name]])

    def credit(self, name: str) -> int:
        """What these lanes owe a source in all."""
        return self._credits[self.tables[0].rows[name]]

    def frontier(self, name: str) -> int:
        """A position above every one that these lanes have drawn of a source."""
        furthest = self._furthest[self.tables[0].rows[name]]
        return max(0, furthest - self._state.run.settings.lanes + 1)

    @cached_property
    def _counts(self) -> list[list[int]]:
        sums = np.zeros((len(Counts._fields), len(self.tables[0].numbers["next"])), np.int64)
        for table in self.tables:
            for total, key in zip(sums, Counts._fields, strict=True):
                if key in table.numbers:
                    total += table.numbers[key]
        return list(sums.T.tolist())

    @cached_property
    def _credits(self) -> list[int]:
        total = np.zeros(len(self.tables[0].numbers["next"]), np.int64)
        for table in self.tables:
            total += table.numbers.get("credit", 0)
        return list(total.tolist())

    @cached_property
    def _furthest(self) -> list[int]:
        return list(np.max([table.numbers["next"] for table in self.tables], axis=0).tolist())


def _flat(column: Sequence[Sequence[Sequence[int]]]) -> Integers:
    numbers = itertools.chain.from_iterable(itertools.chain.from_iterable(column))
    triples = np.fromiter(numbers, np.int64).reshape(-1, 3)
    rows = np.repeat(np.arange(len(column)), np.fromiter(map(len, column), np.int64))
    return _narrow(np.column_stack([rows, triples]))


def _narrow(numbers: Integers) -> Integers:
    return numbers.astype(np.int32) if abs(numbers).max(initial=0) < 1 << 31 else numbers
