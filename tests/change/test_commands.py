"""The commands follow adopted files, exclusions and filters."""

import json

import pyarrow.parquet as pq
import pytest

import grainmix
from grainmix import GrainmixError
from tests.change.shards import Shards, delivered, ids_of
from tests.support import resumed, take, tokens_of

GOOD = [["score", ">=", 2]]


@pytest.fixture
def data(tmp_path):
    return Shards(tmp_path)


def traced(run, steps, **options):
    """The sorted tokens of each batch, as `trace` has them."""
    pieces = grainmix.trace(run, steps, ids=True, **options)["pieces"]
    return [sorted(t for p in pieces if p["step"] == step for t in p["ids"]) for step in steps]


def each(batches, count):
    """The sorted inputs of each batch. A last token that is only a target is in no piece."""
    return [sorted(tokens_of([batch], truncated=True).tolist()) for batch in take(batches, count)]


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_trace_replays_across_adoptions_exclusions_filters_and_shares(data, save, shuffle):
    a, b, _ = data.add("a", 40), data.add("b", 30, "parquet"), data.add("b", 30)
    sources = {"a": {"exclude": {"records": data.list([a[0].id]), "key": "id"}}, "b": {}}
    options = {"new_files": "adopt", "shuffle": shuffle}
    data.write(sources, **options)
    with iter(data.loader(watch=1, lanes=2)) as batches:
        seen = each(batches, 2)
        data.add("a", 20)
        seen += each(batches, 2)
        data.list(doc.id for doc in a[:20])
        seen += each(batches, 2)
        save(batches), batches.set_shares({"a": 0.8, "b": 0.2})
        seen += each(batches, 2)
        sources["b"] = {"filter": GOOD, "exclude": {"files": [b[0].file]}}
        data.write(sources, **options), data.add("b", 20)
        seen += each(batches, 4)
        run = save(batches)
    data.add("a", 20), data.list(doc.id for doc in a)
    assert traced(run, range(12), verify=True) == seen
    assert traced(run, range(7, 11), verify=True) == seen[7:11]

    data.list(doc.id for doc in a[1:])
    with pytest.raises(GrainmixError, match="had 20 entries, and the file is gone or no longer"):
        traced(run, range(7, 8))


def test_trace_goes_on_after_a_lost_file_and_says_why_it_cannot_go_before(data, save):
    lost, _ = data.add("a", 30), data.add("a", 60)
    data.write({"a": {}})
    with iter(data.loader()) as batches:
        take(batches, 3), save(batches), data.lose("a", lost[0].file)
        data.write({"a": {"exclude": {"files": [lost[0].file]}}})
        batches.update()
        seen = each(batches, 3)
        run = save(batches)
    assert traced(run, range(3, 6), verify=True) == seen
    with pytest.raises(GrainmixError, match='needs the files that source "a" excluded'):
        traced(run, range(1, 2))


@pytest.mark.parametrize("balance_steps", [None, 4])
def test_trace_replays_lanes_that_share_and_balance(data, save, balance_steps):
    data.add("a", 60, mean=30), data.add("rare", 40, mean=4)
    data.write({"a": {"weight": 1}, "rare": {"weight": 0.01}}, unit="tokens", max_epochs=1)
    with iter(data.loader(global_batch_size=8, lanes=4, balance_steps=balance_steps)) as batches:
        seen, run = each(batches, 100), save(batches)
    assert traced(run, range(len(seen))) == seen


@pytest.mark.parametrize("key", [[], ["--key", "id"]])
def test_a_spike_is_traced_and_excluded_in_two_commands(data, cli, save, key):
    docs = data.add("a", 40) + data.add("a", 40)
    data.write({"a": {"max_epochs": 1}})
    with iter(data.loader()) as batches:
        before, _ = delivered(take(batches, 2)), save(batches)
        state, spike, run = batches.get_state(), delivered(take(batches, 3)), save(batches)
    guilty = [doc for doc in docs if set(doc.tokens) & set(spike)]
    command = ("trace", run, "--step", "2:5", "--show", "id", *key)
    text = cli(*command, "--exclude-to", listed := data.folder / "spike.txt").stdout
    assert all(f"  id: {doc.id}\n" in text for doc in guilty)
    assert cli.json(*command, "--exclude-to", listed)["lists"][0]["added"] == 0
    assert sorted(listed.read_text().splitlines()) == sorted(
        d.id if key else d.place for d in guilty
    )

    exclude = {"records": "spike.txt"} | ({"key": "id"} if key else {})
    data.write({"a": {"max_epochs": 1, "exclude": exclude}})
    assert f"a excludes {len(guilty)} records" in cli("diff", run / "2", data.file).stdout
    with resumed(data.loader(), state) as batches:
        assert delivered(batches) == sorted(set(ids_of(docs)) - {*ids_of(guilty), *before})


def test_each_source_gets_a_list_of_its_own_and_wrong_names_are_refused(data, cli, save):
    data.add("a", 20), data.add("b", 20, "array_record"), data.write({"a": {}, "b": {}})
    with iter(data.loader()) as batches:
        take(batches, 4)
        run = save(batches)
    for sources, names in [((), ["x.a.txt", "x.b.txt"]), ("b", ["x.txt"])]:
        found = grainmix.trace(run, range(4), sources=sources, exclude_to=data.folder / "x.txt")
        assert [item["file"] for item in found["lists"]] == [str(data.folder / n) for n in names]
    with pytest.raises(GrainmixError, match='Did you mean "score"'):
        grainmix.trace(run, 1, show="scores")
    with pytest.raises(GrainmixError, match='no source "c"'):
        grainmix.trace(run, 1, sources="c")
    assert "30:35" in cli("trace", run, "--step", "3:1", code=2).output


def test_diff_rehearses_plan_counts_and_inspect_lists_the_changes(data, cli, save):
    lost, docs = data.add("a", 30), data.add("a", 30)
    data.write({"a": {"filter": GOOD}}, max_epochs=1)
    with iter(data.loader()) as batches:
        run, state = save(batches), batches.get_state()
    data.lose("a", lost[0].file)
    refusal = cli("diff", run, data.file, code=1).stderr
    assert '"exclude": {"files": ["part-000.jsonl"]}' in refusal
    docs += data.add("a", 20)
    exclude = {"files": [lost[0].file], "records": [docs[2].place]}
    data.write({"a": {"exclude": exclude, "filter": GOOD}}, max_epochs=1, new_files="adopt")
    words = "adopted 1 file (20 records), excludes 1 file, excludes 1 record"
    assert words in cli("diff", run, data.file).stdout

    tokens = len(ids_of(doc for doc in docs if doc.score >= 2 and doc != docs[2]))
    counts = {"tokens": tokens, "excluded_records": 31, "filtered_records": 20}
    assert counts.items() <= cli.json("plan", data.file, "--from", run)["sources"]["a"].items()
    assert "excluded records" in cli("plan", data.file, "--from", run).stdout
    with resumed(data.loader(), state) as batches:
        list(batches), save(batches)
    assert counts.items() <= cli.json("inspect", run)["sources"]["a"].items()
    assert all(part in cli("inspect", run).stdout for part in (words, "excluded", "filtered"))


def test_check_counts_what_is_left_out_and_calls_none_of_it_bad_or_empty(data, cli):
    docs = data.add("a", 30)
    low = {"path": "a/*.jsonl", "filter": [["score", "<", 2]]}
    data.write({"a": {"filter": GOOD, "exclude": {"records": [docs[2].place]}}, "low": low})
    found = cli.json("check", data.file, "--strict")["sources"]["a"]
    kept = [doc for doc in docs if doc.score >= 2 and doc != docs[2]]
    assert (found["excluded_records"], found["filtered_records"]) == (1, 12)
    assert found["mean_length"] == pytest.approx(len(ids_of(kept)) / len(kept))
    assert "filtered" in cli("check", data.file).stdout


def test_blend_and_pack_take_only_the_kept_records_and_pack_sees_an_edited_list(data):
    docs = data.add("a", 30) + data.add("a", 30)
    for listed in (docs[:5], docs[20:45]):
        data.write(
            {"a": {"filter": GOOD, "exclude": {"records": data.list(d.place for d in listed)}}}
        )
        kept = [doc for doc in docs if doc.score >= 2 and doc not in listed]
        assert sorted(r.value["id"] for r in grainmix.blend(data.file)) == sorted(
            d.id for d in kept
        )
        grainmix.pack(data.file, data.folder / "packed", seq_len=64, overwrite=True)
        rows = pq.read_table(data.folder / "packed/train.parquet")["tokens"].to_pylist()
        assert sorted(token for row in rows for token in row) == ids_of(kept)


def test_trace_does_not_cost_a_source_the_exclusions_that_it_has(data, cli, save):
    docs = data.add("a", 40)
    data.write({"a": {"exclude": {"records": data.list([docs[0].place])}}})
    with iter(data.loader()) as batches:
        next(batches)
        command = ("trace", save(batches), "--step", 0, "--exclude-to")
    assert "Add these entries to that list" in cli(*command, data.folder / "spike.txt").stdout
    with pytest.raises(GrainmixError, match="lists places"):
        cli(*command, own := data.folder / "leaked.txt", "--key", "id")
    assert own.read_text() == f"{docs[0].place}\n"
    assert "that list" not in cli(*command, own).stdout


def test_check_warns_of_keys_that_match_no_record(data, cli):
    lost, docs = data.add("a", 10), data.add("a", 10)
    for key, warnings in [(docs[0].id, 0), (docs[0].id.upper(), 1)]:
        data.write({"a": {"exclude": {"files": [lost[0].file], "records": [key], "key": "id"}}})
        found = cli.json("check", data.file, "--deep")["warnings"]
        assert sum(f'that it excludes, such as "{key}"' in text for text in found) == warnings


def test_a_mixture_that_is_written_elsewhere_keeps_its_list(data, cli, save):
    docs = data.add("a", 40)
    data.write({"a": {"exclude": {"records": data.list([docs[0].place])}}}, new_files="adopt")
    with iter(data.loader()) as batches:
        assert not cli("inspect", save(batches), "--as-schedule").stderr
        next(batches), data.add("a", 10), data.list(doc.place for doc in docs[:5]), batches.update()
        result = cli("inspect", save(batches), "--as-schedule")
    assert "also changed the files of a, the exclusions of a" in result.stderr.replace(" and", ",")
    (out := data.folder / "other/weights.json").parent.mkdir()
    cli("weights", data.file, "--temperature", 2, "--out", out)
    for mixture in (json.loads(result.stdout), out):
        assert len(grainmix.blend(mixture)) == 45
