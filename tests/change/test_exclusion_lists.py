"""A list of exclusions means the same however it was saved, and one that misses is refused."""

import gzip
import json
import os

import grain
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import grainmix
from grainmix import GrainmixError
from grainmix.sources.select.list_file import line_of
from tests.change.shards import Shards, delivered, ids_of
from tests.support import resumed, take

ONCE = {"max_epochs": 1}
ROWS = [
    {"n": n, "name": name, "code": f"{n:03}", "meta": {"id": name}}
    for n, name in enumerate(["doc-0", "doc-1", "Zo\u00eb-2", "doc-3", "Smith, J"])
]


@pytest.fixture
def data(tmp_path):
    return Shards(tmp_path)


@pytest.fixture
def left_out(tmp_path):
    def read(content, key, rows=ROWS, name="list.csv", **keys):
        (path := tmp_path / name).write_bytes(content.encode() if type(content) is str else content)
        source = {"data": rows, "exclude": {"records": path, "key": key, **keys}, **ONCE}
        return sorted({*range(len(rows))} - {r.index for r in grainmix.mix({"a": source})})

    return read


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("n\n1.0\n\n2.0\n", "n"),
        ("1\n2\n", "code"),
        ("1.0\n002\n", "code"),
        ("doc-1\nZoe\u0308-2", "name"),
        ("doc-1\rZo\u00eb-2\r", "name"),
        ('"doc-1",\r\n"Zo\\u00eb-2",\r\n,\r\n', "name"),
        ("'doc-1';\n\u201cZo\u00eb-2\u201d\u00a0\n", "name"),
        ('reason,Name\n"a, b\nand c",doc-1\nd,Zo\u00eb-2\n', "name"),
        ("sep=;\nname;score\ndoc-1;0,5\nZo\u00eb-2;1\n", "name"),
        ("Leaked in March,\n,\nscore,name\n1,doc-1\nZo\u00eb-2\n", "name"),
        ("score\tid\n1\tdoc-1\n1\tZo\u00eb-2\n", "meta.id"),
        (",0\n3,1.0\n4,2.0\n", "n"),
    ],
)
def test_keys_mean_the_same_as_pandas_excel_or_macos_saves_them(left_out, text, key):
    assert left_out(text, key) == [1, 2]


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("bom.txt", lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")),
        ("wide.txt", lambda text: text.encode("utf-16")),
        ("packed.txt.gz", lambda text: gzip.compress(text.encode())),
    ],
)
def test_a_list_reads_the_same_in_any_encoding(left_out, name, encode):
    assert left_out(encode('doc-0\n\n "doc-1" \ndoc-0\nSmith, J'), "name", name=name) == [0, 1, 4]


def test_a_column_of_floats_may_be_given_as_it_is():
    exclude = {"records": pa.array([1.0, float("nan"), 2.0]).to_numpy(), "key": "n"}
    records = grainmix.mix({"a": {"data": ROWS, "exclude": exclude, **ONCE}})
    assert sorted(record.index for record in records) == [0, 3, 4]


@pytest.mark.parametrize("name", ["list.csv", "list.txt"])
def test_written_lines_read_back_and_hold_no_formula(left_out, name):
    keys = ["id,x", "=1+1", "-5", "'@a", 'a,=b"c', "a\\n\tb", "[1]", "x\ny", "#1", "kept"]
    lines = [line_of(key, name) for key in keys[:-1]]
    assert left_out("".join(lines), "id", [{"id": key} for key in keys], name) == [*range(9)]
    assert name == "list.txt" or not any(line.lstrip('"')[0] in "=+-@" for line in lines)


@pytest.mark.parametrize(
    ("text", "key", "words"),
    [
        ("doc-1,mmlu\ndoc-3,gsm8k\n", "name", 'the header "name"'),
        ("doc-1\t0.93\n", "name", 'none has the header "name"'),
        ("doc-1\ndoc-3\n", "n", 'entries such as "doc-1".*values such as "0"'),
        ("a.jsonl:1\n", "name", 'Remove "key"'),
        ("1.23457E+11\n", "n", "line 1.*lost digits"),
        ('["doc-0", "doc-1"]', "name", "holds JSON"),
        ("Zo\u00eb-2".encode("cp1252"), "name", "CSV UTF-8"),
    ],
)
@pytest.mark.parametrize("is_large", [False, True])
def test_a_list_that_cannot_be_the_keys_is_refused(left_out, text, key, words, is_large):
    rows = grain.MapDataset.source(ROWS[:4]).repeat(10**6) if is_large else ROWS
    with pytest.raises(GrainmixError, match=words):
        left_out(text, key, rows)


def test_keys_that_match_nothing_need_shared(left_out):
    with pytest.raises(GrainmixError, match='"shared": true'):
        left_out("DOC-1\n", "name")
    assert left_out("DOC-1\n", "name", shared=True) == left_out("name\n", "name") == []


def test_the_report_says_how_many_entries_match(data):
    docs, _ = data.add("a", 10), data.add("b", 10)
    keys = {"records": data.list(["id", docs[0].id, docs[1].id, "doc 99"]), "key": "id"}
    places = {"records": ["b/part-000.jsonl:3", "other.jsonl:0"], "shared": True}
    data.write({"a": {"exclude": keys}, "b": {"exclude": places}})
    with iter(data.loader()) as batches:
        assert "a: 2 of 3 excluded keys match; b: 1 of 2 excluded places" in str(batches.report)


@pytest.mark.parametrize(
    "form", ["{name}", "./{name}", "a/{name}", "a\\{name}", "{home}/a/{name}", "link/{name}"]
)
def test_files_and_places_are_found_by_name_or_by_path(data, form):
    first, lost = data.add("a", 10), data.add("a", 10)
    os.symlink("a", data.folder / "link")

    def spelt(name):
        return form.format(name=name, home=data.folder)

    places = [spelt(first[2].place), first[2].place, spelt(first[3].place), spelt(lost[0].place)]
    data.write({"a": {"exclude": {"files": [spelt(lost[0].file)], "records": places}, **ONCE}})
    assert delivered(data.loader()) == ids_of(first[:2] + first[4:])


@pytest.mark.parametrize("entry", ["old", "old/", "a/old", "a/*/part-1.jsonl", "old/*"])
def test_a_folder_or_a_pattern_excludes_its_files(data, entry):
    docs = data.add("a", 10)
    (data.folder / "a/old").mkdir()
    data.add("a", 10, name="old/part-1")
    data.write({"a": {"path": "a/**/*.jsonl", "exclude": {"files": [entry]}, **ONCE}})
    assert delivered(data.loader()) == ids_of(docs)


@pytest.mark.parametrize(
    ("exclude", "words"),
    [
        ({"files": ["part-9.jsonl"]}, 'no file matches "part-9.jsonl"'),
        ({"files": ["*a/"]}, None),
        ({"files": ["*test_a_name*"]}, "no file matches"),
        ({"records": ["b/part-000.jsonl:0"]}, 'such as "part-000.jsonl"'),
        ({"records": ["part-000.jsonl:10"]}, "10 records, counted from 0"),
    ],
)
def test_a_name_that_matches_nothing_is_refused_unless_the_list_is_shared(data, exclude, words):
    docs = data.add("a", 10)
    data.write({"a": ONCE})
    with iter(data.loader()) as batches:
        first = [next(batches)]
        data.write({"a": {"exclude": exclude, **ONCE}})
        with pytest.raises(GrainmixError, match=words):
            batches.update()
        if words:
            data.write({"a": {"exclude": exclude | {"shared": True}, **ONCE}})
            batches.update()
        assert delivered([*first, *batches]) == ids_of(docs)


def test_an_excluded_file_that_the_run_knew_may_be_deleted(data):
    lost, docs = data.add("a", 10), data.add("a", 40)
    exclude = {"files": [lost[0].file], "records": [lost[0].place]}
    data.write({"a": {"exclude": exclude, **ONCE}})
    with iter(data.loader()) as batches:
        first, state = take(batches, 2), batches.get_state()
    data.lose("a", lost[0].file)
    assert delivered([*first, *resumed(data.loader(), state)]) == ids_of(docs)


def test_a_file_that_is_taken_off_the_list_is_read(data):
    back, _ = data.add("a", 10), data.add("a", 40)
    data.write({"a": {"exclude": {"files": [back[0].file]}, **ONCE}})
    with iter(data.loader()) as batches:
        first, expected = take(batches, 2), ids_of(data.docs)
        data.add("a", 10), data.write({"a": ONCE})
        assert "adopted 1 file" in str(batches.update())
        assert delivered([*first, *batches]) == expected


@pytest.mark.parametrize("way", ["keys", "places", "files", "keys and a filter"])
def test_a_source_that_keeps_nothing_leaves_the_mixture_and_may_return(data, way):
    docs, _, _ = data.add("a", 8), data.add("b", 50), data.add("c", 50)
    keys = {
        "keys": {"exclude": {"records": [doc.id for doc in docs], "key": "id"}},
        "places": {"exclude": {"records": [doc.place for doc in docs]}},
        "files": {"exclude": {"files": ["*"]}},
        "keys and a filter": {
            "exclude": {"records": [docs[4].id], "key": "id"},
            "filter": [["score", "==", 4]],
        },
    }[way]

    def mixture(**keys):
        members = {"a": {"path": "a", "weight": 1, **keys}, "b": {"path": "b", "weight": 1}}
        return data.write({"group": {"sources": members, "weight": 1}, "c": {"weight": 1}})

    with iter(grainmix.mix(mixture())) as records:
        take(records, 10), mixture(**keys)
        report = records.update()
        assert "a removed" in str(report)
        assert any('"a" leaves the mixture' in warning for warning in report.warnings)
        for run in (resumed(grainmix.mix(data.file), records.get_state()), records):
            assert sorted(record.source for record in take(run, 400)) == ["b"] * 200 + ["c"] * 200
        assert {record.source for record in take(iter(grainmix.mix(data.file)), 20)} == {"b", "c"}
        mixture()
        assert "a re-added" in str(records.update())


def test_a_list_may_not_leave_a_later_step_without_a_source():
    exclude = {"records": list(range(5))}
    sources = {
        "a": {"data": ROWS, "weight": 1, "exclude": exclude},
        "b": {"data": [1], "weight": 1},
    }
    mixture = {"sources": sources, "schedule": [{"step": 5, "weights": {"b": 0}}]}
    with pytest.raises(GrainmixError, match="no other source has a weight then"):
        next(iter(grainmix.mix(mixture)))


def test_a_filter_on_a_partition_opens_no_other_file_and_may_be_loosened(tmp_path):
    table = pa.table({"n": range(60), "lang": ["en", "de", "fr"] * 20})
    pq.write_to_dataset(
        table, tmp_path / "t", partition_cols=["lang"], basename_template="{i}.parquet"
    )
    (tmp_path / "t/lang=fr/0.parquet").write_bytes(b"damaged")

    def mixture(*languages):
        source = {"path": "t/*/*.parquet", "filter": [["lang", "in", languages]], **ONCE}
        (tmp_path / "m.json").write_text(json.dumps({"a": source}))
        return tmp_path / "m.json"

    with iter(grainmix.mix(mixture("en"))) as records:
        first = take(records, 5)
        mixture("en", "de"), records.update()
        found = sorted(record.value["n"] for record in [*first, *records])
    assert found == [n for n in range(60) if n % 3 < 2]


@pytest.mark.parametrize("kind", ["stream", "stored order"])
def test_a_lane_whose_records_of_a_source_are_all_excluded_goes_on(kind):
    rows = [{"n": n} for n in range(8)]
    few = {"data": rows, "shuffle": False, "exclude": {"records": [0, 2, 4, 6], "key": "n"}}
    if kind == "stream":
        few["data"] = grain.MapDataset.source(rows).to_iter_dataset(grain.ReadOptions(0, 0))
    sources = {"few": few | {"weight": 1}, "many": {"data": range(100), "weight": 1}}
    dataset = grainmix.mix(sources, host_index=0, host_count=2)
    with iter(dataset) as records:
        first, state = take(records, 5), records.get_state()
        rest = take(records, 20)
    assert {record.source for record in first + rest} == {"many"}
    assert take(resumed(dataset, state), 20) == rest


def test_a_run_that_skips_partitions_and_excludes_by_path_can_be_traced(tmp_path):
    table = pa.table({"text": [[n + 1] * 4 for n in range(90)], "lang": ["en", "de", "fr"] * 30})
    pq.write_to_dataset(table, tmp_path / "t", ["lang"], basename_template="{i}.parquet")
    source = {"path": "t", "filter": [["lang", "!=", "de"]], "exclude": {"files": ["t/lang=fr"]}}
    (tmp_path / "m.json").write_text(json.dumps({"a": source}))
    with iter(grainmix.Loader(tmp_path / "m.json", global_batch_size=1, seq_len=4)) as batches:
        got = take(batches, 5)
        batches.save(tmp_path / "5")
    (tmp_path / "t/lang=en/1.parquet").write_bytes(b"later")
    (piece,) = grainmix.trace(tmp_path / "5", 3, ids=True, verify=True)["pieces"]
    assert piece["ids"] == got[3]["inputs"][0].tolist()


def test_thousands_of_files_are_counted_and_checked_without_staying_open(tmp_path):
    for number in range(2100):
        np.save(tmp_path / f"{number:04}.npy", np.array([[number, number]], np.uint16))
    mixture = {"a": {"path": tmp_path, "exclude": {"files": ["000?.npy"]}, "shuffle": False}}
    with iter(grainmix.mix(mixture)) as records:
        assert [record.value[0] for record in take(records, 2)] == [10, 11]
        state = records.get_state()
    np.save(tmp_path / "2000.npy", np.zeros((2, 2), np.uint16))
    with pytest.raises(GrainmixError, match=r"2000.npy had 1 records? when saved"):
        resumed(grainmix.mix(mixture), state)
