"""Delivered shares track the weights."""

import json
from collections import Counter

import numpy as np
import pytest

import grainmix
from tests.support import assert_resumes, lengths, resumed, shared, take


def stream(weights, sizes=None, **options):
    """Of sources whose records differ, so that none is taken for another under a new name."""
    sources = {
        name: {"data": range(k, k + (sizes or {}).get(name, 1000)), "weight": weight}
        for k, (name, weight) in enumerate(weights.items())
    }
    return grainmix.mix({"sources": sources, **options})


def worst_error(records, weights):
    """The most that any source is off its target, at any point."""
    sources, steps = np.array([r.source for r in records]), np.arange(1, len(records) + 1)
    total = sum(weights.values())
    return max(abs((sources == n).cumsum() - steps * w / total).max() for n, w in weights.items())


@pytest.mark.parametrize("weights", [(0.333, 0.333, 0.334), (0.0101, 0.01), (1, 1e-6)])
@pytest.mark.slow
def test_every_source_is_within_four_draws_of_its_target_at_every_point(weights):
    weights = dict(zip("abc", weights, strict=False))
    assert worst_error(take(iter(stream(weights)), 100_000), weights) <= 4


def test_a_weight_of_one_in_a_million_is_drawn():
    """It is due once in 1,000,001 picks, so the mixer's index is moved to just before that."""
    records = iter(stream({"a": 1, "b": 1e-6}))
    state = records.get_state()
    state["lanes"][0]["picks"] = [1_000_001 * 7 - 2000]
    assert (
        Counter(r.source for r in take(resumed(stream({"a": 1, "b": 1e-6}), state), 4000))["b"] == 1
    )


@pytest.mark.slow
def test_hundreds_of_sources_stay_close_and_resume_exactly():
    weights = {f"s{k}": 1 + k % 17 for k in range(300)}
    records = iter(stream(weights))
    early = take(records, 15_000)
    late = take(resumed(stream(weights), records.get_state()), 5000)
    assert late == take(records, 5000)
    assert worst_error(early + late, weights) <= 6


def test_a_small_source_gets_its_share_during_a_ramp():
    schedule = [{"step": 0, "weights": {"a": 20, "b": 79}, "ramp": 5000}]
    records = take(iter(stream({"a": 79, "b": 20, "rare": 1}, schedule=schedule)), 5000)
    counts = Counter(record.source for record in records)
    assert abs(counts["rare"] - 50) <= 4
    assert abs(counts["a"] - 2490) <= 25
    assert sum(record.source == "a" for record in records[:500]) == pytest.approx(380, abs=8)


def test_a_source_may_start_at_zero_and_come_in_later():
    schedule = [{"step": 100, "weights": {"late": 1}}]
    sources = [r.source for r in take(iter(stream({"a": 1, "late": 0}, schedule=schedule)), 200)]
    assert sources[:100] == ["a"] * 100
    assert sources[100:].count("late") == 50


def test_without_weights_shares_follow_size():
    union = stream({"big": None, "small": None}, {"big": 900, "small": 100}, unit="tokens")
    assert worst_error(take(iter(union), 3000), {"big": 9, "small": 1}) <= 2


def test_a_group_splits_its_weight():
    members = {"x": {"data": [1], "weight": 2}, "y": {"data": [2], "weight": 1}}
    mixture = {"web": {"data": [0], "weight": 70}, "stem": {"weight": 30, "sources": members}}
    assert worst_error(take(iter(grainmix.mix(mixture)), 1000), {"web": 7, "x": 2, "y": 1}) <= 3


def token_counts(sources, steps, **options):
    loader = grainmix.Loader({"unit": "tokens", "sources": sources}, provenance=True, **options)
    batches = iter(loader)
    ids = np.concatenate([batch["source_ids"].ravel() for batch in take(batches, steps)])
    return {name: int((ids == number).sum()) for name, number in batches.source_ids.items()}


@pytest.mark.parametrize("packing", ["best_fit", "concat", "none"])
def test_short_and_long_records_give_equal_tokens(packing):
    sources = {f"n{n}": {"data": [np.ones(n, np.int32)] * 50, "weight": 1} for n in (400, 4000)}
    counts = token_counts(sources, 200, global_batch_size=32, seq_len=512, packing=packing)
    assert counts["n400"] / counts["n4000"] == pytest.approx(1, abs=0.01)


def test_the_piles_token_shares_hold_to_a_tenth_of_a_point():
    pile = json.loads(shared("reference/published_mixtures.json").read_text())["pile"]["components"]
    ones = np.ones(2_000_000, np.int32)
    sources = {
        part["name"]: {
            "data": [ones[:n] for n in lengths(200, 100 * part["mean_doc_kib"], seed)],
            "weight": part["weight_pct"],
        }
        for seed, part in enumerate(pile)
    }
    counts = token_counts(sources, 308, global_batch_size=32, seq_len=512)
    total, weights = sum(counts.values()), sum(part["weight_pct"] for part in pile)
    assert total >= 5_000_000
    for part in pile:
        assert abs(counts[part["name"]] / total - part["weight_pct"] / weights) < 0.001


def test_a_stream_weighs_tokens_by_length():
    sources = {
        "short": {"data": ["x" * 10], "weight": 1},
        "long": {"data": ["x" * 900], "weight": 1},
    }
    mixture, counts = {"unit": "tokens", "sources": sources}, Counter()
    for record in take(iter(grainmix.mix(mixture, length=len)), 10_000):
        counts[record.source] += len(record.value)
    assert abs(counts["short"] - counts["long"]) <= 900 + 256
    with pytest.raises(grainmix.GrainmixError, match="length="):
        next(iter(grainmix.mix(mixture)))


def test_a_filtered_record_does_not_use_its_sources_turn():
    records = [[k] for k in range(1000)]
    mixture = {
        "kept": {"data": records, "weight": 1},
        "thinned": {"data": [r if r[0] % 10 == 0 else None for r in records], "weight": 1},
    }
    delivered = [record.source for record in take(iter(grainmix.mix(mixture)), 2000)]
    assert abs(delivered.count("thinned") - 1000) <= 1


@pytest.mark.parametrize("packing", ["best_fit", "concat"])
def test_rare_sources_of_long_records_get_their_share_of_tokens(packing):
    web, long = [np.ones(700, np.int32)] * 1000, [np.ones(20_000, np.int32)] * 1000
    rare = {f"rare{k}": {"data": long, "weight": 0.001} for k in range(20)}
    mixture = {"unit": "tokens", "sources": {"web": {"data": web, "weight": 0.98}, **rare}}
    shape = {"global_batch_size": 64, "seq_len": 2048, "lanes": 32, "packing": packing}
    with iter(grainmix.Loader(mixture, **shape)) as batches:
        for _ in range(100):
            next(batches)
        tokens = {name: stats["tokens"] for name, stats in batches.stats().items()}
    assert 1 - tokens["web"] / sum(tokens.values()) == pytest.approx(0.02, abs=0.004)


def test_a_resume_is_exact_while_a_rare_source_saves_up_for_a_piece():
    rare = {f"rare{k}": {"data": [[k] * 3000] * 9, "weight": 0.01} for k in range(10)}
    mixture = {"unit": "tokens", "sources": {"web": {"data": [[7] * 900], "weight": 0.9}, **rare}}
    dataset = grainmix.Loader(mixture, global_batch_size=16, seq_len=1024, prefetch=0)
    assert_resumes(dataset, 8)
