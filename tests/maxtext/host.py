"""One host of a MaxText job, stock or under `grainmix maxtext`, that notes what it trains on.

    python -m tests.maxtext.host NOTES stock|grainmix job.yml key=value ...

The notes are taken inside MaxText, from the batch that its loader hands to the training step.
"""

import json
import os
import sys
import time
from pathlib import Path

from scripts import processes


def main(notes, kind, *arguments):
    processes.join(int(os.environ.get("DEVICES", 1)))
    import jax
    from jax.experimental import multihost_utils
    from maxtext.common import data_loader
    from maxtext.trainers.pre_train import train

    load = data_loader.DataLoader.load_next_batch

    def noting(self, *args, **options):
        batch = load(self, *args, **options)
        whole = multihost_utils.process_allgather(batch, tiled=True)
        if jax.process_index() == 0:
            with open(notes, "a") as file:
                print(json.dumps({name: a.tolist() for name, a in whole.items()}), file=file)
            wait_if_asked(Path(notes))
        return batch

    data_loader.DataLoader.load_next_batch = noting
    if kind == "stock":
        from absl import app

        app.run(train.main, ["train", *arguments])
    from grainmix import cli

    sys.argv = ["grainmix", "maxtext", *arguments]
    cli.main()


def wait_if_asked(notes):
    """A file `pause-N` holds the job after N batches, until the test removes the file."""
    while (notes.parent / f"pause-{len(notes.read_text().splitlines())}").exists():
        time.sleep(0.05)


if __name__ == "__main__":
    main(*sys.argv[1:])
