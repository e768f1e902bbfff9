"""An edited state is refused, with the iterator unchanged, or gives a run that works."""

import contextlib
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import grainmix
from grainmix.state import codec
from tests.fuzz.tools import EXAMPLES, ODD, edited
from tests.support import lengths, resumed, take

DATA = {
    name: [[k] * n for k, n in enumerate(lengths(40, mean=9, seed=ord(name)))] for name in "abc"
}


def mixture(unit, **weights):
    sources = {name: {"data": DATA[name], "weight": weight} for name, weight in weights.items()}
    return {"sources": sources, "unit": unit}


def dataset(kind, lanes):
    if kind == "mix":
        return grainmix.mix(mixture("tokens", a=1, b=1, c=1), threads=0)
    unit = "tokens" if kind == "concat" else "records"
    shape = {"global_batch_size": 2, "seq_len": 12, "packing": kind, "lanes": lanes}
    return grainmix.Loader(mixture(unit, a=1, b=1, c=1), **shape, prefetch=0, threads=0)


@pytest.fixture(scope="module", params=["best_fit", "concat", "mix"])
def saved(request):
    """A state with pending pieces, a backlog, a parked source and an `update()` in force."""
    before = iter(dataset(request.param, lanes=1))
    take(before, 3)
    iterator = resumed(dataset(request.param, lanes=2), before.get_state())
    take(iterator, 2)
    iterator.update(mixture(iterator.mixture.unit, a=3, b=1, c=0))
    take(iterator, 1)
    state = iterator.get_state()
    for lane in state["lanes"]:
        del lane["pending"][3:]  # or nearly every edit would fall among them
    return request.param, state


@settings(max_examples=2 * EXAMPLES)
@given(st.integers())
def test_an_edited_state_is_refused_or_works(saved, seed):
    (kind, state), chance = saved, random.Random(seed)
    if chance.random() < 0.5:
        damaged = edited(chance, state, ODD)
    elif chance.random() < 0.8:
        damaged = {**state, "lanes": edited(chance, state["lanes"], [*ODD, "c"])}
    else:
        damaged = json.loads(json.dumps(state))
        entry = damaged["run"]["log"][-1]
        entry["mixture"] = json.dumps(edited(chance, json.loads(entry["mixture"]), ODD))
    with contextlib.suppress(grainmix.GrainmixError):
        assert grainmix.merge_states([damaged, damaged]) == codec.dump(codec.load(damaged))
    with iter(dataset(kind, lanes=chance.choice([1, 2, 2]))) as iterator:
        before = iterator.get_state()
        try:
            iterator.set_state(damaged)
        except grainmix.GrainmixError:
            assert iterator.get_state() == before
            return
        try:
            assert len(take(iterator, 6)) == 6
        except grainmix.GrainmixError as error:  # a piece that runs past its record's end
            if "tokens when saved" not in str(error):
                raise
        after = iterator.get_state()
        assert codec.dump(codec.load(json.loads(json.dumps(after)))) == after


def test_a_state_holds_no_records(saved):
    assert json.dumps(DATA["a"][1]) not in json.dumps(saved[1])


@pytest.mark.parametrize(
    "change",
    [
        {"pending": [["a", 0, 0, 30]], "places": [[0, 30, 30, 0]]},
        {"cursors": {"a": {"next": 0, "credit": -(2**40)}}},
    ],
)
def test_a_piece_longer_than_a_row_and_a_debt_beyond_any_record_are_refused(change):
    iterator = iter(grainmix.Loader({"a": [[1] * 50]}, global_batch_size=1, seq_len=12))
    state = iterator.get_state()
    state["lanes"][0] |= change
    with pytest.raises(grainmix.GrainmixError, match="lane 0 is damaged"):
        iterator.set_state(state)
