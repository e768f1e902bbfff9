"""Trains the example's model in stored, block and full order, on text that is sorted by topic.

Each file is one topic: JSONL with a "text" field, or with "question" and "answer". The topics are
joined into one Parquet file, whose row groups are the blocks. Every run makes one pass over it.

python scripts/compare_orders.py maths.jsonl plays.jsonl code.jsonl
"""

import argparse
import itertools
import json
import logging
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from model import Model

import grainmix

ORDERS = {"stored": False, "block": "blocks", "full": True}
ROWS, SEQ_LEN = 16, 64
HELD_OUT_EVERY = 20


def read_topic(file: Path, most_bytes: int) -> list[str]:
    records = map(json.loads, file.read_text(encoding="utf-8").splitlines())
    texts = [r.get("text") or f"{r['question']}\n{r['answer']}" for r in records]
    every = -(-sum(len(text.encode()) for text in texts) // most_bytes)
    return texts[::every]


def loader(source: dict[str, Any], seed: int) -> grainmix.Loader:
    mixture = {"sources": {"text": source}, "max_epochs": 1}
    shape = {"global_batch_size": ROWS, "seq_len": SEQ_LEN, "packing": "concat"}
    return grainmix.Loader(mixture, tokenizer="bytes", seed=seed, **shape)  # type: ignore[arg-type]


def evaluation_loss(model: Model, seed: int, train: Any, held_out: Sequence[Any]) -> float:
    """The loss a token on `held_out`, after training from the weights that `seed` gives."""
    state = Model(**vars(model) | {"init_weights_seed": seed}).init()
    for batch in train:
        state, _, _ = model.step(state, batch)
    total = sum(float(model.token_losses(state.params, batch).sum()) for batch in held_out)
    return total / sum(int((batch["targets_segmentation"] > 0).sum()) for batch in held_out)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("topics", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--topic-bytes", type=int, default=600_000, help="thin out larger topics")
    parser.add_argument("--blocks", type=int, default=256, help="row groups in the training data")
    args = parser.parse_args()
    logging.basicConfig(level="ERROR")

    texts = list(itertools.chain(*(read_topic(file, args.topic_bytes) for file in args.topics)))
    training = [text for k, text in enumerate(texts) if k % HELD_OUT_EVERY]
    with iter(loader({"data": texts[::HELD_OUT_EVERY]}, 0)) as batches:
        held_out = list(batches)
    tokens = sum(len(text.encode()) + 2 for text in training)
    steps = tokens // (ROWS * SEQ_LEN)
    model = Model(base_num_decoder_layers=1, learning_rate_schedule_steps=steps)
    print(f"{len(training):,} documents, {tokens:,} tokens, {steps:,} steps of {ROWS} × {SEQ_LEN}")

    losses: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as folder:
        path, group = f"{folder}/sorted.parquet", -(-len(training) // args.blocks)
        pq.write_table(pa.table({"text": training}), path, row_group_size=group)
        for order, shuffle in ORDERS.items():
            source = {"path": path, "shuffle": shuffle}
            losses[order] = [
                evaluation_loss(model, seed, loader(source, seed), held_out)
                for seed in range(args.seeds)
            ]
    for order, found in losses.items():
        mean, each = statistics.mean(found), ", ".join(f"{loss:.4f}" for loss in found)
        above = mean / statistics.mean(losses["full"]) - 1
        print(f"{order:6}  {mean:.4f}  {above:+7.2%} against full  (seeds: {each})")


if __name__ == "__main__":
    main()
