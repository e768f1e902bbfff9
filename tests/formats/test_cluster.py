"""`index` and `convert` on a real Dask cluster on 127.0.0.1, and on other executors."""

import json
import os
import signal
from concurrent.futures import Future, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import pytest

import grainmix
from grainmix import GrainmixError
from grainmix.tools import cluster
from tests.buckets import free_port
from tests.cli.conftest import Cli
from tests.formats.writers import put, read

distributed = pytest.importorskip("distributed")


def texts(folder, files=12):
    for number in range(files):
        lines = (json.dumps({"text": f"file {number} line {k}"}) for k in range(60))
        put(folder / f"part-{number:02}.jsonl", "\n".join(lines).encode())
    return str(folder)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("part-*")}


@pytest.fixture(scope="module")
def dask():
    local = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    options = {"n_workers": 2, "threads_per_worker": 1, "silence_logs": 50}
    with distributed.LocalCluster(**local, **options) as workers:
        yield workers


@pytest.fixture
def killed(dask, tmp_path):
    """A function. After a call, the next worker to open part-05.jsonl is killed by signal 9."""
    trigger = str(tmp_path / "trigger")

    class Killer(distributed.WorkerPlugin):
        name = "killer"

        def setup(self, worker):
            from grainmix.storage.datafile import DataFile

            def open_or_die(file, *args, real=DataFile.open, **options):
                if file.path.endswith("part-05.jsonl") and os.path.exists(trigger):
                    os.remove(trigger)
                    os.kill(os.getpid(), signal.SIGKILL)
                return real(file, *args, **options)

            DataFile.open = open_or_die

    with distributed.Client(dask, set_as_default=False) as client:
        client.register_plugin(Killer())
    return lambda: Path(put(trigger, b""))


def test_dask_gives_the_output_of_one_machine_though_a_worker_is_killed(dask, killed, tmp_path):
    source, on_dask = texts(tmp_path / "in"), ("--scheduler", dask.scheduler_address)
    trigger = killed()
    Cli()("index", source, "--out", tmp_path / "many.json", *on_dask)
    assert not trigger.exists()
    Cli()("index", source, "--out", tmp_path / "one.json")
    assert (tmp_path / "many.json").read_bytes() == (tmp_path / "one.json").read_bytes()

    convert = ("convert", source, "--tokenizer", "bytes", "--shard-mb", 0.001, "--out")
    trigger = killed()
    many = Cli().json(*convert, tmp_path / "many", *on_dask)
    assert not trigger.exists()
    one = Cli().json(*convert, tmp_path / "one")
    assert contents(tmp_path / "many") == contents(tmp_path / "one")
    assert (many["records"], many["tokens"], len(many["shards"])) == (720, one["tokens"], 24)
    assert read(str(tmp_path / "many")) == read(source)


def test_a_scheduler_that_does_not_answer_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.2)
    address = f"tcp://127.0.0.1:{free_port()}"
    with pytest.raises(GrainmixError, match=f"no Dask scheduler answers at {address}"):
        Cli()("index", texts(tmp_path, 1), "--out", tmp_path / "i.json", "--scheduler", address)


class Breaking(ThreadPoolExecutor):
    """Like a process pool that loses a worker after its fifth task."""

    left = 5

    def submit(self, function, *args):
        self.left -= 1
        if self.left >= 0:
            (future := super().submit(function, *args)).result()
            return future
        (future := Future()).set_exception(BrokenProcessPool("a process was terminated"))
        return future


def test_after_an_executor_breaks_the_same_call_keeps_what_was_finished(tmp_path):
    source = texts(tmp_path / "in")
    calls = (
        lambda executor: grainmix.index(source, tmp_path / "i.json", executor=executor)[0],
        lambda executor: grainmix.convert(
            source, tmp_path / "o", shard_mb=0.002, executor=executor
        ),
    )
    for call in calls:
        with Breaking() as broken, pytest.raises(GrainmixError, match=r"could not finish.*again"):
            call(broken)
    with ThreadPoolExecutor(2) as executor:
        indexed, converted = (call(executor) for call in calls)
    assert (indexed.counted, converted.kept, converted.records) == (7, 5, 720)


def test_the_limit_of_bad_records_holds_over_all_tasks(tmp_path):
    for number in range(3):
        put(tmp_path / "in" / f"{number}.jsonl", b'{"text": "a"}\n{"text"\n')
    options = {"shard_mb": 2.5e-5, "on_bad_record": "skip", "max_bad_records": 2}
    with ThreadPoolExecutor(2) as executor, pytest.raises(GrainmixError, match="limit of 2"):
        grainmix.convert(tmp_path / "in", tmp_path / "out", executor=executor, **options)
