"""Drawing a source's `sample`, so that it gives as many records to train on as were asked for."""

import bisect
from dataclasses import replace

import numpy as np

from grainmix.errors import GrainmixError, quote
from grainmix.formats.chunk import Int64s
from grainmix.order.sample import Sample
from grainmix.order.shuffle import derive_seed
from grainmix.recipe.values import sample_size
from grainmix.sources.reader import Reader
from grainmix.sources.select.scan import judge, own_batches
from grainmix.sources.select.selector import KEPT, NO_INDICES, Selector
from grainmix.sources.source import OpenSource
from grainmix.state.fingerprint import digest_of
from grainmix.state.holdout import holdout_of
from grainmix.state.selection import part_of


def with_sample(source: OpenSource, selector: Selector, reader: Reader, saved: str) -> Selector:
    """`selector` with the smallest sample that holds the records asked for.

    Held-out records do not count, and under a count neither do those that fail the filter.
    Exclusions play no part, so that a longer list never brings other records in.

    Args:
        saved: The source's selection in the run's state, which spares the reading.
    """
    entry, start, total = source.decoder.source, source.fingerprint.start, source.fingerprint.size
    assert entry.sample
    seed = derive_seed(source.decoder.reading.seed, "sample", total)
    held = holdout_of(source.fingerprint, entry.holdout)
    wanted = sample_size(entry.sample, total - len(held))

    def among(indices: Int64s, size: int) -> int:
        return int((Sample(seed, total, (size,)).ranks(indices - start) >= 0).sum())

    digest = f"{seed}-{digest_of([entry.sample, entry.filter, entry.holdout])}"
    is_counted = bool(entry.filter) and isinstance(entry.sample, int)
    if (before := part_of(saved, "sample")).digest == digest:
        size = available = before.size
    elif is_counted:
        tried, passed = _passing(
            source,
            replace(selector, lists=()),
            Sample(seed, total, (min(wanted, total),)),
            wanted,
            reader,
        )
        size = bisect.bisect_left(range(tried + 1), wanted, key=lambda n: among(passed, n))
        available = len(passed)
    else:
        sizes, available = range(wanted, wanted + len(held) + 1), total - len(held)
        is_enough = lambda n: n > total or n - among(held, n) >= wanted  # noqa: E731
        size = wanted + bisect.bisect_left(sizes, True, key=is_enough)
    if available < wanted:
        raise GrainmixError(
            f'source {quote(source.name)} has {available:,} records to train on, and a "sample" of '
            f'{wanted:,}. Give this source "sample": null to take them all, and a "max_epochs" '
            "to repeat them."
        )
    passing = wanted / (size - among(held, size)) if is_counted else 1.0
    return replace(
        selector, sample=Sample(seed, total, (size,)), sample_digest=digest, passing=passing
    )


def _passing(
    source: OpenSource, rules: Selector, sample: Sample, wanted: int, reader: Reader
) -> tuple[int, Int64s]:
    """Grows `sample` until `wanted` of its records pass the filter. Gives its size, and those."""
    passed, done = [NO_INDICES], 0
    while True:
        for indices in own_batches(source, sample, first=done):
            reasons = judge(source, rules, indices, reader)[0]
            lost = rules.is_listed(indices)  # the records of an excluded file cannot be read
            passed.append(indices[(reasons == KEPT) | lost])
        done, count = sample.size, sum(map(len, passed))
        if count >= wanted or done == sample.total:
            return done, np.concatenate(passed)
        growth = min(4, 1.02 * (wanted + 1) / (count + 1))
        sample = sample.grown(min(sample.total, int(done * growth) + 1))
