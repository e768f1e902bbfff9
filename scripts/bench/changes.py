"""Cases on changes during a run: new files, exclusions and new shares."""

import itertools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from bench import workloads
from bench.measure import Bench, Result, compare, memory_mb, reset_peak
from bench.ours import first_batch, loader, ours, real_tokens
from bench.race import Batches, child, race

_EXCLUDING_FILES = 100


def additions(bench: Bench) -> Iterator[Result]:
    """A run that has adopted 100 Megatron files one by one, against a run that began with them."""
    count = bench.scaled(100, 3)
    shard = workloads.many_shards(bench, "megatron", 1, bench.scaled(8_000, 500)) / "part-00000"
    for order, shuffle in ("full", True), ("block", "blocks"):
        with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
            mixture = {"sources": {"web": {"path": folder}}, "shuffle": shuffle}
            mixture["new_files"] = "adopt"
            workloads.link_shards(shard, Path(folder), range(count))
            with iter(loader(mixture)) as batches:
                next(batches)
                before = batches.get_state()
                for number in range(count, 2 * count):
                    workloads.link_shards(shard, Path(folder), [number])
                    batches.update(mixture)
                    next(batches)
                after = batches.get_state()
                assert f"part-{2 * count - 1:05}" in json.dumps(after), "no file was adopted"
                grown: Batches = (real_tokens(batch) for batch in batches)
                rates = race(bench, {"grown": grown, "no additions": ours(mixture)})
                assert all(o.pass_number == 1 for o in batches.origins()), "the pass has ended"
        yield compare(f"{count} additions, {order} order", rates, "grown", "no additions", 0.8)
        growth = (_bytes(after["run"]) - _bytes(before["run"])) / count
        yield Result("  growth of the state", growth, "bytes an addition", None, "a name has 14")


def exclusions(bench: Bench) -> Iterator[Result]:
    """Half of a source's 20 million records are excluded, by place and by a key."""
    each = bench.scaled(200_000, 100)
    folder = bench.folder / "excluding"

    def make() -> None:
        folder.mkdir()
        keys = [f"<urn:uuid:{k:036x}>" for k in range(each)]
        table = pa.table({"id": keys, "text": [[1] * 20] * each})
        pq.write_table(table, folder / "shard.parquet", row_group_size=1000)
        workloads.link_shards(folder / "shard", folder / "all", range(_EXCLUDING_FILES))
        with (folder / "place.txt").open("w") as places, (folder / "key.txt").open("w") as ids:
            for file in range(_EXCLUDING_FILES):
                halved = range(0, each, 2)
                places.writelines(f"part-{file:05}.parquet:{k}\n" for k in halved)
                ids.writelines(f"<urn:uuid:{file * each + k:036x}>\n" for k in halved)

    workloads.once(folder, make)
    source = {"path": str(folder / "all"), "shuffle": "blocks"}
    for kind, keys in ("place", {}), ("key", {"key": "id"}):
        exclude = {"records": str(folder / f"{kind}.txt"), **keys}
        with child() as process:
            memory, state = process.submit(_cost_of_excluding, source, exclude).result()
        what = f"{_EXCLUDING_FILES * each // 2:,} exclusions by {kind}"
        yield Result(what, memory, "MB at the peak", ("≤", 300), f"the state has {state:+,} bytes")


def _cost_of_excluding(source: dict[str, Any], exclude: dict[str, str]) -> tuple[float, int]:
    """The MB of memory and the bytes of the run's state that `exclude` adds."""
    with iter(loader({"web": source}, prefetch=0)) as batches:
        next(batches)
        plain = _bytes(batches.get_state()["run"])
    before = reset_peak()
    with iter(loader({"web": {**source, "exclude": exclude}}, prefetch=0)) as batches:
        next(batches)
        return memory_mb() - before, _bytes(batches.get_state()["run"]) - plain


def steering(bench: Bench) -> Iterator[Result]:
    """`set_shares` every 10 steps with 30 sources, against the same loader left alone."""
    for kind, name in ("example", "ArrayRecord"), ("megatron", "Megatron"):
        shards = workloads.many_shards(bench, kind, 30, bench.scaled(4_000, 100))
        files = sorted(path for path in shards.iterdir() if path.suffix != ".idx")
        sources = {f"s{k}": {"path": str(path), "weight": 1} for k, path in enumerate(files)}
        first_batch(loader(sources))
        rates = race(bench, {"steered": _steered(sources), "fixed shares": ours(sources)})
        yield compare(f"set_shares() every 10 steps, {name}", rates, "steered", "fixed shares", 0.8)


def _steered(sources: workloads.Sources) -> Batches:
    with iter(loader(sources)) as batches:
        for call in itertools.count():
            yield sum(map(real_tokens, itertools.islice(batches, 10)))
            weights = {name: 10 + (call + k) % 7 for k, name in enumerate(sources)}
            batches.set_shares({name: w / sum(weights.values()) for name, w in weights.items()})


def _bytes(state: Any) -> int:
    return len(json.dumps(state, separators=(",", ":")))
