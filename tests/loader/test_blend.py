"""`blend()`."""

import pickle
from collections import Counter

import grain
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import grainmix
from tests.support import plain, take


def blend(sizes, weights=None, size=None, **options):
    sources = {
        name: {"data": range(count), "weight": weights and weights[k]}
        for k, (name, count) in enumerate(zip("abcdefg", sizes, strict=False))
    }
    return grainmix.blend(sources, size, **options)


def pairs(dataset):
    return [(record.source, record.index) for record in dataset.read(range(len(dataset)))]


@pytest.mark.parametrize(
    ("weights", "size", "counts"),
    [((3, 1), 8, [6, 2]), ((0.5, 0.3, 0.2), 3000, [1500, 900, 600]), ((1, 1, 1), None, [20] * 3)],
)
def test_counts_are_exact(weights, size, counts):
    blended = blend([10, 20, 30][: len(weights)], weights, size)
    assert isinstance(blended, grain.MapDataset)
    assert [n for _, n in sorted(Counter(name for name, _ in pairs(blended)).items())] == counts


@given(
    st.lists(st.tuples(st.integers(1, 30), st.integers(1, 50)), min_size=1, max_size=7),
    st.integers(1, 200),
    st.booleans(),
)
def test_sources_are_drawn_without_replacement_pass_by_pass(sources, size, weighted):
    sizes, weights = zip(*sources, strict=True)
    drawn = pairs(blend(sizes, weights if weighted else None, size))
    claims = weights if weighted else sizes
    for name, count, claim in zip("abcdefg", sizes, claims, strict=False):
        indices = [index for source, index in drawn if source == name]
        assert abs(len(indices) - size * claim / sum(claims)) < 1
        for at in range(0, len(indices), count):
            assert len(set(indices[at : at + count])) == len(indices[at : at + count])


def test_unweighted_each_run_is_a_new_shuffle_of_the_union():
    drawn = pairs(blend([30, 10], size=120))
    runs = [tuple(drawn[at : at + 40]) for at in (0, 40, 80)]
    union = [("a", k) for k in range(30)] + [("b", k) for k in range(10)]
    assert [sorted(run) for run in runs] == [union] * 3
    assert len({tuple(name for name, _ in run) for run in runs}) == 3


def test_one_source_is_its_own_shuffle_and_is_shuffled_anew_when_oversampled():
    blended = blend([50], [1], 100, seed=3)
    records = [blended[k] for k in range(100)]
    assert records == take(iter(grainmix.mix({"a": {"data": range(50)}}, seed=3)), 100)
    assert records[:50] != records[50:]


def test_every_hosts_stride_sees_every_source():
    blended = blend([2000, 2000], [1, 1])
    for host in range(4):
        share = np.mean([record.source == "a" for record in blended.read(range(host, 4000, 4))])
        assert 0.44 < share < 0.56


def test_ten_billion_samples_need_no_index():
    blended = blend([10**9, 7, 10**11], [5, 3, 2], 10**10)
    assert len(blended) == 10**10
    assert blended.counts == {"a": 5 * 10**9, "b": 3 * 10**9, "c": 2 * 10**9}
    last = Counter(record.source for record in blended.read(range(10**10 - 1000, 10**10)))
    assert all(abs(last[name] - n) <= 3 for name, n in {"a": 500, "b": 300, "c": 200}.items())


def test_padding_fills_the_last_batch_and_carries_no_loss():
    blended = grainmix.blend({"a": {"data": [f"text {k}" for k in range(10)]}}, tokenizer="bytes")
    padded = blended.padded_to(4)
    assert (len(blended), len(padded), len(padded.padded_to(5))) == (10, 12, 10)
    records = [r for batch in padded.batch(4, drop_remainder=True, batch_fn=list) for r in batch]
    assert plain(records[:10]) == plain(list(blended))
    assert [(r.is_padding, r.value.loss_tokens) for r in records[9:]] == [
        (False, 8),
        (True, 0),
        (True, 0),
    ]


def test_a_blend_of_files_pickles_and_composes_with_grain(corpus):
    blended = grainmix.blend(
        corpus.add("a", [2] * 9).add("b", [2] * 3).mixture({"a": None, "b": None})
    )
    first = blended[0]
    copy = pickle.loads(pickle.dumps(blended))
    assert plain(copy[0]) == plain(first)
    batches = list(copy[1::2].map(lambda record: record.value).batch(3))
    assert plain(np.concatenate(batches)) == plain([blended[k].value for k in range(1, 12, 2)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"unit": "tokens"}, "cannot honour"),
        ({"stop": "first_exhausted"}, "cannot honour"),
        ({"schedule": [{"step": 1, "weights": {"a": 2}}]}, "cannot honour"),
        ({"max_epochs": 1}, "takes 6 of its records, and max_epochs allows 2"),
    ],
)
def test_what_a_blend_cannot_honour_is_refused(options, message):
    sources = {"a": {"data": range(2), "weight": 1}, "b": {"data": range(10), "weight": 1}}
    with pytest.raises(grainmix.GrainmixError, match=message):
        grainmix.blend({"sources": sources, **options})


def test_a_source_whose_records_are_all_excluded_leaves_the_blend(corpus):
    corpus.add("a", [3] * 4).add("b", [3]).add("c", [3])
    file = "part-0000.array_record"
    keys = {"b": {"records": [f"{file}:0"]}, "c": {"files": [file]}}
    weights = {"a": 1} | {name: {"weight": 1, "exclude": keys[name]} for name in keys}
    assert grainmix.blend(corpus.mixture(weights), 6).counts == {"a": 6}
