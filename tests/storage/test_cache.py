"""The cache stays within its limit, and losing or damaging it changes no batch."""

import errno
import gzip
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import grainmix
from grainmix import GrainmixError
from grainmix.storage import cache, entries
from grainmix.storage.datafile import DataFile
from tests.support import plain, take
from tests.text.texts import one_pass


@pytest.fixture(autouse=True)
def temporary(tmp_path_factory, monkeypatch):
    """The folder of temporary files. Each test hears its own warnings."""
    cache.warn_once.cache_clear()
    monkeypatch.setattr(tempfile, "tempdir", str(folder := tmp_path_factory.mktemp("temporary")))
    return folder


@pytest.fixture
def home(tmp_path_factory, monkeypatch):
    """The default folder of the cache, which is not yet made."""
    monkeypatch.delenv("GRAINMIX_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder := tmp_path_factory.mktemp("home")))
    return folder / "grainmix"


@pytest.fixture
def parquet(tmp_path):
    """40 row groups of 26 KB each, once decoded."""
    rows = np.arange(1, 256_001, dtype=np.int32).reshape(-1, 64)
    pq.write_table(pa.table({"text": list(rows)}), tmp_path / "a.parquet", row_group_size=100)
    return tmp_path / "a.parquet"


def batches(path, **options):
    return iter(grainmix.Loader(one_pass(path), global_batch_size=100, seq_len=64, **options))


def stored():
    return [path for path in cache.cache_folder().glob("entries/*/*") if path.stat().st_size]


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_corpus_ten_times_the_limit_reads_the_same_within_it(
    parquet, tmp_path, monkeypatch, caplog, shuffle
):
    expected, sizes = plain(list(batches(parquet, shuffle=shuffle))), []
    assert sum(path.stat().st_size for path in stored()) > 1_000_000

    def reserve(folder, draft, more, real=cache.reserve):
        real(folder, draft, more)
        sizes.append(sum(path.stat().st_size for path in stored()))

    monkeypatch.setenv("GRAINMIX_CACHE", str(tmp_path / "small"))
    monkeypatch.setenv("GRAINMIX_CACHE_LIMIT", "100 KB")
    monkeypatch.setattr(cache, "reserve", reserve)
    assert plain(list(batches(parquet, shuffle=shuffle, threads=0, prefetch=0))) == expected
    assert 50_000 < max(sizes) <= 100_000
    assert caplog.text.count("GRAINMIX_CACHE_LIMIT") == shuffle


def test_the_entries_used_longest_ago_go_first(parquet, monkeypatch):
    monkeypatch.setenv("GRAINMIX_CACHE_LIMIT", "3500")
    built = []
    for key in "abcadab":
        DataFile(str(parquet)).cached(key, lambda key=key: built.append(key) or [bytes(1000)])
    assert "".join(built) == "abcdb"


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:4096] + bytes(4096) + data[8192:],
        lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:],
        lambda data: data[:-9],
        lambda data: b"",
    ],
    ids=["page", "bit", "cut", "empty"],
)
def test_a_damaged_entry_is_built_again(parquet, caplog, damage):
    expected = plain(list(batches(parquet)))
    for path in stored():
        path.write_bytes(damage(path.read_bytes()))
    assert plain(list(batches(parquet))) == expected
    assert "in the cache is damaged" in caplog.text


def test_losing_the_cache_at_any_step_changes_no_batch(parquet, monkeypatch):
    monkeypatch.setattr(entries, "RECHECK_SECONDS", 0)
    expected, iterator = (
        plain(list(batches(parquet, shuffle=False))),
        batches(parquet, shuffle=False),
    )
    found = []
    while some := take(iterator, 10):
        found += some
        shutil.rmtree(cache.cache_folder(), ignore_errors=True)
    assert plain(found) == expected


def test_a_bounded_number_of_entries_is_mapped_and_none_holds_a_descriptor(parquet, monkeypatch):
    monkeypatch.setattr(entries, "MOST_MAPS", 5)
    file, before = DataFile(str(parquet)), len(os.listdir("/proc/self/fd"))
    for key in [*range(30)] * 2:
        assert file.cached(key, lambda key=key: [bytes([key])]).tolist() == [key]
    assert len(os.listdir("/proc/self/fd")) <= before + 1
    assert 0 < len(maps_in(cache.cache_folder())) <= 5


FILL = """
import sys
from grainmix.storage.entries import Entry
for key in range(200):
    assert Entry(key).get(lambda: [bytes([key]) * 10_000], bytes) == bytes([key]) * 10_000
"""


def test_processes_that_evict_each_others_entries_share_the_limit(monkeypatch):
    monkeypatch.setenv("GRAINMIX_CACHE_LIMIT", "0.1M")
    processes = [subprocess.Popen([sys.executable, "-c", FILL]) for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert 0 < sum(path.stat().st_size for path in stored()) <= 100_000


@pytest.mark.parametrize(("text", "size"), [("50GB", 50e9), ("1.5 gib", 3 << 29), ("7", 7)])
def test_the_limit_is_a_size_as_people_write_one(tmp_path, monkeypatch, text, size):
    monkeypatch.setenv("GRAINMIX_CACHE_LIMIT", text)
    assert cache.cache_limit(tmp_path) == size
    monkeypatch.setenv("GRAINMIX_CACHE_LIMIT", f"-{text}")
    with pytest.raises(GrainmixError, match="such as 50GB"):
        cache.cache_limit(tmp_path)


def all_tokens(path, **options):
    rows = [batch["inputs"] for batch in batches(path, shuffle=False, prefetch=0, **options)]
    return np.concatenate(rows).ravel().tolist() == list(range(1, 256_001))


def maps_in(folder):
    return [
        line for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line
    ]


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EDQUOT])
@pytest.mark.parametrize("room", [200_000, 0])
def test_a_full_disk_or_quota_evicts_and_else_costs_only_time(
    parquet, monkeypatch, caplog, number, room
):
    def reserve(folder, draft, more, real=cache.reserve):
        if sum(path.stat().st_size for path in stored()) + more > room:
            raise OSError(number, os.strerror(number))
        real(folder, draft, more)

    monkeypatch.setattr(cache, "reserve", reserve)
    assert all_tokens(parquet, threads=0)
    assert bool(stored()) == bool(room)
    assert caplog.text.count(os.strerror(number)) == (not room)


def test_the_cache_leaves_room_on_a_disk_that_others_have_filled(parquet, monkeypatch):
    free = []

    def usage(folder, real=shutil.disk_usage):
        free.append(300_000 - sum(path.stat().st_size for path in stored()))
        return real(folder)._replace(free=free[-1])

    monkeypatch.setattr(shutil, "disk_usage", usage)
    assert all_tokens(parquet, threads=0)
    assert 30_000 <= min(free) < 100_000


def test_the_cache_may_be_deleted_before_any_of_its_system_calls(monkeypatch):
    folder, calls = cache.cache_folder(), iter(())

    def after_a_deletion(real):
        def call(*args, **options):
            if next(calls, False):
                subprocess.run(["rm", "-rf", folder], check=True)
            return real(*args, **options)

        return call

    for name in ("mkdir", "stat", "open", "replace", "unlink", "utime", "statvfs", "scandir"):
        monkeypatch.setattr(os, name, after_a_deletion(getattr(os, name)))
    for moment in itertools.count():
        calls = iter([False] * moment + [True])
        assert entries.Entry(moment).get(lambda: [b"abc", b"def"], bytes) == b"abcdef"
        if list(calls):
            break
    assert moment > 20


def test_an_error_of_the_data_is_not_taken_for_one_of_the_cache(caplog):
    calls = []

    def build():
        yield calls.append(1) or b"abc"
        raise OSError(errno.ENOENT, "the data is gone")

    with pytest.raises(FileNotFoundError, match="the data is gone"):
        entries.Entry("a").get(build, bytes)
    assert (calls, stored(), caplog.text) == ([1], [], "")


@pytest.mark.parametrize("has_spare", [True, False])
def test_a_cache_that_cannot_be_written_costs_only_time(
    parquet, temporary, monkeypatch, caplog, has_spare
):
    monkeypatch.setenv("GRAINMIX_CACHE", f"{parquet}/cache")
    if not has_spare:
        monkeypatch.setattr(tempfile, "tempdir", str(parquet))
    assert all_tokens(parquet)
    assert bool(list(temporary.glob("*/entries/*/*"))) == has_spare
    assert caplog.text.count("Set GRAINMIX_CACHE") == 1


@pytest.mark.parametrize("is_chosen", [True, False])
def test_a_cache_on_a_network_mount_is_never_mapped(
    tmp_path, home, temporary, monkeypatch, is_chosen
):
    for module in (cache, entries):
        monkeypatch.setattr(module, "is_on_network", lambda path: path.startswith(str(home)))
    if is_chosen:
        monkeypatch.setenv("GRAINMIX_CACHE", str(home))
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b'{"text": "a"}\n' * 50))
    for _ in range(2):
        records = iter(grainmix.mix({"a": str(tmp_path / "a.jsonl.gz")}))
        assert next(records).value == {"text": "a"}
        assert maps_in(home) == []
    assert bool(list(home.glob("entries/*/*"))) == is_chosen
    assert bool(maps_in(temporary)) != is_chosen


@pytest.mark.parametrize("was_open", [False, True])
def test_the_default_cache_is_private_to_its_user(parquet, home, was_open):
    if was_open:
        home.mkdir(0o755)
    next(batches(parquet))
    assert stored()
    assert home.stat().st_mode & 0o777 == 0o700


def test_a_folder_that_the_user_made_to_share_stays_shared(parquet):
    cache.cache_folder().chmod(0o775)
    next(batches(parquet))
    assert cache.cache_folder().stat().st_mode & 0o777 == 0o775


KERNELS = """
from grainmix.compiled import kernel

@kernel
def double(n):
    return 2 * n

@kernel
def odd(n):
    return double(n) + 1
"""
FULL = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2048, 2048))"


def test_a_numba_cache_that_is_full_or_damaged_costs_only_time(tmp_path):
    def run(first="pass"):
        code = (
            f"import sys; sys.path.append(sys.argv[1]); import loops; {first}; print(loops.odd(3))"
        )
        env = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path / "numba")}
        return subprocess.check_output([sys.executable, "-c", code, tmp_path], env=env)

    (tmp_path / "loops.py").write_text(KERNELS)
    assert run() == b"7\n"
    (tmp_path / "loops.py").write_text(KERNELS.replace("2 * n", "20 * n"))
    assert [run(FULL), run()] == [b"61\n"] * 2  # and not the code of before the edit
    indexes = list(tmp_path.rglob("*.nbi"))
    for path in indexes:
        path.write_bytes(b"")
    assert (len(indexes), run()) == (2, b"61\n")
