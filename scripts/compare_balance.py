"""Shows what `balance_steps` does to the time of a step and to the loss.

The time is that of a layer whose attention skips other documents, run for each rank's row in turn.
The loss is that of the example's model, after training on short and long texts. Each file is JSONL
with a "text" field, or with "question" and "answer".

python scripts/compare_balance.py short.jsonl long.jsonl
"""

import argparse
import itertools
import logging
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
from bench.sample import ATTENTION_TOKENS, SOURCES
from compare_orders import HELD_OUT_EVERY, evaluation_loss, read_topic
from model import Model

import grainmix

CHOICES = (None, 16)
LANES, WIDTH, BLOCK = 16, 64, 128
SCALE = 8
"""The timed rows and documents are so many times shorter than at 32k, to suit a CPU."""


def seconds_of(segments: Any, weights: Any) -> float:
    """The CPU time of one row: causal attention within each document, and an MLP."""
    x = np.random.default_rng(0).standard_normal((len(segments), WIDTH), np.float32) / 8
    began = time.process_time()
    edges = np.flatnonzero(np.diff(segments, prepend=-1, append=-1))
    for start, stop in itertools.pairwise(edges):
        for first in range(start, stop, BLOCK):
            queries, keys = x[first : min(first + BLOCK, stop)], x[start : min(first + BLOCK, stop)]
            scores = np.exp(queries @ keys.T)
            scores[:, first - start :] *= np.tri(len(queries), dtype=np.float32)
            scores @ keys / scores.sum(1, keepdims=True)
    for first in range(0, len(x), BLOCK):
        np.maximum(x[first : first + BLOCK] @ weights, 0) @ weights.T
    return time.process_time() - began


def compare_times() -> None:
    rng, sources = np.random.default_rng(0), {}
    for name, (weight, mu, sigma, count) in SOURCES.items():
        lengths = rng.lognormal(mu, sigma, count // 4).astype(int) // SCALE + 1
        sources[name] = {"data": [np.ones(n, np.int32) for n in lengths], "weight": weight}
    weights = rng.standard_normal((WIDTH, ATTENTION_TOKENS // SCALE), np.float32)
    for steps in CHOICES:
        loader = grainmix.Loader(
            {"unit": "tokens", "sources": sources},
            global_batch_size=LANES,
            seq_len=32768 // SCALE,
            lanes=LANES,
            balance_steps=steps,
            prefetch=0,
        )
        rows = (batch["inputs_segmentation"] for batch in itertools.islice(loader, 16))
        times = np.array([[seconds_of(row, weights) for row in batch] for batch in rows])
        slowest, mean = times.max(1).mean(), times.mean()
        print(f"balance_steps={steps}: the slowest rank takes {slowest / mean:.2f} × the mean")


def compare_losses(short: list[str], long: list[str], seeds: int, steps: int) -> None:
    texts = {"short": short, "long": ["\n".join(long[k : k + 40]) for k in range(0, len(long), 40)]}
    shape: dict[str, Any] = {"global_batch_size": 8, "seq_len": 256, "tokenizer": "bytes"}
    held = {name: {"data": own[::HELD_OUT_EVERY]} for name, own in texts.items()}
    held_out = list(grainmix.Loader({"sources": held, "max_epochs": 1}, **shape))
    sources = {
        name: {"data": [t for k, t in enumerate(own) if k % HELD_OUT_EVERY], "weight": 1}
        for name, own in texts.items()
    }
    model = Model(base_num_decoder_layers=1, learning_rate_schedule_steps=steps)
    for choice in CHOICES:
        losses = []
        for seed in range(seeds):
            mixture = {"unit": "tokens", "sources": sources}
            loader = grainmix.Loader(mixture, **shape, lanes=8, seed=seed, balance_steps=choice)
            with iter(loader) as batches:
                train = itertools.islice(batches, steps)
                losses.append(evaluation_loss(model, seed, train, held_out))
        each = ", ".join(f"{loss:.3f}" for loss in losses)
        print(f"balance_steps={choice}: loss {statistics.mean(losses):.3f} (seeds: {each})")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("short", type=Path)
    parser.add_argument("long", type=Path, help="its texts are joined, 40 to a document")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=320)
    args = parser.parse_args()
    logging.basicConfig(level="ERROR")
    compare_times()
    short, long = (read_topic(file, 10**7) for file in (args.short, args.long))
    compare_losses(short, long, args.seeds, args.steps)


if __name__ == "__main__":
    main()
