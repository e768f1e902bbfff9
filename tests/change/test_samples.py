"""`sample` gives an exact, nested, random subset of a source of any size."""

import json
from collections import Counter

import numpy as np
import pytest

import grainmix
from grainmix import GrainmixError
from tests.support import Corpus, assert_resumes, lengths, resumed, run_cli, take, tokens_of


def one(data=range(1000), **keys):
    return {"s": {"data": data, "max_epochs": 1, **keys}}


def drawn(mixture, **options):
    return [record.index for record in grainmix.mix(mixture, **options)]


class Counting:
    def __init__(self, size):
        self.size, self.read = size, set()

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.read.add(index)
        return index


@pytest.mark.parametrize("size", [1, 2, 7, 37])
def test_every_count_is_exact_and_lies_within_the_next(size):
    before = set()
    for count in range(1, size + 1):
        found = drawn(one(range(size), sample=count))
        assert len(found) == len(set(found)) == count
        assert before < (before := set(found))


def test_every_record_is_equally_likely():
    mixture = one(range(11), sample=3)
    counts = Counter(r.index for k in range(300) for r in grainmix.blend(mixture, seed=k))
    assert all(55 < counts[index] < 110 for index in range(11))  # the mean is 82, give or take 8


def test_a_huge_source_is_read_only_where_it_is_sampled():
    data = Counting(10**13)
    records = iter(grainmix.mix(one(data, sample=200, max_epochs=2.5)))
    found = [record.index for record in records]
    assert len(found) == 500
    assert set(found[:200]) == set(found[200:400]) > set(found[400:])
    assert found[:200] != found[200:400]
    assert data.read - set(found) <= {0, 10**13 - 1}  # the ends identify a source
    assert Counter(index // 10**12 for index in found[:200]).keys() == set(range(10))
    assert len(json.dumps(records.get_state())) < 3000


def test_a_union_and_a_blend_go_by_the_samples():
    union = {
        "a": {"data": range(10**6), "sample": 50, "max_epochs": 2},
        "b": {"data": range(3000), "sample": "10%", "max_epochs": 1},
    }
    records = list(grainmix.mix(union))
    assert Counter(r.source for r in records[:200]) == {"a": 50, "b": 150}
    assert Counter((r.source, r.index) for r in records) == Counter(
        (r.source, r.index) for r in grainmix.blend(union)
    )


def test_the_holdout_stays_and_does_not_count():
    def held(**keys):
        return {r.index for r in grainmix.mix(one(holdout=300, **keys)).validation()}

    found = drawn(one(sample=100, holdout=300))
    assert held(sample=100) == held()
    assert len(set(found) - held()) == len(found) == 100
    assert len(drawn(one(sample="100%", holdout=300))) == 700


def test_a_count_is_of_the_records_that_pass_and_exclusions_are_not_replaced():
    rows, keys = [{"n": k % 10} for k in range(1000)], {"filter": [["n", "==", 3]], "slice": "50:"}
    found = drawn(one(rows, sample=40, **keys))
    assert len(found) == 40
    assert all(index % 10 == 3 and index >= 50 for index in found)
    fewer = drawn(one(rows, sample=40, exclude={"records": found[:5]}, **keys))
    assert set(fewer) == set(found[5:])
    with pytest.raises(GrainmixError, match="has 95 records to train on"):
        drawn(one(rows, sample=96, **keys))


@pytest.mark.parametrize("sample", [0, 0.1, 1.0, "0%", "101%", -5, True, 1001])
def test_a_doubtful_sample_is_refused(sample):
    with pytest.raises(GrainmixError, match="sample"):
        drawn(one(sample=sample))


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return Corpus(tmp_path_factory.mktemp("data")).add("a", lengths(600, 8), files=12)


def loader(corpus, lanes=3, **keys):
    mixture = corpus.mixture({"a": {"weight": 1, **keys}}, max_epochs=1)
    return grainmix.Loader(mixture, global_batch_size=6, seq_len=64, lanes=lanes)


def records_in(corpus, batches):
    """How often each record's first token came."""
    firsts = [record[0] for record in corpus.records["a"]]
    tokens = tokens_of(batches)
    return Counter(np.searchsorted(firsts, tokens[np.isin(tokens, firsts)]).tolist())


@pytest.mark.parametrize("shuffle", [True, False, "blocks"])
@pytest.mark.parametrize(("first", "then"), [(200, 350), (200, None), (300, 120), (None, 120)])
def test_a_sample_may_change_during_a_run_in_any_order(corpus, shuffle, first, then):
    before, after = (
        set(drawn({"a": {"path": corpus.pattern("a"), "sample": n, "max_epochs": 1}}))
        for n in (first, then)
    )
    with iter(loader(corpus, sample=first, shuffle=shuffle)) as batches:
        early = records_in(corpus, take(batches, 2))
        state = batches.get_state()
    late = records_in(corpus, resumed(loader(corpus, 2, sample=then, shuffle=shuffle), state))
    assert early.keys() <= before
    assert late.keys() <= after
    assert early + late == Counter(after | early.keys())


@pytest.mark.parametrize("shuffle", [True, False, "blocks"])
@pytest.mark.parametrize("sizes", [(None, 120, None), (None, 100, 300), (300, 100, 300)], ids=str)
def test_a_sample_that_shrinks_and_grows_again_loses_nothing(corpus, shuffle, sizes):
    last = {"path": corpus.pattern("a"), "sample": sizes[-1], "max_epochs": 1}
    with iter(loader(corpus, sample=sizes[0], shuffle=shuffle)) as batches:
        found, state = take(batches, 1), batches.get_state()
    with resumed(loader(corpus, sample=sizes[1], shuffle=shuffle), state) as batches:
        found, state = found + take(batches, 1), batches.get_state()
    early = records_in(corpus, found)
    late = records_in(corpus, resumed(loader(corpus, sample=sizes[2], shuffle=shuffle), state))
    assert early + late == Counter(set(drawn({"a": last})) | early.keys())


def test_records_that_join_a_sample_in_its_second_pass_catch_up():
    records = iter(grainmix.mix(one(sample=10, max_epochs=2)))
    first = take(records, 15)
    records.update(one(sample=30, max_epochs=2))
    times = Counter(record.index for record in [*first, *records])
    assert times == dict.fromkeys(drawn(one(sample=30)), 2)


@pytest.mark.parametrize("then", [40, 200])
def test_a_sample_whose_cap_is_inside_a_pass_changes_with_no_repeat(then):
    records = iter(grainmix.mix(one(sample=100, max_epochs=0.5)))
    first = [record.index for record in take(records, 10)]
    records.update(one(sample=then, max_epochs=0.5))
    rest = [record.index for record in records]
    assert len({*first, *rest}) == len(first) + len(rest) > 15
    assert set(rest) <= set(drawn(one(sample=then)))


def test_a_sampled_run_resumes_and_updates(corpus):
    assert_resumes(loader(corpus, sample=100, shuffle="blocks"), 3)
    records = iter(grainmix.mix(one(sample=10)))
    first = take(records, 4)
    records.update(one(sample=20))
    assert "sample grown" in str(records.report)
    assert sorted(r.index for r in [*first, *records]) == sorted(drawn(one(sample=20)))


def test_plan_counts_the_samples_tokens(corpus):
    file = corpus.write({"a": {"weight": 1, "sample": 100}}, max_epochs=1)
    kept = records_in(corpus, loader(corpus, sample=100))
    planned = json.loads(run_cli("plan", file, "--json").stdout)["sources"]["a"]
    assert planned["tokens"] == planned["size"] == sum(len(corpus.records["a"][k]) for k in kept)
    assert (planned["epochs"], planned["estimated"]) == (pytest.approx(1), False)
