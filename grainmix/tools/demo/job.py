"""One stage of the demo's training job: restore, read some batches, save, exit."""

import json
import logging
import sys
from pathlib import Path
from typing import Any

import numpy as np

import grainmix

SEQ_LEN = 512
STEPS = 30
SETTLING = 8
"""The steps in which the packer delivers the 64 pieces that it drew before an edit."""


def run_stage(folder: Path, to_the_end: bool) -> dict[str, Any]:
    """Returns the report, and each delivered segment as its source and tokens."""
    import orbax.checkpoint as ocp

    file = folder / "grain_mixture.json"
    alone: dict[str, Any] = {"host_index": 0, "host_count": 1}  # also under a launcher
    loader = grainmix.Loader(
        file, global_batch_size=8, seq_len=SEQ_LEN, tokenizer="bytes", provenance=True, **alone
    )
    with iter(loader) as batches, ocp.CheckpointManager(folder / "demo-checkpoints") as manager:
        if (step := manager.latest_step()) is not None:
            manager.restore(step, args=ocp.args.Composite(data=grainmix.MixtureRestore(batches)))
        report = str(batches.report)
        delivered = [next(batches) for _ in range(STEPS)]
        manager.save(batches.step, args=ocp.args.Composite(data=grainmix.MixtureSave(batches)))
        rest = []
        if to_the_end:
            batches.update({**batches.mixture.to_dict(), "max_epochs": 1})
            rest = list(batches)
        names = {number: name for name, number in batches.source_ids.items()}
    parts = {"settling": delivered[:SETTLING], "stage": delivered[SETTLING:], "rest": rest}
    return {"report": report} | {key: _segments(part, names) for key, part in parts.items()}


def _segments(batches: list[dict[str, Any]], names: dict[int, str]) -> list[tuple[str, list[int]]]:
    found = []
    for batch in batches:
        rows = zip(batch["inputs"], batch["inputs_segmentation"], batch["source_ids"], strict=True)
        for tokens, segments, sources in rows:
            for segment in range(1, segments.max() + 1):
                places = np.flatnonzero(segments == segment)
                found.append((names[sources[places[0]]], tokens[places].tolist()))
    return found


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # the demo prints the report itself
    try:
        print(json.dumps(run_stage(Path(sys.argv[1]), to_the_end=sys.argv[2] == "True")))
    except grainmix.GrainmixError as error:
        sys.exit(str(error))
