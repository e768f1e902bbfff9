"""Large blends in every format, under `ulimit -n 1024`, and the memory that read-ahead takes.

No two files are alike. Megatron's are as many as in a real blend. Without `--large`, the other
formats have just enough files to pass the limit.
"""

import itertools
import resource
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import grainmix
from bench import workloads
from bench.measure import Bench, Result, compare, memory_mb, reset_peak
from bench.ours import empty_cache, first_batch, loader, ours
from bench.race import InChild, child, race
from bench.workloads import FORMATS, WEIGHTS, Sources
from grainmix.formats.example import encode_raw

_OVER_THE_LIMIT = 1200
_LANES = 8
_BUDGET_MB = 256
"""What docs/performance.md says that a host reads ahead."""


def sources(bench: Bench) -> Iterator[Result]:
    """A source of one file for each of Dolma's weights."""
    for kind in _formats(bench):
        weights = workloads.many_weights(bench)
        weights = weights[: _count(bench, kind, len(weights))]
        paths = _files(bench, kind, len(weights), bench.scaled(45_000, 2_000))
        many = {
            f"s{k}": {"path": path, "weight": weight, **FORMATS[kind].keys}
            for k, (path, weight) in enumerate(zip(paths, weights, strict=True))
        }
        yield _against_four(bench, f"{len(many):,} sources, {kind}", kind, many, {})


def files(bench: Bench) -> Iterator[Result]:
    """One source of many files, on 8 lanes."""
    for kind in _formats(bench):
        paths = _files(bench, kind, _count(bench, kind, 10_000), bench.scaled(45_000, 2_000))
        many = {"web": {"path": _pattern(paths), **FORMATS[kind].keys}}
        what = f"{len(paths):,} files on {_LANES} lanes, {kind}"
        yield _against_four(bench, what, kind, many, {"lanes": _LANES})


def start(bench: Bench) -> Iterator[Result]:
    """The first batch without an index, in a new process with an empty cache."""
    for kind in _formats(bench):
        most = bench.scaled(100_000 if bench.large or kind == "megatron" else 10_000, 20)
        seconds = []
        for count in most // 10, most:
            source = {"path": _pattern(_files(bench, kind, count, 0)), **FORMATS[kind].keys}
            with child() as process:
                seconds.append(process.submit(_first_batch_seconds, {"web": source}).result())
        what, detail = f"First batch, {most:,} files, {kind}", "{1:.1f} / {0:.1f} s"
        ratio = seconds[1] / seconds[0]
        yield Result(what, ratio, f"× {most // 10:,} files", ("≤", 12), detail.format(*seconds))


def read_ahead(bench: Bench) -> Iterator[Result]:
    """Files whose first records, or whose size on disk, say little about what a read will hold."""
    books, padded = bench.folder / "posts-then-books", bench.folder / "padded"

    def write_books() -> None:
        for name, count, length in ("0-posts", 28_000, 20), ("1-books", 2_000, 60_000):
            rows = (
                np.full(length, k, np.int32) + (1 << 16) for k in range(bench.scaled(count, 50))
            )
            workloads.write(books / f"{name}.array_record", map(encode_raw, rows))

    def write_padded() -> None:
        ids = np.zeros((bench.scaled(1500, 10), 32_768), np.int32)
        ids[:, :300] = np.random.default_rng(0).integers(1, 50_000, (len(ids), 300))
        rows = pa.ListArray.from_arrays(np.arange(len(ids) + 1) * ids.shape[1], ids.ravel())
        padded.mkdir(exist_ok=True)
        pq.write_table(pa.table({"input_ids": rows}), padded / "0.parquet")

    for what, folder, write in [
        ("Read-ahead, short records then books", books, write_books),
        ("Read-ahead, compressible Parquet", padded, write_padded),
    ]:
        workloads.once(folder, write)
        with child() as process:
            growth = process.submit(_growth, bench, str(folder)).result()
        yield Result(what, growth, "MB at the peak", ("≤", _BUDGET_MB))


def _formats(bench: Bench) -> Sequence[str]:
    return bench.formats or (["megatron"] if bench.quick else list(FORMATS))


def _count(bench: Bench, kind: str, full: int) -> int:
    return bench.scaled(full if bench.large or kind == "megatron" else _OVER_THE_LIMIT, 20)


def _files(bench: Bench, kind: str, count: int, tokens: int) -> list[str]:
    """The paths of `count` files of about `tokens` tokens, and of two records at least."""
    folder = bench.folder / f"{kind}-{count}-files-of-{tokens}"
    stems = [folder / f"part-{k:06}" for k in range(count)]

    def make() -> None:
        folder.mkdir(exist_ok=True)
        for seed, stem in enumerate(stems):
            FORMATS[kind].write(stem, workloads.records(tokens, None if tokens else 40, seed))

    workloads.once(folder, make)
    return [f"{stem}{FORMATS[kind].ending}" for stem in stems]


def _pattern(paths: Sequence[str]) -> str:
    return str(Path(paths[0]).with_stem("part-*"))


def _against_four(bench: Bench, what: str, kind: str, many: Sources, options: Any) -> Result:
    """The standard 4 sources run beside `many` in the same format, under the release if given."""
    paths = _files(bench, kind, len(WEIGHTS), bench.scaled(2_000_000, 20_000))
    four = {
        name: {"path": path, "weight": weight, **FORMATS[kind].keys}
        for path, (name, weight) in zip(paths, WEIGHTS.items(), strict=True)
    }
    with child() as process:
        try:
            rates = process.submit(_rates, bench, four, many, options).result()
        except grainmix.GrainmixError as error:
            return Result(what, 0, "× 4 sources", ("≥", 0.3), f"stopped: {error}"[:200])
    return compare(what, rates, "many", "4 sources", 0.3)


def _rates(bench: Bench, four: Sources, many: Sources, options: Any) -> dict[str, float]:
    _limit_open_files()
    entrants = {"4 sources": ours(four, **options), "many": ours(many, **options)}
    for batches in entrants.values():
        sum(itertools.islice(batches, bench.scaled(100, 1)))  # most sources are then begun
    if bench.release:
        entrants["4 sources"].close()
        return race(bench, {**entrants, "4 sources": InChild(bench.release, ours, four)}, turns=20)
    return race(bench, entrants, turns=20)


def _first_batch_seconds(mixture: Sources) -> float:
    _limit_open_files()
    _import_and_compile()
    with empty_cache():
        began = time.process_time()
        first_batch(loader(mixture))
        return time.process_time() - began


def _growth(bench: Bench, path: str) -> float:
    """The MB that 60 batches add to the process's peak, with the pages of files that it maps."""
    _import_and_compile()
    before = reset_peak()
    with empty_cache():
        batches = ours({"a": {"path": path, "shuffle": False}}, global_batch_size=8)
        sum(itertools.islice(batches, bench.scaled(60, 2)))
        batches.close()
    return memory_mb() - before


def _import_and_compile() -> None:
    first_batch(loader({"a": {"data": workloads.StandIn(100)}}))


def _limit_open_files() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
