"""Beginning an era, when a source adopts files, changes its kind of order, or is dealt anew."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from grainmix.order.blocks import decode_blocks, encode_blocks, window_size
from grainmix.order.eras import Era, Int64s
from grainmix.state.fingerprint import Fingerprint
from grainmix.state.model import SourceState
from grainmix.state.settings import Settings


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
    last, blocks = eras[-1], source.blocks
    known = sum(source.fingerprint.counts) if blocks else 0
    if (in_blocks or blocks) and known < sum(fingerprint.counts):
        assert firsts is not None
        saved = decode_blocks(blocks) if blocks else firsts[:0]
        blocks = encode_blocks(np.concatenate([saved, firsts[firsts >= known]]))
    window = last.window if in_blocks else 0
    if in_blocks and not (window and last.lanes == settings.lanes):
        rows = settings.global_batch_size and settings.global_batch_size // settings.lanes
        sizes = (len(decode_blocks(blocks)), sum(fingerprint.counts), sum(fingerprint.sizes))
        window = window_size(*sizes, rows, part)
    era = Era(last.start, fingerprint.size, settings.lanes if blocks else 1, window)
    if era != last:
        era = era._replace(start=start())
        eras = (*eras, era) if era.start else (era,)
    is_plain = len(eras) == 1 and not window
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
    size, passes = source.fingerprint.size, source.order.passes
    number, rest = divmod(cap, size)
    start = passes.start(number)
    return start + rest * (passes.start(number + 1) - start) // size
