"""Records the golden digests. Do that only for a new run, or a change of how lanes draw and pack.

    python -m tests.golden.record

The states and samples beside the digests are what the first release stored. Never write them again.

With the name of a run, nothing is written, and that run's batches and state are printed. Print
them at two commits to see a difference in full.
"""

import contextlib
import json
import logging
import os
import pprint
import sys
import tempfile
from pathlib import Path

from tests.golden.data import write_files
from tests.golden.runs import DIGESTS, digests, outcome
from tests.golden.scenarios import RUNS


def main(name=None):
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as temporary, contextlib.chdir(temporary):
        folder = Path(temporary).resolve()
        os.environ["GRAINMIX_CACHE"] = str(folder / "cache")
        write_files(folder)
        if name:
            pprint.pp(outcome(RUNS[name]), width=120, compact=True)
            return
        lines = [f"{json.dumps(k)}: {json.dumps(digests(outcome(run)))}" for k, run in RUNS.items()]
        DIGESTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
