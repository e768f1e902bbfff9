"""Cases that show what does not grow: with the step, the files, the records or the re-deals."""

import functools
import itertools
import json
import resource
import tracemalloc
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np

import grainmix
from bench import workloads
from bench.measure import Bench, Result, compare, memory_mb, reset_peak, timed
from bench.ours import first_batch, loader, ours
from bench.race import child, race
from bench.token_files import write_sparse_megatron
from bench.workloads import StandIn
from grainmix.formats.array_record import ArrayRecordFile


def late_resume(bench: Bench) -> Iterator[Result]:
    dataset = loader(workloads.standard(bench), global_batch_size=1, seq_len=512, prefetch=0)
    batches, states = iter(dataset), []
    for step in 10, bench.scaled(100_000, 200):
        for _ in range(step - batches.step):
            next(batches)
        states.append(batches.get_state())
    early, late = (timed(functools.partial(first_batch, dataset, s), 20) for s in states)
    small, large = (len(json.dumps(state)) for state in states)
    what, detail = f"Resume at step {batches.step:,}", f"{late * 1e3:.0f} / {early * 1e3:.0f} ms"
    yield Result(what, late / early, "× the time at 10", ("≤", 1.5), detail)
    yield Result("  state", large / small, "× the size", ("≤", 1.1), f"{large:,} / {small:,} bytes")


def many_files(bench: Bench) -> Iterator[Result]:
    count = bench.scaled(20_000, 200)
    dataset = loader(str(workloads.many_shards(bench, "example", count, 64)), prefetch=0)
    with iter(dataset) as batches:
        start = timed(lambda: next(batches))
        state = batches.get_state()
    with _spy("__init__") as opens, _spy("read") as reads:
        resume = timed(lambda: first_batch(dataset, state))
    opened, read = ({id(call.args[0]) for call in calls.call_args_list} for calls in (opens, reads))
    detail = f"{len(opened):,} opened in {resume:.1f} s; a new run takes {start:.1f} s"
    yield Result(
        f"Resume over {count:,} files", len(opened - read), "opened unread", ("≤", 0), detail
    )


def many_shards(bench: Bench) -> Iterator[Result]:
    """ArrayRecord shards of 8 MB in block order, with an index and at most 1,024 open files."""
    count, mixtures = bench.scaled(10_000, 100), {}
    for shards in 10, count:
        folder = workloads.many_shards(bench, "example", shards, bench.scaled(4_000, 64))
        source = {"path": str(folder), "index": f"{folder}.index.json", "shuffle": "blocks"}
        mixtures[f"{shards:,} shards"] = {"web": source}
        grainmix.index({"web": source})
    with child() as process:
        opened, rates, memory = process.submit(_read_shards, bench, mixtures).result()
    yield compare(f"{count:,} shards with an index", rates, f"{count:,} shards", "10 shards", 0.7)
    yield Result("  before the first batch", opened, "files opened", ("≤", 99))
    yield Result("  memory, imports included", memory, "MB", ("≤", 500))


def _read_shards(bench: Bench, mixtures: dict[str, Any]) -> tuple[int, dict[str, float], float]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    few, many = entrants = [ours(mixture) for mixture in mixtures.values()]
    next(few)
    with _spy("__init__") as opens:
        next(many)
        opened = opens.call_count
    del opens  # which holds on to the files
    rates = race(bench, dict(zip(mixtures, entrants, strict=True)), turns=20)
    return opened, rates, memory_mb()


def big_record(bench: Bench) -> Iterator[Result]:
    """One `tf.train.Example` of 25 million ids, which are 100 MB as int32."""
    path, ids = bench.folder / "big/record", np.full(bench.scaled(25_000_000, 50_000), 903)
    workloads.once(path.parent, lambda: workloads.write_examples(path, [ids]))
    with child() as process:
        growth = process.submit(_growth, bench, f"{path}.array_record").result()
    yield Result(f"A record of {2 * len(ids) / 1e6:g} MB", growth, "MB at the peak", ("≤", 500))


def _growth(bench: Bench, path: str) -> float:
    first_batch(loader(workloads.standard(bench)))  # imports and compiles
    before = reset_peak()
    first_batch(loader(path))
    return memory_mb() - before


def huge_source(bench: Bench) -> Iterator[Result]:
    starts = [
        functools.partial(first_batch, loader({"a": {"data": StandIn(count)}}, prefetch=0))
        for count in (10**5, 10**11)
    ]
    small, huge = (timed(start, bench.scaled(30, 1)) for start in starts)
    detail = f"{huge * 1e3:.1f} / {small * 1e3:.1f} ms"
    yield Result("10^11 records: start", huge / small, "× 10^5 records", ("≤", 1.2), detail)
    peaks = []
    for start in starts:
        tracemalloc.start()
        start()
        peaks.append(tracemalloc.get_traced_memory()[1] / 2**20)
        tracemalloc.stop()
    detail = f"{peaks[1]:.1f} / {peaks[0]:.1f} MB"
    yield Result("  memory", peaks[1] / peaks[0], "× 10^5 records", ("≤", 1.2), detail)


def huge_corpus(bench: Bench) -> Iterator[Result]:
    """One Megatron file of 10^9 documents against one of 10^6, each in a process of its own."""
    costs = []
    for count in 10**6, 10**9:
        with child() as process:
            costs.append(process.submit(_start, bench, _sparse_corpus(bench, count)).result())
    for what, unit, small, huge in zip(
        ("10^9 Megatron documents: start", "  memory", "  with the mapped pages of its files"),
        ("ms", "MB", "MB"),
        *costs,
        strict=True,
    ):
        detail = f"{huge:.1f} / {small:.1f} {unit}"
        yield Result(what, huge / small, "× 10^6 documents", ("≤", 2), detail)


def _sparse_corpus(bench: Bench, count: int) -> dict[str, Any]:
    """The index has entries only for the documents that the run draws first."""
    folder = bench.folder / f"sparse-{count}"

    def make() -> None:
        order = grainmix.mix({"web": {"data": StandIn(count)}}, host_index=0, host_count=1)
        first = (record.index for record in itertools.islice(order, 10_000))
        write_sparse_megatron(folder / "web", count, 700, first)

    workloads.once(folder, make)
    return {"web": {"path": str(folder / "web")}}


def _start(bench: Bench, sources: Any) -> tuple[float, float, float]:
    """The ms until the first batch, and the MB allocated by then and held by the whole process."""
    first_batch(loader(workloads.standard(bench, "megatron"), prefetch=0))  # imports and compiles
    start = functools.partial(first_batch, loader(sources, prefetch=0))
    reset_peak()
    tracemalloc.start()
    start()
    allocated = tracemalloc.get_traced_memory()[1] / 2**20
    tracemalloc.stop()
    return 1e3 * timed(start, bench.scaled(10, 1)), allocated, memory_mb()


def _spy(method: str) -> Any:
    """Records the calls of one method of ArrayRecord files."""
    original = getattr(ArrayRecordFile, method)
    return mock.patch.object(ArrayRecordFile, method, autospec=True, side_effect=original)
