"""What `seen` counts as trained on, and what it takes to find out."""

import json
import shutil
import tarfile
from collections import Counter
from pathlib import Path

import pytest

import grainmix
from grainmix.engine.lane import Lane
from tests.change.shards import Shards
from tests.stored.runs import ARCHIVES, dataset, restored
from tests.support import run_cli, take, tokens_of


@pytest.fixture
def data(tmp_path):
    return Shards(tmp_path)


def counted(docs, batches, truncated=False):
    """Each record's "times" and "partly", from the batches."""
    counts = Counter(tokens_of(batches, truncated).tolist())
    each = [[counts[token] for token in doc.tokens] for doc in docs]
    return [(max(own), max(own) - min(own)) for own in each]


def told(run, docs, **options):
    found = grainmix.seen(run, docs[0].source, [doc.place for doc in docs], **options)
    assert not any(record["unsure"] for record in found)
    return [(record["times"], record["partly"]) for record in found]


def test_counts_need_no_data_file_even_with_exclusions_a_holdout_and_a_sample(data):
    docs = [doc for _ in range(3) for doc in data.add("a", 40, "bin", mean=12)]
    exclude = {"files": ["part-001.bin"], "records": data.list([doc.place for doc in docs[:9]])}
    data.write({"a": {"exclude": exclude, "holdout": 7, "sample": "80%"}})
    with iter(data.loader(global_batch_size=4)) as batches:
        expected, state = counted(docs, take(batches, 17)), batches.get_state()
    shutil.rmtree(data.folder / "a")
    assert told(state, docs) == expected
    assert {(0, 0), (2, 0)} <= set(expected)


@pytest.mark.parametrize(
    "keys",
    [
        {"filter": [["score", ">=", 2]]},
        {"exclude": {"key": "id", "records": ["doc 3", "doc 4", "doc 20"]}},
        {"overflow": "drop"},
        {"overflow": "truncate"},
    ],
    ids=str,
)
def test_a_record_that_was_passed_over_or_cut_is_not_counted_as_whole(data, keys):
    docs = data.add("a", 60, mean=12)
    data.write({"a": keys | {"max_epochs": 2}})
    with iter(data.loader(lanes=2)) as batches:
        expected = counted(docs, list(batches), truncated="truncate" in keys.values())
        assert told(batches.get_state(), docs, replay=False) == expected
    assert len(set(expected)) == 2


def test_deliveries_add_up_through_a_restart_and_a_reshuffle(data):
    docs, delivered = data.add("a", 60), []
    data.write({"a": {"holdout": 4}})
    with iter(data.loader()) as batches:
        for reshuffle in 0, 2:
            delivered += take(batches, 7)
            data.write({"a": {"holdout": 4, "restart": 1}}, reshuffle=reshuffle)
            batches.update()
        delivered += take(batches, 9)
        assert told(batches.get_state(), docs) == counted(docs, delivered)


def test_held_out_records_are_not_counted_once_the_state_has_forgotten_their_holder(data):
    docs, delivered = data.add("a", 80), []
    parts = {
        name: {"path": "a/*.jsonl", "filter": [["score", op, 2]]}
        for name, op in (("high", ">="), ("low", "<"))
    }
    data.write({"a": {"holdout": 20}}, max_epochs=1)
    with iter(data.loader()) as batches:
        for sources in parts, {"a": {}}:
            delivered += take(batches, 4)
            data.write(sources, max_epochs=1), batches.update()
        expected, state = counted(docs, [*delivered, *batches]), batches.get_state()
    assert (0, 0) in expected
    assert told(state, docs) == expected


def test_adopted_files_and_a_filter_on_length_are_counted_and_replayed(data):
    docs = data.add("a", 60, "bin")
    data.write({"a": {"filter": [["length", ">=", 6]], "new_files": "adopt"}})
    with iter(data.loader(lanes=2)) as batches:
        delivered = take(batches, 6)
        docs += data.add("a", 30)
        batches.update()
        expected, state = counted(docs, delivered + take(batches, 19)), batches.get_state()
    assert told(state, docs) == told(state, docs, steps=True) == expected


def test_a_bad_record_is_not_counted(data):
    docs = data.add("a", 30)
    lines = (path := data.folder / "a" / docs[0].file).read_text().splitlines()
    path.write_text("\n".join([*lines[:5], '{"text": [1, ', *lines[6:], ""]))
    data.write({"a": {"max_epochs": 1}})
    with iter(data.loader(on_bad_record="skip")) as batches:
        list(batches)
        assert told(batches.get_state(), docs) == [(int(k != 5), 0) for k in range(30)]


def test_a_file_that_is_lost_leaves_the_records_that_were_passed_in_doubt(data, caplog):
    docs = data.add("a", 30) + data.add("a", 30)
    data.write({"a": {"max_epochs": 1}})
    with iter(data.loader()) as batches:
        expected = counted(docs, take(batches, 6))
        data.lose("a", docs[0].file)
        data.write({"a": {"max_epochs": 1, "exclude": {"files": [docs[0].file]}}})
        batches.update()
        batches.save(data.folder / "run/6")
        list(batches)
        found = grainmix.seen(batches.get_state(), "a", [docs[0].place, docs[-1].place])
        assert [(record["times"], record["unsure"]) for record in found] == [(0, 1), (1, 0)]
        assert "not replayed" in caplog.text
        batches.save(data.folder / "run/end")
    # The checkpoint at the change tells which records came before it.
    found = grainmix.seen(data.folder / "run", "a", [doc.place for doc in docs[:30]], replay=False)
    for record, (times, _) in zip(found, expected, strict=False):
        assert record["times"] <= times <= record["times"] + record["unsure"]
    assert sum(record["times"] for record in found) > 3


def test_the_steps_of_one_record_cost_one_lane_between_two_checkpoints(data, monkeypatch):
    docs = data.add("a", 3000, "bin")
    data.write({"a": {}})
    with iter(data.loader(global_batch_size=8, lanes=8, prefetch=0)) as batches:
        for _ in range(8):
            delivered = take(batches, 10)
            batches.save(data.folder / f"run/{batches.step}")
            if batches.step == 50:
                token = tokens_of(delivered[4:5])[0]
    steps, step = [], Lane.step
    monkeypatch.setattr(Lane, "step", lambda lane, n: steps.append(n) or step(lane, n))
    place = next(doc.place for doc in docs if token in doc.tokens)
    assert 44 in grainmix.seen(data.folder / "run", "a", [place], steps=True)[0]["steps"]
    assert len(steps) == len(set(steps)) <= 40


def test_the_command_takes_keys_in_a_list_and_the_states_of_all_hosts(data):
    docs = data.add("a", 20) + data.add("a", 20)
    file = data.write({"a": {}})
    hosts = [iter(grainmix.mix(file, host_index=k, host_count=2)) for k in range(2)]
    read = [take(host, 5)[3].value["id"] for host in hosts]
    (state := data.folder / "state.json").write_text(json.dumps([h.get_state() for h in hosts]))
    listed = data.folder / data.list(["id", *read, "elsewhere"])
    result = run_cli("seen", state, "--list", listed, "--key", "id", "--steps", "--json")
    found = [(r["record"], r["places"], r["times"], r["steps"]) for r in json.loads(result.stdout)]
    places = {doc.id: doc.place for doc in docs}
    assert found == [*((key, [places[key]], 1, [3]) for key in read), ("elsewhere", [], 0, [])]
    assert "step 5" in run_cli("inspect", state).stdout
    with pytest.raises(grainmix.GrainmixError, match="no state holds lanes 1"):
        grainmix.seen(hosts[0].get_state(), "a", [docs[0].place])


@pytest.mark.parametrize(
    ("source", "records", "key", "message"),
    [
        ("c", ["part-000.jsonl:0"], None, 'no source "c"'),
        (None, ["part-000.jsonl:0"], None, "names different data"),
        ("a", ["part-001.jsonl:0"], None, "read no file"),
        ("a", ["part-000.jsonl:20"], None, "There are 20 records"),
        ("a", ["doc 1"], None, "is not a place"),
        ("a", ["doc 1"], "url", "has no keys"),
        ("a", "absent.txt", None, "does not exist"),
    ],
)
def test_a_question_that_names_no_record_is_refused(data, source, records, key, message):
    data.add("a"), data.add("b"), data.write({"a": {"weight": 1}, "b": {"weight": 1}})
    with iter(data.loader()) as batches:
        state = batches.get_state()
    assert grainmix.seen(state, None, [f"{data.folder}/b/part-000.jsonl:0"])[0]["times"] == 0
    with pytest.raises(grainmix.GrainmixError, match=message):
        grainmix.seen(state, source, records, key)


def test_a_checkpoint_of_an_earlier_release_has_counts_and_ranges_of_steps(tmp_path, monkeypatch):
    name = "best-fit"
    with tarfile.open(ARCHIVES[0]) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    arguments = json.loads(Path("runs", f"{name}.json").read_text())["arguments"]
    with restored(name, iter(dataset(**arguments))) as batches:
        sources, stop = batches.get_state()["run"]["sources"], batches.step
        rest = Counter()
        for _ in batches:
            rest.update((o.source, o.index) for o in batches.origins() if not o.first)
        end = batches.get_state()
    for source, saved in sources.items():
        files = zip(saved["fingerprint"]["files"], saved["fingerprint"]["counts"], strict=True)
        places = [f"{file}:{index}" for file, count in files for index in range(count)]
        early = grainmix.seen(f"runs/{name}", source, places, steps=True)
        assert any(record["times"] for record in early)
        for k, late in enumerate(grainmix.seen(end, source, places)):
            assert early[k]["times"] - early[k]["partly"] <= late["times"] - rest[source, k]
            assert early[k]["times"] >= late["times"] - rest[source, k]
            assert not early[k]["times"] or early[k]["between"][-1][1] <= stop


def test_steps_are_found_after_an_heir_had_nothing_left_to_give(tmp_path):
    data = Shards(tmp_path)
    docs = data.add("pool", 30)
    data.write({"pool": {"filter": [["id", "!=", "none"]]}}, max_epochs=1)
    with iter(data.loader()) as batches:
        tokens = [set(tokens_of([batch]).tolist()) for batch in batches]
        data.write({"pool": {"filter": [["score", ">", 1]]}}, max_epochs=1)
        batches.update()
        assert not list(batches)
        found = grainmix.seen(batches.get_state(), None, [d.place for d in docs], steps=True)
    for doc, record in zip(docs, found, strict=True):
        assert record["steps"] == [
            k for k, own in enumerate(tokens) if own.intersection(doc.tokens)
        ]
