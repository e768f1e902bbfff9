"""Cases that show what does not grow: with the step, the files, the records or the re-deals."""

import functools
import itertools
import json
import tracemalloc
from collections.abc import Iterator
from typing import Any
from unittest import mock

from bench import workloads
from bench.measure import Result, timed
from bench.peers import loader
from bench.workloads import Bench, StandIn
from grainmix.formats.array_record import ArrayRecordFile
from grainmix.state import backlog, codec


def late_resume(bench: Bench) -> Iterator[Result]:
    dataset = loader(workloads.standard(bench), global_batch_size=1, seq_len=512, prefetch=0)
    batches, states = iter(dataset), []
    for step in 10, bench.scaled(100_000, 200):
        for _ in range(step - batches.step):
            next(batches)
        states.append(batches.get_state())
    early, late = (timed(functools.partial(_first_batch, dataset, s), 20) for s in states)
    small, large = (len(json.dumps(state)) for state in states)
    what, detail = f"Resume at step {batches.step:,}", f"{late * 1e3:.0f} / {early * 1e3:.0f} ms"
    yield Result(what, late / early, "× the time at 10", ("≤", 1.5), detail)
    yield Result("  state", large / small, "× the size", ("≤", 1.1), f"{large:,} / {small:,} bytes")


def many_files(bench: Bench) -> Iterator[Result]:
    count = bench.scaled(20_000, 200)
    dataset = loader(workloads.many_files(bench, count), prefetch=0)
    with iter(dataset) as batches:
        start = timed(lambda: next(batches))
        state = batches.get_state()
    spy = functools.partial(mock.patch.object, ArrayRecordFile, autospec=True)
    with (
        spy("__init__", side_effect=ArrayRecordFile.__init__) as opens,
        spy("read", side_effect=ArrayRecordFile.read) as reads,
    ):
        resume = timed(lambda: _first_batch(dataset, state))
    opened, read = ({id(call.args[0]) for call in calls.call_args_list} for calls in (opens, reads))
    detail = f"{len(opened):,} opened in {resume:.1f} s; a new run takes {start:.1f} s"
    yield Result(
        f"Resume over {count:,} files", len(opened - read), "opened unread", ("≤", 0), detail
    )


def huge_source(bench: Bench) -> Iterator[Result]:
    starts = [
        functools.partial(_first_batch, loader({"a": {"data": StandIn(count)}}, prefetch=0))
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


def redeal(bench: Bench) -> Iterator[Result]:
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
        dealt = backlog.redeal(dealt, lanes)
    first, last = len(json.dumps(state)), len(json.dumps(codec.dump(dealt)))
    detail = f"{last / 1e6:.1f} / {first / 1e6:.1f} MB"
    yield Result(
        f"  state after {len(turns)} re-deals", last / first, "× the size", ("≤", 10), detail
    )


def _first_batch(dataset: Any, state: Any = None) -> None:
    with iter(dataset) as batches:
        if state:
            batches.set_state(state)
        next(batches)
