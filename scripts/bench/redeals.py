"""Cases on dealing a run's data to another number of lanes."""

import itertools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench import resizing, workloads
from bench.measure import Bench, Result, timed
from bench.ours import loader
from bench.race import child
from bench.workloads import StandIn
from grainmix.change import dealing
from grainmix.state import codec


def pod(bench: Bench) -> Iterator[Result]:
    """One host resumes a checkpoint of 1,024 or 4,096 lanes with a quarter fewer."""
    weights = workloads.many_weights(bench)[:: 1 if bench.large else 10]
    sources = {
        f"s{k}": {"data": resizing.EqualRecords(k), "weight": w} for k, w in enumerate(weights)
    }
    steps = bench.scaled(len(weights) // 20, 1)  # so that a lane has read from most sources

    def cost(code: Path | None, lanes: int) -> tuple[float, float]:
        with tempfile.TemporaryDirectory(dir=bench.folder) as scratch:
            folder = Path(scratch, "data")
            with child(code) as process:
                process.submit(resizing.write_checkpoint, sources, lanes, steps, folder).result()
            with child(code) as process:
                return process.submit(resizing.cost_of_resume, sources, lanes, folder).result()

    lanes = bench.scaled(1024, 8)
    ours = cost(None, lanes)
    if bench.release:
        what = f"Re-deal {lanes:,} lanes, {len(sources):,} sources"
        yield from _ratios(what, ours, cost(bench.release, lanes), "the release", 1)
    what = f"Re-deal {4 * lanes:,} lanes"
    yield from _ratios(what, cost(None, 4 * lanes), ours, f"{lanes:,} lanes", 4)


def _ratios(what: str, costs: Any, others: Any, base: str, most: float) -> Iterator[Result]:
    for name, unit, cost, other in zip((what, "  memory"), ("s", "MB"), costs, others, strict=True):
        detail = f"{cost:.1f} / {other:.1f} {unit}"
        yield Result(name, cost / max(other, 0.01), f"× {base}", ("≤", most), detail)


def repeated(bench: Bench) -> Iterator[Result]:
    """All lanes run in this one process, and have delivered two batches."""
    sources = {
        f"s{k}": {"data": StandIn(10**9, first=k), "weight": 1 + k % 10}
        for k in range(bench.scaled(100, 5))
    }
    few, many = bench.scaled(256, 4), bench.scaled(512, 8)

    def resize(lanes: int, state: Any, steps: int) -> Any:
        shape = {"global_batch_size": many, "seq_len": 2048, "packing": "concat"}
        with iter(loader(sources, lanes=lanes, prefetch=0, **shape)) as batches:
            if state:
                batches.set_state(state)
            list(itertools.islice(batches, steps))
            return batches.get_state()

    state = resize(few, None, 2)
    seconds = timed(lambda: resize(many, state, 0))
    what = f"Re-deal {few} lanes to {many}, {len(sources)} sources"
    yield Result(what, seconds, "s", ("≤", 10))
    dealt, turns = codec.load(state), [many, few] * bench.scaled(25, 2)
    for lanes in turns:
        dealt = dealing.redeal(dealt, lanes)
    first, last = len(json.dumps(state)), len(json.dumps(codec.dump(dealt)))
    detail = f"{last / 1e6:.1f} / {first / 1e6:.1f} MB"
    yield Result(
        f"  state after {len(turns)} re-deals", last / first, "× the size", ("≤", 10), detail
    )
