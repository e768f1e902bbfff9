"""Cases on sources that are redrawn during a run."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench import workloads
from bench.measure import Bench, Result, compare
from bench.ours import loader, ours, real_tokens
from bench.race import Batches, race

_PARTS = 10


def _arrangements(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """A folder's Megatron files as one source, and as a source each."""
    files = sorted(folder.glob("*.bin"))
    return {"web": {"path": str(folder / "*.bin")}}, {
        path.stem: {"path": str(path)} for path in files
    }


def split(bench: Bench) -> Iterator[Result]:
    """A source that is 90% read is split in ten, against the same source left whole."""
    whole, parts = _arrangements(
        workloads.many_shards(bench, "megatron", _PARTS, bench.scaled(150_000, 1_000))
    )
    for order, shuffle in ("full", True), ("block", "blocks"):
        before = {"sources": whole, "shuffle": shuffle}
        with iter(loader(before)) as batches:
            while batches.stats()["web"]["passes"] < 0.9:
                next(batches)
            state = batches.get_state()
        after = _last_tenth({"sources": parts, "shuffle": shuffle, "max_epochs": 1}, state)
        rates = race(bench, {"split": after, "whole": ours(before)})
        yield compare(f"90% read and split in ten, {order} order", rates, "split", "whole", 0.5)


def _last_tenth(mixture: dict[str, Any], state: dict[str, Any]) -> Batches:
    """The rest of the first pass, and again if that is too short to time."""
    with iter(loader(mixture)) as batches:
        while True:
            batches.set_state(state)
            yield from map(real_tokens, batches)


def state_size(bench: Bench) -> Iterator[Result]:
    """A source is split in ten and merged again, 100 handovers in all, within one pass."""
    folder = bench.folder / "handovers"

    def make() -> None:
        folder.mkdir()
        for k in range(_PARTS):  # they must differ, since equal files hold the same records
            rows = workloads.records(bench.scaled(2_800_000, 300_000), None, seed=k)
            workloads.FORMATS["megatron"].write(folder / f"part-{k}", rows)

    workloads.once(folder, make)
    whole, parts = _arrangements(folder)
    count, moved = bench.scaled(100, 4), 0
    with iter(loader(whole)) as batches:
        next(batches)
        before = _bytes(batches.get_state())
        for sources in itertools.islice(itertools.cycle([parts, whole]), count):
            state = batches.get_state()
            for name in batches.mixture.leaves:
                own = [state["run"]["sources"][name], *(k["cursors"][name] for k in state["lanes"])]
                moved += len(json.dumps(own))
            batches.update(sources)
            next(batches)
        assert batches.stats()["web"]["passes"] < 1, "the pass has ended"
        grown = _bytes(batches.get_state()) - before
        while batches.stats()["web"]["passes"] < 1.1:
            next(batches)
        left = _bytes(batches.get_state()) - before
    what, detail = f"growth of the state in {count} handovers", f"{grown:,} bytes"
    yield Result(what, grown / moved, "× the sources and cursors involved", ("≤", 1), detail)
    yield Result("  left once the pass is over", left / grown, "× that growth", ("≤", 0.1))


def _bytes(state: dict[str, Any]) -> int:
    """Without the log, which has an entry for every edit."""
    return len(json.dumps({**state, "run": {**state["run"], "log": []}}))
