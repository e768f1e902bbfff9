"""Excluded and filtered records are never delivered, and all others are, once."""

import datetime
import json
import logging

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import grainmix
from grainmix import GrainmixError
from tests.change.shards import BARE, WRITERS, Shards, delivered, ids_of
from tests.support import assert_resumes, on_hosts, plain, resumed, take

ONCE = {"max_epochs": 1}
GOOD = [["score", ">=", 2]]


@pytest.fixture
def data(tmp_path):
    return Shards(tmp_path)


@pytest.mark.parametrize("shuffle", [True, "blocks"])
@pytest.mark.parametrize("ending", WRITERS)
def test_every_format_adopts_excludes_and_filters(data, ending, shuffle):
    lost, docs = data.add("a", 20, ending), data.add("a", 40)
    keys = {"shuffle": shuffle, "new_files": "adopt", **ONCE}
    data.write({"a": keys})
    with iter(data.loader(packing="concat")) as batches:
        before, state = delivered(take(batches, 2)), batches.get_state()
    data.lose("a", lost[0].file, damaged=True)
    has_fields, listed = ending not in BARE, docs[::3]
    exclude = {"files": [lost[0].file], "records": [doc.place for doc in listed]}
    if has_fields and shuffle is True:
        exclude |= {"records": data.list(doc.id for doc in listed), "key": "id"}
    docs += data.add("a", 10)
    data.write({"a": keys | {"exclude": exclude, "filter": GOOD * has_fields}})
    kept = [doc for doc in docs if doc not in listed and (doc.score >= 2 or not has_fields)]
    with resumed(data.loader(packing="concat"), state) as batches:
        assert delivered(batches) == sorted(set(ids_of(kept)) - set(before))
        stats = batches.stats()["a"]
    owed = [doc for doc in data.docs if doc.tokens[-1] not in before and doc not in kept]
    excluded = sum(doc in lost or doc in listed for doc in owed)
    counts = [stats[f"{why}_records"] for why in ("excluded", "filtered", "dropped")]
    if has_fields:  # a new filter begins a new order, which passes over what was delivered too
        owed += [doc for doc in data.docs if doc.tokens[-1] in before]
    assert (counts, stats["passes"]) == ([excluded, len(owed) - excluded, 0], 1)


@pytest.mark.parametrize("packing", ["best_fit", "concat", "none"])
def test_pieces_in_the_packer_and_the_prefetch_queue_are_withheld(data, packing):
    docs = data.add("a", 100, mean=40)
    data.write({"a": ONCE})
    with iter(data.loader(packing=packing, prefetch=4)) as batches:
        before = set(delivered(take(batches, 3)))
        begun = [d for d in docs if 0 < len(before.intersection(d.tokens)) < len(d.tokens)]
        listed = [*begun, *docs[::2]]
        data.write({"a": {**ONCE, "exclude": {"records": [doc.place for doc in listed]}}})
        assert "records" in str(batches.update())
        assert begun or packing == "none"
        assert delivered(batches) == sorted(set(ids_of(docs)) - set(ids_of(listed)) - before)


def test_a_resume_an_update_and_watch_give_the_same_batches_on_any_hosts(tmp_path):
    def run(way, hosts):
        data = Shards(tmp_path / f"{way}-{hosts}")
        a, b, _ = data.add("a", 60), data.add("b", 30, "parquet"), data.add("b", 30)
        exclude = {"records": data.list([]), "key": "id"}
        sources = {"a": {"exclude": exclude}, "b": {"shuffle": "blocks"}}
        data.write(sources, new_files="adopt")

        def edit():
            data.add("a", 30), data.add("b", 30), data.lose("b", b[0].file)
            data.list(doc.id for doc in a[::2])
            sources["b"] |= {"filter": GOOD, "exclude": {"files": [b[0].file]}}
            data.write(sources, new_files="adopt")

        def host(index, agree):
            options = {"host_index": index, "host_count": hosts, "agree": agree, "lanes": 2}
            batches = iter(data.loader(**options, watch=3 if way == "watch" else None, prefetch=0))
            take(batches, 3)
            agree("")
            if index == 0:
                edit()
            agree("")
            if way == "update":
                batches.update()
            if way == "resume":
                batches = resumed(data.loader(**options), batches.get_state())
            with batches:
                return [batch["inputs"].tolist() for batch in take(batches, 40)]

        return [
            [row for part in step for row in part]
            for step in zip(*on_hosts(hosts, host), strict=True)
        ]

    expected = run("resume", 1)
    for way, hosts in [("resume", 2), ("update", 1), ("update", 2), ("watch", 1), ("watch", 2)]:
        assert run(way, hosts) == expected, (way, hosts)


def test_watch_sees_a_new_file_and_a_longer_list_without_an_edit(data, caplog):
    caplog.set_level(logging.INFO, "grainmix")
    docs = data.add("a", 60)
    data.write({"a": {**ONCE, "new_files": "adopt", "exclude": {"records": data.list([])}}})
    with iter(data.loader(watch=1)) as batches:
        before = delivered(take(batches, 2))
        data.list(doc.place for doc in docs[:30])
        middle = delivered(take(batches, 1))
        new = data.add("a", 10)
        assert sorted(middle + delivered(batches)) == sorted(
            set(ids_of(docs[30:] + new)) - set(before)
        )
    assert "watch: a excludes 30 records" in caplog.text
    assert "watch: a cap 60 → 70, adopted 1 file (10 records)" in caplog.text


def test_a_source_at_its_cap_goes_on_with_new_records_only(data):
    data.add("a", 10), data.add("b", 300)
    data.write({"a": {"weight": 1}, "b": {"weight": 1}}, new_files="adopt", max_epochs=1)
    with iter(data.loader(watch=1)) as batches:
        first = take(batches, 40)
        assert batches.stats()["a"]["exhausted"]
        data.add("a", 10)
        assert delivered([*first, *batches]) == ids_of(data.docs)


def test_a_file_that_is_rewritten_mid_run_is_excluded_and_adopted_under_a_new_name(data):
    old, docs = data.add("a", 300), data.add("a", 300)
    data.write({"a": ONCE}, new_files="adopt")
    with iter(data.loader(prefetch=0)) as batches:
        seen = take(batches, 2)
        data.lose("a", old[0].file), data.add("a", 300, name="part-000")
        with pytest.raises(GrainmixError, match=r'"exclude": {"files": \["part-000.jsonl"\]}'):
            batches.set_state(batches.get_state())
        before, mended = delivered(seen), data.add("a", 30, name="part-000-mended")
        data.write({"a": {**ONCE, "exclude": {"files": [old[0].file]}}}, new_files="adopt")
        batches.update()
        assert delivered(batches) == sorted(set(ids_of(docs + mended)) - set(before))
    assert set(before) <= set(ids_of(old + docs))


def test_an_excluded_record_misses_its_pass_and_a_filtered_one_catches_up(data):
    docs = data.add("a", 30)
    data.write({"a": {**ONCE, "filter": GOOD, "exclude": {"records": [docs[2].place]}}})
    with iter(data.loader()) as batches:
        assert delivered(batches) == ids_of(d for d in docs if d.score >= 2 and d != docs[2])
        data.write({"a": {"max_epochs": 2}})
        assert "excludes 0 records (1 before), filter removed" in str(batches.update())
        assert delivered(batches) == ids_of(docs + [doc for doc in docs if doc.score < 2])


def test_shares_hold_over_the_records_that_pass_and_nothing_is_called_dropped(data, caplog):
    data.add("a", 200), data.add("b", 200)
    data.write({"a": {"weight": 1, "filter": [["score", "==", 4]]}, "b": {"weight": 1}})
    with caplog.at_level(logging.INFO), iter(grainmix.mix(data.file)) as records:
        found = take(records, 400)
    assert abs(sum(record.source == "a" for record in found) - 200) <= 1
    assert {r.value["score"] for r in found if r.source == "a"} == {4}
    assert "too long" not in caplog.text


def test_union_weights_follow_adopted_and_excluded_files(data):
    first, _, _ = data.add("a", 20), data.add("a", 20), data.add("b", 40)
    data.write({"a": {}, "b": {}}, new_files="adopt")
    with iter(data.loader()) as batches:
        next(batches), data.add("a", 80)
        batches.update()
        assert batches.stats()["a"]["share"] == 120 / 160
        data.write({"a": {"exclude": {"files": [first[0].file]}}, "b": {}}, new_files="adopt")
        batches.update()
        assert batches.stats()["a"]["share"] == 100 / 140


def test_a_selection_resumes_from_every_step_and_is_the_same_in_workers(data):
    docs = data.add("a", 40, mean=20)
    exclude = {"records": data.list(doc.id for doc in docs[::4]), "key": "id"}
    data.write({"a": {"filter": GOOD, "exclude": exclude}})
    assert_resumes(data.loader(), 8)
    with iter(data.loader()) as here, iter(data.loader(workers=1)) as there:
        assert plain(take(here, 8)) == plain(take(there, 8))


def test_the_state_does_not_grow_with_the_list_and_a_moved_list_is_no_change(data):
    data.add("a", 20)
    sizes = []
    for count in (1, 50_000):
        keys = [f"doc {n}" for n in range(count - 1, -1, -1) if n != 1]
        data.write({"a": {"exclude": {"records": data.list(keys), "key": "id"}}})
        with iter(data.loader()) as batches:
            sizes.append(len(json.dumps(state := batches.get_state())))
    assert sizes[1] - sizes[0] < 20
    data.write({"a": {"exclude": {"records": data.list(keys, "copy.txt"), "key": "id"}}})
    with resumed(data.loader(on_change="strict"), state) as batches:
        assert not batches.report.changed


def test_sources_may_divide_the_same_files_by_their_filters(data):
    docs, path = data.add("a", 40), "a/*.jsonl"
    low, high = ({"path": path, "filter": [["score", op, 2]]} for op in ("<", ">="))
    data.write({"low": low, "high": high}, max_epochs=1)
    assert delivered(data.loader()) == ids_of(docs)
    data.write({"low": low}, max_epochs=1)
    with iter(data.loader()) as batches:
        next(batches), data.write({"high": high}, max_epochs=1)
        assert "renamed" not in str(batches.update())
        assert delivered(batches) == ids_of(doc for doc in docs if doc.score >= 2)


def test_datasets_in_memory_and_streams_are_selected_too():
    import grain

    rows = [{"n": n} for n in range(20)]
    keys = {"filter": [["n", "<", 6]], "max_epochs": 1, "weight": 1}
    stream = grain.MapDataset.source(rows).to_iter_dataset()
    for given, key in [(rows, {}), (rows, {"key": "n"}), (stream, {"key": "n"})]:
        source = {"data": given, "exclude": {"records": [1, 4], **key}, **keys}
        assert sorted(record.value["n"] for record in grainmix.mix({"a": source})) == [0, 2, 3, 5]
    with pytest.raises(GrainmixError, match="no fixed places"):
        grainmix.mix({"a": {"data": stream, "weight": 1, "exclude": {"records": [1]}}})


@pytest.mark.parametrize(
    "conditions",
    [
        [("score", ">", 1), ("lang", "!=", "de")],
        [[("score", "<=", 1)], [("lang", "in", ["de"])]],
        [("lang", "not in", ["en"])],
        [("lang", "in", ["en", None])],
        [("day", ">=", datetime.date(2024, 1, 5))],
        [("ok", "=", True)],
    ],
)
def test_a_filter_passes_the_rows_that_pyarrow_passes(tmp_path, conditions):
    rows = [
        {"n": n, "score": [0.5, 1, 3, None][n % 4], "lang": ["en", "de", None][n % 3]}
        | {"day": datetime.date(2024, 1, 1 + n), "ok": n % 5 == 0}
        for n in range(24)
    ]
    pq.write_table(pa.Table.from_pylist(rows), path := tmp_path / "rows.parquet")
    records = grainmix.mix({"a": {"path": path, "filter": conditions, **ONCE}})
    expected = pq.read_table(path, filters=conditions)["n"].to_pylist()
    assert sorted(record.value["n"] for record in records) == expected


def test_a_dotted_name_leads_into_nested_fields(tmp_path):
    rows = [{"text": [n], "meta": {"score": n}} for n in range(1, 9)]
    pq.write_table(pa.Table.from_pylist(rows), path := tmp_path / "rows.parquet")
    source = {"path": path, "filter": [["meta.score", ">", 5]], **ONCE}
    assert delivered(grainmix.Loader({"a": source}, global_batch_size=1, seq_len=4)) == [6, 7, 8]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"filter": [["score", ">", 9]]}, '"filter" passes none of its records'),
        ({"filter": [["scor", ">", 1]]}, 'record lacks.*Did you mean "score"'),
        ({"filter": [["score", ">", "1"]]}, "Give a value of the same kind"),
        ({"filter": [["score", "=>", 1]]}, "is not an operator"),
        ({"filter": "score > 1"}, "A condition is a field, an operator and a value"),
        ({"exclude": {"records": ["x"], "key": "uid"}}, 'field "uid", which the record lacks'),
        ({"exclude": {"records": ["doc 1"]}}, 'is not a place.*"key"'),
        ({"exclude": {"records": "gone.txt"}}, "gone.txt, which does not exist"),
        ({"exclude": {"records": list(range(10_001))}}, "in a text file"),
        ({"exclude": {"records": [f"part-000.parquet:{k}" for k in range(20)]}}, "leaves none"),
    ],
)
def test_a_wrong_selection_is_refused_and_the_run_goes_on(data, keys, words):
    docs = data.add("a", 20, "parquet")
    data.write({"a": ONCE})
    with iter(data.loader()) as batches:
        first = [next(batches)]
        data.write({"a": ONCE | keys})
        with pytest.raises(GrainmixError, match=words):
            batches.update()
        assert delivered([*first, *batches]) == ids_of(docs)


def test_a_later_file_that_lacks_the_filters_field_is_named(data):
    data.add("a", 20, "parquet")
    pq.write_table(pa.table({"text": [[900]]}), data.folder / "a/part-001.parquet")
    data.write({"a": {**ONCE, "filter": GOOD}})
    with pytest.raises(GrainmixError, match=r'part-001.parquet, row 0: .*"score", which the'):
        delivered(data.loader())


@pytest.mark.parametrize("count", [1000, 10**7])
def test_without_weights_a_share_goes_by_the_records_that_a_filter_keeps(count):
    import grain

    rows = grain.MapDataset.range(count).map(lambda n: {"n": n % 10})
    sources = {"few": {"data": rows, "filter": [["n", "==", 3]]}, "all": {"data": range(count)}}
    with iter(grainmix.mix(sources)) as records:
        assert records.stats()["few"]["share"] == pytest.approx(1 / 11, rel=0.03)
