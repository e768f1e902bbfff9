"""A filter, a key or a refusal that holds for a file also holds for its conversion."""

import datetime
import decimal
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from grainmix import GrainmixError, convert
from tests.formats.writers import put, tfrecord, values

RECORDS = [
    {
        "text": f"doc {k}",
        "score": None if k == 3 else k / 10,
        "ok": k % 2 == 0,
        "meta": None if k == 4 else {"lang": ["en", "de", None][k % 3], "rank": k + 0.5},
    }
    for k in range(12)
]
FILTERS = [
    ["score", "<=", 0.1],
    ["score", "in", [0.7, None]],
    ["ok", "==", True],
    ["meta.lang", "!=", "en"],
    ["meta.rank", ">", 3],
]
PARQUET_FILTERS = [
    ["day", ">=", "2024-01-10"],
    ["crawl.time", "<", "2024-01-01T05:00:00+02:00"],
    ["price", ">", 9],
    ["shard", "==", 1],
]


def jsonl(path, records):
    return put(path, "\n".join(map(json.dumps, records)).encode())


def check_same(path, out, filters):
    converted = convert(path, out, workers=0).entry["path"]
    for condition in filters:
        wanted = values(path, field="text", filter=[condition])
        assert 0 < len(wanted) < len(RECORDS)
        assert [t.decode() for t in values(converted, field="text", filter=[condition])] == wanted
    return converted


def test_filters_on_jsonl_hold_for_its_conversion(tmp_path):
    converted = check_same(jsonl(tmp_path / "a.jsonl", RECORDS), tmp_path / "out", FILTERS)
    left = values(converted, field="text", exclude={"key": "meta.lang", "records": ["en", "de"]})
    assert left == [b"doc 2", b"doc 4", b"doc 5", b"doc 8", b"doc 11"]
    with pytest.raises(GrainmixError, match=r'"scroe", which the record lacks.*"score"'):
        values(converted, filter=[["scroe", "not in", [1]]])


def test_filters_on_partitioned_parquet_hold_for_its_conversion(tmp_path):
    rows = [
        record
        | {
            "day": datetime.date(2024, 1, k + 1),
            "crawl": {"time": datetime.datetime(2024, 1, 1, k, tzinfo=datetime.UTC)},
            "price": decimal.Decimal(f"{k}.10"),
            "shard": k // 6,
        }
        for k, record in enumerate(RECORDS)
    ]
    pq.write_to_dataset(pa.Table.from_pylist(rows), tmp_path / "in", partition_cols=["shard"])
    check_same(str(tmp_path / "in"), tmp_path / "out", FILTERS + PARQUET_FILTERS)


def test_dates_in_shards_without_types_are_compared_as_dates(tmp_path):
    days = [{"text": str(k), "day": f'"2024-01-0{k}"'} for k in (1, 2, 3)]
    path = tfrecord(tmp_path / "a", days)
    assert values(path, field="text", filter=[["day", "<", "2024-01-03"]]) == [b"1", b"2"]


def test_a_part_that_would_be_left_out_is_refused_before_or_after_converting(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", [{"q": "Depth?", "a": "Nine.", "images": ["chart.png"]}])
    names = {"prompt": "q", "completion": "a"}
    as_text = convert(path, tmp_path / "text", workers=0, **names).entry
    with pytest.raises(GrainmixError, match='"images"'):
        values(tokenizer="bytes", **as_text)
    options = {"tokenizer": "bytes", "workers": 0, **names}
    with pytest.raises(GrainmixError, match='add --allow-unused "images"'):
        convert(path, tmp_path / "ids", **options)
    assert convert(path, tmp_path / "ids", allow_unused=["images"], **options).records == 1


def test_a_lone_field_of_messages_is_not_tokenized_as_text(tmp_path):
    chat = [{"role": "user", "content": "Depth?"}, {"role": "assistant", "content": "Nine."}]
    path = jsonl(tmp_path / "a.jsonl", [{"chat": json.dumps(chat)}])
    with pytest.raises(GrainmixError, match="a chat's tokens need a loss mask"):
        convert(path, tmp_path / "out", tokenizer="bytes", workers=0)
