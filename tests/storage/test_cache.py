"""The cache stays within its limit, and losing or damaging it changes no batch."""

import os
import shutil
import subprocess
import sys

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
    entries._warn_of_small_cache.cache_clear()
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


def test_mapped_entries_hold_a_bounded_number_of_descriptors(parquet, monkeypatch):
    monkeypatch.setattr(entries, "open_file_limit", lambda: 10)
    file, before = DataFile(str(parquet)), len(os.listdir("/proc/self/fd"))
    for key in [*range(30)] * 2:
        assert file.cached(key, lambda key=key: [bytes([key])]).tolist() == [key]
    assert len(os.listdir("/proc/self/fd")) <= before + 5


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
def test_the_limit_is_a_size_as_people_write_one(monkeypatch, text, size):
    monkeypatch.setenv("GRAINMIX_CACHE_LIMIT", text)
    assert cache.cache_limit() == size
    monkeypatch.setenv("GRAINMIX_CACHE_LIMIT", f"-{text}")
    with pytest.raises(GrainmixError, match="such as 50GB"):
        cache.cache_limit()
