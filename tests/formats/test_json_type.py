"""Arrow's JSON type is decoded wherever a value is used."""

import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from grainmix import GrainmixError
from tests.formats import writers
from tests.formats.writers import put, values

CHATS = [
    {
        "id": "a",
        "meta": {"score": 4.5},
        "messages": [
            {"role": "user", "content": "Two lines?"},
            {"role": "assistant", "content": 'Low tide\n"High" tide'},
        ],
    },
    {
        "id": 7,
        "meta": {"score": 1, "note": None},
        "messages": [
            {"role": "user", "content": "One?", "name": "Ann"},
            {"role": "assistant", "content": [{"type": "text", "text": "Slack water"}]},
        ],
    },
]


@pytest.fixture(params=["parquet", "arrow"])
def chats(request, tmp_path):
    """`CHATS`, as Hugging Face's `datasets` stores them."""
    dataset = datasets.Dataset.from_list(CHATS, on_mixed_types="use_json")
    assert "arrow.json" in str(dataset.data.schema.field("messages"))
    path = str(tmp_path / f"chats.{request.param}")
    (dataset.to_parquet if request.param == "parquet" else dataset.save_to_disk)(path)
    return path


def test_json_cells_read_as_the_same_records_do_from_jsonl(chats, tmp_path):
    jsonl = put(tmp_path / "chats.jsonl", "\n".join(map(json.dumps, CHATS)).encode())
    assert values(chats) == CHATS
    ours, plain = (values(path, "bytes", messages="messages") for path in (chats, jsonl))
    assert [(t.ids.tolist(), t.loss.tolist()) for t in ours] == [
        (t.ids.tolist(), t.loss.tolist()) for t in plain
    ]


def test_filters_and_keys_see_into_json_cells(chats):
    assert values(chats, field="id", filter=[["meta.score", ">", 2]]) == ["a"]
    assert values(chats, field="id", exclude={"key": "id", "records": ["a"]}) == [7]


def test_json_is_decoded_in_structs_maps_and_lists_and_plain_text_is_not(tmp_path):
    cells = pa.array(['"a"', None, "[1]", "null"]).cast(pa.json_())
    inner = pa.StructArray.from_arrays([cells, pa.array(['"b"'] * 4)], ["json", "text"])
    table = {
        "list": pa.LargeListArray.from_arrays([0, 4], inner),
        "map": pa.MapArray.from_arrays([0, 4], list("wxyz"), cells),
        "fixed": pa.FixedSizeListArray.from_arrays(cells, 4),
    }
    decoded = ["a", None, [1], None]
    (row,) = values(writers.arrow(tmp_path / "x", table))
    assert row["list"] == [{"json": value, "text": '"b"'} for value in decoded]
    assert (row["map"], row["fixed"]) == (list(zip("wxyz", decoded, strict=True)), decoded)


def test_a_json_cell_that_is_not_json_is_a_bad_record(tmp_path):
    column = pa.array(['"a"', "{oops", '"c"']).cast(pa.json_())
    pq.write_table(pa.table({"text": column}), path := tmp_path / "x.parquet")
    with pytest.raises(GrainmixError, match=r'row 1: field "text" has the JSON type and is not'):
        values(str(path), "bytes")
