"""Starting a test's job under `torchrun`, and the notes that its ranks leave."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT


def ledger_of(inputs, targets):
    return {"tokens": inputs[inputs > 0].tolist(), "targets": targets[targets > 0].tolist()}


def assert_each_once(lines, ids):
    """A record's last token may be only a target, and its first is only an input."""
    tokens, targets = ([k for line in lines for k in line[key]] for key in ("tokens", "targets"))
    assert (len(tokens), len(targets)) == (len(set(tokens)), len(set(targets)))
    assert sorted({*tokens, *targets}) == sorted(ids)


def torchrun(ranks, job, folder, **options):
    """Runs `job` on gloo processes, and returns the exit code, output and each rank's notes."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    place = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    program = ["-m", job.__module__, job.__name__, str(folder), json.dumps(options)]
    # With that platform, any attempt to start a JAX backend is an error.
    settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "JAX_PLATFORMS": "forbidden"}
    result = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *place, *program],
        cwd=ROOT,
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    notes = []
    for path in sorted(folder.glob("rank-*.jsonl")):
        notes.append(list(map(json.loads, path.read_text().split("\n")[:-1])))
        path.unlink()
    return result.returncode, result.stdout + result.stderr, notes


def note(folder, **values):
    with open(folder / f"rank-{os.environ['RANK']}.jsonl", "a") as file:
        print(json.dumps(values), file=file)


def run_job(jobs):
    jobs[sys.argv[1]](Path(sys.argv[2]), **json.loads(sys.argv[3]))
