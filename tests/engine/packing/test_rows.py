"""What stands in a batch."""

import numpy as np
import pytest

import grainmix
from tests.support import ledgered, lengths, plain, take, tokens_of


def batches(records, rows=1, **options):
    mixture = {"a": {"data": records, "max_epochs": 1, "shuffle": False}}
    return iter(grainmix.Loader(mixture, global_batch_size=rows, **options))


def test_a_batch_has_maxtexts_six_arrays():
    (batch,) = batches([[5, 0, 7], [2**31 - 1, 9]], seq_len=7)
    assert {(array.dtype, array.shape) for array in batch.values()} == {(np.dtype("int32"), (1, 7))}
    assert {name: row for name, (row,) in plain(batch).items()} == {
        "inputs": [5, 0, 7, 2**31 - 1, 9, 0, 0],
        "inputs_segmentation": [1, 1, 1, 2, 2, 0, 0],
        "inputs_position": [0, 1, 2, 0, 1, 0, 0],
        "targets": [0, 7, 0, 9, 0, 0, 0],
        "targets_segmentation": [1, 1, 0, 2, 0, 0, 0],
        "targets_position": [0, 1, 2, 0, 1, 0, 0],
    }


@pytest.mark.parametrize("dtype", ["<i4", ">i4", "u2", "i8"])
@pytest.mark.parametrize("wrap", [np.asarray, grainmix.Tokens])
def test_arrays_of_any_layout_give_their_values(dtype, wrap):
    ids = np.arange(1, 9).astype(dtype)
    (batch,) = batches([wrap(ids[::2]), wrap(ids[::-2])], seq_len=8)
    assert batch["inputs"].tolist() == [[1, 3, 5, 7, 8, 6, 4, 2]]
    assert all(array.flags.writeable for array in batch.values())


@pytest.mark.parametrize("packing", ["best_fit", "concat", "none"])
def test_every_token_but_a_records_first_is_a_target_once(corpus, packing):
    mixture = corpus.add("a", lengths(80, 30)).mixture({"a": 1}, max_epochs=1)
    targets = []
    for batch in grainmix.Loader(mixture, global_batch_size=3, seq_len=16, packing=packing):
        scored = batch["targets_segmentation"] > 0
        assert (batch["targets"][scored] == batch["inputs"][scored] + 1).all()
        assert (batch["targets_segmentation"][scored] == batch["inputs_segmentation"][scored]).all()
        targets += batch["targets"][scored].tolist()
    assert sorted(targets) == [i for record in corpus.records["a"] for i in record[1:]]


@pytest.mark.parametrize(
    ("packing", "rows"),
    [
        ("best_fit", [[1, 1, 1, 4, 4], [2, 2, 2, 2, 3]]),
        ("concat", [[1, 1, 1, 2, 2], [2, 2, 3, 4, 4]]),
        ("none", [[1, 1, 1, 0, 0], [2, 2, 2, 2, 0], [3, 0, 0, 0, 0], [4, 4, 0, 0, 0]]),
    ],
)
def test_each_packing_fills_rows_by_its_rule(packing, rows):
    packed = batches([[1] * 3, [2] * 4, [3], [4] * 2], seq_len=5, packing=packing)
    assert [batch["inputs"][0].tolist() for batch in packed] == rows


@pytest.mark.parametrize("packing", ["best_fit", "concat", "none"])
@pytest.mark.parametrize(
    ("overflow", "kept", "counts"),
    [
        ("split", [1, 2, 3, 4, 5, 6, 7, 8, 9], {"records": 2, "dropped_records": 1}),
        (
            "truncate",
            [1, 2, 3, 4, 5, 6],
            {"records": 2, "truncated_records": 1, "truncated_tokens": 3, "dropped_records": 1},
        ),
        ("drop", [1, 2], {"records": 1, "dropped_records": 2, "dropped_tokens": 7}),
    ],
)
def test_what_is_truncated_or_dropped_is_counted_and_warned_of(
    packing, overflow, kept, counts, caplog
):
    records = ledgered([[1, 2], [3, 4, 5, 6, 7, 8, 9], []])
    packed = batches(records, seq_len=4, packing=packing, overflow=overflow)
    assert sorted(tokens_of(packed)) == kept
    rest = {"tokens": len(kept), "passes": 1, "share": 1, "exhausted": True}
    assert {key: n for key, n in packed.stats()["a"].items() if n} == counts | rest
    assert ("truncated" in caplog.text) == (overflow == "truncate")
    assert "dropped" in caplog.text


@pytest.mark.parametrize("packing", ["best_fit", "concat"])
def test_a_row_has_at_most_max_segments(packing):
    packed = list(
        batches([[k] for k in range(30)], seq_len=8, packing=packing, max_segments_per_seq=3)
    )
    assert [batch["inputs_segmentation"].max() for batch in packed] == [3] * 10


def test_best_fit_fills_99_percent_of_a_row_on_lognormal_lengths():
    ones = np.ones(100_000, np.int32)
    sizes = np.random.default_rng(0).lognormal(6.1, 0.95, 8000).astype(int) + 1
    packed = take(batches([ones[:n] for n in sizes], rows=32, seq_len=2048), 60)
    assert len(tokens_of(packed)) / (60 * 32 * 2048) >= 0.99


@pytest.mark.parametrize(
    ("options", "ids"),
    [
        ({}, [256, 195, 169, 257]),
        ({"add_bos": False}, [195, 169, 257]),
        ({"add_eos": False}, [256, 195, 169]),
    ],
)
def test_text_gets_bos_and_eos_unless_they_are_off(options, ids):
    assert tokens_of(batches(["é"], seq_len=8, tokenizer="bytes", **options)).tolist() == ids


def test_a_source_that_can_give_nothing_is_an_error_and_not_a_hang():
    loader = grainmix.Loader({"a": [[1] * 9]}, global_batch_size=1, seq_len=4, overflow="drop")
    with pytest.raises(grainmix.GrainmixError, match=r'"a": .* can give nothing'):
        next(iter(loader))
