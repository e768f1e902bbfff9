"""Cases that compare tokens a second on a local disk."""

import functools
import itertools
import os
import resource
import tempfile
import time
from collections.abc import Iterator
from importlib.util import find_spec
from unittest import mock

from bench import peers, torch_peers, workloads
from bench.measure import Bench, Result, compare, memory_mb, reset_peak, timed
from bench.ours import ROWS, SEQ_LEN, first_batch, loader, ours
from bench.peers import tuned_grain
from bench.race import Batches, InChild, alone, child, race
from bench.workloads import WEIGHTS, StandIn

GRAIN, RELEASE = "tuned Grain", "the release"

_TIMES = 5
"""The token files have 300 MB, which is well above any CPU's cache."""


def token_files(bench: Bench) -> Iterator[Result]:
    tokens = workloads.standard(bench, "megatron", times=_TIMES)
    entrants: dict[str, Batches | InChild] = {
        "ours": ours(tokens),
        "with state": ours(tokens, with_state=True),
        "writing six arrays": peers.six_arrays(),
    }
    if bench.release:
        entrants[RELEASE] = InChild(bench.release, ours, tokens)
    if find_spec("megatron"):
        entrants["GPTDataset"] = InChild(None, torch_peers.megatron, tokens)
    if find_spec("litdata"):
        entrants["litdata"] = InChild(None, torch_peers.litdata, bench, _TIMES)
        entrants["litdata's pipeline"] = InChild(None, torch_peers.litdata_pipeline, bench)
    rates, least = race(bench, entrants), {"litdata": 2, RELEASE: 2.4, "GPTDataset": 4}
    for base in list(rates)[2:]:
        yield compare("Megatron files", rates, "ours", base, least.get(base))
    yield compare("  get_state() after every batch", rates, "with state", "ours")


def one_core(bench: Bench) -> Iterator[Result]:
    examples = workloads.standard(bench)
    entrants: dict[str, Batches | InChild] = {
        GRAIN: tuned_grain(examples),
        "ArrayRecord": ours(examples),
        "by tokens": ours({"unit": "tokens", "sources": examples}),
        "raw": ours(workloads.standard(bench, "raw")),
        "long": ours(workloads.standard(bench, length=50_000)),
        "limit": peers.limit(examples),
    }
    if bench.release:
        entrants[RELEASE] = InChild(bench.release, ours, examples)
    if find_spec("zephon"):
        entrants["Zephon"] = InChild(None, peers.zephon, bench)
    rates = race(bench, entrants)
    for what, name, base, least in [
        ("ArrayRecord, tf.train.Example, zstd", "ArrayRecord", GRAIN, 14),
        ("  against the release", "ArrayRecord", RELEASE, 1.5),
        ("  weights by tokens", "by tokens", "ArrayRecord", 0.85),
        ("  records of 50,000 tokens", "long", "ArrayRecord", 1),
        ("  reading and decoding alone", "limit", GRAIN, None),
        ("ArrayRecord, raw tokens", "raw", GRAIN, 12),
        ("Zephon, from memory", "Zephon", GRAIN, None),
    ]:
        if name in rates and base in rates:
            yield compare(what, rates, name, base, least)


def lanes(bench: Bench) -> Iterator[Result]:
    tokens, cores, rates = workloads.standard(bench, "megatron", times=_TIMES), _cores(), {}
    for name, own in ("one core", cores[-1:]), ("two cores", cores):
        os.sched_setaffinity(0, own)
        rates[name] = alone(bench, ours(tokens, lanes=8, global_batch_size=8 * ROWS), 30, 4)
    yield compare("Megatron files on 8 lanes, two cores", rates, "two cores", "one core", 1.5)


def _cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def cold_start(bench: Bench) -> Iterator[Result]:
    tokens = workloads.standard(bench, "megatron")
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, NUMBA_CACHE_DIR=empty):
        for what, most in ("cold", ("≤", 4.0)), ("warm", None):
            with child() as process:
                seconds = process.submit(_first_batch_seconds, tokens).result()
            yield Result(f"First batch, {what} Numba cache", seconds, "s", most)


def _first_batch_seconds(mixture: workloads.Sources) -> float:
    return timed(functools.partial(first_batch, loader(mixture)))


def two_cores(bench: Bench) -> Iterator[Result]:
    sources, base = workloads.standard(bench), "Grain, 2 workers"
    rates = {f"workers={n}": alone(bench, ours(sources, workers=n), 100, 4) for n in (0, 2)}
    best = max(rates, key=rates.__getitem__)
    rates[base] = alone(bench, tuned_grain(sources, workers=2), 30, 5)
    yield compare(f"Two cores, ArrayRecord, {best}", rates, best, base, 6)


def short_records(bench: Bench) -> Iterator[Result]:
    examples = workloads.standard(bench, length=40)
    entrants: dict[str, Batches | InChild] = {
        GRAIN: tuned_grain(examples),
        "ArrayRecord": ours(examples),
        "Megatron files": ours(workloads.standard(bench, "megatron", length=40)),
    }
    if bench.release:
        entrants[RELEASE] = InChild(bench.release, ours, examples)
    rates = race(bench, entrants, turns=10)
    yield compare("40-token records, ArrayRecord", rates, "ArrayRecord", GRAIN, 4)
    if bench.release:
        yield compare("40-token records, Megatron files", rates, "Megatron files", RELEASE, 1)


def slow_storage(bench: Bench) -> Iterator[Result]:
    sources = {
        name: {"data": StandIn(10**6, delay=0.02, first=k), "weight": weight}
        for k, (name, weight) in enumerate(WEIGHTS.items())
    }
    base = "Grain, 16 threads"
    rates = {
        base: alone(bench, tuned_grain(sources, threads=16), 10, 4),
        "ours": alone(bench, ours(sources), 30, 5),
    }
    yield Result("20 ms a read", rates["ours"], "Mtok/s", ("≥", 2))
    yield compare("20 ms a read", rates, "ours", base, 1)


def many_sources(bench: Bench) -> Iterator[Result]:
    weights = workloads.many_weights(bench)
    sources, few = workloads.thousands(bench, weights), workloads.standard(bench)
    first_batch(loader(few))  # so that imports are not part of the start
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    began = time.process_time()
    many = ours(sources)
    next(many)
    start = time.process_time() - began
    assert sum(itertools.islice(many, bench.scaled(100, 1)))  # most sources are now begun
    # Sources tend to need their next chunks at about the same time, so this must cover that.
    entrants: dict[str, Batches | InChild] = {"many": many, GRAIN: tuned_grain(few)}
    if bench.release:
        entrants[RELEASE] = InChild(bench.release, ours, sources)
    rates = race(bench, entrants, turns=40, warm_up=10)
    what = f"{len(weights):,} sources, {'real' if bench.weights else 'made-up'} weights"
    yield compare(what, rates, "many", GRAIN, 4)
    if bench.release:
        yield compare("  against the release", rates, "many", RELEASE, 2)
    yield Result("  first batch", start, "s", ("≤", 10))
    yield Result("  memory, imports included", memory_mb(), "MB", ("≤", 1500))


def many_hosts(bench: Bench) -> Iterator[Result]:
    """One host of each job. Its rows are the same, and the global batch grows."""
    sources = workloads.standard(bench)
    entrants = {
        f"one of {n:,}": ours(sources, global_batch_size=ROWS * n, host_index=n // 2, host_count=n)
        for n in (4, 1024)
    }
    yield compare("One host of 1,024", race(bench, entrants), "one of 1,024", "one of 4", 0.84)


def memory(bench: Bench) -> Iterator[Result]:
    sources, steps = workloads.standard(bench), bench.scaled(400, 5)
    loader(sources)
    imports = reset_peak()
    batches = ours(sources)
    tokens, short = sum(itertools.islice(batches, steps)), memory_mb()
    tokens += sum(itertools.islice(batches, 9 * steps))
    batches.close()
    yield Result("Rows filled", 100 * tokens / (10 * steps * ROWS * SEQ_LEN), "%", ("≥", 99))
    yield Result("Memory above the imports", memory_mb() - imports, "MB", ("≤", 500))
    detail = f"{memory_mb():.0f} / {short:.0f} MB"
    yield Result("A run ten times longer", memory_mb() / short, "× the memory", ("≤", 1.05), detail)
