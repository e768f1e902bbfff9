"""What grainmix is measured against. Each gives the number of real tokens in each batch."""

from collections.abc import Iterator, Mapping
from typing import Any

import grain
import numpy as np

import grainmix
from bench.workloads import ROWS, SEQ_LEN, WEIGHTS, Bench, Sources, files_of, standard_records
from grainmix.engine.catalog import open_sources
from grainmix.engine.reader import Reader
from grainmix.recipe.load import load_mixture
from grainmix.state.order import Order
from grainmix.text.decode import Reading


def real_tokens(batch: Mapping[str, Any]) -> int:
    return int(np.count_nonzero(batch["inputs_segmentation"]))


def loader(mixture: Any, **options: Any) -> Any:
    shape = {"global_batch_size": ROWS, "seq_len": SEQ_LEN, "host_index": 0, "host_count": 1}
    options = shape | options
    return grainmix.Loader(mixture, **options)


def ours(mixture: Any, with_state: bool = False, **options: Any) -> Iterator[int]:
    with iter(loader(mixture, **options)) as batches:
        for batch in batches:
            if with_state:
                batches.get_state()
            yield real_tokens(batch)


def limit(sources: Sources) -> Iterator[int]:
    """Shuffled reads and decoding with grainmix's own code, and no mixing, packing or state."""
    with Reader() as reader:
        opened = open_sources(load_mixture(sources), list(sources), Reading(False), reader)
        for start in range(0, 1 << 60, 256):
            for source in opened.values():
                indices = Order(range(source.fingerprint.size), 0).indices(
                    range(start, start + 256)
                )
                yield sum(map(len, reader.load(source, indices).records()))


def tuned_grain(sources: Sources, threads: int = 0, workers: int = 0) -> Iterator[int]:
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


def zephon(bench: Bench) -> Iterator[int]:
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
