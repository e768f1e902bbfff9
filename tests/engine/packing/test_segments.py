"""Each document of a packed row counts towards `max_segments_per_seq`."""

import numpy as np
import pytest

import grainmix
from tests.support import Corpus, assert_resumes, lengths, resumed, take, tokens_of


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    short = [min(length, 8) for length in lengths(400, mean=4)]
    return Corpus(tmp_path_factory.mktemp("data")).add("a", short).add("b", lengths(30, mean=6))


@pytest.fixture(scope="module")
def files(corpus):
    return {
        most: grainmix.pack(
            corpus.mixture({"a": 1}),
            corpus.folder / f"packed-{most}",
            seq_len=64,
            max_segments_per_seq=most,
        )["train"].path
        for most in (4, None)
    }


def loader(corpus, path, most, own=None, **options):
    packed = {"path": path, "weight": 1, "overflow": own}
    mixture = corpus.mixture({"a": packed, "b": 1}, max_epochs=1)
    shape = {"global_batch_size": 2, "seq_len": 64, "max_segments_per_seq": most}
    return grainmix.Loader(mixture, **shape, **options)


def segments(batches):
    """The tokens of each segment, row by row."""
    rows = [zip(b["inputs"], b["inputs_segmentation"], strict=True) for b in batches]
    return [
        [ids[marks == k + 1].tolist() for k in range(marks.max())]
        for batch in rows
        for ids, marks in batch
    ]


@pytest.mark.parametrize("packing", ["best_fit", "concat", "none"])
@pytest.mark.parametrize(("packed_with", "most"), [(4, 4), (4, 6), (4, 1), (None, 4)])
def test_no_row_is_over_the_limit_and_every_document_comes_whole(
    corpus, files, packing, packed_with, most
):
    rows = segments(loader(corpus, files[packed_with], most, packing=packing))
    assert min(most, 4) <= max(map(len, rows)) <= most
    packed = sorted(ids for row in rows for ids in row if ids[0] < corpus.ids("b")[0])
    assert packed == [record.tolist() for record in corpus.records["a"]]


@pytest.mark.parametrize(("packing", "own"), [("best_fit", None), ("concat", "split")])
def test_a_run_that_cuts_packed_rows_resumes_exactly_and_loses_nothing(corpus, files, packing, own):
    dataset = loader(corpus, files[None], 14, own, packing=packing)
    assert_resumes(dataset, 6)
    batches = list(dataset)
    assert max(map(len, segments(batches))) == 14
    inputs = tokens_of(batches, truncated=True)  # a row's inner documents keep their last input
    assert len(inputs) == len(set(inputs))
    assert np.array_equal(np.unique(tokens_of(batches)), corpus.ids("a", "b"))


def test_pieces_that_were_drawn_without_counting_documents_are_cut_on_a_resume(corpus, files):
    before = iter(loader(corpus, files[None], 4))
    state, unlimited = before.get_state(), iter(loader(corpus, files[None], None))
    first = take(unlimited, 1)
    (lane,) = unlimited.get_state()["lanes"]  # as release 0.1 left it, with whole rows pending
    state |= {"step": 1, "lanes": [lane | {"digest": state["digest"]}]}
    rest = list(resumed(loader(corpus, files[None], 4), state))
    assert max(map(len, segments(rest))) == 4
    assert np.array_equal(np.sort(tokens_of(first + rest)), corpus.ids("a", "b"))
