"""Cases on asking what a run has trained on."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import grainmix
from bench import workloads
from bench.measure import Bench, Result, timed
from bench.ours import loader
from bench.token_files import write_sparse_megatron
from grainmix.loader.saved import Saved
from grainmix.state import codec
from grainmix.state.model import Cursor, State

_LENGTH = 700


def counts(bench: Bench) -> Iterator[Result]:
    """The cursors of a new run are set to where so many tokens leave them. The data is deleted."""
    size, lanes, rng = bench.scaled(10**9, 10**5), bench.scaled(1024, 4), np.random.default_rng(0)
    places = [f"web.bin:{k}" for k in rng.integers(0, size, bench.scaled(10**6, 100)).tolist()]
    seconds = []
    with tempfile.TemporaryDirectory(dir=bench.folder) as scratch:
        write_sparse_megatron(stem := Path(scratch, "files/web"), size, _LENGTH, ())
        shape = {"global_batch_size": lanes, "seq_len": 4096, "lanes": lanes, "prefetch": 0}
        with iter(loader({"web": {"path": str(stem)}}, **shape)) as batches:
            start = codec.load(batches.get_state())
        shutil.rmtree(stem.parent)
        for tokens in size, 1000 * size:
            moved = {}
            for k, lane in start.lanes.items():
                read = int(rng.poisson(tokens // _LENGTH // lanes))
                pieces = tuple((k + lanes * n, 0, _LENGTH) for n in range(read)[-64:])
                cursors = {"web": Cursor(k + lanes * read, pieces)}
                moved[k] = lane._replace(step=1 + tokens // lanes // 4096, cursors=cursors)
            Saved(State(start.run, moved), tuple(moved)).write(run := Path(scratch, str(tokens)))
            seconds.append(timed(lambda run=run: grainmix.seen(run, "web", places), 2))  # type: ignore[misc]
    what = f"seen: {len(places):,} records after 10^12 tokens on {lanes:,} lanes"
    detail = f"{seconds[1]:.1f} / {seconds[0]:.1f} s"
    yield Result(what, seconds[1] / seconds[0], "× after 10^9", ("≤", 2), detail)


def steps(bench: Bench) -> Iterator[Result]:
    """Against a host that runs one lane and makes its batches from one checkpoint to the next."""
    sources, lanes, apart = workloads.standard(bench, "megatron"), 8, bench.scaled(300, 4)
    shape = {"global_batch_size": lanes, "seq_len": bench.scaled(2048, 64), "prefetch": 0}
    with tempfile.TemporaryDirectory(dir=bench.folder) as run:
        with iter(loader(sources, lanes=lanes, **shape)) as batches:
            for step in range(1, 4 * apart + 1):
                next(batches)
                if step == 2 * apart + apart // 2:
                    origin = batches.origins()[0]
                if step % apart == 0:
                    batches.save(Path(run, str(step)))

        def one_lane() -> None:
            with iter(loader(sources, host_index=0, host_count=lanes, **shape)) as alone:
                alone.restore(Path(run, str(2 * apart)))
                for _ in range(apart):
                    next(alone)

        place = f"{Path(origin.file).name}:{origin.index_in_file}"
        ours = timed(lambda: grainmix.seen(run, origin.source, [place], steps=True), 3)
        base = timed(one_lane, 3)
    what, detail = "seen --steps for one record", f"{ours:.2f} / {base:.2f} s"
    yield Result(what, ours / base, "× one lane between two checkpoints", None, detail)
