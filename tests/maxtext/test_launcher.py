"""The parts of `grainmix maxtext` that need no MaxText. test_trainer.py runs the real one."""

import json
import sys
import types

import jax
import numpy as np
import pytest

import grainmix
from grainmix.maxtext import hooks, launcher, takeover
from grainmix.maxtext.config import load_config
from grainmix.maxtext.feeds import DataFailure, make_feeds
from tests.support import lengths, plain, run_cli, take, tokens_of

MESH = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("data",))


@pytest.fixture
def keys(corpus):
    file = corpus.add("a", lengths(30, mean=5)).add("held", lengths(30)).write({"a": {"weight": 1}})
    sizes = ("to_load", "to_train_on", "to_load_eval", "to_eval_on")
    return {
        **{
            "grain_train_mixture_config_path": str(file),
            "grain_eval_files": corpus.pattern("held"),
        },
        **{"tokenize_train_data": False, "tokenize_eval_data": False, "max_target_length": 32},
        **{"grain_worker_count": 0, "grain_worker_count_eval": 0, "per_device_batch_size": 2},
        **{f"global_batch_size_{name}": 2 for name in sizes},
    }


def test_the_rows_that_maxtext_discards_are_padding(keys, corpus):
    feed, _ = make_feeds(load_config(keys | {"global_batch_size_to_load": 3}), MESH)
    batches = list(feed)
    assert {batch["inputs"].shape for batch in batches} == {(3, 32)}
    kept = [{name: array[:2] for name, array in batch.items()} for batch in batches]
    assert sorted(tokens_of(kept)) == corpus.ids("a").tolist()


def test_a_reset_takes_evaluation_back_to_its_first_batch(keys):
    _, feed = make_feeds(load_config(keys | {"eval_interval": 1}), MESH)
    first = plain([next(feed), next(feed)])
    feed.reset()
    assert plain(next(feed)) == first[0]
    assert plain(take(feed, 2)) == first


def test_a_data_error_is_no_exception_that_maxtext_could_swallow(keys, corpus):
    feed, _ = make_feeds(load_config(keys), MESH)
    next((corpus.folder / "a").iterdir()).write_bytes(b"cut")
    with pytest.raises(DataFailure) as caught:
        next(feed)
    assert not isinstance(caught.value, Exception)
    assert isinstance(caught.value.__cause__, grainmix.GrainmixError)


def test_a_batch_that_maxtext_would_cut_is_refused(keys, corpus):
    with pytest.raises(grainmix.GrainmixError, match="global_batch_size_to_train_on is 1"):
        make_feeds(load_config(keys | {"global_batch_size_to_train_on": 1}), MESH)
    feed, _ = make_feeds(load_config(keys), MESH)
    next(feed)
    corpus.write({"a": 1}, schedule=[{"step": 2, "global_batch_size": 4}])
    for change in (feed.batches.update, lambda: make_feeds(load_config(keys), MESH)):
        with pytest.raises(grainmix.GrainmixError, match='the schedule sets "global_batch_size"'):
            change()


def test_a_takeover_reports_its_assumptions_and_a_restart_spares_our_state(keys, tmp_path, caplog):
    def restored(folder, *overrides):
        config = load_config(keys, "data_shuffle_seed=5", *overrides)
        batches = make_feeds(config, MESH)[0].batches
        takeover.restore(batches, config, str(tmp_path / folder))
        return batches

    with pytest.raises(grainmix.GrainmixError, match=r"3/iter is missing.*restart_data=true"):
        restored("3/iter")
    (tmp_path / "3/iter").mkdir(parents=True)
    (stock := tmp_path / "3/iter/process_0-of-1.json").write_text(json.dumps({"next_index": 12}))
    batches = restored("3/iter")
    assert batches.step == 4
    for said in ("seed is 5", "30 records, 12 read", "part-0000.array_record", "cannot resume"):
        assert said in caplog.text

    (tmp_path / "ours").mkdir()
    batches.snapshot().write(tmp_path / "ours")
    assert restored("ours", "restart_data=true").step == 4
    stock.write_text(json.dumps({"parent": {"next_index": 12}, "next_row": 1}))
    with pytest.raises(grainmix.GrainmixError, match=r"next_row is 1.*restart_data=true"):
        restored("3/iter")
    assert restored("3/iter", "restart_data=true").step == 0


def test_a_stock_run_that_trained_on_its_evaluation_file_is_taken_over_without_it(keys, corpus):
    both = {"path": [corpus.pattern("a"), corpus.pattern("held")]}
    corpus.write({"a": both})
    config = load_config(keys, "enable_data_shuffling=false")
    (folder := corpus.folder / "3/iter").mkdir(parents=True)
    (folder / "process_0-of-1.json").write_text(json.dumps({"next_index": 12}))
    batches = make_feeds(config, MESH)[0].batches
    takeover.restore(batches, config, str(folder))
    assert sorted(tokens_of(batches)) == np.concatenate(corpus.records["a"][12:]).tolist()


@pytest.fixture
def modules(monkeypatch):
    """Two modules of a MaxText, of which the second has imported a function from the first."""
    made = [types.ModuleType(name) for name in ("maxtext", "maxtext.home", "maxtext.user")]
    for module in made:
        monkeypatch.setitem(sys.modules, module.__name__, module)
    made[0].__version__, made[0].__path__ = "9.9", []
    made[1].create = made[2].create = lambda config, mesh: "stock"
    return made[1:]


def test_a_function_is_replaced_wherever_it_was_imported_and_put_back(modules):
    hook = hooks.Hook("home", "create", ("config", "mesh"))
    with hooks.replaced({hook: lambda original, *args: f"not {original(*args)}"}):
        assert [module.create(1, 2) for module in modules] == ["not stock"] * 2
    assert [module.create(1, 2) for module in modules] == ["stock"] * 2


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (hooks.Hook("gone", "create", ()), "maxtext.gone is missing"),
        (hooks.Hook("home", "make", ()), r"maxtext.home has no make\(\)"),
        (hooks.Hook("home", "create", ("mesh",)), r"takes \(config, mesh\) and not \(mesh\)"),
    ],
)
def test_a_hook_that_has_moved_names_the_version_and_a_remedy(modules, hook, message):
    with pytest.raises(grainmix.GrainmixError, match=rf"MaxText 9\.9: .*{message}.*maxtext==0"):
        hook.find()


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("grainmix.wach=1", 'Did you mean "watch"'),
        ("grainmix.watch=often", 'override "grainmix.watch=often"'),
        ("grainmix.watch=1", "MaxText is not installed"),
    ],
)
def test_our_keys_are_checked_before_maxtext_starts(monkeypatch, argument, message):
    monkeypatch.setitem(sys.modules, "maxtext", None)
    with pytest.raises(grainmix.GrainmixError, match=message):
        launcher.run(["job.yml", argument])


def test_the_help_lists_every_key_of_ours():
    text = run_cli("maxtext", "--help").stdout
    assert [key for key in launcher.OUR_KEYS if key not in text] == []
