"""A source's records after its exclusions and filter. `blend()` needs their exact number."""

from collections import Counter

import numpy as np

from grainmix.change.planner import source_seed
from grainmix.errors import GrainmixError, quote
from grainmix.formats.chunk import Int64s
from grainmix.order.positions import Order
from grainmix.progress import progress
from grainmix.sources.reader import Reader
from grainmix.sources.select.selecting import batch_size
from grainmix.sources.select.selector import EXCLUDED, FILTERED, KEPT
from grainmix.sources.source import OpenSource


class Kept:
    """A source without its excluded and filtered records. A filter or a key reads every record."""

    def __init__(self, source: OpenSource, reader: Reader, seed: int) -> None:
        fingerprint = source.fingerprint
        self.counts = Counter[str]()
        """The records that are left out, under the names that `Counts` has for them."""
        absent = self._left_out(source, reader)
        self.size = fingerprint.size - len(absent)
        if not self.size:
            raise GrainmixError(
                f"source {quote(source.name)}: every record is excluded or filtered out. Leave "
                "out fewer, or give the source weight 0."
            )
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
        fingerprint, selector, found = source.fingerprint, source.selector, [np.zeros(0, np.int64)]
        if selector is None:
            return found[0]
        step = batch_size(source) if selector.columns else 1 << 20
        with progress(f"Selecting from {source.name}", fingerprint.size) as advance:
            for start in range(fingerprint.start, fingerprint.stop, step):
                indices = np.arange(start, min(start + step, fingerprint.stop))
                reasons = selector.by_place(indices)
                if selector.columns:
                    stored = reader.stored(source, indices[reasons == KEPT], selector.columns)
                    reasons[reasons == KEPT] = selector.by_content(stored)[1]
                found.append(indices[reasons != KEPT])
                self.counts["excluded_records"] += int((reasons == EXCLUDED).sum())
                self.counts["filtered_records"] += int((reasons == FILTERED).sum())
                advance(len(indices))
        return np.concatenate(found)
