"""Trains the small model with ADO and with fixed weights, and compares their validation losses.

python scripts/compare_ado.py
"""

import argparse
import contextlib
import io
import json
import logging
import statistics
import tempfile
import time
from pathlib import Path

import train

from grainmix.maxtext.config import load_config
from grainmix.tools.demo import texts

CONFIG = Path(__file__).parents[1] / "configs/tpu_job.yml"
SETTINGS = (
    "global_batch_size=8 max_target_length=64 base_num_decoder_layers=1 grain_eval_files=holdout"
)
QUIET = "log_period=-1 eval_steps=-1 checkpoint_period=-1 watch=null"
HOLDOUT = 150


def write_mixtures(folder: Path) -> None:
    """Writes the demo's sources, with weights by their sizes and with even weights."""
    paragraphs = texts.paragraphs()
    texts.write_sources(folder, paragraphs)
    sizes = {name: sum(map(len, records)) for name, records in paragraphs.items()}
    for kind, weights in ("by size", sizes), ("even", dict.fromkeys(sizes, 1)):
        sources = {name: {"path": texts.pattern(name), "weight": w} for name, w in weights.items()}
        mixture = {"unit": "tokens", "holdout": HOLDOUT, "sources": sources}
        (folder / f"{kind}.json").write_text(json.dumps(mixture))


def run(folder: Path, weights: str, ado: bool, seed: int, steps: int) -> train.Result:
    """One run. The seed decides both the order of the data and the model's first weights."""
    keys = {
        "grain_train_mixture_config_path": folder / f"{weights}.json",
        "base_output_directory": folder / f"{weights}-{ado}-{seed}",
        "ado": ado,
        "data_shuffle_seed": seed,
        "init_weights_seed": seed,
        "steps": steps,
        "eval_interval": steps,
        "learning_rate_schedule_steps": steps,
    }
    overrides = [*SETTINGS.split(), *QUIET.split(), *(f"{k}={v}" for k, v in keys.items())]
    with contextlib.redirect_stdout(io.StringIO()):
        return train.train(load_config(CONFIG, *overrides), None)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=800, help="of each run")
    parser.add_argument("--seeds", type=int, default=3, help="runs of each method")
    args = parser.parse_args()
    logging.basicConfig(level="ERROR", force=True)
    methods = {
        f"{weights}, {'ADO' if ado else 'fixed'}": (weights, ado)
        for weights in ("by size", "even")
        for ado in (False, True)
    }
    means: dict[str, list[float]] = {method: [] for method in methods}
    with tempfile.TemporaryDirectory() as scratch:
        write_mixtures(folder := Path(scratch))
        print("Each source's validation loss in nats a byte, and its share of the training tokens:")
        for seed in range(args.seeds):
            for method, (weights, ado) in methods.items():
                losses, metrics = run(folder, weights, ado, seed, args.steps)
                means[method].append(statistics.fmean(losses.values()))
                parts = (
                    f"{name} {loss:.4f} ({metrics[f'share_delivered/{name}']:.0%})"
                    for name, loss in losses.items()
                )
                mean = f"mean {means[method][-1]:.4f}"
                print(f"seed {seed}  {method:14} {mean}  {'  '.join(parts)}", flush=True)
    for method, (weights, ado) in methods.items():
        pairs = zip(means[method], means[f"{weights}, fixed"], strict=True)
        gaps = f", less fixed weights by seed: {', '.join(f'{a - b:+.4f}' for a, b in pairs)}"
        print(f"{method:14} {statistics.fmean(means[method]):.4f}{gaps * ado}")
    print(f"This took {time.process_time():.0f} CPU seconds.")


if __name__ == "__main__":
    main()
