"""Cases that compare tokens a second."""

import importlib.util
import itertools
import resource
import time
from collections.abc import Iterator

import numpy as np

from bench import peers, workloads
from bench.measure import Result, alone, peak_mb, race, speeds
from bench.peers import ours, tuned_grain
from bench.workloads import ROWS, SEQ_LEN, WEIGHTS, Bench, StandIn


def one_core(bench: Bench) -> Iterator[Result]:
    sources = workloads.standard(bench)
    entrants = {
        "grain": tuned_grain(sources),
        "ours": ours(sources),
        "state": ours(sources, with_state=True),
        "tokens": ours({"unit": "tokens", "sources": sources}),
        "raw": ours(workloads.standard(bench, raw=True)),
        "long": ours(workloads.standard(bench, length=50_000)),
        "limit": peers.limit(sources),
    }
    rates = race(bench, entrants)
    for what, name, base, target in [
        ("One core, default settings", "ours", "grain", 6),
        ("Raw token encoding", "raw", "grain", 12),
        ("Reading and decoding alone", "limit", "grain", None),
        ("Weights by tokens", "tokens", "ours", 0.85),
        ("get_state() after every batch", "state", "ours", 0.95),
        ("Records of 50,000 tokens", "long", "ours", 1),
    ]:
        unit = "× tuned Grain" if base == "grain" else "× default"
        goal = ("≥", target) if target else None
        yield Result(what, rates[name] / rates[base], unit, goal, speeds(rates, name, base))
    if importlib.util.find_spec("zephon"):  # last and alone, as its threads work between turns
        rates["zephon"] = alone(bench, peers.zephon(bench), 100, 6)
        ratio, detail = rates["zephon"] / rates["grain"], speeds(rates, "zephon", "grain")
        yield Result("Zephon, from memory", ratio, "× tuned Grain", None, detail)


def two_cores(bench: Bench) -> Iterator[Result]:
    sources = workloads.standard(bench)
    rates = {f"workers={n}": alone(bench, ours(sources, workers=n), 100, 8) for n in (0, 2)}
    best = max(rates, key=rates.__getitem__)
    rates["grain"] = alone(bench, tuned_grain(sources, workers=2), 30, 8)
    detail = f"{speeds(rates, best, 'grain')}, {best}"
    yield Result("Two cores", rates[best] / rates["grain"], "× Grain, 2 workers", ("≥", 6), detail)


def short_records(bench: Bench) -> Iterator[Result]:
    sources = workloads.standard(bench, length=40)
    rates = {
        "grain": alone(bench, tuned_grain(sources), 2, 4),
        "ours": alone(bench, ours(sources), 9, 4),
    }
    ratio, detail = rates["ours"] / rates["grain"], speeds(rates, "ours", "grain")
    yield Result("Records of 40 tokens", ratio, "× tuned Grain", ("≥", 4), detail)


def slow_storage(bench: Bench) -> Iterator[Result]:
    sources = {
        name: {"data": StandIn(10**6, delay=0.02, first=k), "weight": weight}
        for k, (name, weight) in enumerate(WEIGHTS.items())
    }
    rates = {
        "grain": alone(bench, tuned_grain(sources, threads=16), 30, 6),
        "ours": alone(bench, ours(sources), 30, 6),
    }
    ratio, detail = rates["ours"] / rates["grain"], speeds(rates, "ours", "grain")
    yield Result("20 ms a read", rates["ours"], "Mtok/s", ("≥", 2))
    yield Result("20 ms a read", ratio, "× Grain, 16 threads", ("≥", 1), detail)


def many_sources(bench: Bench) -> Iterator[Result]:
    weights = _weights(bench)[: bench.scaled(10**6, 100)]
    sources, few = workloads.thousands(bench, weights), workloads.standard(bench)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    began = time.perf_counter()
    many = ours(sources)
    next(many)
    start = time.perf_counter() - began
    assert sum(itertools.islice(many, bench.scaled(100, 1)))  # most sources are now begun
    # Sources tend to need their next chunks at about the same time, so this must cover that.
    rates = race(bench, {"many": many, "few": ours(few)}, turns=60)
    what = f"{len(weights):,} sources, {'real' if bench.weights else 'made-up'} weights"
    ratio, detail = rates["many"] / rates["few"], speeds(rates, "many", "few")
    yield Result(what, ratio, "× 4 sources", ("≥", 0.25), detail)
    yield Result("  first batch", start, "s", ("≤", 10))
    yield Result("  memory, imports included", peak_mb(), "MB", ("≤", 1500))


def many_hosts(bench: Bench) -> Iterator[Result]:
    """One host of each job. Its rows are the same, and the global batch grows."""
    sources = workloads.standard(bench)
    rates = race(
        bench,
        {
            str(n): ours(sources, global_batch_size=ROWS * n, host_index=n // 2, host_count=n)
            for n in (4, 1024)
        },
    )
    what, detail = "Work a token at 1,024 hosts", speeds(rates, "1024", "4")
    yield Result(what, rates["4"] / rates["1024"], "× at 4 hosts", ("≤", 1.2), detail)


def memory(bench: Bench) -> Iterator[Result]:
    sources, steps = workloads.standard(bench), bench.scaled(400, 5)
    peers.loader(sources)
    imports = peak_mb()
    batches = ours(sources)
    tokens, short = sum(itertools.islice(batches, steps)), peak_mb()
    tokens += sum(itertools.islice(batches, 9 * steps))
    yield Result("Rows filled", 100 * tokens / (10 * steps * ROWS * SEQ_LEN), "%", ("≥", 99))
    yield Result("Memory above the imports", peak_mb() - imports, "MB", ("≤", 500))
    detail = f"{peak_mb():.0f} / {short:.0f} MB"
    yield Result("A run ten times longer", peak_mb() / short, "× the memory", ("≤", 1.05), detail)


def _weights(bench: Bench) -> list[float]:
    if bench.weights is None:
        return list(np.random.default_rng(0).lognormal(0, 1, 2419))
    lines = bench.weights.read_text().splitlines()
    return [float(line.split()[0]) for line in lines if line.strip() and not line.startswith("#")]
