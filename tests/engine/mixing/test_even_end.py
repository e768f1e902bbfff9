"""A finite run keeps its batches full to the end of its data, on any topology."""

import numpy as np
import pytest

import grainmix
from grainmix.change import even_end
from tests.support import assert_resumes, ledgered, on_hosts, plain, resumed, take, tokens_of

ENDS = {
    "cap": {"max_epochs": 1},
    "first": {"stop": "first_exhausted"},
    "all": {"stop": "all_exhausted"},
}
BOOKS = 1 << 24
"""The first id of a book. Those of web pages are lower."""


def documents(count, mean, first):
    lengths = np.random.default_rng(count).lognormal(np.log(mean) - 0.5, 1, count).astype(int) + 1
    tokens = np.arange(first, first + lengths.sum(), dtype=np.int32)
    return ledgered(np.split(tokens, lengths.cumsum()[:-1]))


def mixture(end, scale=16):
    web = documents((400 if end == "first" else 100) * scale, 24, 0)
    books = documents(14 * scale, 320, BOOKS)
    sources = {"books": {"data": books, "weight": 1}, "web": {"data": web, "weight": 1}}
    return {"unit": "tokens", "sources": sources, **ENDS[end]}


def loader(recipe, lanes=16, **options):
    return grainmix.Loader(recipe, global_batch_size=lanes, seq_len=64, lanes=lanes, **options)


def ids(recipe, name):
    return np.concatenate(recipe["sources"][name]["data"])


@pytest.mark.parametrize("packing", ["best_fit", "concat"])
@pytest.mark.parametrize("end", ENDS)
def test_batches_stay_full_and_the_stop_rule_holds_for_the_whole_source(end, packing):
    recipe = mixture(end)
    batches = list(loader(recipe, packing=packing))
    fill = np.array([np.mean(batch["inputs_segmentation"] > 0) for batch in batches])
    assert fill.mean() > 0.97
    assert np.mean(fill < 0.9) < 0.05
    tokens, counts = np.unique(tokens_of(batches), return_counts=True)
    assert np.isin(ids(recipe, "books"), tokens).all()
    assert end == "first" or np.isin(ids(recipe, "web"), tokens).all()
    assert end == "all" or counts.max() == 1
    surplus = abs(counts.sum() - 2 * counts[tokens >= BOOKS].sum())
    assert end == "cap" or surplus / (16 * 64) < 8


@pytest.mark.parametrize("end", ENDS)
def test_the_end_is_the_same_on_any_number_of_hosts(end):
    recipe = mixture(end, 3)

    def host(index, agree):
        return list(loader(recipe, 6, host_index=index, host_count=3, agree=agree))

    steps = zip(*on_hosts(3, host), strict=True)
    joined = [np.concatenate([batch["inputs"] for batch in step]) for step in steps]
    assert plain(joined) == plain([batch["inputs"] for batch in loader(recipe, 6, prefetch=0)])


def test_a_job_too_large_to_share_at_once_stays_full_and_alike_on_any_hosts(monkeypatch):
    monkeypatch.setattr(even_end, "GROUP_LANES", 5)
    monkeypatch.setattr(even_end, "SOURCES_A_STEP", 2)
    sources = {f"s{k}": {"data": documents(40 + k, 320, k * BOOKS), "weight": 1} for k in range(4)}
    recipe = {"unit": "tokens", "sources": sources, "max_epochs": 1}
    batches = list(loader(recipe, 12, prefetch=0))
    everything = np.concatenate([ids(recipe, name) for name in sources])
    assert np.array_equal(np.sort(tokens_of(batches)), everything)
    assert len(everything) / ((len(batches) - 1) * 12 * 64) > 0.95  # the last step may be bare

    def host(index, agree):
        return list(loader(recipe, 12, host_index=index, host_count=3, agree=agree))

    steps = zip(*on_hosts(3, host), strict=True)
    joined = [np.concatenate([batch["inputs"] for batch in step]) for step in steps]
    assert plain(joined) == plain([batch["inputs"] for batch in batches])


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.slow
def test_a_resume_from_any_step_of_the_end_is_exact(end):
    recipe = mixture(end, 1)
    dataset = grainmix.Loader(recipe, global_batch_size=8, seq_len=64, lanes=4, prefetch=0)
    assert_resumes(dataset, len(list(dataset)) + 1)


def test_a_run_that_ended_goes_on_without_loss_when_its_cap_is_raised():
    recipe = mixture("cap", 3)
    batches = iter(loader(recipe, 6))
    delivered = list(batches)
    delivered += resumed(loader({**recipe, "max_epochs": 2}, 4), batches.get_state())
    assert set(np.unique(tokens_of(delivered), return_counts=True)[1]) == {2}
    assert len(tokens_of(delivered)) == 2 * (len(ids(recipe, "books")) + len(ids(recipe, "web")))


def test_hosts_that_cannot_hear_each_other_end_lane_by_lane(caplog):
    recipe = mixture("first", 2)
    alone = take(iter(loader(recipe, 4, host_index=0, host_count=2)), 1000)
    other = take(iter(loader(recipe, 4, host_index=1, host_count=2)), 1000)
    assert len(set(tokens := tokens_of(alone + other).tolist())) == len(tokens) > 0
    assert "Pass agree= to end together" in caplog.text
