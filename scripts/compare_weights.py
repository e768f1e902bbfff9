"""Finds weights with `grainmix swarm` and `grainmix fit`, and trains on them and on two baselines.

python scripts/compare_weights.py CORPUS OUT

The corpus is a folder with the JSONL files of `SOURCES`. Runs that OUT already has are kept.
"""

import argparse
import csv
import dataclasses
import itertools
import json
import logging
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import train
from model import Model

import grainmix
from grainmix.progress import progress

SOURCES: dict[str, dict[str, Any]] = {
    "gsm8k": {"field": "answer", "holdout": 60},
    "shakespeare": {"holdout": 100},
    "mgsm": {"holdout": 60},
    "humaneval": {"holdout": 20},
    "selfinstruct": {"holdout": 40, "slice": ":120"},  # so small that it must repeat
}
ROWS, LENGTH = 8, 64


def command(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "grainmix", *map(str, arguments)], check=True)


def run(mixture: Any, steps: int, seed: int) -> dict[str, float]:
    """Each source's validation loss. The seed sets the data's order and the first weights."""
    model = Model(base_num_decoder_layers=1, learning_rate_schedule_steps=steps)
    state = dataclasses.replace(model, init_weights_seed=seed).init()  # `model` compiles once
    shape: dict[str, Any] = {"global_batch_size": ROWS, "seq_len": LENGTH, "packing": "concat"}
    loader = grainmix.Loader(mixture, tokenizer="bytes", seed=seed, **shape)
    with iter(loader) as batches:
        for batch in itertools.islice(batches, steps):
            state = model.step(state, batch)[0]
        return train.evaluate(model, state, loader.validation(), -1)[1]


def run_all(runs: dict[str, tuple[Any, int]], steps: int, log: Path) -> dict[str, dict[str, float]]:
    """Trains those of `runs`, each a mixture and a seed, whose losses `log` lacks."""
    lines = map(json.loads, log.read_text().splitlines() if log.exists() else ())
    losses = {line["run"]: line["loss"] for line in lines}
    with progress("Training", len(runs)) as advance:
        for name, (mixture, seed) in runs.items():
            if name not in losses:
                losses[name] = run(mixture, steps, seed)
                with log.open("a") as file:
                    print(json.dumps({"run": name, "loss": losses[name]}), file=file)
            advance(1)
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("corpus", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--runs", type=int, default=30, help="in the swarm")
    parser.add_argument("--steps", type=int, default=400, help="of a small run")
    parser.add_argument("--target-steps", type=int, default=2000, help="of a large run")
    parser.add_argument("--seeds", type=int, default=3, help="large runs of each mixture")
    args = parser.parse_args()
    logging.basicConfig(level="ERROR", force=True)
    swarm, file = args.out / "swarm", args.out / "mixture.json"
    args.out.mkdir(parents=True, exist_ok=True)
    corpus = args.corpus.resolve()
    sources = {name: {"path": f"{corpus}/{name}.jsonl", **keys} for name, keys in SOURCES.items()}
    file.write_text(json.dumps({"sources": sources}))

    tokens, target = (steps * ROWS * LENGTH for steps in (args.steps, args.target_steps))
    budgets = "--runs", args.runs, "--tokens", tokens, "--target-tokens", target
    command("swarm", file, *budgets, "--tokenizer", "bytes", "--out", swarm)
    table = list(csv.DictReader((swarm / "shares.csv").read_text().splitlines()))
    small = {row["run"]: (swarm / f"{row['run']}.json", int(row["seed"])) for row in table}
    run_all(small, args.steps, args.out / "small.jsonl")
    command("fit", swarm, args.out / "small.jsonl", "--overwrite", "--plot", args.out / "fit.png")

    mixtures = {"proposed": grainmix.load_mixture(swarm / "proposed.json")}
    for row in table[1:3]:
        weights = {name: row[f"share/{name}"] for name in SOURCES}
        mixtures[row["kind"]] = mixtures["proposed"].with_weights(weights)
    seeds = range(1000, 1000 + args.seeds)
    large = {f"{kind}-{seed}": (m, seed) for seed in seeds for kind, m in mixtures.items()}
    losses = run_all(large, args.target_steps, args.out / "large.jsonl")
    print("\nValidation loss in nats a byte: the mean, that of each seed, and that of each source")
    for kind in mixtures:
        own = [losses[f"{kind}-{seed}"] for seed in seeds]
        means = [statistics.fmean(one.values()) for one in own]
        by_source = {name: statistics.fmean(one[name] for one in own) for name in SOURCES}
        by_seed = " ".join(f"{mean:.4f}" for mean in means)
        print(f"{kind:12}  {statistics.fmean(means):.4f}  ({by_seed})  {train.listed(by_source)}")
    print(f"Training took {time.process_time():.0f} CPU seconds.")


if __name__ == "__main__":
    main()
