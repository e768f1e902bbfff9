"""Every way to write a mixture, and the shares that it implies."""

import gzip
import json
import math
import pickle
from fractions import Fraction as F

import pytest

import grainmix
from grainmix import load_mixture
from tests.support import take

LONG = {
    "unit": "tokens",
    "max_epochs": 2,
    "sources": {
        "web": {"path": ["a/*", "b/*"], "weight": 70, "slice": ":99%"},
        "stem": {
            "weight": 30,
            "max_epochs": 3,
            "sources": {
                "code": {"path": "code/*", "weight": 2, "field": "content"},
                "math": {"path": "math.jsonl", "weight": 1, "max_epochs": 0.29},
            },
        },
    },
    "schedule": [{"step": 100, "weights": {"web": 40, "stem": 60}, "ramp": 10}],
}


def weighted(schedule=(), **weights):
    sources = {name: {"path": name, "weight": weight} for name, weight in weights.items()}
    return load_mixture({"sources": sources, "schedule": schedule})


def saved(tmp_path, fields):
    (tmp_path / "m.json").write_text(json.dumps(fields))
    return tmp_path / "m.json"


def indices(entry):
    stream = grainmix.mix({"a": {"data": range(200), "max_epochs": 1, **entry}})
    return [record.index for record in stream]


def test_maxtexts_file_its_string_and_the_long_form_agree(tmp_path):
    short = {"a*": {"path": "a*", "weight": 0.3}, "b*": {"path": "b*", "weight": 0.7}}
    forms = [short, {"sources": short}, saved(tmp_path, short), "a*,0.3;b*,0.7", " b* , .7;a*,.3; "]
    for form in forms:
        assert load_mixture(form).to_dict() == {"sources": short}
        assert load_mixture(form).shares() == {"a*": F(3, 10), "b*": F(7, 10)}


@pytest.mark.parametrize(
    "path", ["d/*.array_record", "d/x.array_record-0-of-1", "x.JSONL", "x.json.gz", "x.pq", "d/"]
)
def test_the_path_of_data_is_a_mixture_of_one_source(path):
    assert load_mixture(path).to_dict() == {"sources": {path: {"path": path}}}


def test_a_folder_with_a_comma_in_its_name_is_one_source(tmp_path):
    (folder := tmp_path / "web, cleaned").mkdir()
    assert load_mixture(folder).shares() == {str(folder): 1}


@pytest.mark.parametrize("name", ["sources", "unit", "schedule", "train", "path"])
def test_a_maxtext_source_may_be_named_like_one_of_our_keys(name):
    assert load_mixture({name: {"path": "a", "weight": 1}}).shares() == {name: 1}


def test_a_group_splits_its_weight_and_hands_down_its_cap():
    mixture = load_mixture(LONG)
    assert mixture.shares() == {"web": F(7, 10), "code": F(1, 5), "math": F(1, 10)}
    assert mixture.shares(110) == {"web": F(2, 5), "code": F(2, 5), "math": F(1, 5)}
    assert [mixture.cap(name, 100) for name in ("web", "code", "math")] == [200, 300, 29]


def test_a_mixture_survives_json_and_being_sent_to_a_worker():
    mixture = load_mixture(LONG)
    assert load_mixture(json.loads(json.dumps(mixture.to_dict()))) == mixture
    assert pickle.loads(pickle.dumps(mixture)).shares(105) == mixture.shares(105)


def test_weight_zero_is_absence_also_for_all_members_of_a_group():
    group = {"weight": 5, "sources": {"c": {"path": "c", "weight": 0}}}
    sources = {"a": {"path": "a", "weight": 1}, "b": {"path": "b", "weight": 0}, "g": group}
    assert load_mixture(sources).shares() == {"a": 1}
    assert load_mixture(sources).needed() == ["a"]


def test_without_weights_shares_follow_the_record_counts():
    sizes, group = {"a": 10, "b": 20, "c": 70}, {"sources": {"b": "b", "c": "c"}}
    union = load_mixture({"a": "a", "g": group})
    assert union.shares(0, sizes) == {"a": F(1, 10), "b": F(1, 5), "c": F(7, 10)}
    partly = load_mixture({"a": {"path": "a", "weight": 1}, "g": {"weight": 9, **group}})
    assert partly.shares(0, {**sizes, "a": 10**6}) == union.shares(0, sizes)


def test_a_schedule_entry_leaves_unnamed_sources_as_they_were():
    schedule = [{"step": 5, "weights": {"c": 2}}, {"step": "1K", "weights": {"a": 0}}]
    mixture = weighted(schedule, a=1, b=1, c=0)
    assert mixture.shares(4) == {"a": F(1, 2), "b": F(1, 2)}
    assert mixture.shares(5) == mixture.shares(999) == {"a": F(1, 4), "b": F(1, 4), "c": F(1, 2)}
    assert mixture.shares(1000) == {"b": F(1, 3), "c": F(2, 3)}
    assert (mixture.needed(0), mixture.needed(1000)) == (["a", "b", "c"], ["b", "c"])


@pytest.mark.parametrize("ramp", [1, 7, 100, 101, 250])
def test_a_ramp_follows_a_straight_line_in_at_most_100_stairs(ramp):
    mixture = weighted([{"step": 3, "weights": {"a": 0, "b": 1}, "ramp": ramp}], a=1, b=0)
    shares = [mixture.shares(step).get("b", 0) for step in range(ramp + 6)]
    for step, share in enumerate(shares):
        assert 0 <= min(max(F(step - 3, ramp), 0), 1) - share < F(1, 100)
        changes = (at for at in range(step, len(shares)) if shares[at] != share)
        assert mixture.next_change(step) == next(changes, math.inf)
    assert len(set(shares)) == min(ramp, 100) + 1


def test_slices_that_meet_share_no_record_and_leave_none_out():
    for cut in ("98%", "0.5%", "33.3%", "-2%", "150", "-7"):
        first, rest = indices({"slice": f":{cut}"}), indices({"slice": f"{cut}:"})
        assert sorted(first) + sorted(rest) == list(range(200))
    assert sorted(indices({"slice": "98%:"})) == [196, 197, 198, 199]


def test_shuffle_false_keeps_the_stored_order():
    assert indices({"slice": "10:20", "shuffle": False}) == list(range(10, 20))
    assert indices({"slice": "10:20"}) != list(range(10, 20))


def test_strings_are_records_only_when_given_as_data():
    words = ["one", "two", "three", "four"]
    assert {r.value for r in take(iter(grainmix.mix({"a": {"data": words}})), 4)} == set(words)
    with pytest.raises(grainmix.GrainmixError, match='give them as "data"'):
        next(iter(grainmix.mix({"a": words})))


def test_new_weights_make_a_copy():
    mixture = load_mixture(LONG)
    assert mixture.with_weights({"code": 0}).shares() == {"web": F(7, 10), "math": F(3, 10)}
    assert mixture == load_mixture(LONG)
    with pytest.raises(grainmix.GrainmixError, match='Did you mean "code"'):
        mixture.with_weights({"cod": 1})


@pytest.mark.parametrize(
    ("blend", "shares"),
    [
        (["30", "a", "70", "b"], {"a": F(3, 10), "b": F(7, 10)}),
        ([70, "b", 30.0, "a"], {"a": F(3, 10), "b": F(7, 10)}),
        ("30 a\n\t70  b ", {"a": F(3, 10), "b": F(7, 10)}),
        ("1.0 c", {"c": 1}),
        (["a", "b"], {"a": F(1, 4), "b": F(3, 4)}),
        ("a b c", {"a": F(1, 10), "b": F(3, 10), "c": F(3, 5)}),
        (["1", "./1"], {"./1": 1}),
    ],
)
def test_a_manifest_gives_each_split_with_paths_as_names(tmp_path, blend, shares):
    path = saved(tmp_path, {"train": "other", "valid": blend, "test": None})
    assert load_mixture(path, split="valid").shares(0, {"a": 1, "b": 3, "c": 6}) == shares
    assert load_mixture(path, split="train").shares() == {"other": 1}


def test_reordering_a_manifest_changes_no_batch(corpus, tmp_path):
    corpus.add("a", [3] * 20).add("b", [5] * 20)
    runs = []
    for blend in ("1 a 2 b", "2 b 1 a"):
        mixture = load_mixture(saved(tmp_path, {"train": blend}), split="train")
        runs.append([record[:2] for record in take(iter(grainmix.mix(mixture)), 30)])
    assert runs[0] == runs[1]
    assert [source for source, _ in runs[0]].count("b") == 20


def test_shuffle_at_the_top_is_the_default_for_each_source(tmp_path):
    for number in range(4):
        lines = (json.dumps({"input_ids": [100 * number + k]}) + "\n" for k in range(25))
        (tmp_path / f"{number}.jsonl.gz").write_bytes(gzip.compress("".join(lines).encode()))

    def order(top, own):
        mixture = {**top, "sources": {"a": {"path": str(tmp_path), "max_epochs": 1, **own}}}
        return [record.index for record in grainmix.mix(load_mixture(mixture).to_dict())]

    assert order({"shuffle": True}, {}) == order({}, {"shuffle": True}) != order({}, {})
    assert order({"shuffle": True}, {"shuffle": "blocks"}) == order({}, {})
