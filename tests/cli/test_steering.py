"""The commands, on runs with groups, schedules of shape and fixed shares."""

import json

import numpy as np
import pytest
from pytest import approx  # noqa: PT013

import grainmix
from grainmix.tools import chart, plot
from grainmix.tools.history import checkpoints
from tests.support import ROOT, lengths, plain, resumed, take, tokens_of

SHAPE = {"global_batch_size": 8, "seq_len": 256}
FLAGS = ("--batch-size", 8, "--seq-len", 256)
SCHEDULE = [
    {"tokens": "100K", "global_batch_size": 16},
    {"tokens": "300K", "ramp": "200K", "weights": {"c": 20}},
    {"step": 200, "seq_len": 128},
]


@pytest.fixture
def recipe(corpus, write):
    corpus.add("a", lengths(900, 60, 1)).add("b", lengths(500, 150, 2)).add("c", lengths(600, 100))

    def recipe(schedule=SCHEDULE, **keys):
        flat = corpus.mixture({"a": {"weight": 1, "max_epochs": 2}, "b": 1, "c": 40})["sources"]
        group = {"weight": 60, "sources": {"a": flat["a"], "b": flat["b"]}, **keys}
        sources = {"g": group, "c": flat["c"]}
        return write({"unit": "tokens", "sources": sources, "schedule": schedule})

    return recipe


@pytest.mark.parametrize("keep_share", [False, True])
def test_a_plan_agrees_with_a_run_through_shapes_and_warns_of_a_short_group(
    cli, recipe, keep_share
):
    file = recipe(keep_share=keep_share)
    plan = cli.json("plan", file, "--steps", 350, *FLAGS, "--overflow", "truncate")
    batches = iter(grainmix.Loader(file, **SHAPE, overflow="truncate"))
    shapes = batches.shapes()
    take(batches, 350)
    metrics = batches.metrics()
    for name, planned in (plan["sources"] | plan["groups"]).items():
        assert planned["tokens"] == approx(metrics[f"tokens/{name}"], rel=0.015), name
    assert [(s["step"], s["seq_len"]) for s in plan["shapes"]] == [
        (s.step, s.seq_len) for s in shapes
    ]
    short = [warning for warning in plan["warnings"] if "keep_share" in warning]
    assert len(short) == (not keep_share)
    assert all(f"gets {plan['groups']['g']['share']:.1%}" in warning for warning in short)


def test_the_rest_of_a_run_is_planned_with_its_token_count_and_shares(cli, recipe, save):
    batches = iter(grainmix.Loader(file := recipe(), **SHAPE))
    take(batches, 60)
    batches.set_shares({"a": 0, "b": 1, "c": 3})
    plan = cli.json("plan", file, "--from", save(batches), "--steps", 250)
    take(batches, 190)
    for name, stats in batches.stats().items():
        assert plan["sources"][name]["tokens"] == approx(stats["tokens"], rel=0.02), name


def test_weights_by_tokens_are_planned_without_a_shape(cli, write):
    sources = {name: {"tokens": "1T", "weight": 1} for name in "ab"}
    schedule = [{"tokens": "600B", "weights": {"b": 3}}]
    file = write({"unit": "tokens", "sources": sources, "schedule": schedule})
    plan = cli.json("plan", file, "--tokens", "1T")
    assert (plan["sources"]["b"]["tokens"], plan["steps"]) == (approx(600e9), None)


def test_the_example_recipe_is_planned_as_it_stands(cli, tmp_path):
    arguments = ("plan", ROOT / "configs/pretraining.json", "--tokens", "1.4T", "--strict")
    table = cli(*arguments, "--plot", tmp_path / "plan.svg").stdout
    assert "32,768" in table
    assert cli.json(*arguments)["groups"]["long"]["sources"] == ["repositories", "manuals"]
    for words in ("Shape of a batch", "reference (3)", "<!-- tokens -->"):
        assert words in (tmp_path / "plan.svg").read_text()


@pytest.fixture
def steered(recipe, save):
    """A run with changes of every kind: its file, batches, last iterator and checkpoints."""
    file = recipe([{"tokens": "9K", "seq_len": 128}, {"tokens": "30K", "weights": {"c": 5}}])
    batches, got = iter(grainmix.Loader(file, **SHAPE)), []
    for call in range(12):
        got += take(batches, 2)
        batches.set_shares({"a": 1 / (call + 3), "b": call % 3, "c": 0.7} if call % 5 < 4 else None)
        if call == 6:
            batches = resumed(
                grainmix.Loader(file, **SHAPE | {"global_batch_size": 4}), batches.get_state()
            )
    batches.extra["controller"] = [1]
    return file, got + take(batches, 12), batches, save(batches)


def test_trace_replays_shapes_and_shares(corpus, steered):
    _, got, _, folder = steered
    for step in (3, 14, 21, 35):
        pieces = grainmix.trace(folder, step, verify=step == 3)["pieces"]
        traced = [corpus.records[p["source"]][p["index"]][p["first"] : p["stop"]] for p in pieces]
        assert np.array_equal(np.concatenate(traced), tokens_of([got[step]]))


def test_a_steered_run_can_be_written_as_a_schedule(cli, steered):
    _, got, _, folder = steered
    result = cli("inspect", folder, "--as-schedule")
    assert not result.stderr
    assert plain(take(grainmix.Loader(json.loads(result.stdout), **SHAPE), len(got))) == plain(got)


def test_inspect_shows_groups_shapes_and_shares(cli, steered, tmp_path):
    _, _, batches, folder = steered
    run = cli.json("inspect", folder)
    assert run["groups"]["g"]["tokens"] == batches.metrics()["tokens/g"]
    assert (run["tokens_with_padding"], run["extra"]) == (batches.tokens, {"controller": [1]})
    shown = cli("inspect", folder, "--top", 5).stdout
    for words in "set_shares() overrides", f"count is {batches.tokens:,}", "7 calls", "resume":
        assert words in shown
    picture = chart.chart_of_run(checkpoints.latest(str(folder), None).read())
    assert (picture.axis, picture.edges[-1]) == ("tokens", batches.tokens)
    plot.draw(picture, str(tmp_path / "run.svg"))
    text = (tmp_path / "run.svg").read_text()
    assert "12 × set_shares" in text
    assert text.count("stroke-dasharray") < 6


@pytest.mark.slow
def test_trace_reaches_back_10_000_calls_of_set_shares_with_30_sources(corpus, save):
    names = [f"s{k}" for k in range(30)]
    for k, name in enumerate(names):
        corpus.add(name, lengths(60, 8, k))
    file, rng = corpus.write(dict.fromkeys(names, 1)), np.random.default_rng(0)
    batches, got = iter(grainmix.Loader(file, global_batch_size=2, seq_len=32, prefetch=0)), []
    for call in range(10_000):
        got += take(batches, call < 100 or call % 100 == 0)
        batches.set_shares(dict(zip(names, rng.random(30), strict=True)))
    assert len(batches.get_state()["run"]["log"]) == 10_001
    pieces = grainmix.trace(save(batches), 90)["pieces"]
    traced = [corpus.records[p["source"]][p["index"]][p["first"] : p["stop"]] for p in pieces]
    assert np.array_equal(np.concatenate(traced), tokens_of([got[90]]))
