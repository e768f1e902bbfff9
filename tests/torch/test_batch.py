"""The logic of the PyTorch adapter that needs no PyTorch."""

import importlib.util
import itertools

import numpy as np
import pytest

import grainmix
import grainmix.torch
from grainmix.torch.batch import NO_LOSS, micro_batches, model_inputs
from grainmix.torch.ranks import blocks_of_mesh
from tests.support import lengths


def loader_of(corpus, **options):
    mixture = corpus.add("a", lengths(60)).mixture({"a": 1}, max_epochs=1)
    return grainmix.Loader(mixture, global_batch_size=4, seq_len=32, **options)


@pytest.mark.parametrize("packing", ["best_fit", "concat", "none"])
def test_every_token_but_a_records_first_is_a_target_once_and_follows_its_input(corpus, packing):
    targets = []
    for inputs in map(model_inputs, loader_of(corpus, packing=packing)):
        scored = inputs["shift_labels"] != NO_LOSS
        assert (inputs["shift_labels"] == inputs["input_ids"] + 1)[scored].all()
        targets += inputs["shift_labels"][scored].tolist()
        labelled = inputs["labels"] != NO_LOSS
        assert (inputs["labels"] == inputs["input_ids"])[labelled].all()
        assert (labelled == (inputs["position_ids"] > 0) & (inputs["input_ids"] > 0)).all()
    assert sorted(targets) == np.concatenate([ids[1:] for ids in corpus.records["a"]]).tolist()


@pytest.mark.parametrize("packing", ["best_fit", "concat", "none"])
def test_cumulative_lengths_and_positions_mark_the_same_documents(corpus, packing):
    with iter(loader_of(corpus, packing=packing)) as batches:
        for inputs in map(model_inputs, batches):
            bounds = inputs["cu_seq_lens_q"]
            assert (bounds.dtype, bounds[0], bounds[-1]) == (np.int32, 0, 4 * 32)
            assert inputs["max_length_k"] == np.diff(bounds).max()
            spans = list(itertools.pairwise(bounds.tolist()))
            for number, (start, stop) in enumerate(spans):
                assert inputs["position_ids"].ravel()[start:stop].tolist() == [*range(stop - start)]
                assert set(inputs["seq_idx"].ravel()[start:stop]) == {number}
            real = [span for span in spans if inputs["input_ids"].ravel()[span[0]]]
            places = ((32 * p.row + p.column, p.stop - p.first) for p in batches.origins())
            assert real == sorted((start, start + size) for start, size in places)
            assert len(spans) <= len(real) + 4  # a row's padding is one document


@pytest.mark.parametrize("packing", ["best_fit", "concat", "none"])
def test_padded_documents_have_lengths_that_context_parallelism_can_divide(corpus, packing):
    targets = []
    for arrays in loader_of(corpus, packing=packing, pad_documents_to=4):
        inputs = model_inputs(arrays, multiple=4)
        assert not (inputs["cu_seq_lens_q"] % 4).any()
        assert (inputs["labels"][inputs["input_ids"] == 0] == NO_LOSS).all()
        is_real = arrays["inputs_segmentation"] > 0
        assert (inputs["position_ids"] == arrays["inputs_position"])[is_real].all()
        targets += inputs["shift_labels"][inputs["shift_labels"] != NO_LOSS].tolist()
    assert sorted(targets) == np.concatenate([ids[1:] for ids in corpus.records["a"]]).tolist()


def test_a_prompt_has_no_labels():
    records = {"a": {"data": [{"p": "ab", "c": "cd"}], "prompt": "p", "completion": "c"}}
    loader = grainmix.Loader(records, global_batch_size=1, seq_len=8, tokenizer="bytes")
    labels = model_inputs(next(iter(loader)))["labels"]
    assert labels.tolist() == [[NO_LOSS] * 3 + [*b"cd", 257] + [NO_LOSS] * 2]


def test_micro_batches_hold_each_row_once():
    parts = micro_batches({"inputs": np.arange(7)}, 3)
    assert [part["inputs"].tolist() for part in parts] == [[0, 1, 2], [3, 4], [5, 6]]


@pytest.mark.parametrize(
    ("data_dims", "blocks"),
    [
        ("dp", [0, 0, 0, 0, 1, 1, 1, 1]),
        (["fsdp"], [0, 1, 0, 1, 0, 1, 0, 1]),
        (["dp", "fsdp"], [0, 1, 0, 1, 2, 3, 2, 3]),
        ([], [0] * 8),
    ],
)
def test_ranks_share_rows_unless_they_differ_along_a_data_dimension(data_dims, blocks):
    found = blocks_of_mesh(np.arange(8).reshape(2, 2, 2), ("dp", "tp", "fsdp"), data_dims)
    assert found == dict(enumerate(blocks))


@pytest.mark.parametrize(
    ("names", "data_dims", "message"),
    [
        (("data", "tp"), None, r'Say which .* data_dims=\["data"\]'),
        (("data", "tp"), "dta", 'Did you mean "data"'),
        (None, "data", "mesh_dim_names"),
    ],
)
def test_the_data_dimensions_are_never_guessed(names, data_dims, message):
    with pytest.raises(grainmix.GrainmixError, match=message):
        blocks_of_mesh([[0, 1], [2, 3]], names, data_dims)


@pytest.mark.skipif(importlib.util.find_spec("trl"), reason="TRL is installed")
def test_a_missing_package_names_its_install_command():
    with pytest.raises(grainmix.GrainmixError, match=r'pip install "\.\[trl\]"'):
        _ = grainmix.torch.SFTTrainer
