"""A record that any source holds out is trained on by none, and a holdout stays where it is."""

import itertools
import os
import shutil

import numpy as np
import pytest

import grainmix
from grainmix import GrainmixError
from tests.change.shards import Shards, delivered, ids_of
from tests.support import assert_resumes, resumed, take


@pytest.fixture
def data(tmp_path):
    data = Shards(tmp_path)
    data.add("a", 60), data.add("a", 60), data.add("b", 60)
    return data


@pytest.mark.parametrize(
    "other",
    [
        {"path": "a"},
        {"path": "a/part-001.jsonl", "holdout": 15},
        {"path": "a", "slice": "30:100"},
        {"path": "a", "filter": [["score", ">", 1]]},
        {"path": ["b", "link/part-000.jsonl"]},
        {"path": "copy.jsonl"},
    ],
)
def test_no_source_trains_on_what_another_holds_out(data, other):
    os.symlink("a", data.folder / "link")
    shutil.copy(data.folder / "a/part-001.jsonl", data.folder / "copy.jsonl")
    data.write({"other": other}, max_epochs=1)
    own = set(delivered(data.loader()))
    data.write({"a": {"holdout": 20}}, max_epochs=1)
    own_held = set(delivered(data.loader().validation()))
    data.write({"a": {"holdout": 20}, "other": other}, max_epochs=1)
    held = set(delivered(data.loader().validation()))
    assert own & own_held
    assert own_held <= held
    assert delivered(data.loader()) == sorted([*own - held, *set(ids_of(data.of("a"))) - held])
    assert held.isdisjoint(t for r in grainmix.blend(data.file) for t in r.value["text"])
    assert_resumes(data.loader(), 2)


def test_one_dataset_in_memory_is_held_out_from_both_of_its_sources():
    rows = list(range(50))
    sources = {"a": {"data": rows, "holdout": 10}, "b": {"data": rows, "slice": "5:"}}
    records = grainmix.mix({"sources": sources, "max_epochs": 1})
    assert {r.value for r in records}.isdisjoint(r.value for r in records.validation())


def test_a_holdout_outlasts_its_source(data):
    data.write({"a": {"holdout": 20}})
    with iter(loader := data.loader()) as batches:
        held, first = delivered(loader.validation()), delivered([next(batches)])
        data.write({"half": {"path": "a/part-001.jsonl"}}, max_epochs=1)
        state = batches.get_state()
    assert delivered(resumed(data.loader(), state)) == sorted(
        set(ids_of(data.of("a")[60:])) - {*held, *first}
    )


@pytest.mark.parametrize("weight", [1, 0])
def test_a_new_holdout_avoids_what_another_source_has_read(data, weight):
    data.write({"a": {}})
    with iter(loader := data.loader()) as batches:
        trained = delivered(itertools.islice(batches, 5))
        new = {"path": "a/part-001.jsonl", "weight": 1}
        data.write({"a": {"weight": weight}, "new": new | {"holdout": 5}}), batches.update()
        held = delivered(loader.validation())
        assert len(held) >= 5
        assert set(held).isdisjoint([*trained, *delivered(itertools.islice(batches, 60))])


def test_a_file_that_two_sources_divide_differently_cannot_be_held_out(tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(600, dtype=np.uint16) % 20 % 13)
    sources = {str(k): {"path": tmp_path / "ids.npy", "separator": k} for k in (1, 12)}
    sources["1"]["holdout"] = 3
    with pytest.raises(GrainmixError, match="into different records"):
        next(iter(grainmix.mix(sources)))


@pytest.mark.parametrize("new_files", ["adopt", "ignore"])
def test_a_holdout_stays_when_its_source_gains_a_file_before_it_starts(data, new_files, tmp_path):
    late = {"weight": 0, "holdout": 20, "new_files": new_files}
    schedule = [{"step": 6, "weights": {"a": 1}}]
    data.write({"a": late, "b": {"weight": 1}}, schedule=schedule, max_epochs=1)
    with iter(first := data.loader()) as batches:
        got, held, state = take(batches, 2), delivered(first.validation()), batches.get_state()
    data.add("a", 30, name="earlier")
    with resumed(again := data.loader(), state) as batches:
        got += take(batches, 20)
        (tmp_path / "22").mkdir()
        batches.snapshot().write(tmp_path / "22")
        assert delivered(again.validation()) == held
        assert sorted(delivered([*got, *batches]) + held) == ids_of(data.docs)
    assert grainmix.trace(tmp_path / "22", 20, verify=True)["verified"]


def test_validation_goes_on_without_a_source_whose_files_are_all_excluded(data):
    data.write({"a": {}, "b": {}}, holdout=10)
    with iter(loader := data.loader()) as batches:
        held, _ = set(delivered(loader.validation())), next(batches)
        data.write({"a": {"exclude": {"files": ["*"]}}, "b": {}}, holdout=10)
        batches.update()
        assert delivered(loader.validation()) == sorted(held.intersection(ids_of(data.of("b"))))
