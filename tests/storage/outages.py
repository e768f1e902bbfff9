"""Faults of a real S3 server change no batch. scripts/test_buckets.sh runs these, on SeaweedFS."""

import itertools
import json
import os
import subprocess
import sys
import threading

import pytest

import grainmix
from grainmix import GrainmixError
from grainmix.storage import faults, fs
from tests.buckets import gcs_server, s3_server
from tests.storage.test_buckets import SUFFIXES, batches, ids, write
from tests.support import plain, take
from tests.text.texts import jsonl, numbered, one_pass


@pytest.fixture(scope="module")
def seaweed():
    with s3_server(os.environ["GRAINMIX_TEST_WEED"]) as running:
        yield running


@pytest.fixture
def bucket(seaweed):
    yield seaweed
    seaweed.reset()


@pytest.fixture(params=SUFFIXES)
def copies(request, bucket, tmp_path, monkeypatch):
    """The batches that a corpus gives on a disk, and the URL of its copy.

    Compressed files are downloaded when they are counted. The cache is kept smaller than the
    corpus, so that the run must fetch those files again.
    """
    monkeypatch.setenv("GRAINMIX_CACHE_LIMIT", "250KB")
    for k in range(6):
        write(tmp_path / f"{k}.{request.param}", ids(1000, 100_000 * (k + 1)))
    return plain(list(batches(one_pass(tmp_path), shuffle=False))), bucket.upload(tmp_path)


@pytest.mark.parametrize("fault", [503, 500, "cut"])
def test_a_fault_in_every_fifth_reply_changes_no_batch(bucket, copies, fault):
    (expected, url), numbers = copies, itertools.count()
    left = bucket.fail(fault, 1000, lambda *_: next(numbers) % 5 == 0)
    assert plain(list(batches(one_pass(url), shuffle=False))) == expected
    assert len(left) < 996


def test_a_restart_of_the_server_changes_no_batch(bucket, copies):
    expected, url = copies
    iterator = batches(one_pass(url), shuffle=False, prefetch=0)
    delivered = take(iterator, 1)
    bucket.stop(gently=True)
    restart = threading.Timer(5, bucket.start)
    restart.start()
    try:
        delivered += iterator
        waited = restart.finished.is_set()
    finally:
        restart.join()  # the next test needs the server
    assert waited, "the run needed no request, so nothing was tested"
    assert plain(delivered) == expected


def test_a_long_outage_stops_the_run_and_loses_nothing(bucket, copies, monkeypatch):
    monkeypatch.setattr(faults, "RETRY_SECONDS", (0.01,))
    expected, url = copies
    iterator = batches(one_pass(url), shuffle=False, prefetch=0)
    delivered = take(iterator, 1)
    bucket.fault = lambda *_: 507
    with pytest.raises(GrainmixError, match=r"could not be read .* in 2 tries"):
        delivered.extend(iterator)
    bucket.reset()
    assert plain([*delivered, *iterator]) == expected


def test_convert_writes_the_same_shards_through_faults(bucket, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(jsonl(numbered(2000)))
    local = grainmix.convert(tmp_path / "a.jsonl", tmp_path / "out", shard_mb=0.02)
    source = bucket.put(f"{bucket.folder()}/a.jsonl", jsonl(numbered(2000)))
    kinds = itertools.cycle([503, None, None, "cut", None])
    bucket.fault = lambda *_: next(kinds)
    done = grainmix.convert(source, bucket.folder(), shard_mb=0.02)
    assert list(map(fs.read_bytes, done.shards)) == list(map(fs.read_bytes, local.shards))


LIMITED = """
import json, resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
import grainmix
mixture = {"sources": {"a": sys.argv[1]}, "max_epochs": 1}
print(json.dumps(sorted(int(record.value[0]) for record in grainmix.mix(mixture))))
"""


@pytest.mark.parametrize("store", ["s3", "gs"])
def test_600_shards_are_read_with_1024_descriptors(seaweed, tmp_path, store):
    for k in range(600):
        write(tmp_path / f"{k:03}.array_record", ids(2, 2 * k, length=1))
    with gcs_server() as gcs:
        url = {"s3": seaweed, "gs": gcs}[store].upload(tmp_path)
        found = subprocess.check_output([sys.executable, "-c", LIMITED, url], timeout=300)
    assert json.loads(found) == list(range(1200))
