"""A file that has changed is never trained on, and a copy is."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import grainmix
from grainmix import GrainmixError
from grainmix.storage import faults, files, stamp
from tests.formats import writers
from tests.formats.test_index import ALL, EVERY
from tests.support import plain, resumed, take

DOCS = [[1000 + 3 * k, 1001 + 3 * k, writers.EOS] for k in range(1500)]
EDITED = [*DOCS[:500], *DOCS[500:520][::-1], *DOCS[520:]]


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(faults, "RETRY_SECONDS", (0, 0))
    monkeypatch.setattr(files, "CHECK_SECONDS", 0)


@pytest.fixture
def _large(monkeypatch):
    """Every data file counts as too large to be hashed whole."""
    monkeypatch.setattr(stamp, "SMALL_BYTES", 4096)


def records(path, **keys):
    source = {"path": str(path), "max_epochs": 1, "shuffle": False, **keys}
    return grainmix.mix({"a": source})


def saved(dataset):
    with iter(dataset) as iterator:
        take(iterator, 3)
        return iterator.get_state()


def age(folder):
    """So that a write in the same tick of the clock still gives a new time."""
    for path in folder.iterdir():
        os.utime(path, (1, 1))


def overwrite(path, at, data):
    with open(path, "r+b") as file:
        file.seek(at)
        file.write(data)


@pytest.mark.parametrize("kind", ALL)
def test_an_edit_is_refused_in_a_run_and_on_a_resume_and_a_copy_is_not(tmp_path, kind):
    (writer, keys), data = EVERY[kind], tmp_path / "data"
    path = writer(data / "x", DOCS)
    shutil.copytree(data, tmp_path / "copy")
    age(data)
    with iter(records(path, **keys)) as running:
        delivered, state = take(running, 3), running.get_state()
        writer(data / "x", EDITED)
        with pytest.raises(GrainmixError, match="was replaced during the run"):
            delivered.extend(running)
        with pytest.raises(GrainmixError, match=r"x.* when saved"):
            next(resumed(records(path, **keys), state))
        shutil.copytree(tmp_path / "copy", data, dirs_exist_ok=True)
        assert plain([*delivered, *running]) == plain(list(records(path, **keys)))
    moved = path.replace(str(data), str(tmp_path / "copy"))
    assert next(resumed(records(moved, **keys), state)).index == 3


@pytest.mark.usefixtures("_large")
@pytest.mark.parametrize("kind", ["megatron", "datatrove", "olmo"])
def test_a_moved_bound_of_a_large_file_is_refused(tmp_path, kind):
    writer, keys = EVERY[kind]
    state = saved(records(path := writer(tmp_path / "x", DOCS), **keys))
    writer(tmp_path / "x", [*DOCS[:70], DOCS[70] + DOCS[71][:1], DOCS[71][1:], *DOCS[72:]])
    with pytest.raises(GrainmixError, match="other content than when saved"):
        resumed(records(path, **keys), state)


@pytest.mark.usefixtures("_large")
def test_a_large_file_is_sampled_all_over_and_any_write_stops_a_run(tmp_path):
    path = writers.megatron(tmp_path / "x", [list(range(1, 101))] * 4000)
    age(tmp_path)
    size, state = os.path.getsize(path), saved(records(path))
    with iter(records(path)) as running:
        next(running)
        overwrite(path, 8000, b"\7\0")  # between two samples
        with pytest.raises(GrainmixError, match=r"written to or replaced.* restart the job"):
            list(running)
    assert next(resumed(records(path), state)).index == 3
    overwrite(path, size // 8, b"\7\0")
    with pytest.raises(GrainmixError, match="other content than when saved"):
        resumed(records(path), state)


@pytest.mark.usefixtures("_large")
@pytest.mark.parametrize("kind", ["ids", "tfrecord"])
def test_a_large_file_that_is_scanned_is_hashed_whole(tmp_path, kind):
    (writer, keys), docs = EVERY[kind], [[1000 + k] * 200 + [writers.EOS] for k in range(1000)]
    state = saved(records(path := writer(tmp_path / "x", docs), **keys))
    writer(tmp_path / "x", [*docs[:30], docs[31], docs[30], *docs[32:]])
    with pytest.raises(GrainmixError, match="other content than when saved"):
        resumed(records(path, **keys), state)


def test_a_changed_loss_mask_is_refused_by_pack_and_by_a_resume(tmp_path):
    path, out = str(tmp_path / "a.ds"), tmp_path / "packed"
    np.arange(1, 81, dtype=np.uint16).tofile(path)
    np.arange(8, 81, 8).tofile(f"{path}.index")
    np.ones(80, bool).tofile(f"{path}.loss")
    age(tmp_path)
    state = saved(records(path))
    assert [grainmix.pack(path, out, seq_len=16)["train"].reused for _ in "12"] == [False, True]
    overwrite(f"{path}.loss", 30, b"\0")
    with pytest.raises(GrainmixError, match="was packed from other data"):
        grainmix.pack(path, out, seq_len=16)
    with pytest.raises(GrainmixError, match="other content than when saved"):
        resumed(records(path), state)


def test_an_index_is_brought_up_to_date_when_only_a_file_beside_changed(tmp_path):
    path = writers.megatron(tmp_path / "x", [[1, 2], [3, 4]])
    age(tmp_path)
    source = {"a": {"path": path, "index": str(tmp_path / "a.index.json")}}
    assert [grainmix.index(source)[0].counted for _ in "12"] == [1, 0]
    writers.megatron(tmp_path / "x", [[1], [2], [3, 4]])
    os.utime(path, (1, 1))
    assert grainmix.index(source)[0].records == 3


TRUNCATE = """
import os, sys, grainmix
from grainmix.storage import faults, files
faults.RETRY_SECONDS, files.CHECK_SECONDS, files._SECONDS_A_CHECK = (0,), 1e9, 1e9
for path, cut in zip(sys.argv[1::2], sys.argv[2::2]):
    batches = iter(grainmix.Loader(path, global_batch_size=2, seq_len=64))
    next(batches)
    os.truncate(cut, 0)
    try:
        batches.skip(1000)
    except grainmix.GrainmixError as error:
        print("refused", os.path.basename(path), os.path.basename(path) in str(error))
"""


def test_a_truncated_file_gives_an_error_even_between_two_checks(tmp_path):
    cuts = {
        "megatron": ("a.bin", "b.idx"),
        "datatrove": ("c.ds.index",),
        "tfrecord": ("d.tfrecord",),
    }
    cuts["arrow"] = ("e.arrow",)
    words = []
    for kind, names in cuts.items():
        for name in names:
            words += [EVERY[kind][0](tmp_path / name[0], DOCS), str(tmp_path / name)]
    done = subprocess.run([sys.executable, "-c", TRUNCATE, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [f"refused {os.path.basename(p)} True" for p in words[::2]]
