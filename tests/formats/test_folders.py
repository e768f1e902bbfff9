"""A folder means what its writer meant: each training record once, and nothing else."""

import gzip
import json
import os
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import grainmix
from grainmix import GrainmixError
from tests.formats import writers
from tests.support import resumed, take


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(*names, first=0):
    """A file of three records for each name. Returns the ids of each file's records."""
    ids = {}
    for number, name in enumerate(names, first):
        ids[name] = [10 * number + k for k in (1, 2, 3)]
        (path := Path("data", name)).parent.mkdir(parents=True, exist_ok=True)
        lines = "".join(json.dumps({"text": [n]}) + "\n" for n in ids[name]).encode()
        if name.endswith(".parquet"):
            pq.write_table(pa.table({"text": [[n] for n in ids[name]]}), path)
        else:
            path.write_bytes(gzip.compress(lines) if name.endswith(".gz") else lines)
    return ids


def source(path="data", **keys):
    return grainmix.mix({"a": {"path": path, "max_epochs": 1, "field": "text", **keys}})


def ids_of(records):
    return sorted(int(record.value[0]) for record in records)


def read(path="data", **keys):
    return ids_of(source(path, **keys))


def refusal(path="data", **keys):
    with pytest.raises(GrainmixError) as caught:
        read(path, **keys)
    return str(caught.value)


def as_advised(message, path="data"):
    """The source's keys, with the edit that a message gives."""
    if advice := re.search(r'Use the path (".*?")\.', message):
        return {"path": json.loads(advice[1])}
    return {"path": path, **json.loads("{" + re.search(r'"exclude": \{.*?\}', message)[0] + "}")}


def joined(ids):
    return sorted(n for some in ids.values() for n in some)


@pytest.mark.parametrize(
    ("train", "held"),
    [
        (["train.jsonl"], ["test.jsonl"]),
        (["train.jsonl"], ["dev.jsonl", "Test.jsonl"]),
        (["wiki.train.jsonl.gz"], ["wiki.valid.jsonl.gz"]),
        (["part-0.jsonl", "part-1.jsonl"], ["val.jsonl"]),
        (["web.jsonl"], ["web_eval.jsonl"]),
        (["a.jsonl", "b.jsonl"], [f"test{n}.jsonl" for n in range(5)]),
        (["code_train.jsonl", "web_train_2.jsonl"], ["code_val.jsonl"]),
        (
            [f"data/train-0000{n}-of-00002.parquet" for n in (0, 1)],
            ["data/validation-00000-of-00001.parquet"],
        ),
        (["train/0.jsonl", "train/1.jsonl"], ["test/0.jsonl"]),
        (["de/train/0.jsonl", "en/train/0.jsonl"], ["en/test/0.jsonl"]),
        (["train/0.jsonl", "train/more/1.jsonl"], ["test/0.jsonl"]),
        (["split=train/0.parquet"], ["split=test/0.parquet"]),
        (["validation.jsonl"], ["test.jsonl"]),
    ],
)
@pytest.mark.parametrize("path", ["data", "data/**"])
def test_several_splits_are_refused_with_an_edit_that_reads_one(train, held, path):
    wanted = write(*train)
    write(*held, first=50)
    assert "holds several splits" in (message := refusal(path))
    assert read(**as_advised(message, path)) == joined(wanted)


@pytest.mark.parametrize(
    "names",
    [
        ["books.jsonl", "dev_blogs.jsonl", "unit_tests.jsonl", "contest.jsonl", "latest.jsonl"],
        ["train.jsonl", "extra.jsonl"],
        ["test-0.jsonl", "test-1.jsonl"],
        ["de/train/a.jsonl", "en/train/blood_test.jsonl"],
        ["a_eval_train.jsonl", "b_eval_train.jsonl"],
    ],
)
def test_names_that_only_resemble_splits_are_read(names):
    ids = write(*names)
    assert read() == joined(ids)


def test_splits_that_are_named_one_by_one_or_excluded_are_not_refused():
    ids = write("train.jsonl", "test.jsonl")
    assert read(["data/train*", "data/test*"]) == joined(ids)
    assert read(exclude={"files": ["test*"]}) == ids["train.jsonl"]


def test_the_folder_that_pack_wrote_is_refused_with_the_file_to_train_on():
    write("a.jsonl", "b.jsonl")
    manifest = {"train": ["data/a.jsonl"], "valid": ["data/b.jsonl"], "test": None}
    Path("manifest.json").write_text(json.dumps(manifest))
    grainmix.pack("manifest.json", out="packed", seq_len=8)
    assert as_advised(refusal("packed")) == {"path": "packed/train.parquet"}


def test_the_splits_of_token_files_are_refused_too():
    for name in ("fineweb_train_000001", "fineweb_train_000002", "fineweb_val_000000"):
        writers.llmc(f"data/{name}", [[writers.EOS, 1]])
    assert as_advised(refusal()) == {"path": "data/fineweb_train_*.bin"}


def test_a_run_that_began_on_two_splits_goes_on_and_can_drop_one(caplog):
    ids = write("train.jsonl", "test.jsonl")
    with iter(source(["data/train.jsonl", "data/test.jsonl"])) as records:
        first, state = ids_of(take(records, 2)), records.get_state()
    rest = sorted(set(joined(ids)) - set(first))
    assert ids_of(resumed(source(), state)) == rest
    narrowed = resumed(source(**as_advised(caplog.text)), state)
    assert ids_of(narrowed) == [n for n in rest if n in ids["train.jsonl"]]


def test_a_split_a_copy_or_a_link_that_arrives_is_not_adopted():
    ids = write("train-0.jsonl")
    with iter(source(new_files="adopt")) as records:
        first, state = ids_of(take(records, 1)), records.get_state()
    ids |= write("train-1.jsonl", first=1)
    write("test.jsonl", "train-0.jsonl.gz", first=50)
    os.symlink("train-0.jsonl", "data/latest.jsonl")
    assert sorted(first + ids_of(resumed(source(new_files="adopt"), state))) == joined(ids)


@pytest.mark.parametrize("copy", ["a.jsonl.gz", "a.json", "a.json.gz"])
@pytest.mark.parametrize("path", ["data", "data/*"])
def test_a_file_beside_its_copy_is_refused_with_an_edit_that_reads_one(copy, path):
    write(copy)
    ids = write("a.jsonl", "b.jsonl")
    assert {copy, "a.jsonl"} <= set(re.split(r"[ ,]", message := refusal(path)))
    assert read(**as_advised(message, path)) == joined(ids)


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("path", ["data", "data/*.jsonl", ["data/a*", "data/[bl]*"]])
def test_a_file_with_two_names_is_read_once(link, path):
    ids = write("a.jsonl", "b.jsonl")
    link(os.path.abspath("data/a.jsonl"), "data/latest.jsonl")
    assert read(path) == joined(ids)


def test_links_to_folders_give_no_record_twice_and_no_endless_walk():
    ids = write("v1/a.jsonl", "v2/a.jsonl")
    os.symlink("v2", "data/latest")
    os.symlink("..", "data/v1/up")
    assert read() == read("data/*/a.jsonl") == joined(ids)


@pytest.mark.parametrize("path", ["data", "data/*"])
def test_json_files_are_read_if_they_hold_records_and_not_if_they_hold_notes(path):
    ids = write("a.jsonl", "b.json", "crash_report.json")
    files = {
        "one.json": {"text": [101]},
        "array.json": [{"text": [102]}, {"text": [103]}],
        "dataset_info.json": {"features": {"text": "list"}},
        "shard_stats.json": [{"file": "a", "rows": 3}, {"file": "b", "rows": 3}],
        "files.json": ["a.jsonl", "b.json"],
        "job.json": {"a": {"path": "."}},
    }
    for name, value in files.items():
        Path("data", name).write_text(json.dumps(value, indent=2))
    for name in ("README.md", "_SUCCESS", "a.jsonl.bak"):
        Path("data", name).write_text('{"text": [999]}\n')
    assert read(path) == [*joined(ids), 101, 102, 103]


def test_the_json_that_token_files_were_made_from_is_not_their_data():
    write("corpus.json")
    writers.megatron("data/corpus_text_document", [[7, 8]])
    assert writers.read("data") == [[7, 8]]


def test_a_pattern_that_matches_files_and_folders_reads_both():
    ids = write("a.jsonl", "more/b.jsonl", "far/down/c.json")
    assert read("data/*") == read("data/**") == joined(ids)


def test_a_folder_with_data_at_two_levels_is_refused_with_both_patterns():
    ids = write("a.jsonl", "b.jsonl")
    write("converted/a.parquet", first=50)
    assert read() == joined(ids)
    more = write("more/c.jsonl", first=2)
    assert "more/c.jsonl" in (message := refusal())
    assert read(**as_advised(message)) == joined(ids)
    assert '"data/**/*.jsonl"' in message
    assert read("data/**/*.jsonl") == read(["data", "data/more"]) == joined(ids | more)


@pytest.mark.parametrize("path", ["data", "data/*", "data/**", "data/**/*.parquet"])
def test_sparks_markers_and_failed_attempts_are_not_data(path):
    write("lang=en/part-0.parquet", "lang=de/year=1/part-0.parquet")
    write("_temporary/0/attempt_1/lang=en/part-0.parquet", ".staging/part-0.parquet", first=50)
    for name in ("_SUCCESS", "_committed_17", "lang=en/.part-0.parquet.crc"):
        Path("data", name).touch()
    table = pq.read_table("data", partitioning=None)
    assert read(path) == sorted(ids[0] for ids in table["text"].to_pylist())


def test_a_private_folder_is_read_if_the_path_names_it():
    ids = write("_kept/a.jsonl")
    assert read("data/_kept") == read("data/_*/*.jsonl") == joined(ids)
    assert "matches no file" in refusal("data/*/*.jsonl")


def test_a_run_keeps_the_files_that_it_began_with_whatever_they_look_like():
    ids = write("a.jsonl", "_temporary/a.jsonl", "a.jsonl.bak")
    with iter(source([f"data/{name}" for name in ids])) as records:
        first, state = ids_of(take(records, 2)), records.get_state()
    assert sorted(first + ids_of(resumed(source("data/**"), state))) == joined(ids)
