"""One stage of the demo's training job: restore, read some batches, save, exit."""

import json
import logging
import sys
from pathlib import Path
from typing import Any

import grainmix
from grainmix.text.tokenizers.builtin import ByteTokenizer

SEQ_LEN = 512
STEPS = 30


def run_stage(folder: Path, to_the_end: bool) -> dict[str, Any]:
    """Returns the report, and each delivered piece as its source, place and tokens."""
    import orbax.checkpoint as ocp

    file = folder / "grain_mixture.json"
    alone: dict[str, Any] = {"host_index": 0, "host_count": 1}  # also under a launcher
    loader = grainmix.Loader(file, global_batch_size=8, seq_len=SEQ_LEN, tokenizer="bytes", **alone)
    with iter(loader) as batches, ocp.CheckpointManager(folder / "demo-checkpoints") as manager:
        if (step := manager.latest_step()) is not None:
            manager.restore(step, args=ocp.args.Composite(data=grainmix.MixtureRestore(batches)))
        report = str(batches.report)
        delivered = [_pieces(next(batches), batches) for _ in range(STEPS)]
        manager.save(batches.step, args=ocp.args.Composite(data=grainmix.MixtureSave(batches)))
        rest = []
        if to_the_end:
            batches.update({**batches.mixture.to_dict(), "max_epochs": 1})
            rest = [_pieces(batch, batches) for batch in batches]
    return {"report": report, "steps": delivered, "rest": rest}


def _pieces(batch: dict[str, Any], batches: "grainmix.MixtureIterator") -> list[Any]:
    """A record's last token may be only a target, if a cut falls just before it."""
    found = []
    for at in batches.origins():
        stop = at.column + at.stop - at.first
        ids = batch["inputs"][at.row, at.column : stop].tolist()
        ids += [ByteTokenizer.eos] * int(batch["targets"][at.row, stop - 1] == ByteTokenizer.eos)
        found.append((at.source, at.file, at.index_in_file, at.first, ids))
    return found


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # the demo prints the report itself
    try:
        print(json.dumps(run_stage(Path(sys.argv[1]), to_the_end=sys.argv[2] == "True")))
    except grainmix.GrainmixError as error:
        sys.exit(str(error))
