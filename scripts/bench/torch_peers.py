"""The optional peers that are built on PyTorch. Each gives the number of tokens in each batch."""

import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from bench.measure import Bench
from bench.ours import ROWS, SEQ_LEN
from bench.race import Batches
from bench.workloads import WEIGHTS, Sources, files_of, once, standard_records

_PAD = 50_256


def megatron(sources: Sources) -> Batches:
    """Megatron's blend of `GPTDataset`s in its quickest form, which ignores where documents end.

    Its indexes are built before the first batch, so their cost is not in its speed.
    """
    from megatron.core.datasets.blended_megatron_dataset_builder import (
        BlendedMegatronDatasetBuilder,
    )
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from torch.utils.data import DataLoader

    blend = {
        path.removesuffix(".bin"): source["weight"]
        for source in sources.values()
        for path in files_of(source, "*.bin")
    }
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=SEQ_LEN,
        blend=(list(blend), list(blend.values())),
        split="1,0,0",
        tokenizer=SimpleNamespace(vocab_size=50_257, eod=50_256, unique_identifiers={}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    builder = BlendedMegatronDatasetBuilder(GPTDataset, [200_000, 0, 0], lambda: True, config)
    batches = DataLoader(builder.build()[0], batch_size=ROWS)
    while True:
        yield from (batch["tokens"].numel() for batch in batches)


def litdata(bench: Bench, times: int) -> Batches:
    """Rows of `SEQ_LEN + 1` ids, cut from the same records in litdata's own uint16 files."""
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"  # which would ask PyPI
    from litdata import CombinedStreamingDataset, StreamingDataLoader, StreamingDataset
    from litdata import TokensLoader as Rows

    folder = _litdata_files(bench, times, as_rows=True)
    datasets = [
        StreamingDataset(str(folder / name), item_loader=Rows(SEQ_LEN + 1), shuffle=True)
        for name in WEIGHTS
    ]
    mixed = CombinedStreamingDataset(datasets, 0, list(WEIGHTS.values()), iterate_over_all=False)
    batches = StreamingDataLoader(mixed, batch_size=ROWS)
    while True:
        yield from (len(batch) * SEQ_LEN for batch in batches)


def litdata_pipeline(bench: Bench) -> Batches:
    """litdata's own mixing of whole documents, with best-fit packing."""
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    from litdata import Pipeline

    folder = _litdata_files(bench, 1, as_rows=False)
    sources = {name: str(folder / name) for name in WEIGHTS}
    mixed = Pipeline.from_mixture(sources, weights=WEIGHTS, exhaustion_policy="repeat", num_lanes=1)
    batches = mixed.pack(SEQ_LEN, strategy="best_fit", pad_token_id=_PAD).batch(ROWS)
    while True:
        yield from (int((batch["input_ids"] != _PAD).sum()) for batch in batches)


def _litdata_files(bench: Bench, times: int, as_rows: bool) -> Path:
    from litdata import TokensLoader
    from litdata.streaming import Cache

    folder = bench.folder / f"litdata-{'rows' if as_rows else 'documents'}-{times}"

    def make() -> None:
        for name, records in standard_records(bench, None, times).items():
            (folder / name).mkdir(parents=True, exist_ok=True)
            layout = TokensLoader() if as_rows else None
            cache = Cache(str(folder / name), chunk_bytes="64MB", item_loader=layout)
            for number, ids in enumerate(records):
                cache[number] = ids.astype(np.uint16)
            cache.done()
            cache.merge()

    once(folder, make)
    return folder
