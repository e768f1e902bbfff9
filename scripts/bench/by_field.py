"""Mixing by topic and quality from one corpus of token files, against the same buckets apart.

The buckets are those of Ai2's worked example for Olmo 3 (allenai/dolma3, Apache 2.0), if its table
is beside the repository. Otherwise as many are made up.
"""

import csv
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import grainmix
from bench.buckets import server
from bench.measure import Bench, Result, compare, timed
from bench.ours import ROWS, SEQ_LEN, empty_cache, first_batch, loader, ours, real_tokens
from bench.race import race
from bench.token_files import write_megatron

_TABLE = Path(__file__).resolve().parents[3] / "shared/reference/olmo3_quality_upsampling.csv"
_ORIGIN = "olmo3" if _TABLE.exists() else "made-up"
_FILES = 16
_BUDGET = 0.45

Bucket = tuple[str, int, float, float]
"""A topic, a vigintile of quality, the tokens in the corpus, and the share of the mixture."""


def in_place(bench: Bench) -> Iterator[Result]:
    """A local corpus. The run takes the same part of its tokens as Olmo 3's budget does."""
    folder = bench.folder / f"by-field-{_ORIGIN}"
    together, apart, shares = _corpus(folder, bench.scaled(400_000, 2_000))
    size = sum(file.stat().st_size for file in folder.glob("pool/*.bin")) // 2
    steps = int(_BUDGET * size) // (ROWS * SEQ_LEN)
    distance, theirs = (_distance(mixture, shares, steps) for mixture in (together, apart))
    what = f"{len(_buckets())} {_ORIGIN} buckets of one corpus"
    detail = f"{theirs:.2f} % stored apart"
    yield Result(f"{what}: total variation", distance, "%", ("≤", 1), f"{detail}; {steps:,} steps")
    rates = race(bench, {"together": ours(together), "stored apart": ours(apart)}, 20, 10)
    yield compare("  speed", rates, "together", "stored apart", 0.5)
    seconds = [timed(lambda m=m: first_batch(loader(m))) for m in (together, apart)]  # type: ignore[misc]
    yield Result("  first batch", seconds[0], "s", None, f"{seconds[1]:.2g} s stored apart")


def from_a_bucket(bench: Bench) -> Iterator[Result]:
    """One pass over the buckets that have a weight, in block order, indexed and not cached."""
    folder = bench.folder / f"by-field-{_ORIGIN}-small"
    together, _, _ = _corpus(folder, bench.scaled(4_000, 400))
    with server("S3") as bucket, empty_cache():
        url, web = bucket.upload(folder / "pool"), together["sources"]["web"]
        web = web | {key: f"{url}/{Path(web[key]).name}" for key in ("path", "attributes")}
        web["index"] = f"{url}.index.json"
        with empty_cache():
            grainmix.index({"web": web})
        bucket.reset()
        tokens = sum(
            ours(together | {"sources": {"web": web}, "shuffle": "blocks", "max_epochs": 1})
        )
        requests, sent = bucket.requests, sum(sent for _, _, sent in bucket.log)
    rate, detail = 1e6 * requests / tokens, f"{requests:,} requests, {tokens / 1e6:.1f} Mtok"
    yield Result("S3, buckets of one corpus", rate, "requests a Mtok", None, detail)
    yield Result("  fetched, with the attributes", sent / (2 * tokens), "× the bytes delivered")


def _distance(mixture: Any, shares: dict[str, float], steps: int) -> float:
    """The total variation between `shares` and the tokens delivered, in percent."""
    with iter(loader(mixture)) as batches:
        sum(map(real_tokens, itertools.islice(batches, steps)))
        stats = batches.stats()
    tokens = np.array([stats[name]["tokens"] for name in shares])
    return float(50 * np.abs(tokens / tokens.sum() - list(shares.values())).sum())


def _buckets() -> list[Bucket]:
    if _TABLE.exists():
        rows = csv.DictReader(_TABLE.read_text().splitlines())
        return [
            (r["topic"], int(r["vigintile"]), int(r["tokens"]), float(r["target_ratio"]))
            for r in rows
        ]
    sizes = np.random.default_rng(0).lognormal(0, 1, 387)
    return [(f"t{k // 20}", k % 20, size, size * (k % 20) ** 3) for k, size in enumerate(sizes)]


def _corpus(
    folder: Path, documents: int
) -> tuple[dict[str, Any], dict[str, Any], dict[str, float]]:
    """The two mixtures, and the share that each bucket with a weight should have."""
    buckets, rng = _buckets(), np.random.default_rng(0)
    topics, vigintiles, sizes, weights = map(np.array, zip(*buckets, strict=True))
    counts = np.ceil(documents * sizes / sizes.sum()).astype(int)
    owners = rng.permutation(np.repeat(np.arange(len(buckets)), counts))
    lengths = rng.lognormal(6, 1, len(owners)).astype(int) + 1
    ids = rng.integers(1, 50_000, lengths.max(), np.int32)
    names = [f"{topic}-{vigintile}" for topic, vigintile, *_ in buckets]
    used = np.flatnonzero(weights).tolist()
    if not (folder / "written").exists():
        for k, some in enumerate(np.array_split(np.arange(len(owners)), _FILES)):
            write_megatron(folder / f"pool/part-{k:02}", [ids[:n] for n in lengths[some]])
            table = pa.table({"topic": topics[owners[some]], "quality": vigintiles[owners[some]]})
            pq.write_table(table, folder / f"pool/part-{k:02}.parquet")
        for k in used:
            write_megatron(folder / f"apart/{names[k]}", [ids[:n] for n in lengths[owners == k]])
        (folder / "written").touch()
    members, files = {}, {}
    for name, (topic, vigintile, _, weight) in zip(names, buckets, strict=True):
        conditions = [["topic", "==", topic], ["quality", "==", vigintile]]
        members[name] = {"filter": conditions, "weight": weight}
        files[name] = {"path": f"{folder}/apart/{name}.bin", "weight": weight}
    pool = {"path": f"{folder}/pool/*.bin", "attributes": f"{folder}/pool/*.parquet"}
    together = {"unit": "tokens", "sources": {"web": pool | {"sources": members}}}
    shares = {names[k]: weights[k] / weights.sum() for k in used}
    return together, {"unit": "tokens", "sources": files}, shares
