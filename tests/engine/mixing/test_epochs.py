"""With no weights, shares follow size times `max_epochs`, so that all sources end together."""

import json
from collections import Counter

import pytest

import grainmix
from tests.support import resumed, run_cli, take

SIZES = {"big": (5000, 0.1), "medium": (400, 1), "small": (10, 10)}
GIVES = {"big": 500, "medium": 400, "small": 100}


def recipe(**epochs):
    return {
        name: {"data": [[k, 1000 + k] for k in range(size)], "max_epochs": epochs.get(name, cap)}
        for name, (size, cap) in SIZES.items()
    }


def assert_even(names):
    assert Counter(names) == GIVES
    for start in range(0, 1000, 250):
        quarter = Counter(names[start : start + 250])
        assert quarter == {name: pytest.approx(n / 4, abs=4) for name, n in GIVES.items()}


def test_mix_spreads_the_repeats_over_the_run_and_does_not_warn_of_them(caplog):
    assert_even([record.source for record in grainmix.mix(recipe())])
    assert not caplog.text


def test_a_loader_spreads_the_repeats_over_the_run():
    loader = grainmix.Loader(recipe(), global_batch_size=10, seq_len=2, provenance=True)
    with iter(loader) as batches:
        names = {number: name for name, number in batches.source_ids.items()}
        assert_even([names[k] for batch in batches for k in batch["source_ids"][:, 0]])


def test_a_blend_has_each_source_up_to_its_cap():
    records = grainmix.blend(recipe()).read(range(1000))
    assert_even([record.source for record in records])
    times = Counter((record.source, record.index) for record in records)
    assert {(name, n) for (name, _), n in times.items()} == {
        ("big", 1),
        ("medium", 1),
        ("small", 10),
    }
    assert grainmix.blend(recipe(), 100).counts == {"big": 50, "medium": 40, "small": 10}


def test_a_blend_with_one_cap_for_all_is_one_pass():
    assert len(grainmix.blend(recipe(big=2, medium=2, small=2))) == 5410


@pytest.mark.parametrize("weights", [{}, {"weight": 1}])
def test_a_groups_members_divide_by_their_epochs(weights):
    big, medium, small = recipe().values()
    del small["max_epochs"]
    group = {"sources": {"medium": medium, "small": small}, "max_epochs": 10}
    mixture = {"big": big | weights, "group": group | weights}
    assert_even([record.source for record in grainmix.mix(mixture)])


def test_a_source_without_a_cap_counts_as_one_epoch():
    mixture = grainmix.load_mixture(recipe(medium=None))
    assert mixture.shares(0, {name: size for name, (size, _) in SIZES.items()})["medium"] * 10 == 4


def test_plan_has_all_sources_run_out_at_the_end(corpus):
    for name, (size, _) in SIZES.items():
        corpus.add(name, [2] * size)
    file = corpus.write({name: {"max_epochs": cap} for name, (_, cap) in SIZES.items()})
    plan = json.loads(run_cli("plan", file, "--json").stdout)
    assert {source["runs_out"]["tokens"] for source in plan["sources"].values()} == {2000}


def test_a_new_cap_moves_the_shares_and_loses_nothing():
    records = iter(grainmix.mix(recipe(small=1)))
    first = take(records, 300)
    rest = resumed(grainmix.mix(recipe()), records.get_state())
    assert rest.stats()["small"]["share"] == 0.1
    expected = Counter(record[:2] for record in grainmix.mix(recipe()))
    assert Counter(record[:2] for record in [*first, *rest]) == expected
