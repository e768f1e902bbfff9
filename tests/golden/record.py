"""Records the golden digests and states from the first release, commit 8e1c7c3.

After adding a run, do this in the repository's root. Existing digests must stay as they are.

    git worktree add ../release 8e1c7c3
    PYTHONPATH=../release:. python tests/golden/record.py

With the name of a run, nothing is written, and that run's batches and state are printed by
whichever grainmix is on the path. This shows a difference in full:

    diff <(PYTHONPATH=../release:. python tests/golden/record.py stairs/0) \\
         <(PYTHONPATH=. python tests/golden/record.py stairs/0)
"""

import contextlib
import hashlib
import json
import logging
import lzma
import os
import pprint
import sys
import tempfile
from pathlib import Path

import grainmix
from tests.golden.data import SAMPLES, write_files
from tests.golden.file_runs import write_samples
from tests.golden.runs import DIGESTS, STATES, digests, released_states
from tests.golden.scenarios import RUNS

RELEASE = "55cf7b2cc88559e3"
"""A hash of the release's source files."""


def check_release():
    package = Path(grainmix.__file__).parent
    code = b"".join(path.read_bytes() for path in sorted(package.rglob("*.py")))
    if hashlib.sha256(code).hexdigest()[:16] != RELEASE:
        sys.exit(f"{package} is not commit 8e1c7c3. Put a checkout of that first on PYTHONPATH.")


def record(folder):
    lines, states = [], {}
    for name, run in RUNS.items():
        parts, state = run.play(states)
        states[name] = json.loads(json.dumps(state).replace(str(folder), "/data"))
        if state and state["run"]["settings"]["kind"] == "records":
            dropped = [s["dropped_records"] for host in parts["stats"] for s in host.values()]
            assert not any(dropped), f"{name} would pin the release's wrong shares in mix()"
        lines.append(f"{json.dumps(name)}: {json.dumps(digests(parts))}")
    DIGESTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    resumed = {run.after for run in RUNS.values()}
    kept = {name: state for name, state in states.items() if name in resumed}
    STATES.write_bytes(lzma.compress(json.dumps(kept, separators=(",", ":")).encode()))
    print(f"Recorded {len(lines)} runs and {len(kept)} states.")


def main(name=None):
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as temporary, contextlib.chdir(temporary):
        folder = Path(temporary).resolve()
        os.environ["GRAINMIX_CACHE"] = str(folder / "cache")
        write_files(folder)
        if name:
            pprint.pp(RUNS[name].play(released_states())[0], width=120, compact=True)
            return
        check_release()
        if not (SAMPLES / "packed").exists():  # samples are written once and never again
            write_samples(SAMPLES)
            sys.exit("The samples are written. Run this again to record the digests.")
        record(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
