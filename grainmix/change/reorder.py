"""Beginning an era, when a source adopts files, changes its kind of order, or is dealt anew."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from grainmix.order.blocks import decode_blocks, encode_blocks, window_size
from grainmix.order.eras import Era, Int64s
from grainmix.state.fingerprint import Fingerprint
from grainmix.state.model import SourceState
from grainmix.state.selection import sample_of
from grainmix.state.settings import Settings


def resampled(source: SourceState, size: int, selection: str) -> SourceState:
    """`source` with positions for all that `selection` samples of `size` records.

    A source that began without a sample has positions for all records, and skips the others.
    """
    own, wanted = source.sample, sample_of(size, selection)
    if own is None:
        return source
    is_same = wanted and wanted[:2] == own[:2]
    return replace(source, sample=own.grown(wanted.size if wanted and is_same else own.total))


def reordered(
    source: SourceState,
    fingerprint: Fingerprint,
    firsts: Int64s | None,
    in_blocks: bool,
    settings: Settings,
    part: float,
    start: Callable[[], int],
) -> SourceState:
    """`source` with the records of `fingerprint`, in block order or not, on the lanes given.

    Args:
        firsts: The first record of each block. Only records that `source` has no blocks for count.
        part: How much of a lane's budget for windows the source may take.
        start: Gives the frontier over all lanes. It is called only if an era must begin.
    """
    eras = source.eras or (Era(0, source.fingerprint.size),)
    last, blocks, sample = eras[-1], source.blocks, source.sample
    size = sample.size if sample and sample.size < sample.total else fingerprint.size
    known = sum(source.fingerprint.counts) if blocks else 0
    if (in_blocks or blocks) and known < sum(fingerprint.counts):
        assert firsts is not None
        saved = decode_blocks(blocks) if blocks else firsts[:0]
        blocks = encode_blocks(np.concatenate([saved, firsts[firsts >= known]]))
    window = last.window if in_blocks else 0
    if in_blocks and not (window and last.lanes == settings.lanes):
        rows = settings.global_batch_size and settings.global_batch_size // settings.lanes
        count = len(decode_blocks(blocks))
        records = sum(fingerprint.counts) * size // fingerprint.size
        used = min(count, records) if sample else count  # a thin sample leaves most blocks out
        window = window_size(used, records, sum(fingerprint.sizes) * used // count, rows, part)
    era = Era(last.start, size, settings.lanes if blocks else 1, window)
    if era != last:
        era = era._replace(start=start())
        eras = (*eras, era) if era.start else (era,)
    is_plain = len(eras) == 1 and not window and not sample
    return replace(
        source,
        fingerprint=fingerprint,
        eras=() if is_plain else eras,
        blocks="" if is_plain else blocks,
    )


def position_of_cap(source: SourceState, cap: int | None) -> int | None:
    """Turns a cap for passes of the source's present size into one for its actual passes."""
    if cap is None or not source.eras:
        return cap
    size, passes = source.size, source.order.passes
    number, rest = divmod(cap, size)
    start = passes.start(number)
    return start + rest * (passes.start(number + 1) - start) // size
