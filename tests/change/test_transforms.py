"""Transforms that a mixture file names, and their `rng`."""

import functools
import json
import sys

import pyarrow.parquet as pq
import pytest

import grainmix
from grainmix import GrainmixError
from tests.support import assert_resumes, on_hosts, plain, resumed, take, tokens_of

SHAPE = {"global_batch_size": 2, "seq_len": 8}
MODULE = """
def shift(record, by=1000):
    return {"text": [id + by for id in record["text"]]}

ALL = {"shift": shift}
"""


def shift(record, by=1000):
    return {"text": [id + by for id in record["text"]]}


def noisy(record, rng):
    """Keeps the first id, and then adds up to 20 random ones. It changes its argument, too."""
    record["text"] = [record["text"][0], *rng.integers(1000, 10**9, rng.integers(1, 20)).tolist()]
    return record


@pytest.fixture
def mixture(tmp_path):
    """Five records, so that one load holds many passes."""
    rows = "".join(json.dumps({"text": [k, k + 100]}) + "\n" for k in range(5))
    (tmp_path / "a.jsonl").write_text(rows)

    def write(transform, name="a", **keys):
        entry = {"path": "a.jsonl", "transform": transform, **keys}
        (tmp_path / "mixture.json").write_text(json.dumps({name: entry}))
        return tmp_path / "mixture.json"

    return write


def draws(file, count, **arguments):
    """The ids of each record in each pass."""
    stream = grainmix.mix(file, transforms={"noisy": noisy}, **arguments)
    return {(k // 5, r.index): r.value["text"] for k, r in enumerate(take(iter(stream), count))}


def test_a_named_transform_is_the_function_of_that_name(mixture, tmp_path):
    direct = {"a": {"path": tmp_path / "a.jsonl", "transform": shift}}
    batches = iter(grainmix.Loader(direct, **SHAPE))
    assert tokens_of(take(batches, 2)).min() >= 1000
    named = grainmix.Loader(mixture("shift"), transforms={"shift": shift}, **SHAPE)
    assert plain(take(resumed(named, batches.get_state()), 5)) == plain(take(batches, 5))


def test_watch_can_add_a_source_with_a_named_transform(mixture):
    file = mixture(None)
    batches = iter(grainmix.Loader(file, transforms={"shift": shift}, watch=1, **SHAPE))
    assert tokens_of(take(batches, 2)).max() < 1000
    mixture("shift", "b")
    assert tokens_of(take(batches, 2)).min() >= 1000


@pytest.mark.parametrize(
    ("transforms", "words"),
    [
        (None, 'source "a": no function .* "shift". Pass transforms=.* --transforms module:name'),
        ({"shifts": shift}, 'Did you mean "shifts"'),
        ([shift], "Give functions by name"),
        ({"shift": "module:shift"}, "Give functions by name"),
    ],
)
def test_a_missing_transform_gets_a_remedy(mixture, transforms, words):
    with pytest.raises(GrainmixError, match=words):
        next(iter(grainmix.Loader(mixture("shift"), transforms=transforms, **SHAPE)))


def test_other_arguments_under_the_same_name_are_another_transform(mixture):
    def loader(by):
        transforms = {"t": functools.partial(shift, by=by)}
        return grainmix.Loader(mixture("t"), transforms=transforms, **SHAPE)

    next(batches := iter(loader(1)))
    assert "transform changed" in str(resumed(loader(2), batches.get_state()).report)


def test_rng_depends_on_the_seed_the_pass_and_the_record_and_nothing_else(mixture):
    found = draws(mixture("noisy"), 200)
    assert len({ids[1] for ids in found.values()}) == 200
    assert draws(mixture("noisy", "renamed", shuffle=False), 200, threads=0) == found
    assert draws(mixture("noisy"), 200, workers=1) == found
    other = draws(mixture("noisy"), 200, seed=1)
    assert not any(other[key] == found[key] for key in found)
    blended = grainmix.blend(mixture("noisy"), 200, transforms={"noisy": noisy}).read(range(200))
    assert {(k // 5, r.index): r.value["text"] for k, r in enumerate(blended)} == found


def test_pack_draws_anew_for_each_pass(mixture, tmp_path):
    options = {"seq_len": 32, "size": 13, "transforms": {"noisy": noisy}}
    packed = grainmix.pack(mixture("noisy"), tmp_path / "out", **options)["train"]
    ids = [id for row in pq.read_table(packed.path).column(0).to_pylist() for id in row]
    assert sorted(ids) == sorted(id for ids in draws(mixture("noisy"), 13).values() for id in ids)


@pytest.mark.parametrize("packing", ["best_fit", "concat"])
def test_random_augmentation_resumes_exactly_on_any_number_of_hosts(mixture, packing):
    options = {"transforms": {"noisy": noisy}, "packing": packing, "lanes": 2, **SHAPE}
    file = mixture("noisy")
    assert_resumes(grainmix.Loader(file, **options), 8)

    def host(index, agree):
        loader = grainmix.Loader(file, host_index=index, host_count=2, agree=agree, **options)
        return [batch["inputs"].tolist() for batch in take(iter(loader), 8)]

    whole = [b["inputs"].tolist() for b in take(iter(grainmix.Loader(file, **options)), 8)]
    assert [a + b for a, b in zip(*on_hosts(2, host), strict=True)] == whole


@pytest.fixture
def module(tmp_path, monkeypatch):
    (tmp_path / "my_transforms.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_transforms", None)


@pytest.mark.parametrize("given", ["my_transforms:shift", "./my_transforms.py:ALL"])
def test_the_commands_take_transforms(mixture, module, cli, save, given):
    file, option = mixture("shift"), ("--transforms", given)
    batches = iter(grainmix.Loader(file, transforms={"shift": shift}, **SHAPE))
    first = tokens_of(take(batches, 1)).tolist()
    run = save(batches)
    pieces = cli.json("trace", run, "--step", 0, "--ids", *option)["pieces"]
    assert [id for piece in pieces for id in piece["ids"]] == first
    assert not cli.json("diff", run, file, *option)["changed"]
    assert cli.json("check", file, *option)["ok"]
    assert cli.json("plan", file, "--from", run, "--tokens", 100, *option)["tokens"] == 100
    assert cli.json("weights", file, "--temperature", 2, *option)["a"]["transform"] == "shift"
    assert cli.json("pack", file, "--seq-len", 8, *option)["train"]["tokens"] == 10
    assert cli.json("inspect", run)["step"] == 1
    assert '"transform": "shift"' in cli("inspect", run, "--as-schedule").stdout
    assert "--transforms module:name" in cli("diff", run, file, code=1).stderr


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("no_such_module:shift", "no_such_module cannot be imported"),
        ("my_transforms:shifts", 'Did you mean "shift"'),
        ("my_transforms:__name__", "Name a function"),
    ],
)
def test_a_wrong_transforms_option_gets_a_remedy(mixture, module, cli, given, words):
    with pytest.raises(GrainmixError, match=words):
        cli("check", mixture("shift"), "--transforms", given)
