"""`pad_documents_to` begins every segment at a multiple, and loses no token."""

import numpy as np
import pytest

import grainmix
from tests.support import assert_resumes, lengths, resumed, take, tokens_of

SHAPE = {"global_batch_size": 4, "seq_len": 32, "pad_documents_to": 8}


def starts_of(batch):
    segments = batch["inputs_segmentation"]
    return np.nonzero((np.diff(segments, prepend=0) != 0) & (segments > 0))[1]


@pytest.mark.parametrize(
    "options", [{}, {"packing": "concat"}, {"balance_steps": 3, "lanes": 2}], ids=str
)
def test_segments_begin_at_multiples_through_a_resume_with_another_multiple(corpus, options):
    mixture = corpus.add("a", lengths(120, mean=14)).mixture({"a": 1}, max_epochs=1)
    loader = grainmix.Loader(mixture, **SHAPE, **options)
    assert_resumes(loader, 5)
    with iter(loader) as batches:
        first = take(batches, 4)
        for piece in batches.origins():
            ids = first[-1]["inputs"][piece.row, piece.column :][: piece.stop - piece.first]
            assert (
                ids.tolist() == corpus.records["a"][piece.index][piece.first : piece.stop].tolist()
            )
    later = grainmix.Loader(mixture, **SHAPE | {"pad_documents_to": 4}, **options)
    rest = list(resumed(later, batches.get_state()))
    assert not np.concatenate([starts_of(batch) % 8 for batch in first]).any()
    assert set(np.concatenate([starts_of(batch) % 8 for batch in rest])) == {0, 4}
    assert np.array_equal(np.sort(tokens_of(first + rest)), corpus.ids("a"))


def test_each_document_of_a_packed_record_is_padded(corpus):
    corpus.add("a", [min(size, 9) for size in lengths(60, mean=5)])
    path = grainmix.pack(corpus.mixture({"a": 1}), corpus.folder / "out", seq_len=32)["train"].path
    batches = list(grainmix.Loader({"a": {"path": path, "max_epochs": 1}}, **SHAPE))
    assert not np.concatenate([starts_of(batch) % 8 for batch in batches]).any()
    assert np.array_equal(np.sort(tokens_of(batches)), corpus.ids("a"))


def test_the_plan_counts_the_padding(corpus):
    mixture = corpus.add("a", lengths(3000, mean=5)).mixture({"a": 1}, max_epochs=1)
    steps = len(list(grainmix.Loader(mixture, **SHAPE)))
    assert grainmix.plan(mixture, **SHAPE)["steps"] == pytest.approx(steps, rel=0.01)


@pytest.mark.parametrize(("seq_len", "schedule"), [(30, []), (32, [{"step": 5, "seq_len": 36}])])
def test_a_length_that_is_no_multiple_is_refused(seq_len, schedule):
    mixture = {"sources": {"a": {"data": [[1, 2]]}}, "schedule": schedule}
    with pytest.raises(grainmix.GrainmixError, match="does not divide seq_len"):
        next(iter(grainmix.Loader(mixture, **SHAPE | {"seq_len": seq_len})))
