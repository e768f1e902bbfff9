"""The data that the benchmark reads. Each set is written once, on first use."""

import functools
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from array_record.python.array_record_module import ArrayRecordWriter

from grainmix.formats.example import encode_example, encode_raw
from grainmix.formats.records import Ids

WEIGHTS = {"web": 0.4, "code": 0.3, "books": 0.2, "math": 0.1}
ROWS, SEQ_LEN = 32, 2048

Sources = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Bench:
    """Where the data goes, and how long to measure."""

    folder: Path
    quick: bool
    weights: Path | None
    """A file whose lines begin with the weights of the case with thousands of sources."""

    def scaled(self, full: int, quick: int) -> int:
        return quick if self.quick else full


def records(tokens: int, length: int | None, seed: int) -> list[Ids]:
    """Ids under 50,000, in records of one `length` or of lognormal ones with a mean near 700."""
    rng = np.random.default_rng(seed)
    count = max(2, tokens // (length or 700))
    lengths = np.full(count, length) if length else rng.lognormal(6.1, 0.95, count).astype(int) + 1
    return np.split(rng.integers(0, 50_000, lengths.sum(), np.int32), lengths.cumsum()[:-1])


def write(path: Path, encoded: Iterable[bytes], compression: str = "zstd") -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = ArrayRecordWriter(str(path), f"group_size:1,{compression},max_parallelism:1")
    for record in encoded:
        writer.write(record)
    writer.close()


def once(folder: Path, make: Callable[[], None]) -> None:
    if not (folder / "done").exists():
        make()
        (folder / "done").touch()


def standard_records(bench: Bench, length: int | None = None) -> dict[str, list[Ids]]:
    tokens = bench.scaled(4_000_000 if length == 40 else 30_000_000, 200_000)
    return {
        name: records(int(tokens * weight), length, seed)
        for seed, (name, weight) in enumerate(WEIGHTS.items())
    }


def standard(bench: Bench, length: int | None = None, raw: bool = False) -> Sources:
    """Four sources of four files each: `tf.train.Example` under zstd, or raw and uncompressed."""
    folder = bench.folder / f"{'raw' if raw else 'example'}-{length or 'lognormal'}"

    def make() -> None:
        for name, rows in standard_records(bench, length).items():
            for part in range(4):
                encoded = map(encode_raw if raw else _example, rows[part::4])
                path = folder / name / f"{part}.array_record"
                write(path, encoded, "uncompressed" if raw else "zstd")

    once(folder, make)
    return {name: {"path": str(folder / name), "weight": w} for name, w in WEIGHTS.items()}


def files_of(source: dict[str, Any]) -> list[str]:
    return sorted(map(str, Path(source["path"]).glob("*.array_record")))


def thousands(bench: Bench, weights: list[float]) -> Sources:
    """One file of 64 records for each weight."""
    folder, pool = bench.folder / f"sources-{len(weights)}", _pool()
    paths = [folder / f"{k}.array_record" for k in range(len(weights))]

    def make() -> None:
        rng = np.random.default_rng(0)
        for path in paths:
            write(path, (pool[k] for k in rng.integers(0, len(pool), 64)))

    once(folder, make)
    return {f"s{k}": {"path": str(paths[k]), "weight": w} for k, w in enumerate(weights)}


def many_files(bench: Bench, count: int) -> Sources:
    """One source. Its files are hard links to one, to spare the disk."""
    folder = bench.folder / "many-files"

    def make() -> None:
        write(folder / "0.array_record", _pool()[:64])
        for k in range(1, count):
            os.link(folder / "0.array_record", folder / f"{k}.array_record")

    once(folder, make)
    return {"web": {"path": str(folder)}}


class StandIn:
    """A reader of any number of records, which may make each read wait."""

    def __init__(self, count: int, delay: float = 0, first: int = 0) -> None:
        self._count, self._delay, self._first, self._records = count, delay, first, _pool()

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> bytes:
        if self._delay:
            time.sleep(self._delay)
        return self._records[(self._first + index) % len(self._records)]


def _example(ids: Ids) -> bytes:
    return encode_example({"text": ids})


@functools.cache
def _pool() -> list[bytes]:
    return list(map(_example, records(3_000_000, None, seed=9)))
