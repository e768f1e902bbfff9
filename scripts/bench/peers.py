"""What grainmix is measured against. Each gives the number of real tokens in each batch."""

import itertools
from typing import Any

import grain
import numpy as np
from array_record.python.array_record_module import ArrayRecordReader

from bench.measure import Bench
from bench.ours import ROWS, SEQ_LEN, real_tokens
from bench.race import Batches
from bench.workloads import WEIGHTS, Sources, files_of, standard_records
from grainmix.formats.example import parse_tokens


def six_arrays() -> Batches:
    """Fills a new batch with a constant: the least that any loader of six arrays must do."""
    while True:
        yield real_tokens({"inputs_segmentation": np.full((6, ROWS, SEQ_LEN), 1, np.int32)[1]})


def limit(sources: Sources) -> Batches:
    """ArrayRecord's shuffled reads and grainmix's decoding, with no mixing, packing or state."""
    options, rng = "readahead_buffer_size:0,max_parallelism:0", np.random.default_rng(0)
    paths = [path for source in sources.values() for path in files_of(source)]
    readers = [ArrayRecordReader(path, options, file_reader_buffer_size=1) for path in paths]
    for reader in itertools.cycle(readers):
        records = []
        for index in rng.integers(0, reader.num_records(), 256).tolist():
            reader.seek(index)
            records.append(reader.read())
        chunk = parse_tokens(records, "text")
        assert chunk is not None
        yield int((chunk.stops - chunk.starts).sum())


def tuned_grain(sources: Sources, threads: int = 0, workers: int = 0) -> Batches:
    """The six arrays by first-fit. It packs one feature and derives the rest from it.

    Records longer than a row are truncated, as Grain's packer requires.
    """
    reads = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=500 if threads else 0)
    parts = [
        grain.MapDataset.source(s.get("data") or grain.sources.ArrayRecordDataSource(files_of(s)))
        .shuffle(seed=0)
        .repeat()
        .map(_parse)
        .to_iter_dataset(reads)
        for s in sources.values()
    ]
    mixed = grain.IterDataset.mix(parts, [source["weight"] for source in sources.values()])
    packed = grain.experimental.FirstFitPackIterDataset(
        mixed, length_struct={"inputs": SEQ_LEN}, num_packing_bins=ROWS
    )
    dataset = packed.batch(ROWS).map(_six_arrays)
    if workers:
        dataset = dataset.mp_prefetch(
            grain.MultiprocessingOptions(workers, per_worker_buffer_size=4)
        )
    batches = iter(dataset)
    try:
        yield from map(real_tokens, batches)
    finally:
        batches.close()


def _parse(raw: bytes) -> dict[str, Any]:
    from grainmix.formats.example import Example  # protobuf's classes do not pickle

    ids = Example.FromString(raw).features.feature["text"].int64_list.value
    return {"inputs": np.asarray(ids, np.int32)[:SEQ_LEN]}


def _six_arrays(batch: dict[str, Any]) -> dict[str, Any]:
    segments, positions = batch["inputs_segment_ids"], batch["inputs_positions"]
    return {
        "inputs": batch["inputs"],
        "inputs_segmentation": segments,
        "inputs_position": positions,
        "targets": np.roll(batch["inputs"], -1, axis=1),
        "targets_segmentation": segments,
        "targets_position": positions,
    }


def zephon(bench: Bench) -> Batches:
    """First-fit, with tokens and positions. It gets its records decoded, cut and in memory."""
    from zephon import Pipeline
    from zephon.io import Dataset, InMemoryShard
    from zephon.work import MixtureSpec, StaticMixtureWorkSource

    datasets = [
        Dataset.from_dict(name, {0: InMemoryShard([{"tokens": ids[:SEQ_LEN] + 1} for ids in rows])})
        for name, rows in standard_records(bench).items()
    ]
    work = StaticMixtureWorkSource(
        datasets,
        MixtureSpec(WEIGHTS),
        chunk_size=bench.scaled(16384, 128),
        shuffle_within_shard=True,
        exhausted_policy="repeat",
        stop_after_passes=None,
    )
    pipeline = Pipeline(work).pack_flat(SEQ_LEN, num_bins=ROWS, pad_token_id=0).batch(ROWS)
    for batch in pipeline.options(runner="inline"):
        yield int(np.count_nonzero(batch.to_training(dtype=np.int32)["input_ids"]))
