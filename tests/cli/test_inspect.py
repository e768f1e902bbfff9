import json
import shutil

import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint import v1

import grainmix
from tests.support import lengths, plain, take

SHAPE = {"global_batch_size": 4, "seq_len": 32, "lanes": 2}


@pytest.fixture
def three(corpus):
    for seed, name in enumerate("abc"):
        corpus.add(name, lengths(200, seed=seed))
    return corpus


@pytest.fixture
def batches(three):
    batches = iter(grainmix.Loader(three.write({"a": 1, "b": 1}), **SHAPE))
    take(batches, 3)
    return batches


def test_inspect_shows_progress_parked_sources_and_changes_without_data(cli, three, batches, save):
    later = [{"step": 99, "weights": {"c": 1}}]
    batches.update(three.mixture({"a": 1, "c": 0}, schedule=later))
    take(batches, 2)
    run = save(batches)
    for name in "abc":
        shutil.rmtree(three.folder / name)
    found = cli.json("inspect", run)
    assert (found["step"], found["settings"]["lanes"]) == (5, 2)
    for name, stats in batches.stats().items():
        assert stats.items() <= found["sources"][name].items()
    assert [found["sources"][name]["status"] for name in "abc"] == ["active", "parked", "waiting"]
    assert [(entry["step"], entry["cause"]) for entry in found["log"]] == [
        (0, "start"),
        (3, "update"),
    ]
    shown = cli("inspect", run).stdout
    for words in ("step 5", "2 lanes", "4 × 32", "parked", "b removed"):
        assert words in shown
    assert "1 parked, 1 waiting" in cli("inspect", run, "--top", 1).stdout


def test_any_folder_of_either_orbax_api_is_accepted(cli, batches, tmp_path):
    options = ocp.CheckpointManagerOptions(step_prefix="step", step_format_fixed_length=6)
    with ocp.CheckpointManager(tmp_path / "v0", options=options) as manager:
        for number in (9, 10):
            manager.save(number, args=ocp.args.Composite(loader=grainmix.MixtureSave(batches)))
            next(batches)
    v1.save_checkpointables(tmp_path / "job/checkpoints/7", {"iter": batches})
    shutil.copytree(tmp_path / "job/checkpoints/7", tmp_path / "v0/11.orbax-checkpoint-tmp-1")
    (tmp_path / "v0/run.json").write_text('{"learning_rate": 0.1}')
    for folder, step in {
        "v0": 4,
        "v0/step_000009": 3,
        "v0/step_000009/loader": 3,
        "v0/step_000009/loader/run.json": 3,
        "job": 5,
        "job/checkpoints/7": 5,
    }.items():
        assert cli.json("inspect", tmp_path / folder)["step"] == step, folder


def test_one_of_several_iterators_is_chosen_by_name(cli, batches, save):
    run = save(batches, "3")
    next(batches)
    (run / "3/eval").mkdir()
    (run / "3/_CHECKPOINT_METADATA").touch()
    batches.snapshot().write(run / "3/eval")
    for folder in (run, run / "3"):
        with pytest.raises(grainmix.GrainmixError, match="--item"):
            cli("inspect", folder)
        assert [cli.json("inspect", folder, "--item", n)["step"] for n in ("data", "eval")] == [
            3,
            4,
        ]
    with pytest.raises(grainmix.GrainmixError, match='Did you mean "eval"'):
        cli("inspect", run, "--item", "evl")


def test_a_missing_or_damaged_checkpoint_is_named(cli, three, batches, save, caplog):
    for folder, cause in [("nothing", "is not a folder"), ("a", "no finished grainmix checkpoint")]:
        with pytest.raises(grainmix.GrainmixError, match=cause):
            cli("inspect", three.folder / folder)
    save(batches)
    next(batches)
    run = save(batches)
    (run / "4/data/run.json").write_text('{"grainmix": 1, "st')
    assert cli.json("inspect", run)["step"] == 3
    assert "4/data/run.json is cut short" in caplog.text
    with pytest.raises(grainmix.GrainmixError, match="cut short"):
        cli("inspect", run / "4")


def test_the_printed_schedule_gives_the_runs_batches_again(cli, three, save, write, monkeypatch):
    def source(name, weight):
        return {"path": f"{name}/*", "weight": weight}

    ramps = [
        {"step": 0, "ramp": 3, "weights": {"a": 4}},
        {"step": 3, "weights": {"a": 2}},
        {"step": 5, "ramp": 7, "weights": {"b": 3}},
    ]
    file = write({"sources": {"a": source("a", 7), "b": source("b", 1)}, "schedule": ramps})
    group = {"weight": 2, "sources": {"new": source("a", 1), "c": source("c", 6)}}
    ending = [{"step": 22, "ramp": 9, "weights": {"new": 0}}]
    batches = iter(grainmix.Loader(file, **SHAPE))
    delivered = take(batches, 9)
    for mixture, steps in [
        ({"group": group, "b": source("b", 1)}, 4),
        ({"new": "a/*", "c": "c/*"}, 3),
        ({"sources": {"new": source("a", 1), "b": source("b", "40%")}, "schedule": ending}, 4),
    ]:
        batches.update(mixture)
        delivered += take(batches, steps)
    printed = cli("inspect", save(batches), "--as-schedule")
    delivered += take(batches, 15)
    assert not printed.stderr
    fields = json.loads(printed.stdout)
    assert [entry["step"] for entry in fields["schedule"] if "ramp" in entry] == [0, 22]
    monkeypatch.chdir("/")
    again = iter(grainmix.Loader(write(fields, "far/away/replay.json"), **SHAPE))
    assert plain(take(again, 35)) == plain(delivered)


def test_what_a_schedule_cannot_replay_is_a_warning(cli, three, batches, save):
    batches.update(three.mixture({"a": 1, "b": {"weight": 2, "max_epochs": 3}}, unit="tokens"))
    batches.skip(1)
    printed = cli("inspect", save(batches), "--as-schedule")
    assert "also changed unit, max_epochs of b" in printed.stderr
    schedule = grainmix.load_mixture(json.loads(printed.stdout)).schedule
    assert [(e.start, e.skip) for e in schedule if e.skip] == [(batches.step - 1, 1)]


@pytest.mark.parametrize(
    "edit",
    [
        {"reshuffle": 1},
        {"holdout": 30},
        {"slice": ":50"},
        {"sample": 50},
        {"exclude": {"records": [f"part-0000.array_record:{k}" for k in range(50)]}},
    ],
    ids=lambda edit: next(iter(edit)),
)
def test_a_later_edit_of_a_source_is_left_out_of_the_schedule(cli, three, save, edit):
    with iter(grainmix.Loader(three.write({"a": 1, "b": 1}), **SHAPE)) as batches:
        delivered = take(batches, 4)
        batches.update(three.mixture({"a": 1, "b": {"weight": 1, **edit}}))
        take(batches, 1)
        printed = cli("inspect", save(batches), "--as-schedule")
    assert printed.stderr
    assert plain(take(grainmix.Loader(json.loads(printed.stdout), **SHAPE), 4)) == plain(delivered)


def test_a_schedule_has_the_unit_that_the_run_began_with(cli, three, save):
    batches = iter(grainmix.Loader(three.write({"a": 1, "b": 1}), **SHAPE))
    take(batches, 2)
    batches.update(three.mixture({"a": 1, "b": 2}, unit="tokens"))
    take(batches, 1)
    result = cli("inspect", save(batches), "--as-schedule")
    assert json.loads(result.stdout)["unit"] == "records"
    assert "also changed unit" in result.stderr
