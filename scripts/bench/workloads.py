"""The data that the benchmark reads. Each set is written once, on first use."""

import functools
import json
import os
import struct
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from array_record.python.array_record_module import ArrayRecordWriter

from bench import token_files
from bench.measure import Bench
from grainmix.formats.example import encode_example, encode_raw
from grainmix.formats.records import Ids

WEIGHTS = {"web": 0.4, "code": 0.3, "books": 0.2, "math": 0.1}

Sources = dict[str, dict[str, Any]]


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


def write_examples(stem: Path, rows: Sequence[Ids]) -> None:
    write(stem.with_suffix(".array_record"), map(_example, rows))


def write_raw(stem: Path, rows: Sequence[Ids]) -> None:
    write(stem.with_suffix(".array_record"), map(encode_raw, rows), "uncompressed")


def write_parquet(stem: Path, rows: Sequence[Ids | str], group: int = 1000, **options: Any) -> None:
    """PyArrow's defaults but for the size of a row group, which is FineWeb's."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"text": rows}), stem.with_suffix(".parquet"), group, **options)


def write_jsonl(stem: Path, rows: Sequence[Ids]) -> None:
    stem.parent.mkdir(parents=True, exist_ok=True)
    lines = (json.dumps({"text": ids.tolist()}) + "\n" for ids in rows)
    stem.with_suffix(".jsonl").write_text("".join(lines))


def write_arrow(stem: Path, rows: Sequence[Ids]) -> None:
    """A stream in batches of 1,000 rows, as Hugging Face writes it."""
    table = pa.table({"text": rows})
    with pa.ipc.new_stream(str(stem.with_suffix(".arrow")), table.schema) as writer:
        writer.write_table(table, 1000)


def write_tfrecord(stem: Path, rows: Sequence[Ids]) -> None:
    def checked(data: bytes) -> bytes:
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    framed = (checked(struct.pack("<Q", len(e))) + checked(e) for e in map(_example, rows))
    stem.with_suffix(".tfrecord").write_bytes(b"".join(framed))


def write_mds(stem: Path, rows: Sequence[Ids]) -> None:
    columns = {"column_names": ["text"], "column_encodings": ["ndarray:int32"]}
    settings = json.dumps({**columns, "column_sizes": [None]}).encode()
    samples = [struct.pack("<IBI", 5 + ids.nbytes, 6, len(ids)) + ids.tobytes() for ids in rows]
    offsets = np.cumsum([8 + 4 * len(rows) + len(settings), *map(len, samples)])
    header = np.array([len(rows), *offsets], "<u4").tobytes()
    stem.with_suffix(".mds").write_bytes(header + settings + b"".join(samples))


class Format(NamedTuple):
    """One way to store records."""

    write: Callable[[Path, Sequence[Ids]], None]
    """Takes a file's path without its ending, and the file's records."""
    ending: str
    keys: Mapping[str, Any] = {}
    """What a source of such files must say."""


_SEPARATED = {"separator": token_files.SEPARATOR}
FORMATS = {
    "megatron": Format(token_files.write_megatron, ".bin"),
    "olmo": Format(token_files.write_olmo, ".npy"),
    "datatrove": Format(token_files.write_datatrove, ".ds"),
    "llmc": Format(token_files.write_llmc, ".bin", _SEPARATED),
    "npy": Format(token_files.write_npy, ".npy", _SEPARATED),
    "ids": Format(token_files.write_bare, ".bin", {"dtype": "uint16", **_SEPARATED}),
    "example": Format(write_examples, ".array_record"),
    "raw": Format(write_raw, ".array_record"),
    "jsonl": Format(write_jsonl, ".jsonl"),
    "parquet": Format(write_parquet, ".parquet"),
    "arrow": Format(write_arrow, ".arrow"),
    "tfrecord": Format(write_tfrecord, ".tfrecord"),
    "mds": Format(write_mds, ".mds"),
}


def once(folder: Path, make: Callable[[], None]) -> None:
    if not (folder / "done").exists():
        make()
        (folder / "done").touch()


def standard_records(
    bench: Bench, length: int | None = None, times: int = 1
) -> dict[str, list[Ids]]:
    tokens = bench.scaled(4_000_000 if length == 40 else 30_000_000 * times, 200_000)
    return {
        name: records(int(tokens * weight), length, seed)
        for seed, (name, weight) in enumerate(WEIGHTS.items())
    }


def standard(
    bench: Bench, kind: str = "example", length: int | None = None, times: int = 1
) -> Sources:
    """Four sources of four files each. `kind` is a key of `FORMATS`, and `times` scales them."""
    folder = bench.folder / f"{kind}-{length or 'lognormal'}-{times}"

    def make() -> None:
        for name, rows in standard_records(bench, length, times).items():
            for part in range(4):
                FORMATS[kind].write(folder / name / str(part), rows[part::4])

    once(folder, make)
    return {name: {"path": str(folder / name), "weight": w} for name, w in WEIGHTS.items()}


def files_of(source: dict[str, Any], pattern: str = "*.array_record") -> list[str]:
    return sorted(map(str, Path(source["path"]).glob(pattern)))


def many_weights(bench: Bench) -> list[float]:
    """Those of `--weights`, or else 2,419 made-up ones."""
    weights = list(np.random.default_rng(0).lognormal(0, 1, 2419))
    if bench.weights:
        lines = (line for line in bench.weights.read_text().splitlines() if line.strip())
        weights = [float(line.split()[0]) for line in lines if not line.startswith("#")]
    return weights[: bench.scaled(len(weights), 50)]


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


def link_shards(shard: Path, folder: Path, numbers: Sequence[int]) -> None:
    """Gives `folder` more shards. To spare the disk, each is a hard link to the files `shard`.*."""
    folder.mkdir(parents=True, exist_ok=True)
    for file in list(shard.parent.glob(f"{shard.name}.*")):
        for number in numbers:
            os.link(file, folder / f"part-{number:05}{''.join(file.suffixes)}")


def many_shards(bench: Bench, kind: str, count: int, records_each: int) -> Path:
    """A folder of `count` equal shards."""
    folder = bench.folder / f"{kind}-{count}-shards-of-{records_each}"

    def make() -> None:
        FORMATS[kind].write(folder / "shard", records(700 * records_each, None, seed=9))
        link_shards(folder / "shard", folder / "all", range(count))

    once(folder, make)
    return folder / "all"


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
