"""Going through a source's records outside a run, to try its rules or count what they keep."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from grainmix.change.views import source_seed
from grainmix.formats.chunk import Chunk, Int64s
from grainmix.formats.records import Skip
from grainmix.order.positions import Order
from grainmix.order.sample import Sample
from grainmix.progress import progress
from grainmix.sources.reader import Reader
from grainmix.sources.select.predicate import parser_of
from grainmix.sources.select.selector import KEPT, Reasons, Selector
from grainmix.sources.source import OpenSource

_BATCH_BYTES = 16 << 20
_BATCH_RECORDS = 2048
_FIRST_BATCH = 32
_SMALL_RECORDS = 100_000


def plain_selector(source: OpenSource) -> Selector:
    """A selector that leaves out only the source's excluded files."""
    parse = parser_of(source.decoder.format)
    return Selector(source.fingerprint, parse, source.excluded_files, source.partitions)


def is_small(source: OpenSource) -> bool:
    """Whether a start can afford to read all records. Those of a dataset object may be costly."""
    fingerprint, data = source.fingerprint, source.decoder.source.data
    most = _SMALL_RECORDS if isinstance(data, list | tuple | None) else _BATCH_RECORDS
    return sum(fingerprint.counts) <= most and sum(fingerprint.sizes) <= _BATCH_BYTES


def batches(
    source: OpenSource,
    indices: range | Int64s,
    most: int | None = None,
    size: int = _BATCH_BYTES,
) -> Iterator[Int64s]:
    """`indices` in batches of about `size` stored bytes. The first are small, for an early stop.

    Args:
        most: Takes no more than this many of the indices, at random.
    """
    fingerprint = source.fingerprint
    step = min(_BATCH_RECORDS, 1 + size * sum(fingerprint.counts) // (sum(fingerprint.sizes) + 1))
    count = len(indices) if most is None else min(most, len(indices))
    order, done = Order(range(len(indices)), None if most is None else 0), 0
    while done < count:
        stop = min(done + step, 4 * done + _FIRST_BATCH, count)
        ranks = np.sort(order.indices(np.arange(done, stop)))
        yield indices.start + ranks if isinstance(indices, range) else indices[ranks]
        done = stop


def own_batches(
    source: OpenSource,
    sample: Sample | None,
    most: int | None = None,
    size: int = _BATCH_BYTES,
    first: int = 0,
) -> Iterator[Int64s]:
    """`batches` of the records of `sample` from the rank `first` on, or else of the slice."""
    ranks = range(first, sample.size if sample else source.fingerprint.size)
    for some in batches(source, ranks, most, size):
        yield source.fingerprint.start + (np.sort(sample.indices(some)) if sample else some)


def judge(
    source: OpenSource, selector: Selector, indices: Int64s, reader: Reader, whole: bool = False
) -> tuple[Reasons, Chunk]:
    """Why each of some records is left out, and those of the kept ones that had to be read.

    Args:
        whole: Reads all fields, so that the message of a fault can list them.
    """
    reasons = selector.by_place(indices)
    if not (selector.columns and (unsure := reasons == KEPT).any()):
        return reasons, Chunk.of_values([])
    stored = reader.stored(source, indices[unsure], None if whole else selector.columns)
    (kept,), reasons[unsure] = selector.by_content(stored, indices[unsure])
    return reasons, kept


class Kept:
    """A source without its excluded and filtered records. Unknown fields take a read of all."""

    def __init__(self, source: OpenSource, reader: Reader, seed: int) -> None:
        fingerprint = source.fingerprint
        self.counts = Counter[str]()
        """The records that are left out, under the names that `Counts` has for them."""
        self._known = source.selector.kept if source.selector else None
        absent = self._left_out(source, reader)
        self.size = source.size - len(absent) if self._known is None else len(self._known)
        self._start, self._sample = fingerprint.start, source.sample
        self._order = Order(range(self.size), source_seed(seed, source.name, fingerprint))
        self._gaps = absent - np.arange(len(absent))

    def stored(self) -> Int64s:
        """The indices of all kept records, in ascending order."""
        return self._indices(np.arange(self.size))

    def shuffled(self, positions: Int64s) -> Int64s:
        """The indices at some positions of the source's order."""
        return self._indices(self._order.indices(positions))

    def _indices(self, ranks: Int64s) -> Int64s:
        if self._known is not None:
            return self._known[ranks]
        ranks = ranks + self._gaps.searchsorted(ranks, "right")
        return self._start + (self._sample.indices(ranks) if self._sample else ranks)

    def _left_out(self, source: OpenSource, reader: Reader) -> Int64s:
        """The ranks of those records, among those of the source's sample or slice."""
        done, found = 0, [np.zeros(0, np.int64)]
        if source.selector is None:
            return found[0]
        if self._known is not None:
            self.counts.update({f"{why}_records": n for why, n in source.selector.left_out.items()})
            return found[0]
        with progress(f"Selecting from {source.name}", source.size) as advance:
            for indices in own_batches(source, source.sample):
                reasons, _ = judge(source, source.selector, indices, reader)
                found.append(done + np.flatnonzero(reasons != KEPT))
                done += len(indices)
                self.counts["excluded_records"] += int((reasons == Skip.EXCLUDED).sum())
                self.counts["filtered_records"] += int((reasons == Skip.FILTERED).sum())
                advance(len(indices))
        return np.concatenate(found)
