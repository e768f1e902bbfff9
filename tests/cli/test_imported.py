"""A run that began in MaxText has no start in its log, and counted no tokens until then."""

import json

import pytest

import grainmix
from tests.support import ROOT, take, tokens_of

SIZES = {"web": 3000, "code": 2000, "math": 250}


def test_an_imported_run_is_inspected_planned_and_traced(cli, corpus, save, write, tmp_path):
    recorded = json.loads((ROOT / "tests/maxtext/maxtext_runs.json").read_text())["0"]["iter"]
    for host, state in enumerate(recorded):
        write(state, f"50/iter/process_{host}-of-2.json")
    for name, size in SIZES.items():
        corpus.add(name, [4] * size)
    file, item = corpus.write({"web": 0.5, "code": 0.3, "math": 0.2}), tmp_path / "run/51/data"
    cli("import-maxtext", tmp_path / "50/iter", file, "--seed", 7, "--out", item)
    assert "import" in cli("inspect", item).stdout
    assert "--batch-size" in cli.json("diff", item, file, code=1)["refused"]
    shape = ("--batch-size", 4, "--seq-len", 16)
    assert not cli.json("diff", item, file, *shape)["refused"]
    plan = cli.json("plan", file, "--from", item, "--steps", 56, *shape)

    batches = iter(grainmix.Loader(file, global_batch_size=4, seq_len=16, seed=7))
    batches.restore(item)
    delivered = take(batches, 5)
    run = save(batches)
    assert plan["tokens"] == 4 * sum(stats["records"] for stats in batches.stats().values())
    pieces = cli.json("trace", run, "--step", 53, "--ids")["pieces"]
    ids = [token for piece in pieces for token in piece["ids"]]
    assert ids == delivered[2]["inputs"].ravel().tolist()
    places = [f"part-0000.array_record:{index}" for index in range(SIZES["web"])]
    before, after = (cli.json("seen", at, *places, "--source", "web") for at in (item, run))
    assert sum(record["times"] for record in after) == batches.stats()["web"]["records"]
    since = tokens_of(delivered).tolist()
    gained = [late["times"] - early["times"] for early, late in zip(before, after, strict=True)]
    assert gained == [since.count(record[0]) for record in corpus.records["web"]]
    with pytest.raises(grainmix.GrainmixError, match="begins at step 51"):
        cli("trace", run, "--step", 50)
