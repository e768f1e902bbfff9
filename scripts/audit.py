"""Checks a training run by what its devices were given, as `train.py --trace` recorded it.

It takes the job config, the last checkpoint's data item, and the trace of each attempt in order.
"""

import argparse
import itertools
import json
import logging
import math
import statistics
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import grainmix
from grainmix.loader.origins import Origin
from grainmix.maxtext.config import JobConfig, load_config

Step = list[dict[str, Any]]
"""The line of each process."""


def require(holds: object, fault: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {fault}")


def noted(piece: Origin, inputs: Any, targets: Any) -> list[Any]:
    """A piece's place, the checksum of its inputs and its last target, from its row's arrays."""
    stop = piece.column + piece.stop - piece.first
    place = (piece.source, piece.pass_number, piece.index, piece.first, piece.stop)
    return [*place, zlib.crc32(inputs[piece.column : stop].tobytes()), int(targets[stop - 1])]


def read_steps(traces: Sequence[Path]) -> list[Step]:
    """The steps that made the model. A resume discards those after its checkpoint."""
    steps: list[Step] = []
    for trace in traces:
        # A kill may cut a file's last line, and may leave one process a step ahead.
        texts = [path.read_text().split("\n")[:-1] for path in sorted(trace.glob("*.jsonl"))]
        attempt = [list(map(json.loads, lines)) for lines in zip(*texts, strict=False)]
        require(attempt, f"{trace} holds no step")
        steps[attempt[0][0]["step"] :] = attempt
    for number, step in enumerate(steps):
        require({line["step"] for line in step} == {number}, f"step {number} is missing")
    return steps


def read_first_step(trace: Path) -> int:
    with min(trace.glob("*.jsonl")).open() as lines:
        return int(json.loads(next(lines))["step"])


def check_losses(steps: Sequence[Step]) -> str:
    losses = [step[0]["loss"] for step in steps]
    require(all(map(math.isfinite, losses)), "a loss is not finite")
    first, last = statistics.mean(losses[:10]), statistics.mean(losses[-10:])
    require(last < 0.9 * first, f"the loss went from {first:.2f} to {last:.2f}")
    return f"the loss is finite and fell from {first:.2f} to {last:.2f} in {len(steps):,} steps"


def check_edits(steps: Sequence[Step], edits: int) -> Iterator[str]:
    """Between edits, all processes have one mixture, and deliver its sources and no other."""
    stretches = [list(group) for _, group in itertools.groupby(steps, lambda s: s[0]["shares"])]
    require(len(stretches) == edits + 1, f"{len(stretches) - 1} edits took effect, not {edits}")
    for stretch in stretches:
        shares, first = stretch[0][0]["shares"], stretch[0][0]["step"]
        for process, lines in enumerate(zip(*stretch, strict=False)):
            where = f"from step {first}, process {process}"
            require(all(line["shares"] == shares for line in lines), f"{where} has other weights")
            names = {piece[0] for line in lines for piece in line["pieces"]}
            require(names <= shares.keys(), f"{where} was given {sorted(names - shares.keys())}")
        names = {piece[0] for step in stretch for line in step for piece in line["pieces"]}
        require(names == shares.keys(), f"from step {first}, no {sorted(shares.keys() - names)}")
        weights = ", ".join(f"{name} {share:.2f}" for name, share in shares.items())
        yield f"from step {first}, all {len(stretch[0])} processes had {weights}"


def still_owed(config: JobConfig, checkpoint: Path, passes: int) -> Iterator[list[Any]]:
    """Reads on from the checkpoint, until each source has had so many passes."""
    mixture = config.train_mixture()
    whole = {**mixture.to_dict(), "max_epochs": passes, "stop": "never_exhausted"}
    loader = grainmix.Loader(
        grainmix.Mixture.parse(whole, mixture.file),
        global_batch_size=16,
        seq_len=4096,
        seed=config.data_shuffle_seed,
        tokenizer=config.path("tokenizer_path"),
        lanes=1,
    )
    with iter(loader) as batches:
        batches.restore(checkpoint)
        for batch in batches:
            for piece in batches.origins():
                if piece.pass_number <= passes:  # the packer may have held some of the next
                    yield noted(piece, batch["inputs"][piece.row], batch["targets"][piece.row])


def check_ledger(
    config: JobConfig,
    pieces: Iterable[list[Any]],
    passes: int,
    originals: Path | None = None,
    earlier: Iterable[list[Any]] = (),
) -> int:
    """In each pass, a record's pieces must be its own tokens, with no gap and no overlap.

    Args:
        earlier: Pieces from before the last resume. Only those may be of an excluded file.
    """
    ledger = defaultdict(list)
    for name, number, index, *span in pieces:
        ledger[name, number, index].append(span)
    mixture = config.train_mixture()
    sources = {
        name: {"path": str(originals.resolve() / name) if originals else source.path}
        for name, source in mixture.leaves.items()
    }
    once = grainmix.Mixture.parse({"sources": sources, "max_epochs": 1}, mixture.file)
    excluded = {
        (name, Path(file).stem)
        for name, source in mixture.leaves.items()
        for file in source.excluded_files
    }
    total, allowed = 0, {tuple(piece) for piece in earlier}
    records = iter(grainmix.mix(once, tokenizer=config.path("tokenizer_path"), shuffle=False))
    for record in records:
        ids = np.asarray(record.value.ids, np.int32)
        is_excluded = (record.source, Path(records.origins()[0].file).stem) in excluded
        for number in range(1, passes + 1):
            which, reached = f"record {record.index} of {record.source}, pass {number}", 0
            for span in sorted(ledger.pop((record.source, number, record.index), [])):
                first, stop, checksum, target = span
                require(first >= reached, f"{which}: token {first} was repeated")
                require(first == reached or is_excluded, f"{which}: token {reached} was lost")
                is_early = (record.source, number, record.index, *span) in allowed
                require(is_early or not is_excluded, f"{which} came after its file was excluded")
                require(zlib.crc32(ids[first:stop].tobytes()) == checksum, f"{which}: wrong tokens")
                require(stop == len(ids) or target == ids[stop], f"{which}: wrong target")
                reached = stop + (stop == len(ids) - 1)  # a last token may be only a target
                total += reached - first
            require(reached == len(ids) or is_excluded, f"{which}: token {reached} was lost")
    require(not ledger, f"{len(ledger):,} records are not of the mixture's sources")
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("traces", type=Path, nargs="+")
    parser.add_argument("--edits", type=int, default=0, help="how many must have taken effect")
    parser.add_argument(
        "--originals",
        type=Path,
        metavar="DIR",
        help="compare each source with the records in DIR/<its name>, not with its own files",
    )
    args = parser.parse_args()
    logging.basicConfig(level="ERROR")

    config, steps = load_config(args.config), read_steps(args.traces)
    for line in (*check_edits(steps, args.edits), check_losses(steps)):
        print(f"ok: {line}")
    trained = [piece for step in steps for line in step for piece in line["pieces"]]
    passes = max(piece[1] for piece in trained)
    pieces = [*trained, *still_owed(config, args.checkpoint, passes)]
    resumed = read_first_step(args.traces[-1])
    earlier = (piece for step in steps[:resumed] for line in step for piece in line["pieces"])
    total = check_ledger(config, pieces, passes, args.originals, earlier)
    used = sum(piece[4] - piece[3] for piece in trained)
    print(f"ok: {used:,} tokens were trained on and {total - used:,} are owed: 0 lost, 0 repeated")


if __name__ == "__main__":
    main()
