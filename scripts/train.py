"""Trains a small transformer on the mixture of a job config, and resumes where it left off.

grainmix demo --dir . --data-only
python scripts/train.py configs/tpu_job.yml steps=100 --processes 2
"""

import argparse
import dataclasses
import itertools
import json
import logging
import math
import os
import signal
import statistics
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
import processes
from ado import Ado
from audit import noted
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from model import Batch, Model, TrainState

import grainmix
from grainmix.errors import printable
from grainmix.maxtext.config import JobConfig, load_config
from grainmix.progress import progress
from grainmix.recipe.text import expand

source_losses = jax.jit(grainmix.source_losses, static_argnums=2)


class Result(NamedTuple):
    """Each source's evaluation loss after the last step, and the iterator's `metrics()`."""

    losses: dict[str, float]
    metrics: dict[str, float]


def train(config: JobConfig, trace: Path | None) -> Result:
    mesh = Mesh(np.array(jax.devices()), ("data",))
    rows, whole = NamedSharding(mesh, PartitionSpec("data")), NamedSharding(mesh, PartitionSpec())
    loader, held_out = grainmix.loaders_from_config(config, sharding=rows, provenance=True)
    model, steps = model_of(config), config.total_steps
    log_period = setting(config, "log_period", 100)
    eval_interval = setting(config, "eval_interval", -1)
    save_period = setting(config, "checkpoint_period", 10_000)
    eval_steps, ado = setting(config, "eval_steps", -1), ado_of(config)
    evaluated: dict[str, float] = {}
    state = jax.jit(model.init, out_shardings=whole)()

    with iter(loader) as batches, checkpoints(config) as manager:
        if manager.latest_step() is not None:
            state = restore(manager, state, batches)

        def save() -> None:
            if batches.step != (manager.latest_step() or 0):
                items = ocp.args.Composite(
                    model=ocp.args.StandardSave(state), data=grainmix.MixtureSave(batches)
                )
                manager.save(batches.step, args=items)

        waits: list[float] = []
        with progress_bar(steps - batches.step) as advance:
            while batches.step < steps:
                asked = time.perf_counter()
                if (batch := next(batches, None)) is None:
                    say(f"the data ended after {batches.step:,} steps")
                    break
                waits.append(time.perf_counter() - asked)
                state, mean, losses = model.step(state, batch)
                if not math.isfinite(loss := float(mean)):
                    raise grainmix.GrainmixError(
                        f"the loss of step {batches.step:,} is {loss}. Check that all token ids "
                        f"are below vocab_size ({model.vocab_size:,}), or lower learning_rate."
                    )
                if trace:
                    write_trace(trace, batches, batch, loss)
                ids = batches.source_ids
                is_logged = is_due(batches.step, log_period) or batches.step == steps
                if ado or is_logged:
                    means, targets = jax.device_get(source_losses(losses, batch, len(ids)))
                if is_logged:
                    sources = listed({name: means[k] for name, k in ids.items() if targets[k]})
                    wait = 1000 * statistics.median(waits[-max(log_period, 1) :])
                    say(f"step {batches.step:5,}  loss {loss:.3f}  ({sources})  wait {wait:.1f} ms")
                if ado:
                    ado.observe(batches, means, targets)
                    if is_logged:
                        shares = {name: s["share"] for name, s in batches.stats().items()}
                        say(f"step {batches.step:5,}  shares ({listed(shares)})")
                if held_out is not None and is_due(batches.step, eval_interval):
                    loss, evaluated = evaluate(model, state, held_out, eval_steps)
                    say(f"step {batches.step:5,}  eval loss {loss:.3f}  ({listed(evaluated)})")
                if is_due(batches.step, save_period):
                    save()
                advance(1)
        save()
        result = Result(evaluated, batches.metrics())
    if waits:
        median, first = 1000 * statistics.median(waits), 1000 * waits[0]
        say(f"a step waited {median:.1f} ms for data (median; the first, {first:.0f} ms)")
    return result


def restore(manager: Any, like: TrainState, batches: grainmix.MixtureIterator) -> Any:
    items = ocp.args.Composite(
        model=ocp.args.StandardRestore(like), data=grainmix.MixtureRestore(batches)
    )
    try:
        state = manager.restore(manager.latest_step(), args=items).model
    except ValueError as error:
        raise grainmix.GrainmixError(
            f"{manager.directory} holds another model ({error}). Use its shape, or a new run_name."
        ) from error
    say(f"resumed at step {batches.step:,} from {manager.directory}")
    return state


def evaluate(
    model: Model, state: TrainState, held_out: Any, steps: int
) -> tuple[float, dict[str, float]]:
    """The mean loss of all targets, and that of each source's."""
    with iter(held_out) as batches:
        ids = batches.source_ids
        sums, counts = np.zeros((2, len(ids)))
        for batch in itertools.islice(batches, steps if steps > 0 else None):
            losses = model.token_losses(state.params, batch)
            means, targets = jax.device_get(source_losses(losses, batch, len(ids)))
            sums, counts = sums + means * targets, counts + targets
    by_source = {name: float(sums[k] / counts[k]) for name, k in ids.items() if counts[k]}
    return float(sums.sum() / max(counts.sum(), 1)), by_source


def listed(numbers: dict[str, float]) -> str:
    return ", ".join(f"{name} {number:.3f}" for name, number in numbers.items())


def write_trace(folder: Path, batches: grainmix.MixtureIterator, batch: Batch, loss: float) -> None:
    """A line of what this process's devices were given, for scripts/audit.py."""
    inputs, targets = (
        {
            (shard.index[0].start or 0) + number: row
            for shard in batch[name].addressable_shards
            for number, row in enumerate(np.asarray(shard.data))
        }
        for name in ("inputs", "targets")
    )
    pieces = [noted(at, inputs[at.row], targets[at.row]) for at in batches.origins()]
    step, before = batches.step - 1, batches.tokens - batch["inputs"].size
    shares = {n: float(share) for n, share in batches.mixture.shares(step, tokens=before).items()}
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / f"process-{jax.process_index()}.jsonl", "a") as file:
        file.write(
            json.dumps({"step": step, "loss": loss, "shares": shares, "pieces": pieces}) + "\n"
        )


def checkpoints(config: JobConfig) -> Any:
    base = setting(config, "base_output_directory", "") or "runs"
    folder = os.path.join(expand(base), setting(config, "run_name", ""), "checkpoints")
    options = ocp.CheckpointManagerOptions(max_to_keep=3, cleanup_tmp_directories=True)
    return ocp.CheckpointManager(
        folder if "://" in folder else os.path.abspath(folder), options=options
    )


def model_of(config: JobConfig) -> Model:
    keys = {f.name: setting(config, f.name, f.default) for f in dataclasses.fields(Model)}
    if config.learning_rate_schedule_steps < 0:
        keys["learning_rate_schedule_steps"] = config.total_steps
    model = Model(**keys)
    if model.base_num_query_heads < 1 or model.base_emb_dim % (2 * model.base_num_query_heads):
        raise grainmix.GrainmixError(
            f"{config.where('base_emb_dim')}: base_emb_dim does not give each of the "
            "base_num_query_heads an even width. Use a multiple of twice their number."
        )
    return model


def ado_of(config: JobConfig) -> Ado | None:
    if not isinstance(wanted := config.get("ado", False), bool):
        raise grainmix.GrainmixError(f"{config.where('ado')}: give ado as true or false.")
    keys = {f.name: setting(config, f.name, f.default) for f in dataclasses.fields(Ado)}
    if keys["ado_update_period"] < 1:
        raise grainmix.GrainmixError(
            f"{config.where('ado_update_period')}: give an ado_update_period of 1 or more."
        )
    return Ado(**keys) if wanted else None


def setting(config: JobConfig, key: str, default: Any) -> Any:
    """A key that grainmix ignores, as the type of its default."""
    try:
        return type(default)(config.get(key, default))
    except (TypeError, ValueError, OverflowError):
        raise grainmix.GrainmixError(
            f"{config.where(key)}: {key} is no number. Give one."
        ) from None


def is_due(step: int, period: int) -> bool:
    return period > 0 and step % period == 0


def progress_bar(steps: int) -> Any:
    return nullcontext(lambda _: None) if jax.process_index() else progress("training", steps)


def say(line: str) -> None:
    if jax.process_index() == 0:
        print(printable(line), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("config", help="a job config, such as configs/tpu_job.yml")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--trace", type=Path, metavar="DIR", help="record what each step was given")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--processes", type=int, default=1, help="run so many on this machine's CPU")
    where.add_argument("--cluster", action="store_true", help="be one host of a TPU or Slurm job")
    args = parser.parse_intermixed_args()
    try:
        config = load_config(args.config, *args.overrides)
        if args.cluster:
            jax.distributed.initialize()
        elif args.processes > 1 and not processes.join():
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the copies end too
            sys.exit(processes.launch([sys.executable, *sys.argv], args.processes))
        level = "ERROR" if jax.process_index() else "WARNING"  # all hosts would say the same
        logging.basicConfig(format="%(message)s", level=level, force=True)
        train(config, args.trace)
    except (grainmix.GrainmixError, OSError) as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        os._exit(1)  # JAX's own exit would wait minutes for the hosts that have not failed
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
