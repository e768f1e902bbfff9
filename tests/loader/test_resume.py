"""Restoring with nothing changed gives the batches of the unbroken run."""

import json
import subprocess
import sys

import grain
import numpy as np
import pytest

import grainmix
from tests.support import assert_resumes, lengths, plain, resumed, take, tokens_of


@pytest.fixture
def two(corpus):
    return corpus.add("a", lengths(23, 14, seed=1), files=3).add("b", lengths(9, 30, seed=2))


@pytest.mark.parametrize("unit", ["records", "tokens"])
@pytest.mark.parametrize("overflow", ["split", "truncate", "drop"])
@pytest.mark.parametrize("packing", ["best_fit", "concat", "none"])
def test_every_step_resumes_exactly_across_passes(two, packing, overflow, unit):
    mixture = two.mixture({"a": 2, "b": 1}, unit=unit)
    options = {"packing": packing, "overflow": overflow, "lanes": 2}
    loader = grainmix.Loader(mixture, global_batch_size=4, seq_len=24, **options)
    assert_resumes(loader, 14)
    with iter(loader) as batches:
        take(batches, 14)
        assert max(source["passes"] for source in batches.stats().values()) > 1


@pytest.mark.parametrize("unit", ["records", "tokens"])
@pytest.mark.parametrize("stop", ["never_exhausted", "first_exhausted", "all_exhausted"])
def test_every_step_resumes_exactly_through_a_schedule_to_the_end(two, stop, unit):
    two.add("c", lengths(30, 9, seed=3))
    schedule = [{"step": 2, "weights": {"c": 3}, "ramp": 4}, {"step": 8, "weights": {"a": 0}}]
    options = {"schedule": schedule, "stop": stop, "unit": unit, "max_epochs": 2.5}
    mixture = two.mixture({"a": 2, "b": 1, "c": 0}, **options)
    assert_resumes(grainmix.Loader(mixture, global_batch_size=4, seq_len=24, lanes=2), 24)


def test_grains_own_checkpoint_check_passes(two):
    mixture = two.mixture({"a": 2, "b": 1}, max_epochs=1)
    for dataset in grainmix.Loader(mixture, global_batch_size=2, seq_len=32), grainmix.mix(mixture):
        grain.experimental.assert_equal_output_after_checkpoint(dataset)


def test_a_resume_with_nothing_changed_leaves_the_state_as_it_was(two):
    loader = grainmix.Loader(two.write({"a": 2, "b": 1}), global_batch_size=2, seq_len=16)
    batches = iter(loader)
    take(batches, 5)
    again = resumed(loader, batches.get_state())
    assert again.get_state() == batches.get_state()
    assert (again.step, again.stats()) == (5, batches.stats())
    assert str(again.report) == "nothing changed"


def test_a_running_iterator_can_go_back(two):
    batches = iter(grainmix.Loader(two.mixture({"a": 2, "b": 1}), global_batch_size=2, seq_len=16))
    take(batches, 3)
    state = batches.get_state()
    first = plain(take(batches, 6))
    batches.set_state(state)
    assert plain(take(batches, 6)) == first


@pytest.mark.parametrize("kind", [list, tuple, np.array])
def test_a_state_holds_no_data(kind):
    records = iter(grainmix.mix({"a": {"data": kind(["some secret"] * 3)}}))
    next(records)
    assert "secret" not in json.dumps(records.get_state())


def test_a_state_is_a_fresh_copy(two):
    batches = iter(grainmix.Loader(two.mixture({"a": 2, "b": 1}), global_batch_size=2, seq_len=16))
    next(batches)
    state = batches.get_state()
    text = json.dumps(state)
    assert json.loads(text) == state
    state["lanes"][0]["cursors"]["a"]["pieces"].append([0, 0, 1])
    state["run"]["sources"]["a"]["fingerprint"]["files"].clear()
    assert json.dumps(batches.get_state()) == text


@pytest.mark.parametrize("packing", ["best_fit", "concat", "none"])
def test_the_record_that_did_not_fit_is_never_lost(corpus, packing):
    mixture = corpus.add("a", [6] * 40).mixture({"a": 1}, max_epochs=1)
    loader = grainmix.Loader(mixture, global_batch_size=1, seq_len=10, packing=packing)
    batches, delivered = iter(loader), []
    while batch := take(batches, 1):
        delivered += batch
        batches = resumed(loader, batches.get_state())
    assert np.array_equal(np.sort(tokens_of(delivered)), corpus.ids("a"))


@pytest.mark.slow
def test_later_passes_have_the_same_order_in_a_new_process(corpus):
    file = corpus.add("a", [1] * 20).write({"a": 1})
    records = iter(grainmix.mix(file))
    early = [record.index for record in take(records, 65)]
    script = (
        "import grainmix, json, sys; records = iter(grainmix.mix(sys.argv[1]));"
        "records.set_state(json.load(sys.stdin)); print([next(records).index for _ in range(75)])"
    )
    state = json.dumps(records.get_state()).encode()
    later = json.loads(subprocess.check_output([sys.executable, "-c", script, file], input=state))
    assert later == [record.index for record in take(records, 75)]
    passes = np.reshape(early + later, (7, 20))
    assert (np.sort(passes) == np.arange(20)).all()
    assert len(set(map(tuple, passes))) == 7


@pytest.mark.parametrize(
    "options", [{"prefetch": 0}, {"prefetch": 9}, {"threads": 0}, {"threads": 3}, {"workers": 2}]
)
def test_threads_and_workers_affect_neither_order_nor_state(two, options):
    shape = {"global_batch_size": 4, "seq_len": 24, "lanes": 2}
    mixture = two.mixture({"a": 2, "b": 1})
    usual, other = (iter(grainmix.Loader(mixture, **shape, **extra)) for extra in ({}, options))
    assert plain(take(other, 20)) == plain(take(usual, 20))
    assert other.get_state() == usual.get_state()


def test_another_seed_gives_another_order_and_the_order_of_keys_does_not(two):
    def first(weights, seed):
        loader = grainmix.Loader(two.mixture(weights), global_batch_size=2, seq_len=32, seed=seed)
        return plain(take(iter(loader), 5))

    assert first({"a": 1, "b": 1}, 0) == first({"b": 1, "a": 1}, 0) != first({"a": 1, "b": 1}, 1)
