"""Spark and Hive output reads as it does in PyArrow."""

import json
import shutil

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import grainmix
from tests.formats.writers import put, values

TABLE = pa.table(
    {
        "text": [f"doc {k:02}" for k in range(24)],
        "score": list(range(24)),
        "lang": ["en", "pt/BR é", None] * 8,
        "year": [2023] * 12 + [2024] * 12,
    }
)


@pytest.fixture
def corpus(tmp_path):
    pq.write_to_dataset(TABLE, tmp_path / "corpus", partition_cols=["lang", "year"])
    put(tmp_path / "corpus" / "_SUCCESS", b"")
    return tmp_path / "corpus"


def by_text(rows):
    return sorted(rows, key=lambda row: row["text"])


def test_partition_columns_are_fields(corpus):
    assert by_text(values(str(corpus))) == TABLE.to_pylist()
    assert {row["lang"] for row in values(f"{corpus}/lang=en/*/*.parquet")} == {"en"}


@pytest.mark.parametrize("names", [["007", "-2"], ["1", "x"], ["1", "3000000000"], ["1.5", "2"]])
def test_partition_columns_have_the_types_that_pyarrow_infers(tmp_path, names):
    for name in names:
        (tmp_path / f"key={name}").mkdir()
        pq.write_table(pa.table({"text": [name]}), tmp_path / f"key={name}" / "0.parquet")
    assert by_text(values(str(tmp_path))) == by_text(pq.read_table(tmp_path).to_pylist())


@pytest.mark.parametrize(
    "filter",
    [
        [("lang", "==", "en")],
        [("lang", "!=", "en"), ("year", ">", 2023)],
        [("lang", "in", ["en"]), ("score", "<", 7)],
        [[("year", "==", 2023)], [("score", ">=", 22)]],
    ],
)
def test_a_filter_keeps_the_rows_that_it_keeps_in_pyarrow(corpus, filter):
    wanted = TABLE.filter(pq.filters_to_expression(filter))["text"].to_pylist()
    assert sorted(values(str(corpus), field="text", filter=filter)) == wanted


def test_a_filter_does_not_open_the_files_that_it_rules_out(corpus):
    for file in corpus.glob("*/year=2023/*"):
        file.write_bytes(b"not Parquet")
    found = values(str(corpus), field="text", filter=[["year", "==", 2024]])
    assert sorted(found) == TABLE["text"].to_pylist()[12:]


def test_a_loosened_filter_reads_the_partitions_that_it_lets_in(corpus):
    def run(years):
        source = {"path": str(corpus), "field": "text", "filter": [["year", "in", years]]}
        return iter(grainmix.mix({"a": {**source, "max_epochs": 1}}))

    with run([2024]) as records:
        first, state = [next(records).value for _ in range(5)], records.get_state()
    with run([2023, 2024]) as records:
        records.set_state(state)
        assert sorted(first + [record.value for record in records]) == TABLE["text"].to_pylist()


def test_a_column_that_the_files_store_too_keeps_its_type(tmp_path):
    frame = pl.DataFrame({"text": ["a", "b"], "ok": [True, False], "code": ["01", "02"]})
    frame.write_parquet(tmp_path, partition_by=["ok", "code"])
    assert by_text(values(str(tmp_path))) == frame.to_dicts()
    for condition in ["ok", "==", True], ["code", "==", "01"]:
        assert values(str(tmp_path), field="text", filter=[condition]) == ["a"]


def test_the_only_stored_column_is_still_the_default_field(tmp_path):
    table = pa.table({"ids": [[1, 2], [3]], "shard": [0, 1]})
    pq.write_to_dataset(table, tmp_path, partition_cols=["shard"])
    assert [tokens.ids.tolist() for tokens in values(str(tmp_path), "bytes")] == [[1, 2], [3]]


def test_json_lines_have_partition_columns_too(tmp_path):
    for year, lines in (2023, ['{"n": 1}', " { }"]), (2024, ['{"n": 2}', '{"n": 3}']):
        put(tmp_path / f"year={year}" / "part-00000-a.json", "\n".join(lines).encode())
    assert json.dumps(values(str(tmp_path))[:2]) == '[{"year": 2023, "n": 1}, {"year": 2023}]'
    either = [[["year", "==", 2024], ["n", ">", 2]]]
    assert values(str(tmp_path), field="n", filter=either) == [3]


def test_a_folder_above_the_table_gives_no_field(corpus, tmp_path):
    moved = shutil.move(corpus, tmp_path / "run=3" / "corpus")
    assert by_text(values(str(moved))) == TABLE.to_pylist()
