"""However a run stops, it leaves no thread, process or open file."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

import grainmix
from tests.support import lengths, plain, resumed, take

SHAPE = {"global_batch_size": 4, "seq_len": 32}
KINDS = {
    "loader": lambda mixture: iter(grainmix.Loader(mixture, **SHAPE)),
    "loader with workers": lambda mixture: iter(grainmix.Loader(mixture, **SHAPE, workers=2)),
    "mix": lambda mixture: iter(grainmix.mix(mixture)),
    "mix with workers": lambda mixture: iter(grainmix.mix(mixture, workers=1)),
    "mix under map": lambda mixture: iter(grainmix.mix(mixture).map(lambda record: record.index)),
}


def held():
    ours = [thread for thread in threading.enumerate() if thread.name.startswith("grainmix")]
    paths = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
    kept = [path for path in paths if "array_record" in path or "socket:" in path]
    return {*ours, *kept, *psutil.Process().children()}


@pytest.fixture
def mixture(corpus):
    corpus.add("a", lengths(300, seed=1), files=3).add("b", lengths(300, seed=2))
    return corpus.write({"a": 2, "b": 1})


@pytest.fixture
def left():
    """What is held that was not before. The collector is off, so that it cannot help."""
    gc.collect()
    gc.disable()
    before = held()
    yield lambda: held() - before
    gc.enable()


@pytest.mark.parametrize("kind", KINDS)
def test_closing_leaves_nothing(mixture, left, kind):
    iterator = KINDS[kind](mixture)
    take(iterator, 3)
    assert left()
    iterator.close()
    iterator.close()
    assert not left()


@pytest.mark.parametrize("kind", [*KINDS, "blend"])
def test_dropping_leaves_nothing(mixture, left, kind):
    if kind == "blend":
        dropped = grainmix.blend(mixture)
        dropped.read(range(20))
    else:
        dropped = KINDS[kind](mixture)
        take(dropped, 3)
    assert left()
    del dropped
    assert not left()


def test_closing_after_an_error_leaves_nothing(corpus, left):
    corpus.add("a", [5] * 9).add("b", [5] * 9)
    iterator = KINDS["loader"](corpus.mixture({"a": 1, "b": {"weight": 1, "field": "none"}}))
    with pytest.raises(grainmix.GrainmixError, match="none"):
        next(iterator)
    iterator.close()
    assert not left()


def test_closing_ends_a_wait_between_retries(left, monkeypatch):
    failed = threading.Event()

    class Away(list):
        def __getitem__(self, index):
            if index == 500:
                failed.set()
                raise TimeoutError
            return [index] * 32

    monkeypatch.setattr("grainmix.storage.faults.RETRY_SECONDS", (3600,))
    source = {"data": Away(range(1000)), "shuffle": False}
    iterator = iter(grainmix.Loader({"a": source}, **SHAPE, prefetch=200))
    next(iterator)
    failed.wait()
    iterator.close()
    assert not left()


@pytest.mark.parametrize("prefetch", [0, 2])
def test_ctrl_c_inside_next_loses_nothing(prefetch):
    presses, caught = [], threading.Event()

    def press(record):
        if presses:
            signal.pthread_kill(threading.main_thread().ident, presses.pop())
            caught.wait()
        return record

    source = {"data": [[k] * 9 for k in range(400)], "max_epochs": 1, "transform": press}
    loader = grainmix.Loader({"a": source}, **SHAPE, prefetch=prefetch, threads=0)
    with iter(loader) as first:
        take(first, 5)
        iterator, rest = resumed(loader, first.get_state()), plain(list(first))
    presses.append(signal.SIGINT)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        next(iterator)
    signal.signal(signal.SIGINT, before)
    caught.set()
    assert iterator.step == 5
    assert plain(list(iterator)) == rest


SCRIPT = """
import os, signal, sys, time, grainmix
from grainmix.storage import files

signal.signal(signal.SIGINT, signal.default_int_handler)
files.STALL_SECONDS = 0.2

def stall(record):
    if record[0] == 300:
        print("stalled", file=sys.stderr, flush=True)
        time.sleep(3600)
    return record

mixture, workers = sys.argv[1], int(sys.argv[2])
if mixture == "transform":
    mixture = {"a": {"data": [[k] * 32 for k in range(999)], "shuffle": False, "transform": stall}}
for batch in grainmix.Loader(mixture, global_batch_size=4, seq_len=32, workers=workers):
    pass
"""


def stop_when_stalled(mixture, workers, how):
    """Returns the exit code once the script and all its workers are gone."""
    command = [sys.executable, "-c", SCRIPT, str(mixture), str(workers)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as script:
        try:
            assert any("stalled" in line for line in script.stderr)
            children = psutil.Process(script.pid).children()
            assert len(children) == workers
            script.send_signal(how)
            code = script.wait(30)
        finally:
            script.kill()
    deadline = time.monotonic() + 30
    while (alive := [c for c in children if is_alive(c)]) and time.monotonic() < deadline:
        time.sleep(0.02)
    for child in alive:
        child.kill()
    assert not alive
    return code


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_a_file_that_never_opens_is_reported_and_ctrl_c_still_exits(tmp_path):
    os.mkfifo(tmp_path / "x.array_record")
    assert stop_when_stalled(tmp_path / "*.array_record", 0, signal.SIGINT) == -signal.SIGINT


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_a_stalled_run_can_be_stopped_and_no_worker_outlives_it(how):
    assert stop_when_stalled("transform", 1, how) == -how


def test_a_script_that_ends_while_threads_are_reading_exits_cleanly(mixture):
    script = f"""
import grainmix
from grainmix.sources import source as opened
opened._SLOW_READ_SECONDS = -1
batches = iter(grainmix.Loader({str(mixture)!r}, global_batch_size=8, seq_len=64, prefetch=10**6))
print(len(next(batches)))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "6\n"), result.stderr
    assert "Traceback" not in result.stderr
