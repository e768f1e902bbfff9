"""A key on a group, or at the top, serves every source below."""

import json
from collections import Counter

import numpy as np
import pytest

import grainmix
from grainmix import GrainmixError, load_mixture
from tests.support import resumed, take


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        (tmp_path / name).mkdir()
        for part in range(2):
            rows = (
                {"id": f"{name}{k}", "url": f"u{k}", "n": k, "text": f"{name} {k}"}
                for k in range(10 * part, 10 * part + 10)
            )
            (tmp_path / name / f"{name}{part}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path


def two(a=None, b=None, **top):
    sources = {"a": {"path": "a", **(a or {})}, "b": {"path": "b", **(b or {})}}
    return {"sources": sources, "max_epochs": 1, **top}


def ids(records):
    return sorted(record.value["id"] for record in records)


def missing(mixture):
    return set(ids(grainmix.mix(two()))) - set(ids(grainmix.mix(mixture)))


def test_members_share_a_path_and_their_filters_add_to_the_groups():
    members = {
        "low": {"filter": [["n", "<", 5]]},
        "high": {"filter": [[["n", "==", 15]], [["n", ">", 17]]]},
    }
    group = {"path": "a", "filter": [[["n", ">", 2], ["n", "<", 16]], [["n", "==", 19]]]}
    mixture = {"sources": {"g": {**group, "sources": members}}, "filter": [["n", "!=", 4]]}
    found = [(r.source, r.value["n"]) for r in grainmix.mix(mixture | {"max_epochs": 1})]
    assert sorted(found) == [("high", 15), ("high", 19), ("low", 3)]


def test_one_dtype_serves_the_token_files_and_leaves_other_formats_alone(folder):
    for k in (1, 2):
        np.array([70_000 * k, 5, 0, 6, 0], np.uint32).tofile(folder / f"{k}.bin")
    sources = {"1": "1.bin", "2": "2.bin", "a": "a"}
    mixture = {"dtype": "uint32", "separator": 0, "max_epochs": 1, "sources": sources}
    assert Counter(r.source for r in grainmix.mix(mixture)) == {"1": 2, "2": 2, "a": 20}


def test_exclusions_of_every_kind_add_up(folder):
    (folder / "blocked.txt").write_text("a1\nb2\n")
    top = [{"key": "id", "records": "blocked.txt"}, {"records": ["a0.jsonl:3", "b0.jsonl:4"]}]
    own = [{"key": "url", "records": ["u5"]}, {"records": ["a0.jsonl:3", "a0.jsonl:6"]}]
    mixture = two({"exclude": own}, {"exclude": {"files": ["b1.jsonl"]}}, exclude=top)
    gone = {"a1", "a3", "a5", "a6", "b2", "b4"} | {f"b{k}" for k in range(10, 20)}
    assert missing(mixture) == gone
    assert missing(load_mixture(mixture).spelled_out()) == gone


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ({"files": ["a1.jsonl"]}, {"files": ["a1.jsonl", "c.jsonl"]}),
        ({"records": ["b0.jsonl:1"]}, {"records": ["b0.jsonl:1", "a0.jsonl:10"]}),
        ({"key": "id", "records": ["b3"]}, {"key": "id", "records": ["c3"]}),
    ],
)
def test_an_inherited_exclusion_must_match_in_some_source(good, bad):
    assert missing(two(exclude=good))
    with pytest.raises(GrainmixError, match=r"the top of the mixture: .*shared"):
        missing(two(exclude=bad))
    missing(two(exclude=bad | {"shared": True}))


def test_an_edit_of_a_blocklist_at_the_top_applies_on_a_resume_and_can_be_traced(folder):
    (folder / "blocked.txt").write_text("a1\n")
    own = {"exclude": {"records": ["a0.jsonl:2"]}}
    mixture = two(own, exclude={"key": "id", "records": "blocked.txt"})
    records = iter(grainmix.mix(mixture))
    first = ids(take(records, 10))
    unread = min(missing(two(b={"slice": ":1"})) - set(first))
    (folder / "blocked.txt").write_text(f"a1\n{unread}\n")
    rest = ids(resumed(grainmix.mix(mixture), records.get_state()))
    assert sorted([*first, *rest, "a1", "a2", unread]) == ids(grainmix.mix(two()))

    loader = grainmix.Loader(mixture, global_batch_size=1, seq_len=8, tokenizer="bytes")
    with iter(loader) as batches:
        take(batches, 3)
        batches.save(folder / "run")
    assert grainmix.trace(folder / "run", 1)["pieces"]


def test_a_source_overrides_or_clears_a_default_also_after_a_round_trip():
    parsed = load_mixture(two({"slice": None}, slice=":3"))
    for mixture in (parsed, json.loads(json.dumps(parsed.to_dict()))):
        assert Counter(r.source for r in grainmix.mix(mixture)) == {"a": 20, "b": 3}


def test_keys_for_chats_reach_only_chats():
    top = {"messages": "turns", "train_on": "last_answer", "chat_template": "t.jinja"}
    leaves = load_mixture(two({"field": "text"}, **top)).leaves
    assert leaves["a"].options() == {"path": ("a",), "field": "text"}
    assert leaves["b"].options() == {"path": ("b",), **top}
    with pytest.raises(GrainmixError, match="applies only to chats"):
        load_mixture(two(chat_template="t.jinja"))
    assert load_mixture(two({"completion": "x"}, {"completion": "y"}, prompt="q")).leaves


def test_the_short_form_may_name_a_source_like_a_key():
    assert list(load_mixture({"data": "a", "messages": "b"}).leaves) == ["data", "messages"]


def test_a_python_object_on_a_group_survives_an_update_and_a_resume():
    members = {"x": {"slice": ":5", "weight": 1}, "y": {"slice": "5:", "weight": 1}}
    mixture = load_mixture({"data": range(10), "max_epochs": 1, "sources": members})
    records = iter(grainmix.mix(mixture))
    first = take(records, 4)
    records.update(mixture.with_weights({"x": 3}))
    rest = list(resumed(grainmix.mix(mixture), records.get_state()))
    assert sorted(record.value for record in first + rest) == list(range(10))
