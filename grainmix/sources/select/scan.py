"""Going through a source's records outside a run, to try its rules or count what they keep."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from grainmix.change.planner import source_seed
from grainmix.formats.chunk import Chunk, Int64s
from grainmix.formats.records import Skip
from grainmix.order.positions import Order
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
    sample: int | None = None,
    size: int = _BATCH_BYTES,
) -> Iterator[Int64s]:
    """`indices` in batches of about `size` stored bytes. The first are small, for an early stop.

    Args:
        sample: Takes no more than this many of the indices, at random.
    """
    fingerprint = source.fingerprint
    most = min(_BATCH_RECORDS, 1 + size * sum(fingerprint.counts) // (sum(fingerprint.sizes) + 1))
    count = len(indices) if sample is None else min(sample, len(indices))
    order, done = Order(range(len(indices)), None if sample is None else 0), 0
    while done < count:
        stop = min(done + most, 4 * done + _FIRST_BATCH, count)
        ranks = np.sort(order.indices(np.arange(done, stop)))
        yield indices.start + ranks if isinstance(indices, range) else indices[ranks]
        done = stop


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
    (kept,), reasons[unsure] = selector.by_content(stored)
    return reasons, kept


class Kept:
    """A source without its excluded and filtered records. A filter or a key reads every record."""

    def __init__(self, source: OpenSource, reader: Reader, seed: int) -> None:
        fingerprint = source.fingerprint
        self.counts = Counter[str]()
        """The records that are left out, under the names that `Counts` has for them."""
        absent = self._left_out(source, reader)
        self.size = fingerprint.size - len(absent)
        self._ranks = range(fingerprint.start, fingerprint.start + self.size)
        self._order = Order(self._ranks, source_seed(seed, source.name, fingerprint))
        self._gaps = absent - np.arange(len(absent))

    def stored(self) -> Int64s:
        """The indices of all kept records, in ascending order."""
        return self._indices(np.arange(self._ranks.start, self._ranks.stop))

    def shuffled(self, positions: Int64s) -> Int64s:
        """The indices at some positions of the source's order."""
        return self._indices(self._order.indices(positions))

    def _indices(self, ranks: Int64s) -> Int64s:
        return ranks + self._gaps.searchsorted(ranks, "right")

    def _left_out(self, source: OpenSource, reader: Reader) -> Int64s:
        fingerprint, found = source.fingerprint, [np.zeros(0, np.int64)]
        if source.selector is None:
            return found[0]
        with progress(f"Selecting from {source.name}", fingerprint.size) as advance:
            for indices in batches(source, range(fingerprint.start, fingerprint.stop)):
                reasons, _ = judge(source, source.selector, indices, reader)
                found.append(indices[reasons != KEPT])
                self.counts["excluded_records"] += int((reasons == Skip.EXCLUDED).sum())
                self.counts["filtered_records"] += int((reasons == Skip.FILTERED).sum())
                advance(len(indices))
        return np.concatenate(found)
