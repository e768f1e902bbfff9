"""Pre-tokenized files keep their masks and boundaries."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import grainmix
from grainmix import GrainmixError
from tests.support import write_array_record
from tests.text.texts import one_pass, values, write_jsonl

IDS = [5, 6, 7, 8, 9, 10]
MASK = [0, 0, 0, 1, 1, 1]


def write(kind, folder, records):
    if kind == "jsonl":
        return {"path": write_jsonl(folder / "a.jsonl", records)}
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(records), folder / "a.parquet")
        return {"path": folder / "a.parquet"}
    if kind == "array_record":
        return {"path": write_array_record(folder / "a.array_record", records)}
    if kind == "memory":
        return {"data": records}
    options = {"tokenizer": "bytes"} if kind == "tokenized" else {"field": "input_ids"}
    path = write_jsonl(folder / "a.jsonl", records)
    return grainmix.convert(path, folder / "out", **options).entry


def rows(entry, **options):
    loader = grainmix.Loader(
        one_pass(entry), global_batch_size=1, seq_len=8, packing="none", shuffle=False, **options
    )
    with iter(loader) as batches:
        return [{name: array[0] for name, array in batch.items()} for batch in batches]


def predicted(row):
    return row["targets"][row["targets_segmentation"] > 0].tolist()


KINDS = ["jsonl", "parquet", "array_record", "memory", "converted", "tokenized"]


@pytest.mark.parametrize("kind", KINDS)
def test_every_format_keeps_a_mask(kind, tmp_path):
    entry = write(kind, tmp_path, [{"input_ids": IDS, "labels": [-100] * 3 + IDS[3:]}])
    assert list(map(predicted, rows(entry))) == [[8, 9, 10]]
    assert list(map(predicted, rows(entry | {"train_on": "all"}))) == [IDS[1:]]
    (tokens,) = values(entry | {"field": "input_ids"})
    assert tokens.loss.tolist() == MASK


@pytest.mark.parametrize(
    ("masks", "expected"),
    [
        ({"loss_mask": MASK}, [8, 9, 10]),
        ({"loss_mask": [float(flag) for flag in MASK]}, [8, 9, 10]),
        ({"completion_mask": [bool(flag) for flag in MASK]}, [8, 9, 10]),
        ({"assistant_masks": [0, 1, 0, 1, 0, 1], "completion_mask": MASK}, [8, 10]),
        ({"labels": [-100, -100, 8, 9, 10, -100]}, [8, 9, 10]),
        ({"labels": 3}, IDS[1:]),
        ({"labels": ["news", "sport"]}, IDS[1:]),
        ({"labels": None, "attention_mask": [0, 1, 1, 1, 0, 0]}, [7, 8]),
        ({"attention_mask": [1, 1, 2, 2, 2, 0]}, [6, 8, 9]),
        ({"seq_lengths": [2, 4]}, [6, 8, 9, 10]),
    ],
)
def test_each_kind_of_mask_decides_the_targets(masks, expected):
    assert list(map(predicted, rows({"data": [{"input_ids": IDS, **masks}]}))) == [expected]


def test_a_mask_that_only_a_later_record_has_is_kept(tmp_path):
    records = [{"input_ids": IDS}, {"input_ids": IDS, "loss_mask": MASK}]
    found = rows(write("array_record", tmp_path, records))
    assert list(map(predicted, found)) == [IDS[1:], [8, 9, 10]]


@pytest.mark.parametrize("kind", ["parquet", "converted", "tokenized"])
def test_megatron_bridge_rows_train_on_what_its_own_collator_would(kind, tmp_path):
    """Its writer moves each mask one token to the left, to line up with the labels."""
    documents = [([11, 12, 13, 14], [0, 0, 1, 1]), ([21, 22, 23], [0, 1, 1])]
    row = {
        "input_ids": [token for ids, _ in documents for token in ids],
        "loss_mask": [flag for _, mask in documents for flag in (*mask[1:], 0)],
        "seq_start_id": [0, 4],
    }
    (found,) = rows(write(kind, tmp_path, [row]))
    assert predicted(found) == [13, 14, 22, 23]
    assert found["inputs_position"].tolist() == [0, 1, 2, 3, 0, 1, 2, 0]


@pytest.mark.parametrize(
    ("masks", "cause"),
    [
        ({"loss_mask": [1, 1]}, "2 values for 6 ids"),
        ({"loss_mask": "yes"}, "'yes' for 6 ids"),
        ({"loss_mask": [0.5] * 6}, "a mask is 0 or 1"),
        ({"labels": [1, 2, 3]}, "3 values for 6 ids"),
        ({"labels": [1] * 6}, "other values than the ids"),
        ({"seq_start_id": [0, 9]}, "does not divide"),
        ({"seq_lengths": [2, 2]}, "does not divide"),
    ],
)
def test_a_mask_that_does_not_fit_makes_the_record_bad(masks, cause):
    with pytest.raises(GrainmixError, match=f"record 0: field .*{cause}"):
        rows({"data": [{"input_ids": IDS, **masks}]})


@pytest.mark.parametrize("kind", KINDS[:4])
@pytest.mark.parametrize("value", [-100, -1, 1 << 31])
def test_a_value_that_is_no_token_id_is_never_delivered(kind, value, tmp_path):
    entry = write(kind, tmp_path, [{"ids": IDS}, {"ids": [5, value, 7]}])
    with pytest.raises(GrainmixError, match=f"holds {value}, which"):
        rows(entry)
    assert list(map(predicted, rows(entry, on_bad_record="skip"))) == [IDS[1:]]
    assert len(values(entry, tokenizer="bytes", on_bad_record="skip")) == 1


def test_a_transform_cannot_deliver_a_negative_id():
    entry = {"data": [0], "transform": lambda _: grainmix.Tokens(np.array([1, -100]))}
    with pytest.raises(GrainmixError, match="no token id"):
        rows(entry)


def test_raw_shards_refuse_to_lose_a_mask(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"input_ids": IDS, "loss_mask": MASK}])
    with pytest.raises(GrainmixError, match="Leave out --raw"):
        grainmix.convert(path, tmp_path / "out", raw=True)
