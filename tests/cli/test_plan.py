import json

import numpy as np
import pytest
from pytest import approx  # noqa: PT013

import grainmix
from grainmix.tools.forecast import rates
from tests.support import ROOT, lengths, shared, take, write_array_record


def declared(sizes, **options):
    sources = {name: {"tokens": n, "weight": 1, **more} for name, (n, more) in sizes.items()}
    return {"unit": "tokens", "sources": sources, **options}


def assert_agrees(plan, batches):
    for name, stats in batches.stats().items():
        assert plan["sources"][name]["tokens"] == approx(stats["tokens"], rel=0.01), name
        assert plan["sources"][name]["epochs"] == approx(stats["passes"], rel=0.01), name
    assert plan["steps"] == approx(batches.step, rel=0.01)


@pytest.fixture
def three(corpus):
    corpus.add("a", lengths(900, 60, 1)).add("b", lengths(500, 150, 2))
    return corpus.add("c", lengths(600, 100, 3))


@pytest.mark.parametrize("unit", ["tokens", "records"])
def test_the_piles_sizes_and_weights_give_its_published_epochs(cli, write, unit):
    pile = json.loads(shared("reference/published_mixtures.json").read_text())["pile"]
    parts = {part["name"]: part for part in pile["components"]}
    sources = {
        name: {"tokens": round(part["raw_gib"] * 2**30), "weight": f"{part['weight_pct']}%"}
        for name, part in parts.items()
    }
    budget = round(pile["total_effective_gib"] * 2**30)
    plan = cli.json("plan", write({"unit": unit, "sources": sources}), "--tokens", budget)
    for name, part in parts.items():
        rounding = 0.005 / part["weight_pct"] + 0.005 / part["raw_gib"] + 0.001
        assert plan["sources"][name]["epochs"] == approx(part["epochs"], rel=rounding), name
        assert plan["sources"][name]["share"] == approx(part["weight_pct"] / 100, rel=0.001)
    assert any('"unit": "tokens"' in text for text in plan["warnings"]) == (unit == "records")


@pytest.mark.parametrize(
    ("unit", "options"),
    [
        ("tokens", {}),
        ("records", {}),
        ("records", {"packing": "concat", "seq_len": 200, "overflow": "truncate"}),
        ("records", {"packing": "none", "seq_len": 128, "overflow": "drop", "batch": 48}),
        ("tokens", {"max_segments_per_seq": 3, "seq_len": 256, "batch": 32}),
    ],
)
def test_a_plan_agrees_with_a_run_through_a_ramp_and_a_cap(cli, three, unit, options):
    options = {"seq_len": 512, **options}
    batch = options.pop("batch", 16)
    ramp = {"step": 100, "ramp": 120, "weights": {"a": 1, "b": 6}}
    weights = {"a": 5, "b": 2, "c": {"weight": 3, "max_epochs": 2.5}}
    file = three.write(weights, unit=unit, schedule=[ramp])
    flags = [part for k, v in options.items() for part in ("--" + k.replace("_", "-"), v)]
    plan = cli.json("plan", file, "--steps", 400, "--batch-size", batch, *flags)

    with iter(grainmix.Loader(file, global_batch_size=batch, prefetch=0, **options)) as batches:
        for off, is_out in [(-3, False), (3, True)]:
            take(batches, plan["sources"]["c"]["runs_out"]["step"] + off - batches.step)
            assert batches.stats()["c"]["exhausted"] == is_out
        take(batches, 400 - batches.step)
    assert_agrees(plan, batches)
    assert plan["sources"]["a"]["runs_out"] is None


@pytest.mark.parametrize(
    ("weights", "options"),
    [
        ({"a": 1, "b": 1, "c": 2}, {"max_epochs": 5}),
        ({"a": 1, "b": 1, "c": 2}, {"max_epochs": 9, "stop": "first_exhausted"}),
        ({"a": 1, "b": 8, "c": 9}, {"stop": "all_exhausted"}),
        ({"a": None, "b": None, "c": None}, {"max_epochs": 5, "unit": "tokens"}),
    ],
)
def test_a_plan_without_a_budget_ends_where_the_data_does(cli, three, weights, options):
    file = three.write(weights, **options)
    plan = cli.json("plan", file, "--batch-size", 4, "--seq-len", 512)
    batches = iter(grainmix.Loader(file, global_batch_size=4, seq_len=512))
    take(batches, 10_000)
    assert_agrees(plan, batches)
    assert plan["ends_by"] == options.get("stop", "never_exhausted")


def test_the_rest_of_a_run_is_planned_through_a_rename_a_removal_and_a_cap(cli, three, save):
    shape = {"global_batch_size": 16, "seq_len": 512}
    before = iter(grainmix.Loader(three.write({"a": 1, "b": 1, "c": 1}, unit="tokens"), **shape))
    take(before, 60)
    renamed = {"path": three.pattern("a"), "weight": 3, "max_epochs": 12}
    file = three.write({"new": renamed, "b": 1}, unit="tokens")
    plan = cli.json("plan", file, "--from", save(before), "--steps", 200)

    after = iter(grainmix.Loader(file, **shape))
    after.set_state(before.get_state())
    take(after, 140)
    assert_agrees(plan, after)
    assert plan["sources"].keys() == {"new", "b", "c"}
    assert plan["from"] == {"step": 60, "tokens": sum(s["tokens"] for s in before.stats().values())}
    with pytest.raises(grainmix.GrainmixError, match="past the end"):
        cli("plan", file, "--from", three.folder / "run", "--steps", 50)


def test_a_job_config_gives_the_mixture_shape_and_steps(cli, three):
    file, config = three.write({"a": 3, "b": 1}), three.folder / "job.yml"
    config.write_text(
        f"grain_train_mixture_config_path: {file}\ntokenize_train_data: false\n"
        "per_device_batch_size: 2\nmax_target_length: 256\nsteps: 900\nnum_epoch: 100\n"
    )
    plan = cli.json("plan", config, "--devices", 8, "--set", "steps=300")
    loader, _ = grainmix.loaders_from_config(config, "global_batch_size=16", workers=0)
    batches = iter(loader)
    take(batches, 300)
    assert_agrees(plan, batches)
    with pytest.raises(grainmix.GrainmixError, match="--devices"):
        cli("plan", config)


def test_a_job_configs_ramp_up_is_planned(cli, three):
    file, config = three.write({"a": 3, "b": 1}), three.folder / "job.yml"
    config.write_text(
        f"grain_train_mixture_config_path: {file}\ntokenize_train_data: false\nsteps: 20\n"
        "enable_rampup_batch_size: true\nper_device_batch_size: 8\nglobal_rampup_samples: 96\n"
        "max_target_length: 64\nnum_epoch: 100\n"
    )
    shapes = cli.json("plan", config, "--devices", 2)["shapes"]
    assert [(s["step"], s["global_batch_size"]) for s in shapes] == [(0, 8), (6, 12), (10, 16)]
    with pytest.raises(grainmix.GrainmixError, match=r"ramp-up .* Add --devices"):
        cli("plan", config, "--batch-size", 16)
    cli("check", config)


def test_answers_are_truncated_in_a_plan_as_in_a_run(cli, write, tmp_path):
    pairs = [{"q": "?", "a": "x" * n} for n in lengths(200, 80)]
    path = write_array_record(tmp_path / "chat.array_record", pairs)
    keys = {"prompt": "q", "completion": "a", "overflow": "truncate"}
    file = write({"chat": {"path": path, "max_epochs": 8, **keys}})
    plan = cli.json("plan", file, "--batch-size", 2, "--seq-len", 64, "--tokenizer", "bytes")
    batches = iter(grainmix.Loader(file, global_batch_size=2, seq_len=64, tokenizer="bytes"))
    take(batches, 10_000)
    assert_agrees(plan, batches)


def test_sampled_sizes_are_marked_and_declared_ones_need_no_files(cli, three):
    gone = {"path": "nowhere/*", "tokens": "2M", "weight": 1}
    file = three.write({"a": 1, "gone": gone}, unit="tokens")
    whole = cli.json("plan", file, "--tokens", "1M")["sources"]
    assert (whole["a"]["size"], whole["a"]["estimated"]) == (len(three.ids("a")), False)
    assert (whole["gone"]["epochs"], whole["gone"]["estimated"]) == (approx(0.25), False)
    sampled = cli.json("plan", file, "--tokens", "1M", "--sample", 200)["sources"]["a"]
    assert sampled["estimated"]
    assert 0 < abs(sampled["size"] / whole["a"]["size"] - 1) < 3 * sampled["error"] < 0.25
    table = cli("plan", file, "--tokens", "1M", "--sample", 200).stdout.splitlines()
    assert [line.split()[0] for line in table if " ~" in line] == ["a"]


def test_declared_tokens_take_their_record_count_from_files_that_are_there(cli, three):
    file = three.write({"a": {"weight": 1, "tokens": 900_000}, "b": {"weight": 1, "tokens": 1500}})
    plan = cli.json("plan", file, "--tokens", 1003 * 450)
    assert [plan["sources"][name]["epochs"] for name in "ab"] == approx([0.5, 0.9])
    assert not plan["warnings"]


def test_data_that_ends_early_or_repeats_often_is_a_warning_and_fails_when_strict(cli, write):
    file = write(declared({"a": (100, {"max_epochs": 2}), "b": (300, {"max_epochs": 1})}))
    plan = cli.json("plan", file, "--tokens", "1K")
    assert plan["tokens"] == 500
    assert plan["sources"]["a"]["repeats_from"] == {"step": None, "tokens": 200}
    assert plan["sources"]["a"]["runs_out"] == {"step": None, "tokens": 400}
    assert "ends early" in cli("plan", file, "--tokens", "1K", "--strict", code=3).stderr
    cli("plan", file, "--tokens", 400, "--strict")
    worn = write(declared({"a": (100, {}), "b": (900, {})}))
    assert "a (5.0)" in cli("plan", worn, "--tokens", "1K", "--strict", code=3).stderr


def test_what_a_plan_lacks_is_asked_for(cli, write):
    endless = declared({"a": (100, {})})
    scheduled = endless | {"schedule": [{"step": 5, "weights": {"a": 2}}]}
    for fields, flags, remedy in [
        (endless, [], "--tokens or --steps"),
        (endless, ["--steps", 5], "--batch-size and --seq-len"),
        (scheduled, ["--tokens", 5], "--batch-size and --seq-len"),
        (declared({"a": (0, {})}), ["--tokens", 5], 'declares 0 "tokens"'),
        ({"a": "x/*", "b": "y/*"}, ["--tokens", 5], r'(?s)"a".*no file.*"b".*no file'),
    ]:
        with pytest.raises(grainmix.GrainmixError, match=remedy):
            cli("plan", write(fields), *flags)
    for flags in (["--tokens", "many"], ["--tokens", 0], ["--tokens", 5, "--steps", 5]):
        cli("plan", write(endless), *flags, code=2)


def test_2419_sources_make_a_short_table_that_accounts_for_all(cli, write):
    rows = shared("reference/dolma_weights.tsv").read_text().splitlines()[1:]
    sources = {
        f"{name}-{k}": {"weight": weight, "tokens": round(float(weight) * 2e12 * (1 + k % 5)) + 1}
        for k, (weight, name) in enumerate(map(str.split, rows))
    }
    file = write({"unit": "tokens", "max_epochs": 4, "sources": sources})
    lines = cli("plan", file, "--tokens", "15T").stdout.splitlines()
    assert len(lines) < 50
    assert max(map(len, lines)) <= 100
    assert "(2,379 more)" in lines[-2]
    plan = cli.json("plan", file, "--tokens", "15T")["sources"]
    assert len(plan) == 2419
    assert sum(source["tokens"] for source in plan.values()) == approx(15e12)
    assert max(source["epochs"] for source in plan.values()) == approx(4)


def test_taking_a_ramp_in_fewer_stairs_changes_little(cli, monkeypatch):
    args = ("plan", ROOT / "configs/pretraining.json", "--tokens", "1.4T")
    args += ("--batch-size", 1024, "--seq-len", 4096)
    exact = cli.json(*args)["sources"]
    monkeypatch.setattr(rates, "_MANY_SOURCES", 0)
    coarse = cli.json(*args)["sources"]
    assert coarse != exact
    for name, source in exact.items():
        assert coarse[name]["tokens"] == approx(source["tokens"], rel=5e-4)


def test_strict_fails_if_a_source_cannot_supply_its_weight(cli, write):
    sources = {"web": {"tokens": "2T", "weight": 80}, "math": {"tokens": "4B", "weight": 20}}
    file = write({"unit": "tokens", "max_epochs": 1, "sources": sources})
    assert (
        "math (4.0% for 20.0%)" in cli("plan", file, "--tokens", "100B", "--strict", code=3).output
    )
    cli("plan", file, "--tokens", "20B", "--strict")


def test_stages_have_tables_and_the_legend_counts_tokens(cli, write, tmp_path):
    stage = {"step": 10, "name": "late", "global_batch_size": 900, "weights": {"a": 0, "b": 1}}
    sources = {"a": {"weight": 1}, "b": {"weight": 0}}
    file = write({"unit": "tokens", "tokens": "9M", "sources": sources, "schedule": [stage]})
    arguments = ("plan", file, "--steps", 20, "--batch-size", 100, "--seq-len", 1000)
    assert 'Stage "late" from step 10: 9M tokens.' in cli(*arguments).stdout
    stages = cli.json(*arguments, "--plot", tmp_path / "plan.svg")["stages"]
    assert stages[1]["sources"] == {"b": {"share": 1, "tokens": 9e6, "epochs": pytest.approx(1)}}
    assert "b 90%" in (tmp_path / "plan.svg").read_text()


def test_the_length_of_a_finite_run_is_known_within_a_percent(tmp_path):
    sizes = np.random.default_rng(0).lognormal(3, 1.4, 30_000).astype(int) + 2
    ids = np.full(sizes.sum(), 5, np.uint16)
    ids[sizes.cumsum() - 1] = 0
    ids.tofile(tmp_path / "ids.bin")
    source = {"path": tmp_path / "ids.bin", "dtype": "uint16", "separator": 0, "max_epochs": 1.5}
    loader = grainmix.Loader({"a": source}, global_batch_size=16, seq_len=256, lanes=2)
    planned = grainmix.plan(loader)
    assert planned["sources"]["a"]["error"] < 0.0025
    assert planned["steps"] == pytest.approx(sum(1 for _ in loader), rel=0.01)
    with pytest.raises(grainmix.GrainmixError, match='Did you mean "seq_len"'):
        grainmix.plan({"a": source}, seqlen=8)
