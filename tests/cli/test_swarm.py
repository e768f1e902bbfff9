"""`grainmix swarm` writes runs that stand for the large run, and that can be compared."""

import csv
import json
from collections import Counter

import numpy as np
import pytest

import grainmix
from grainmix import GrainmixError
from tests.support import take

WEIGHTS = {"web": 6, "code": 3, "math": 1}
SHAPE = {"global_batch_size": 4, "seq_len": 50, "packing": "concat", "provenance": True}


@pytest.fixture
def corpus(corpus):
    return corpus.add("web", [10] * 4000).add("code", [20] * 1000).add("math", [10] * 200)


@pytest.fixture
def swarm(cli, tmp_path):
    def swarm(file, runs=12, *more, out="swarm", tokens="4K"):
        budgets = "--tokens", tokens, "--target-tokens", "40K"
        cli("swarm", file, "--runs", runs, *budgets, "--out", tmp_path / out, *more)
        return list(csv.DictReader((tmp_path / out / "shares.csv").read_text().splitlines()))

    return swarm


def shares_in(row):
    return {key[6:]: float(share) for key, share in row.items() if key.startswith("share/")}


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_the_design_has_the_baselines_and_repeats_and_covers_the_simplex(swarm, corpus, tmp_path):
    rows = swarm(corpus.write(WEIGHTS), 64)  # the weights count records
    kinds = {row["kind"]: shares_in(row) for row in rows}
    assert kinds["present"] == pytest.approx({"web": 6 / 13, "code": 6 / 13, "math": 1 / 13})
    assert kinds["proportional"] == pytest.approx({"web": 40 / 62, "code": 20 / 62, "math": 2 / 62})
    assert kinds["even"] == pytest.approx(dict.fromkeys(WEIGHTS, 1 / 3))
    assert kinds["repeat"] == kinds["present"]
    assert len({row["seed"] for row in rows}) == 64
    points = np.array([[*shares_in(row).values()] for row in rows])
    anywhere = np.random.default_rng(0).dirichlet(np.ones(3), 500)
    assert np.abs(anywhere[:, None] - points).max(axis=2).min(axis=1).max() < 0.17
    for row in rows:
        mixture = grainmix.load_mixture(tmp_path / "swarm" / f"{row['run']}.json")
        assert mixture.counts_tokens
        assert mixture.shares() == pytest.approx({k: v for k, v in shares_in(row).items() if v})


def test_a_larger_swarm_keeps_the_earlier_runs(swarm, corpus, tmp_path):
    file = corpus.write(WEIGHTS)
    few = swarm(file, 9)
    before = contents(tmp_path / "swarm")
    assert swarm(file, 9) == swarm(file, 5) == few
    assert contents(tmp_path / "swarm") == before
    assert swarm(file, 20)[:9] == few
    swarm(file, 20, out="at once")
    assert contents(tmp_path / "swarm") == contents(tmp_path / "at once")


@pytest.mark.parametrize("keys", [{}, {"sample": 100}, {"sample": "50%", "holdout": 40}])
def test_a_small_run_repeats_data_as_often_as_the_large_run(swarm, corpus, tmp_path, keys):
    file = corpus.write(WEIGHTS | {"math": {"weight": 4, **keys}}, unit="tokens")
    swarm(file, 1)

    def epochs(file, steps):
        with iter(grainmix.Loader(file, **SHAPE)) as batches:
            ids = np.concatenate([batch["targets"].ravel() for batch in take(batches, steps)])
        read = ids[np.isin(ids, corpus.ids("math"))]
        return len(read) / len(set(read))

    large = epochs(file, 200)
    assert large > 5
    assert epochs(tmp_path / "swarm/run-000.json", 20) == pytest.approx(large, rel=0.1)


def test_every_run_validates_on_the_same_records_of_every_source(swarm, corpus, tmp_path):
    members = corpus.mixture({"code": 3, "math": 1})["sources"]
    fields = corpus.mixture({"web": 1}, unit="tokens")
    fields["sources"]["stem"] = {"weight": 1, "sources": members}
    (file := tmp_path / "mixture.json").write_text(json.dumps(fields))
    rows = swarm(file, 200)
    without = [r for r in rows if not all(shares_in(r).values())]
    no_group = next(r for r in without if shares_in(r)["web"] == 1)
    held_out = []
    for row in rows[0], without[0], no_group:
        run = tmp_path / "swarm" / f"{row['run']}.json"
        loader = grainmix.Loader(run, seed=int(row["seed"]), **SHAPE)
        with iter(loader) as batches, iter(loader.validation()) as validation:
            trained, validated = take(batches, 20), list(validation)
        ids = [{*np.ravel([b["inputs"] for b in x]).tolist()} - {0} for x in (trained, validated)]
        assert ids[0].isdisjoint(ids[1])
        assert corpus.tokens_by_source(trained).keys() <= {
            k for k, v in shares_in(row).items() if v
        }
        assert corpus.tokens_by_source(validated).keys() == WEIGHTS.keys()
        held_out.append({token // 10 for token in ids[1]})
    assert held_out[0] == held_out[1] == held_out[2]


def test_a_group_varies_as_a_whole_and_paths_follow_the_files(swarm, corpus, write, tmp_path):
    members = {"code": {"path": "code", "weight": 3}, "math": {"path": "math", "weight": 1}}
    sources = {"web": {"path": "web", "weight": 1}, "stem": {"weight": 1, "sources": members}}
    (tmp_path / "scratch/deep").mkdir(parents=True)
    (tmp_path / "a").symlink_to(tmp_path / "scratch/deep")
    rows = swarm(write({"unit": "tokens", "sources": sources}), 7, "--group", "*", out="a/b")
    for row in rows:
        shares = grainmix.load_mixture(tmp_path / f"a/b/{row['run']}.json").shares()
        stem = shares_in(row)["stem"]
        assert (shares["code"], shares["math"]) == pytest.approx((0.75 * stem, 0.25 * stem))
    assert len({row["share/stem"] for row in rows}) >= 4
    with iter(grainmix.Loader(tmp_path / "a/b/run-000.json", **SHAPE)) as batches:
        assert corpus.tokens_by_source(take(batches, 20)).keys() == WEIGHTS.keys()


def test_a_token_schedule_is_scaled_and_its_weights_keep_their_meaning(swarm, corpus, tmp_path):
    schedule = [{"tokens": "30K", "ramp": "5K", "weights": {"math": 9}}]
    swarm(corpus.write(WEIGHTS | {"math": 0}, unit="tokens", schedule=schedule), 3)
    even = grainmix.load_mixture(tmp_path / "swarm/run-002.json")
    assert even.shares(tokens=3000) == {"web": 0.5, "code": 0.5}
    assert even.shares(tokens=3500) == {"web": 0.25, "code": 0.25, "math": 0.5}
    assert even.leaves["math"].sample


def test_no_run_passes_a_cap(swarm, corpus):
    rows = swarm(corpus.write(WEIGHTS | {"math": {"weight": 1, "max_epochs": 2}}), 30)
    assert max(shares_in(row)["math"] for row in rows) == pytest.approx(2 * 2000 / 40_000)
    assert shares_in(rows[2]) == pytest.approx({"web": 0.45, "code": 0.45, "math": 0.1})


def test_a_new_source_adds_runs_to_the_earlier_ones(swarm, corpus, tmp_path):
    swarm(corpus.write({"web": 2, "code": 1}), 8)
    before = (tmp_path / "swarm/run-005.json").read_bytes()
    rows = swarm(corpus.write(WEIGHTS), 16)
    assert (tmp_path / "swarm/run-005.json").read_bytes() == before
    assert Counter(bool(shares_in(row)["math"]) for row in rows[:11]) == {False: 8, True: 3}
    assert [row["kind"] for row in rows[8:11]] == ["present", "proportional", "even"]


def test_runs_that_would_not_compare_are_not_added(swarm, corpus, tmp_path):
    swarm(corpus.write(WEIGHTS), 4)
    before = contents(tmp_path / "swarm")
    with pytest.raises(GrainmixError, match="another setting of --tokens"):
        swarm(corpus.write(WEIGHTS), 8, tokens="8K")
    with pytest.raises(GrainmixError, match="another setting of source web"):
        swarm(corpus.write(WEIGHTS | {"web": {"weight": 6, "slice": ":50%"}}), 8)
    assert contents(tmp_path / "swarm") == before


@pytest.mark.parametrize(
    ("options", "tokens", "message"),
    [
        ({}, 100, '"math" has 200 records.*raise --tokens to 201'),
        ({}, "1M", "above --target-tokens"),
        ({"max_epochs": 0.5}, "4K", "holds only 31K of the 40K"),
        ({"schedule": [{"step": 9, "seq_len": 64}]}, "4K", "entry 1 begins at a step"),
        ({"schedule": [{"tokens": 900, "weights": {"web": 2}}]}, "4K", "weights count records"),
    ],
)
def test_what_no_small_run_can_stand_for_is_refused(swarm, corpus, options, tokens, message):
    with pytest.raises(GrainmixError, match=message):
        swarm(corpus.write(WEIGHTS, **options), tokens=tokens)
    assert not list(corpus.folder.glob("swarm/*"))
