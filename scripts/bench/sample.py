"""Cases on how fair a sample each batch is, and how evenly it loads the ranks."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from bench import token_files, workloads
from bench.measure import Bench, Result
from bench.ours import loader

SOURCES = {
    "web": (0.55, 6.3, 1.0, 150_000),
    "code": (0.20, 7.2, 1.6, 12_000),
    "books": (0.25, 10.8, 0.8, 1_200),
}
"""The weight by tokens, the mu and sigma of the lognormal lengths, and the documents."""

ATTENTION_TOKENS = 26_700
"""In an 8B model, attending to so many tokens costs as much as all else that a token needs."""


def shares(bench: Bench) -> Iterator[Result]:
    """Any 10 steps of the first 50, and of the first 50 after a change."""
    before = {name: source[0] for name, source in SOURCES.items()}
    after = {"web": 0.3, "code": 0.3, "books": 0.4}
    for length in (2048, 8192, 32768):
        errors, filled = [], 0
        with _batches(bench, length, 64, 1, provenance=True) as batches:
            for weights in before, after:
                batches.set_shares(weights)
                ids = [batches.source_ids[name] for name in weights]
                steps = itertools.islice(batches, bench.scaled(50, 10))
                counts = np.array([[(b["source_ids"] == k).sum() for k in ids] for b in steps])
                sums = np.lib.stride_tricks.sliding_window_view(counts, 10, 0).sum(2)
                errors.append(abs(sums / sums.sum(1, keepdims=True) - [*weights.values()]).max())
                filled += counts.sum()
            full = 100 * filled / batches.tokens
        yield Result(f"Share error in 10 steps, 64 × {length:,}", max(errors), "", ("≤", 0.02))
        yield Result("  rows filled", full, "%", ("≥", 99))


def books(bench: Bench) -> Iterator[Result]:
    with _batches(bench, 2048, 1, 64) as batches:
        steps = [
            [piece.index for piece in batches.origins() if piece.source == "books"]
            for _ in itertools.islice(batches, bench.scaled(100, 3))
        ]
    pieces = sum(map(len, steps))
    distinct = sum(len(set(step)) for step in steps)
    again = sum(book in old for old, new in itertools.pairwise(steps) for book in new)
    yield Result("Book pieces from distinct books", 100 * distinct / pieces, "%", ("≥", 90))
    yield Result("  from a book of the batch before", 100 * again / pieces, "%", ("≤", 25))


def ranks(bench: Bench) -> Iterator[Result]:
    for length, lanes, rows, steps, most in [
        (32768, 64, 4, None, 1.12),
        (32768, 64, 1, None, None),
        (32768, 64, 1, 16, 1.15),
        (131072, 32, 1, None, None),
        (131072, 32, 1, 16, 1.4),
    ]:
        with _batches(bench, length, lanes, rows, balance_steps=steps) as batches:
            costs = [
                (length + b["inputs_position"].sum(1) / ATTENTION_TOKENS).reshape(-1, rows).sum(1)
                for b in itertools.islice(batches, bench.scaled(16 if rows > 1 else 32, 2))
            ]
        what = f"Slowest lane, {lanes} × {rows} × {length:,}, balance_steps={steps}"
        ratio = float(np.mean([cost.max() / cost.mean() for cost in costs]))
        yield Result(what, ratio, "× the mean", ("≤", most) if most else None)


def _batches(bench: Bench, length: int, lanes: int, rows: int, **options: Any) -> Any:
    folder, sources = bench.folder / "three-kinds", {}

    def make() -> None:
        rng = np.random.default_rng(0)
        for name, (_, mu, sigma, count) in SOURCES.items():
            lengths = rng.lognormal(mu, sigma, bench.scaled(count, count // 50)).astype(int) + 1
            documents = np.split(np.ones(lengths.sum(), np.int32), lengths.cumsum()[:-1])
            token_files.write_megatron(folder / name, documents)

    workloads.once(folder, make)
    for name, (weight, *_) in SOURCES.items():
        sources[name] = {"path": str(folder / f"{name}.bin"), "weight": weight}
    lanes, length = bench.scaled(lanes, min(lanes, 4)), bench.scaled(length, 2048)
    shape = {"global_batch_size": lanes * rows, "seq_len": length, "lanes": lanes}
    return iter(loader({"unit": "tokens", "sources": sources}, **shape, **options))
