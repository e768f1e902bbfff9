"""`plan --from` opens and counts sources as the resume would."""

import pytest

import grainmix
from tests.change.shards import Shards
from tests.support import resumed, take

SHAPE = {"seq_len": 32, "packing": "concat"}
POOL = {"path": "pool/*.jsonl"}
HALVES = {"web": {"path": "pool/*0.jsonl"}, "y": {"path": "pool/*1.jsonl"}}
BY_SCORE = {n: POOL | {"filter": [["score", op, 2]]} for n, op in (("hi", ">="), ("lo", "<"))}


@pytest.mark.parametrize(
    "sources",
    [HALVES, BY_SCORE, {"web": POOL | {"reshuffle": 1}}, {"web": POOL | {"holdout": 50}}],
    ids=["files", "filters", "reshuffle", "late holdout"],
)
@pytest.mark.parametrize("steps_since", [0, 30])
def test_the_plan_ends_where_the_run_does(tmp_path, save, sources, steps_since):
    data = Shards(tmp_path)
    data.add("pool", 1000), data.add("pool", 1000)
    data.write({"web": POOL}, max_epochs=1)
    with iter(data.loader(**SHAPE)) as batches:
        take(batches, 150)
        data.write(sources, max_epochs=1)
        if steps_since:
            batches.update(), take(batches, steps_since)
        plan, state = grainmix.plan(data.file, checkpoint=save(batches)), batches.get_state()
    with resumed(data.loader(**SHAPE), state) as batches:
        list(batches)
        assert plan["steps"] == pytest.approx(batches.step, rel=0.01)
