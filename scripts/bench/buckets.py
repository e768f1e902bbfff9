"""Cases on object stores at 127.0.0.1: SeaweedFS, or else moto, for S3, and an emulator for GCS."""

import importlib
import itertools
import json
import os
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from xopen import xopen

import grainmix
from bench import workloads
from bench.measure import Bench, Result, compare
from bench.ours import cold_passes, empty_cache, loader, ours, real_tokens
from bench.race import Batches, InChild, race
from bench.workloads import WEIGHTS, Sources

_NAMES = {"parquet": "Parquet", "megatron": "Megatron", "example": "ArrayRecord"}


@contextmanager
def server(store: str, counted: bool = True) -> Iterator[Any]:
    """One of the tests' servers. It may use every core, though this process is held to one."""
    sys.path.append(str(Path(__file__).resolve().parents[2]))
    servers = importlib.import_module("tests.buckets")
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, range(os.cpu_count() or 1))
    weed = servers.WEED or shutil.which("weed")
    start = servers.gcs_server(counted) if store == "GCS" else servers.s3_server(weed, counted)
    with start as bucket:
        os.sched_setaffinity(0, cores)
        yield bucket


def requests(bench: Bench) -> Iterator[Result]:
    """A whole pass in block order, with an empty cache and no index. Every request counts.

    Opening a file takes about ten requests, so the size of the files matters.
    """
    sizes = {"small": workloads.standard, "large": _large}
    for store in "S3", "GCS":
        with server(store) as bucket:
            for (kind, name), (files, make) in itertools.product(_NAMES.items(), sizes.items()):
                sources = _upload(bucket, make(bench, kind))
                bucket.reset()
                tokens = next(cold_passes(sources, shuffle="blocks"))
                rate, detail = 1e6 * bucket.requests / tokens, f"{bucket.requests:,} requests"
                yield Result(
                    f"{store}, {files} {name} files", rate, "requests a Mtok", ("≤", 10), detail
                )


def speed(bench: Bench) -> Iterator[Result]:
    """Whole passes in block order, each with an empty cache. The server's CPU is not counted."""
    with server("S3", counted=False) as bucket:
        entrants: dict[str, Batches | InChild] = {}
        for kind in "parquet", "megatron":
            sources = _large(bench, kind)
            entrants[f"local {_NAMES[kind]}"] = cold_passes(sources, shuffle="blocks")
            entrants[_NAMES[kind]] = cold_passes(_upload(bucket, sources), shuffle="blocks")
        if bench.release:
            rows = workloads.records(bench.scaled(400_000, 5_000), None, seed=0)
            workloads.write_jsonl(bench.folder / "ids-jsonl/0", rows)
            jsonl = {"web": {"path": bucket.upload(bench.folder / "ids-jsonl") + "/0.jsonl"}}
            entrants["the release, JSONL"] = InChild(bench.release, cold_passes, jsonl)
        rates = race(bench, entrants, turns=2, warm_up=1)
    for name in "Parquet", "Megatron":
        yield compare(f"S3, {name} ids", rates, name, f"local {name}", 0.5)
        if bench.release:
            yield compare("  against the release", rates, name, "the release, JSONL", 1)


def many_hosts(bench: Bench) -> Iterator[Result]:
    """One pass by 64 hosts and then 48. Each host has an empty cache, also after the re-deal."""
    before, after = (4, 3) if bench.quick else (64, 48)
    with server("S3") as bucket:
        for name, (folder, tokens) in _text_corpora(bench).items():
            url = bucket.upload(folder)
            source = {"path": url, "index": f"{url}.index.json"}
            mixture = {"sources": {"web": source}, "shuffle": "blocks", "max_epochs": 1}
            with empty_cache():
                grainmix.index(mixture)
            bucket.reset()
            rows = int(np.lcm(before, after))
            half = tokens // (2 * rows * 2048)
            first, state = _run_hosts(mixture, before, rows, None, half)
            second, _ = _run_hosts(mixture, after, rows, state, None)
            assert first + second == tokens, f"{first + second:,} tokens came of {tokens:,}"
            size = sum(file.stat().st_size for file in folder.iterdir())
            data = sum(sent for _, path, sent in bucket.log if "/part-" in path.split("?")[0])
            detail = f"{size / 1e6:.0f} MB; {data / size:.2f} without listings and the index"
            what = f"{before} hosts, then {after}: {name}"
            yield Result(what, bucket.bytes_sent / size, "× the corpus", ("≤", 1.3), detail)


def small_cache(bench: Bench) -> Iterator[Result]:
    """A pass over Parquet in a bucket. A thread adds up the cache's files all the while."""
    shard, folder = _text_corpora(bench)["Parquet"][0].with_name("parquet"), bench.folder / "cached"
    sources = {"web": {"path": str(folder)}}
    workloads.once(folder, lambda: workloads.link_shards(shard, folder, range(bench.scaled(16, 2))))
    size = sum(os.path.getsize(path) for path in workloads.files_of(sources["web"], "*.parquet"))
    limit, sizes, done = size // 10, [0], threading.Event()

    def watch(folder: Path) -> None:
        while not done.wait(0.02):
            with suppress(FileNotFoundError):
                files = [path for path in folder.rglob("*") if path.is_file()]
                sizes.append(sum(file.stat().st_size for file in files))

    with ExitStack() as stack:
        bucket = stack.enter_context(server("S3"))
        mixture = {"sources": _upload(bucket, sources), "shuffle": "blocks", "max_epochs": 1}
        bucket.reset()
        stack.enter_context(mock.patch.dict(os.environ, GRAINMIX_CACHE_LIMIT=str(limit)))
        threading.Thread(target=watch, args=[stack.enter_context(empty_cache())]).start()
        stack.callback(done.set)
        sum(ours(mixture, tokenizer="bytes"))
    assert max(sizes) > 0, "the cache was not used"
    detail = f"{limit / 1e6:.0f} MB; {bucket.bytes_sent / size:.2f} × the corpus was fetched"
    yield Result("A corpus of 10 × the cache", max(sizes) / limit, "× the limit", ("≤", 1), detail)


def _run_hosts(
    mixture: Any, hosts: int, rows: int, state: Any, steps: int | None
) -> tuple[int, Any]:
    """Runs each host in turn. Gives their tokens, and their merged state if `steps` stops them."""
    tokens, states = 0, []
    shape = {"global_batch_size": rows, "host_count": hosts, "lanes": hosts, "tokenizer": "bytes"}
    for host in range(hosts):
        with empty_cache(), iter(loader(mixture, host_index=host, **shape)) as batches:
            if state:
                batches.set_state(state)
            tokens += sum(map(real_tokens, itertools.islice(batches, steps)))
            states.append(batches.get_state())
    return tokens, steps and grainmix.merge_states(states)


def _upload(bucket: Any, sources: Sources) -> Sources:
    return {name: {**s, "path": bucket.upload(s["path"])} for name, s in sources.items()}


def _large(bench: Bench, kind: str) -> Sources:
    """The standard weights over 120 million tokens, in ten files."""
    shard, folder = workloads.many_shards(bench, kind, 1, bench.scaled(17_000, 20)), bench.folder
    folder /= f"{kind}-large"

    def make() -> None:
        for name, weight in WEIGHTS.items():
            workloads.link_shards(shard / "part-00000", folder / name, range(round(10 * weight)))

    workloads.once(folder, make)
    return {name: {"path": str(folder / name), "weight": w} for name, w in WEIGHTS.items()}


def _text_corpora(bench: Bench) -> dict[str, tuple[Path, int]]:
    """Random letters in documents of 3 kB: each corpus's folder, and its tokens as bytes."""
    blocks, documents, length = bench.scaled(2048, 64), bench.scaled(256, 8), 3000
    folder = bench.folder / "letters"

    def make() -> None:
        letters = np.random.default_rng(0).integers(97, 123, (32 * documents, length), np.uint8)
        texts = [row.tobytes().decode() for row in letters]
        # The statistics of such small row groups would be a large part of each file.
        workloads.write_parquet(folder / "parquet", texts, documents, write_statistics=False)
        workloads.link_shards(folder / "parquet", folder / "Parquet", range(blocks // 32))
        with xopen(folder / "lines.jsonl.zst", "wt", threads=0) as file:
            file.writelines(json.dumps({"text": text}) + "\n" for text in texts[:documents])
        workloads.link_shards(folder / "lines", folder / "JSONL with zstd", range(blocks))

    workloads.once(folder, make)
    tokens = blocks * documents * (length + 2)
    return {name: (folder / name, tokens) for name in ("Parquet", "JSONL with zstd")}
