"""How the command starts and ends."""

import os
import subprocess
import sys
from importlib.metadata import version

import pytest

import grainmix

SWALLOWED = """
import signal
import time
from grainmix import cli

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores SIGINT

class Finalizer:
    def __del__(self):
        raise KeyboardInterrupt

def command(**options):
    Finalizer()
    time.sleep(30)

cli.build_app = lambda: command
cli.main()
"""


def test_the_version_is_shown(cli):
    assert cli("--version").stdout == f"grainmix {version('grainmix')}\n"


def test_no_command_is_a_wrong_command_line(cli):
    assert "Missing command" in cli("--", code=2).output


def test_an_interrupt_that_lands_in_a_finalizer_still_stops_the_command():
    result = subprocess.run([sys.executable, "-c", SWALLOWED], capture_output=True)
    assert (result.returncode, result.stderr) == (130, b"")


@pytest.mark.parametrize("argument", ["--version", "--help", "schema"])
def test_a_closed_pipe_is_no_fault_in_the_input(argument):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "grainmix", argument]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


def test_counts_take_suffixes(cli, corpus, tmp_path):
    file = corpus.add("a", [3] * 20).write({"a": 1})
    options = ("--size", "1K", "--max-bad-records", "1M", "--out", tmp_path / "packed")
    packed = cli.json("pack", file, "--seq-len", 32, *options)
    assert packed["train"]["sources"]["a"]["records"] == 1000


def test_commands_that_read_run_under_a_launcher(cli, corpus, save, monkeypatch):
    file = corpus.add("a", [3] * 40).write({"a": 1})
    batches = iter(grainmix.Loader(file, global_batch_size=2, seq_len=8))
    next(batches)
    run = save(batches)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    monkeypatch.setenv("SLURM_PROCID", "1")
    assert cli.json("check", file)["sources"]["a"]["records"] == 40
    assert cli.json("plan", file, "--tokens", 120)["sources"]["a"]["epochs"] == pytest.approx(1)
    assert cli.json("diff", run, file)["changed"] is False
    assert len(cli.json("trace", run, "--step", 0)["pieces"]) == 4
    assert cli.json("pack", file, "--seq-len", 8)["train"]["tokens"] == 120
