"""No source trains on the records that a job config evaluates on."""

import json
from pathlib import Path

import pytest

import grainmix
from tests.support import resumed, take, tokens_of

JOB = {"tokenize_train_data": False, "tokenize_eval_data": False, "max_target_length": 1}
JOB |= {"per_device_batch_size": 5, "grain_worker_count": 0, "grain_worker_count_eval": 0}
FILES = {"a": range(1, 21), "b": range(21, 41), "held": range(41, 61)}


@pytest.fixture(autouse=True)
def _data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("d").mkdir()
    for name, ids in FILES.items():
        records = ({"n": n, "part": "ab"[n % 2], "text": [n]} for n in ids)
        Path(f"d/{name}.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in records))


def loaders(training, evaluation, **keys):
    Path("train.json").write_text(json.dumps({"sources": training, "stop": "never_exhausted"}))
    if not isinstance(evaluation, str):
        Path("eval.json").write_text(json.dumps({"sources": {"eval": evaluation}}))
        evaluation = "eval.json"
    files = {"grain_train_mixture_config_path": "train.json", "grain_eval_files": evaluation}
    return grainmix.loaders_from_config(JOB | files | keys)


def ids(batches):
    return sorted(tokens_of(batches).tolist())


@pytest.mark.parametrize("evaluation", ["d/held.jsonl", "link.jsonl", "d/../d/h*"])
def test_an_evaluation_file_is_left_out_by_whatever_name(evaluation):
    Path("link.jsonl").symlink_to("d/held.jsonl")
    training = {"all": {"path": "d/*.jsonl", "exclude": {"files": ["b.jsonl"]}}}
    train, held = loaders(training, evaluation)
    assert (ids(train), ids(held)) == ([*FILES["a"]], [*FILES["held"]])


def test_a_source_that_a_watched_edit_adds_leaves_the_evaluation_file_out():
    batches = iter(loaders({"a": "d/a.jsonl"}, "d/held.jsonl", watch=1)[0])
    first = take(batches, 1)
    Path("train.json").write_text(
        json.dumps({"sources": {"a": "d/a.jsonl", "more": "d/[bh]*"}, "stop": "never_exhausted"})
    )
    assert ids([*first, *batches]) == [*FILES["a"], *FILES["b"]]


def test_a_run_that_has_read_the_evaluation_file_stops_reading_it_and_loses_nothing_else():
    batches = iter(loaders({"all": "d/*.jsonl"}, "")[0])
    before = ids(take(batches, 3))
    after = ids(resumed(loaders({"all": "d/*.jsonl"}, "d/held.jsonl")[0], batches.get_state()))
    assert after == sorted({*FILES["a"], *FILES["b"]} - {*before})


@pytest.mark.parametrize(
    ("training", "evaluation"),
    [
        ({"slice": ":90%"}, {"slice": "90%:"}),
        ({"slice": ":-7"}, {"slice": "-7:"}),
        ({"filter": [["part", "!=", "b"]]}, {"filter": [["part", "in", ["b"]]]}),
        ({"filter": [["n", ">", 9]]}, {"filter": [["n", "<=", 9]]}),
    ],
)
def test_slices_and_filters_may_divide_the_same_files(training, evaluation):
    train, held = loaders({"all": {"path": "d/*.jsonl", **training}}, {"path": "d/*", **evaluation})
    assert ids([*train, *held]) == [*range(1, 61)]


@pytest.mark.parametrize(
    ("training", "evaluation"),
    [
        ({}, {}),
        ({}, {"slice": "90%:"}),
        ({"slice": ":50"}, {"slice": "50%:"}),
        ({"slice": ":90%"}, {"path": "d/a.jsonl", "slice": "90%:"}),
        ({"filter": [["n", ">=", 9]]}, {"filter": [["n", "<=", 9]]}),
        ({"filter": [["n", ">", 9]]}, {"filter": [["part", "==", "a"]]}),
    ],
)
def test_records_that_no_file_can_be_left_out_for_are_refused(training, evaluation):
    with pytest.raises(grainmix.GrainmixError, match=r'"all" would train on .*a\.jsonl.*holdout'):
        loaders({"all": {"path": "d/*.jsonl", **training}}, {"path": "d/*", **evaluation})


def test_a_folder_may_hold_the_training_file_and_the_evaluation_file():
    Path("d/b.jsonl").unlink()
    Path("d/a.jsonl").rename("d/train.jsonl")
    Path("d/held.jsonl").rename("d/valid.jsonl")
    train, held = loaders({"all": "d"}, "d/valid.jsonl")
    assert (ids(train), ids(held)) == ([*FILES["a"]], [*FILES["held"]])


@pytest.mark.parametrize("make", [dict, grainmix.load_mixture])
def test_an_update_leaves_the_evaluation_file_out_in_whatever_form_it_comes(make, monkeypatch):
    batches = iter(loaders({"a": "d/a.jsonl"}, str(Path("d/held.jsonl").resolve()))[0])
    first = take(batches, 1)
    monkeypatch.chdir("d")  # the paths still start from the loader's own file
    sources = {"a": "d/a.jsonl", "more": "d/[bh]*"}
    batches.update(make({"sources": sources, "stop": "never_exhausted"}))
    assert ids([*first, *batches]) == [*FILES["a"], *FILES["b"]]


def test_a_callers_own_complete_does_not_replace_the_configs():
    loaders({"a": "d/a.jsonl"}, "d/held.jsonl")
    files = {"grain_train_mixture_config_path": "train.json", "grain_eval_files": "d/held.jsonl"}
    batches = iter(grainmix.loaders_from_config(JOB | files, complete=lambda mixture: mixture)[0])
    batches.update({"sources": {"all": "d/*.jsonl"}})
    assert ids(batches) == [*FILES["a"], *FILES["b"]]


def test_the_mixture_in_force_can_be_completed_again():
    ramp = {"per_device_batch_size_start": 1, "global_rampup_samples": 4}
    sources = {"a": {"path": "d/a.jsonl", "weight": 9}, "b": {"path": "d/[bh]*", "weight": 1}}
    train, _ = loaders(sources, "d/held.jsonl", enable_rampup_batch_size=True, **ramp)
    batches, found = iter(train), []
    for _ in range(2):  # the second time, the mixture comes from the text that hosts share
        before, found = batches.mixture, found + take(batches, 1)
        batches.update(before.with_weights({}))
        assert batches.mixture.to_dict() == before.to_dict()
        batches.update()
    assert ids([*found, *batches]) == [*FILES["a"], *FILES["b"]]


def test_a_stop_rule_that_is_spelled_out_survives_the_configs_columns():
    Path("train.json").write_text('{"sources": {"a": "d/a.jsonl"}, "stop": "never_exhausted"}')
    keys = {"grain_train_mixture_config_path": "train.json", "train_data_columns": ["n"]}
    assert grainmix.loaders_from_config(JOB | keys)[0].mixture.stop == "never_exhausted"
