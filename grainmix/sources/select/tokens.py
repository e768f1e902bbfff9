"""How many tokens a source keeps, for a share that goes by its size."""

import numpy as np

from grainmix.errors import GrainmixError, quote
from grainmix.formats.chunk import Int64s
from grainmix.sources.reader import Reader
from grainmix.sources.select.fields import Pools
from grainmix.sources.select.scan import batches, own_batches
from grainmix.sources.source import OpenSource

_MEASURED = 4096
"""The records from which the size of a source of text is estimated."""


def kept_tokens(source: OpenSource, declared: int | None, reader: Reader, pools: Pools) -> int:
    """Counted in token files. Otherwise as `declared`, or else estimated."""
    selector, who = source.selector, f"source {quote(source.name)}"
    assert selector
    if source.has_lengths:
        return max(1, int(pools.of(source).lengths(selector.all_kept()).sum()))
    if declared or not selector.passing:  # a source that keeps no record has no share anyway
        return declared or 1
    if not source.fingerprint.is_sequential:
        among = selector.all_kept() if selector.known else None
        if tokens := measured_tokens(source, among, _MEASURED, reader):
            return tokens
    raise GrainmixError(
        f'{who} has no weight under "unit": "tokens", and its tokens cannot be counted. Give its '
        'size as "tokens", or give it and its siblings weights.'
    )


def measured_tokens(source: OpenSource, among: Int64s | None, most: int, reader: Reader) -> int:
    """The tokens in some records, or else in all, from `most` of them. All hosts agree on it."""
    tokens = read = 0
    tried = (
        own_batches(source, source.sample, most) if among is None else batches(source, among, most)
    )
    for indices in tried:
        chunks = reader.load(source, indices).chunks
        tokens += sum(int(np.maximum(chunk.stops - chunk.starts, 0).sum()) for chunk in chunks)
        read += len(indices)
    return tokens * (source.size if among is None else len(among)) // max(read, 1)
