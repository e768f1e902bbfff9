"""A read error never looks like the end of data, and never costs a record."""

import errno
import logging
import os
import threading

import numpy as np
import pytest

import grainmix
from grainmix import GrainmixError
from grainmix.formats import array_record
from grainmix.storage import datafile, faults, files
from tests.support import plain, take, tokens_of, write_array_record

RECORDS = 600
Reader = array_record.ArrayRecordReader
pytestmark = pytest.mark.usefixtures("_short_waits")


@pytest.fixture
def _short_waits(monkeypatch):
    monkeypatch.setattr(faults, "RETRY_SECONDS", (0.001, 0.002, 0.004))


@pytest.fixture(params=["local", "network"])
def path(request, tmp_path, monkeypatch):
    """Record k holds token k. On a network, ArrayRecord is called in another way."""
    monkeypatch.setattr(datafile, "is_on_network", lambda _: request.param == "network")
    write(tmp_path / "x.array_record")
    return tmp_path / "x.array_record"


def write(path, **odd):
    records = [{"text": [k] * 8} for k in range(RECORDS)]
    for field, k in odd.items():
        records[k] = {field: [k] * 8}
    write_array_record(path, records, "group_size:1,uncompressed")


def batches(path, **options):
    """One lane would copy the whole file from a network into the cache at its first read."""
    mixture = {"web": {"path": str(path), "max_epochs": 1, "shuffle": False}}
    options = {"global_batch_size": 2, "seq_len": 32, "packing": "concat", "lanes": 2, **options}
    return iter(grainmix.Loader(mixture, **options))


def corrupt(path):
    """Damages record 500."""
    with path.open("r+b") as file:
        file.seek(file.read().index(b"\xf4\x03" * 8))
        file.write(b"\xf5")


def cut(path):
    os.truncate(path, path.read_bytes().index(b"\xf4\x03" * 8))


def misname(path):
    write(path.with_name("new"), body=500)
    with path.open("r+b") as file:
        file.write(path.with_name("new").read_bytes())


def until_error(iterator, cause):
    delivered = []
    with pytest.raises(GrainmixError, match=cause):
        delivered.extend(iterator)
    return delivered


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [(corrupt, "was replaced"), (cut, "is empty, cut short"), (misname, "was replaced")],
    ids=["corrupt", "cut", "field"],
)
def test_damage_stops_the_run_at_its_last_good_batch_until_mended(path, damage, cause, prefetch):
    expected, sound = plain(list(batches(path))), path.read_bytes()
    iterator = batches(path, prefetch=prefetch)
    delivered = take(iterator, 1)
    damage(path)
    delivered += until_error(iterator, rf'source "web": .*x\.array_record, needed for .* {cause}')
    state = iterator.get_state()
    delivered += until_error(iterator, cause)
    assert iterator.get_state() == state

    path.with_name("mended").write_bytes(sound)
    path.with_name("mended").replace(path)
    unbroken = batches(path)
    take(unbroken, len(delivered))
    assert state == unbroken.get_state()
    assert plain(delivered + list(iterator)) == expected


def test_skipping_passes_over_a_corrupt_record_and_no_other(path):
    corrupt(path)
    iterator = batches(path, on_bad_record="skip")
    assert set(range(RECORDS)) - set(tokens_of(iterator).tolist()) == {500}
    assert iterator.stats()["web"]["bad_records"] == 1


def test_a_reader_that_met_damage_still_gives_the_sound_records(path):
    sound = array_record.ArrayRecordFile(str(path)).read(np.array([3]), None).records()
    corrupt(path)
    shard = array_record.ArrayRecordFile(str(path))
    with pytest.raises(GrainmixError, match="corrupt"):
        shard.read(np.array([500]), None).records()
    assert (
        shard.read(np.array([3]), None).records()
        == shard.read(np.array([3]), None).records()
        == sound
    )


def test_skipping_does_not_pass_over_the_rest_of_a_cut_file(path):
    iterator = batches(path, on_bad_record="skip", prefetch=0)
    next(iterator)
    cut(path)
    until_error(iterator, "cut short")
    assert iterator.stats()["web"]["bad_records"] == 0


def test_a_descriptor_that_goes_bad_is_replaced_without_changing_a_batch(path, caplog):
    expected = plain(list(batches(path)))
    iterator = batches(path, prefetch=0)
    delivered = take(iterator, 1)
    links = {int(fd): os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")}
    descriptors = [fd for fd, target in links.items() if target == str(path)]
    with open(os.devnull, "wb") as unreadable:
        for descriptor in descriptors:
            os.dup2(unreadable.fileno(), descriptor)
    assert plain(delivered + list(iterator)) == expected
    assert "Bad file descriptor" in caplog.text


def intercept(monkeypatch, before_read, before_open=os.fsdecode):
    """The real reader, with `before_read(index)` ahead of each read."""

    class Intercepted:
        def __init__(self, path, *args, **options):
            self.reader = Reader(before_open(path), *args, **options)

        def __getattr__(self, name):
            return getattr(self.reader, name)

        def read(self, *indices):
            before_read(indices[0][0] if indices else self.reader.record_index())
            return self.reader.read(*indices)

    monkeypatch.setattr(array_record, "ArrayRecordReader", Intercepted)


def failing(error, times, when=lambda _: True):
    left = [error] * times

    def fail(value):
        if when(value) and left:
            raise left.pop()
        return value

    return fail


PASSING = [
    f"pread() failed: {os.strerror(errno.EIO)}; at byte 7214",
    f"read() failed: {os.strerror(errno.ESTALE)}; at byte 0; Failed to read RiegeliPostscript",
    f"open() failed: {os.strerror(errno.EMFILE)}",
    "Retry policy exhausted, with a last message of invalid response",
]


@pytest.mark.parametrize("cause", PASSING)
def test_a_passing_error_is_retried_with_back_off(path, monkeypatch, caplog, cause):
    expected, error = plain(list(batches(path))), RuntimeError(cause)
    intercept(monkeypatch, failing(error, 3, lambda index: index == 300), failing(error, 1))
    assert plain(list(batches(path))) == expected
    retries = [record.getMessage() for record in caplog.records if "Trying again" in record.msg]
    assert [retry.split()[-2] for retry in retries] == ["0.001", "0.001", "0.002", "0.004"]
    assert f'source "web": {path}, record 300: a read failed' in retries[-1]


def test_a_lasting_error_names_the_file_and_record_and_loses_nothing(path, monkeypatch):
    expected = plain(list(batches(path)))
    intercept(monkeypatch, failing(RuntimeError(PASSING[0]), 4, lambda index: index == 300))
    iterator = batches(path, on_bad_record="skip", threads=0)
    delivered = until_error(iterator, r"x\.array_record, record 300: .* in 4 tries \(pread")
    assert plain(delivered + list(iterator)) == expected


def test_a_stalled_read_is_reported_while_it_lasts(path, monkeypatch, caplog):
    expected, reported = plain(list(batches(path))), threading.Event()
    monkeypatch.setattr(files, "STALL_SECONDS", 0.02)
    monkeypatch.setattr(logging.getLogger("grainmix"), "filters", [lambda _: not reported.set()])
    intercept(monkeypatch, lambda index: index == 300 and (reported.clear(), reported.wait()))
    assert plain(list(batches(path))) == expected
    assert f'source "web": {path}: a read has stalled' in caplog.text
