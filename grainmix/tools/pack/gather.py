"""Reading and tokenizing the records of a blend, and cutting them as a `Loader` would."""

import itertools
import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from grainmix.change.planner import is_guarded, own_overflow
from grainmix.engine.kernels import kept_tokens
from grainmix.engine.overflow import first_loss, too_long, unbroken
from grainmix.engine.packer import RULES
from grainmix.formats.chunk import Int64s
from grainmix.formats.faults import check_skippable
from grainmix.formats.records import Fault, Tokens
from grainmix.loader.blend import Blend
from grainmix.progress import progress
from grainmix.sources.reader import Reader
from grainmix.sources.select.scan import Kept, batches
from grainmix.sources.source import Loaded, OpenSource
from grainmix.state.model import Counts
from grainmix.state.settings import Settings
from grainmix.tools.pack.spill import Spill
from grainmix.tools.pack.split import SplitToPack

log = logging.getLogger("grainmix")

_CHUNK_BYTES = 1 << 20


def gather(split: SplitToPack, spill: Spill, workers: int) -> dict[str, dict[str, Any]]:
    """Fills `spill` and returns each source's counts, in the order that `spill` numbers them.

    Packing undoes the blend's order. So each source is read in its stored order, and a record
    that the blend repeats is tokenized only once, unless its transform takes `rng`.
    """
    blended = Blend(split.mixture, split.size, split.reading)
    settings, stats = split.settings, {}
    with (
        Reader(workers=workers) as reader,
        progress(f"Reading {split.name}", len(blended)) as advance,
    ):
        for number, (name, count) in enumerate(blended.counts.items()):
            source, usable = blended.sources[name], blended.kept[name]
            guarded = is_guarded(split.mixture.leaves[name], settings)
            own = own_overflow(split.mixture, name, source, settings.overflow)
            rule = RULES["split" if guarded else own or str(settings.overflow)]
            counts, skipped = usable.counts.copy(), 0
            for index, record, copies in _read(source, usable, count, reader):
                if isinstance(record, Fault):
                    check_skippable(record, skipped, split.max_bad_records, " in one source", True)
                    if not skipped:
                        log.warning("a bad record is skipped (%s)", record.message)
                    skipped += 1
                    counts["bad_records"] += copies
                elif kept := _count(record, copies, rule, settings.width, counts):
                    if guarded and kept > settings.width:
                        _check_may_be_cut(source, index, record, settings)
                    spill.add(number, index, record, kept, settings.width, copies)
                advance(copies)
            stats[name] = {**Counts(**counts)._asdict(), "passes": count / usable.size}
    return stats


def _read(
    source: OpenSource, kept: Kept, count: int, reader: Reader
) -> Iterator[tuple[int, Any, int]]:
    """The index, value and number of repeats of each record in a source's first `count` draws."""
    passes, rest = divmod(count, kept.size)
    extra = np.sort(kept.shuffled(np.arange(count - rest, count)))
    indices = kept.stored() if passes else extra
    if not source.decoder.takes_rng:
        yield from _load(source, indices, passes + np.isin(indices, extra), 0, reader)
        return
    for number, some in enumerate([*[indices] * passes, extra]):
        yield from _load(source, some, np.ones_like(some), number, reader)


def _load(
    source: OpenSource, indices: Int64s, copies: Int64s, pass_number: int, reader: Reader
) -> Iterator[tuple[int, Any, int]]:
    def load(some: Int64s) -> Loaded:
        return reader.load(source, some, passes=np.full_like(some, pass_number))

    chunks, done = batches(source, indices, size=_CHUNK_BYTES), 0
    while group := list(itertools.islice(chunks, max(1, 4 * reader.workers.count))):
        some = np.concatenate(group)
        items = (item for chunk in reader.jobs.map(load, group) for item in chunk.records())
        yield from zip(some.tolist(), items, copies[done : done + len(some)].tolist(), strict=True)
        done += len(some)


def _check_may_be_cut(source: OpenSource, index: int, record: Tokens, settings: Settings) -> None:
    has_answers = source.decoder.source.has_answers
    length = len(record) if has_answers else unbroken(record.loss, record.starts)
    if length > settings.width:
        file, index_in_file = source.locate(index)
        raise too_long(f"{source.file(file)}, record {index_in_file:,}", length, settings)


def _count(record: Tokens, copies: int, rule: int, seq_len: int, counts: Counter[str]) -> int:
    """Adds a record to `counts`, and returns how many of its tokens are packed."""
    length = len(record)
    kept = kept_tokens(rule, seq_len, 0, length, length, first_loss(record.loss))
    if kept:
        counts["records"] += copies
        counts["tokens"] += copies * kept
    if not kept or kept < length:
        fate = "truncated" if kept else "dropped"
        counts[f"{fate}_records"] += copies
        counts[f"{fate}_tokens"] += copies * (length - kept)
    return kept
