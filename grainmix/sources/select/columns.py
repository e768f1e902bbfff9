"""One field of all records of some files, arranged so that a filter costs what it keeps."""

import bisect
import itertools
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from grainmix.formats.chunk import Int64s
from grainmix.recipe.conditions import Condition
from grainmix.sources.select.predicate import Test


class Column:
    """A field's distinct `values` in ascending order, and each record's number among them."""

    def __init__(self, stored: pa.ChunkedArray) -> None:
        distinct = pc.unique(stored)
        self.values = distinct.take(pc.sort_indices(distinct))  # NaN and null come last
        codes = pc.index_in(stored, value_set=self.values).to_numpy()
        self.codes: NDArray[Any] = codes.astype(np.min_scalar_type(len(distinct)))

    def passing(self, condition: Condition) -> list[slice]:
        """The runs of `values` that meet a condition. Between two operands, one value tells."""
        test, values = Test(condition), self.values
        edges = {0, *range(self._ordered, len(values) + 1)}
        for operand in test.operands(values[0].as_py()) - {None} if self._ordered else ():
            for find in (bisect.bisect_left, bisect.bisect_right):
                edges.add(find(values, operand, hi=self._ordered, key=lambda one: one.as_py()))
        runs = itertools.starmap(slice, itertools.pairwise(sorted(edges)))
        return [run for run in runs if test(values[run.start].as_py())]

    def at(self, indices: Int64s) -> list[Any]:
        """The values of some records."""
        return list(self.values.take(self.codes[indices]).to_pylist())

    def count(self, runs: Iterable[slice]) -> int:
        return sum(int(self._starts[run.stop] - self._starts[run.start]) for run in runs)

    def records(self, runs: Iterable[slice]) -> Int64s:
        """The records that have one of these values, in ascending order."""
        parts = (self._by_value[self._starts[run.start] : self._starts[run.stop]] for run in runs)
        return np.sort(np.concatenate([self._by_value[:0], *parts])).astype(np.int64)

    def has(self, runs: Iterable[slice], indices: Int64s) -> NDArray[np.bool_]:
        """Whether each of some records has one of these values."""
        is_wanted = np.zeros(len(self.values), bool)
        for run in runs:
            is_wanted[run] = True
        return np.take(is_wanted, self.codes[indices])

    def digest(self, records: int) -> str:
        """A hash of the values of the first `records`, whatever the layout of their tables."""
        if records < len(self.codes):
            return Column(pa.chunked_array([self.values.take(self.codes[:records])])).digest(
                records
            )
        texts = self.values if self.values.null_count < len(self.values) else pa.nulls(1)
        texts = texts.cast(pa.large_string()).fill_null("\0")
        whole = pa.LargeListArray.from_arrays([0, len(texts)], texts)
        joined = pc.binary_join(whole, pa.scalar("\n", pa.large_string()))[0].as_buffer()
        return xxhash.xxh3_64_hexdigest(joined, xxhash.xxh3_64_intdigest(self.codes.data))

    @cached_property
    def _ordered(self) -> int:
        """How many values can be compared."""
        return len(self.values) - int(pc.sum(pc.is_null(self.values, nan_is_null=True)).as_py())

    @cached_property
    def _by_value(self) -> NDArray[Any]:
        return self.codes.argsort(kind="stable").astype(np.min_scalar_type(len(self.codes)))

    @cached_property
    def _starts(self) -> Int64s:
        return np.append(0, np.bincount(self.codes, minlength=len(self.values)).cumsum())


def meeting(conditions: Sequence[Condition], columns: Mapping[str, Column]) -> Int64s:
    """The records that meet all `conditions`. Only those that meet the strictest are looked at."""
    tests = [(columns[one[0]], columns[one[0]].passing(one)) for one in conditions]
    (strictest, runs), *others = sorted(tests, key=lambda test: test[0].count(test[1]))
    indices = strictest.records(runs)
    for column, runs in others:
        indices = indices[column.has(runs, indices)]
    return indices
