"""The handler finds our state inside that of Grain's stages."""

import contextlib
import itertools
import shutil
from collections import Counter

import grain
import numpy as np
import pytest

import grainmix
from tests.support import assert_resumes, plain, take

HANDLER = grainmix.MixtureCheckpointHandler()
_folders = itertools.count()


def stream(weights, **options):
    sources = {name: {"data": [name] * 60, "weight": weight} for name, weight in weights.items()}
    return grainmix.mix({"sources": sources, "max_epochs": 1}, **options)


def key(record):
    return record.source, int(record.index)


@pytest.fixture
def carry(tmp_path):
    def carry(iterator, dataset):
        folder = tmp_path / str(next(_folders))
        folder.mkdir()
        HANDLER.save(folder, grainmix.MixtureSave(iterator))
        return HANDLER.restore(folder, grainmix.MixtureRestore(iter(dataset)))

    return carry


def with_stages(records):
    kept = records.filter(lambda r: r.index % 3).random_map(lambda r, _: r, seed=0)
    batches = kept.batch(4, batch_fn=lambda batch: [key(record) for record in batch])
    return grain.experimental.ThreadPrefetchIterDataset(batches, prefetch_buffer_size=3)


def with_workers(records, count):
    options = grain.MultiprocessingOptions(num_workers=count)
    return records.map(lambda record: (record.source, record.index)).mp_prefetch(options)


def test_stages_resume_exactly():
    assert_resumes(with_stages(stream({"a": 1, "b": 2})), 8)


def test_a_change_under_stages_loses_and_repeats_nothing(carry):
    first = iter(with_stages(stream({"a": 1, "b": 2})))
    early = take(first, 5)
    late = list(carry(first, with_stages(stream({"a": 5, "b": 1, "c": 1}))))
    seen = sorted(itertools.chain(*early, *late))
    assert seen == [(name, index) for name in "abc" for index in range(60) if index % 3]


def test_a_loader_under_a_map_is_resized(corpus, carry):
    mixture = corpus.add("a", [4] * 40).mixture({"a": 1}, max_epochs=1)

    def inputs(lanes):
        loader = grainmix.Loader(mixture, global_batch_size=4, seq_len=4, lanes=lanes)
        return loader.map(lambda batch: batch["inputs"][batch["inputs_segmentation"] > 0])

    first = iter(inputs(2))
    delivered = take(first, 3) + list(carry(first, inputs(4)))
    assert np.array_equal(np.sort(np.concatenate(delivered)), corpus.ids("a"))


@pytest.mark.slow
def test_workers_resume_exactly_and_go_through_changes_of_mixture_and_count(carry):
    iterator = iter(with_workers(stream({"a": 1, "b": 2}), 2))
    seen = take(iterator, 1)  # the second worker has not delivered yet
    again = carry(iterator, with_workers(stream({"a": 1, "b": 2}), 2))
    seen += take(iterator, 20)
    assert take(again, 20) == seen[1:]
    iterator.close()

    iterator = carry(again, with_workers(stream({"a": 3, "c": 1}), 3))
    again.close()
    again = carry(iterator, with_workers(stream({"a": 3, "b": 1, "c": 1}), 2))  # none delivered
    seen += take(again, 1)
    iterator = carry(again, stream({"a": 1, "b": 1, "c": 1}))
    again.close()
    seen += map(key, iterator)
    assert Counter(seen) == Counter(itertools.product("abc", range(60)))


def test_a_stage_that_holds_records_resumes_unchanged_and_refuses_a_change(carry):
    def shuffled(weights):
        return grain.experimental.WindowShuffleIterDataset(stream(weights), window_size=16, seed=0)

    first = iter(shuffled({"a": 1, "b": 2}))
    take(first, 21)
    with pytest.raises(grainmix.GrainmixError, match=r"a window shuffle.*lose or repeat"):
        carry(first, shuffled({"a": 2, "b": 1}))
    assert plain(list(carry(first, shuffled({"a": 1, "b": 2})))) == plain(list(first))


def test_a_change_is_refused_before_any_worker_gets_it(carry):
    first = iter(with_workers(stream({"a": 1, "b": 2}), 2))
    with pytest.raises(grainmix.GrainmixError, match='on_change="strict"'):
        carry(first, with_workers(stream({"a": 2, "b": 1}, on_change="strict"), 2))


def test_an_iterator_without_a_mixture_is_refused():
    with pytest.raises(grainmix.GrainmixError, match="has 0 grainmix iterators"):
        grainmix.MixtureSave(iter(grain.MapDataset.range(4)))


@pytest.mark.slow
def test_an_update_stays_in_force_when_restored_under_workers(carry):
    def endless():
        return grainmix.mix({name: {"data": [name] * 60, "weight": 1} for name in "ab"})

    first = iter(endless())
    first.update(first.mixture.with_weights({"a": 9}))
    with contextlib.closing(carry(first, with_workers(endless(), 2))) as again:
        counts = Counter(source for source, _ in take(again, 200))
    assert abs(counts["a"] - 180) <= 2


def test_data_may_move_under_a_stage_that_holds_records(corpus, carry):
    def shuffled(folder):
        records = grainmix.mix({"sources": {"a": str(folder)}, "max_epochs": 1})
        return grain.experimental.WindowShuffleIterDataset(records, window_size=16, seed=0)

    corpus.add("a", [3] * 60)
    first = iter(shuffled(corpus.folder / "a"))
    take(first, 21)
    moved = shutil.copytree(corpus.folder / "a", corpus.folder / "elsewhere")
    assert plain(list(carry(first, shuffled(moved)))) == plain(list(first))
