"""Large blends run within the limits on descriptors and memory, and `close` leaves nothing open."""

import errno
import gc
import os
import resource
import tracemalloc

import numpy as np
import psutil
import pytest
from array_record.python.array_record_module import ArrayRecordWriter

import grainmix
from grainmix import GrainmixError
from grainmix.formats.example import encode_raw
from grainmix.storage import datafile, faults, pool
from tests.formats import writers
from tests.formats.test_index import ALL, EVERY
from tests.support import take, tokens_of


def descriptors():
    return psutil.Process().num_fds()


def shards(folder, kind, count):
    """The source, and all its ids."""
    (writer, keys), ids = EVERY[kind], np.arange(100, 100 + 6 * count).reshape(count, 2, 3)
    paths = [writer(folder / f"{k:03}", docs.tolist()) for k, docs in enumerate(ids)]
    keys = keys | ({"separator": -1} if "separator" in keys else {})  # each file is one document
    return {"path": paths, "max_epochs": 1, **keys}, ids.ravel().tolist()


def batches(mixture, **options):
    return iter(grainmix.Loader(mixture, global_batch_size=4, seq_len=8, **options))


@pytest.mark.parametrize("on_network", [False, True])
@pytest.mark.parametrize("kind", ["megatron", "ids", "array_record", "parquet", "jsonl"])
def test_loaders_together_keep_at_most_half_the_descriptors(
    tmp_path, monkeypatch, kind, on_network
):
    monkeypatch.setattr(datafile, "is_on_network", lambda path: on_network)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (32, 32))
    source, ids = shards(tmp_path, kind, 30)
    before = descriptors()
    with batches({"a": source}, lanes=4) as first, batches({"a": source}, prefetch=0) as second:
        found = take(first, 2), take(second, 2)
        assert descriptors() - before <= 16
        for taken, rest in zip(found, (first, second), strict=True):
            assert sorted(set(tokens_of([*taken, *rest]).tolist()) & set(ids)) == ids


def test_more_token_files_than_may_be_mapped_give_the_same_batches(tmp_path, monkeypatch):
    source, _ = shards(tmp_path, "megatron", 30)
    expected = tokens_of(batches({"a": source})).tolist()
    monkeypatch.setattr(pool, "MOST_MAPS", 6)
    assert tokens_of(batches({"a": source})).tolist() == expected


@pytest.mark.parametrize("kind", ALL)
def test_close_closes_the_files_without_the_garbage_collector(tmp_path, kind):
    source, _ = shards(tmp_path / "data", kind, 6)
    process = psutil.Process()
    gc.disable()
    try:
        with batches({"a": source}) as iterator:
            next(iterator)
        held = [file.path for file in (*process.open_files(), *process.memory_maps())]
    finally:
        gc.enable()
    assert [path for path in held if path.startswith(str(tmp_path / "data"))] == []


def test_running_out_of_descriptors_blames_no_file(tmp_path, monkeypatch):
    def refuse(path):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    source, ids = shards(tmp_path, "megatron", 4)
    iterator = batches({"a": source})
    with monkeypatch.context() as patch:
        patch.setattr(faults, "RETRY_SECONDS", (0,))
        patch.setattr(datafile, "map_file", refuse)
        with pytest.raises(GrainmixError, match="Raise `ulimit -n`") as caught:
            next(iterator)
    assert "exclude" not in str(caught.value)
    assert sorted(tokens_of(iterator)) == ids


@pytest.mark.parametrize("kind", ["megatron", "array_record"])
@pytest.mark.parametrize("is_slow", [False, True])
def test_books_after_short_records_are_read_a_few_at_a_time(tmp_path, monkeypatch, kind, is_slow):
    monkeypatch.setattr("grainmix.sources.fetching._SLOW_READ_SECONDS", -1 if is_slow else 60)

    def write(stem, docs):
        if kind == "megatron":
            return writers.megatron(stem, docs)
        writer = ArrayRecordWriter(path := f"{stem}.array_record", "group_size:1,zstd:1")
        for doc in docs:
            writer.write(encode_raw(np.asarray(doc, np.int32)))
        writer.close()
        return path

    books = [np.full(50_000, 300)] * (400 if kind == "megatron" else 200)
    paths = [write(tmp_path / "0", [[7]] * 6000), write(tmp_path / "1", books)]
    with iter(grainmix.mix({"a": {"path": paths}}, shuffle=False)) as records:
        take(records, 100)
        tracemalloc.start()
        try:
            lengths = [len(next(records).value) for _ in range(5905)]
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    loads = 2 if is_slow else 1  # slow storage keeps one more in the background
    assert peak < loads * (18 << 20)
    assert lengths == [1] * 5900 + [50_000] * 5
