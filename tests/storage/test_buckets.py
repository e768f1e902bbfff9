"""What works on a disk works the same in a bucket, on a real S3 server and a GCS emulator."""

import functools
import gc
import gzip
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import orbax.checkpoint as ocp
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

import grainmix
from grainmix import GrainmixError
from grainmix.formats.table import FORMATS
from grainmix.storage import datafile, fs
from grainmix.storage.listing import matches
from grainmix.tools.history.checkpoints import find_checkpoints
from tests.support import plain, take, write_array_record
from tests.text.texts import jsonl, numbered, one_pass, texts, values

SUFFIXES = ["array_record", "parquet", "jsonl", "jsonl.zst"]


def write(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".array_record":
        write_array_record(path, records)
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path, row_group_size=500)
    else:
        path.write_bytes((zstandard.compress if path.suffix == ".zst" else bytes)(jsonl(records)))
    return path


def ids(count, first=0, length=8):
    return [
        {"text": list(range(first + n * length, first + (n + 1) * length))} for n in range(count)
    ]


def batches(mixture, **options):
    return iter(grainmix.Loader(mixture, global_batch_size=4, seq_len=32, **options))


def gets(bucket, suffix=""):
    """The requests for objects' content."""
    wanted = "alt=media" if bucket.url.startswith("gs") else ""
    return [
        n
        for m, p, n in bucket.log
        if m == "GET" and wanted in p and suffix in p and "prefix" not in p
    ]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_mixture_in_a_bucket_gives_the_batches_of_one_on_a_disk(bucket, tmp_path, suffix):
    for k in range(2):
        write(tmp_path / "data" / f"{k} é.{suffix}", ids(30, 1000 * k + 1))
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/mix.json").write_text(json.dumps(one_pass("../data")))
    expected = plain(list(batches(tmp_path / "configs/mix.json")))
    assert plain(list(batches(f"{bucket.upload(tmp_path)}/configs/mix.json"))) == expected


def test_patterns_match_as_they_do_on_a_disk(bucket, tmp_path):
    for name in (
        "a/1.x",
        "a/.convert/plan.x",
        "a/.2.x",
        "a/b/3.x",
        "c/4.y",
        "c/d/e/5.x",
        "[x]/6.x",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("x")
    url = bucket.upload(tmp_path)
    for pattern in (
        "a/*",
        "*/*.x",
        "**/*.x",
        "c/**",
        "?/b",
        "a/b/",
        "[ac]/?.?",
        "[x]/*",
        "no/*",
        "no",
    ):
        found = [
            {
                path.removeprefix(root).rstrip("/"): kind
                for path, kind in matches(root, pattern).items()
            }
            for root in (str(tmp_path), url)
        ]
        assert found[0] == found[1], pattern


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_threads_that_read_by_blocks_fetch_each_block_once(bucket, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("grainmix.formats.blocks.BLOCK_BYTES", 40_000)
    path = write(tmp_path / f"a.{suffix}", ids(2000, length=20))
    open_file = FORMATS[suffix.partition(".")[0]].open
    local, remote = open_file(str(path)), open_file(f"{bucket.upload(tmp_path)}/{path.name}")
    assert remote.blocks.firsts.tolist() == local.blocks.firsts.tolist()
    assert (len(local.blocks.firsts) > 3) == remote.random_access == (suffix != "jsonl.zst")
    bucket.reset()

    def read(file, first):
        return plain(file.read(np.arange(first, 2000, 8), ["text"], by_blocks=True).records())

    with ThreadPoolExecutor(8) as threads:
        found = list(threads.map(functools.partial(read, remote), range(8)))
    assert found == [read(local, first) for first in range(8)]
    assert len(gets(bucket)) == len(local.blocks.firsts) * remote.random_access
    assert sum(gets(bucket)) <= path.stat().st_size


def test_only_the_columns_in_use_are_fetched(bucket, tmp_path):
    write(tmp_path / "a.parquet", [{**row, "html": os.urandom(500)} for row in ids(2000)])
    file = FORMATS["parquet"].open(f"{bucket.upload(tmp_path)}/a.parquet")
    bucket.reset()
    assert file.read(np.array([700]), ["text"]).ids.tolist() == list(range(5600, 5608))
    assert 0 < sum(gets(bucket)) < 30_000


@pytest.mark.parametrize("options", ["uncompressed", "zstd:3", "brotli", "snappy"])
@pytest.mark.parametrize("group", [1, 7])
def test_array_record_reads_as_its_own_library_does(bucket, tmp_path, options, group):
    chance = np.random.default_rng(0)
    records = [chance.bytes(size) for size in [*range(70), 200_000, 65_536, *[3000] * 50]]
    write_array_record(tmp_path / "a.array_record", records, f"group_size:{group},{options}")
    file = FORMATS["array_record"].open(f"{bucket.upload(tmp_path)}/a.array_record")
    assert (file.count, bool(file.warning)) == (len(records), group > 1)
    assert file.read(np.arange(file.count), None).values == records
    assert file.read(np.arange(1, file.count, 3), None, True).values == records[1::3]


def test_a_damaged_array_record_is_named_or_skipped(bucket, tmp_path):
    path = tmp_path / "a.array_record"
    write_array_record(path, numbered(20), "group_size:1,uncompressed")
    url = bucket.put(
        f"{bucket.folder()}/a.array_record", path.read_bytes().replace(b"d 7 ", b"d 9 ")
    )
    with pytest.raises(GrainmixError, match="record 7: it is corrupt"):
        texts(url)
    assert len(texts(url, on_bad_record="skip")) == 19
    for size in (0, 70_000, 65_536):
        with pytest.raises(GrainmixError, match="cut short or not an ArrayRecord file"):
            texts(bucket.put(url, path.read_bytes()[:size]))


def test_an_open_array_record_holds_no_descriptor(bucket, tmp_path):
    url = f"{bucket.upload(write(tmp_path / 'a.array_record', ids(3)).parent)}/a.array_record"
    before = len(os.listdir("/proc/self/fd"))
    files = [FORMATS["array_record"].open(url) for _ in range(20)]
    assert len(os.listdir("/proc/self/fd")) < before + len(files) // 2


def test_new_files_and_an_edited_mixture_are_seen(bucket, tmp_path):
    url = bucket.upload(write(tmp_path / "a/0.jsonl", numbered(2)).parents[1])
    assert len(values(f"{url}/a/*")) == 2
    bucket.put(f"{url}/a/1.jsonl", jsonl(numbered(3)))
    assert len(values(f"{url}/a/*")) == 5

    mixture = bucket.put(f"{url}/mix.json", b'{"first": "a/0.jsonl"}')
    iterator = batches(mixture, tokenizer="bytes", watch=1)
    next(iterator)
    bucket.put(mixture, b'{"first": "a/0.jsonl", "and a longer name": "a/1.jsonl"}')
    take(iterator, 2)
    assert set(iterator.stats()) == {"first", "and a longer name"}


@pytest.mark.parametrize("suffix", ["array_record", "parquet", "jsonl"])
@pytest.mark.parametrize("lanes", [1, 2], ids=["by blocks", "by records"])
def test_an_object_replaced_in_a_run_is_refused_and_a_copy_is_not(
    bucket, tmp_path, monkeypatch, suffix, lanes
):
    monkeypatch.setattr("grainmix.formats.blocks.BLOCK_BYTES", 50_000)
    records, path = ids(12_000, first=100_000, length=2), tmp_path / f"a.{suffix}"
    url = bucket.put(f"{bucket.folder()}/{path.name}", write(path, records).read_bytes())
    iterator = batches(one_pass(url), shuffle=False, prefetch=0, lanes=lanes)
    next(iterator)
    bucket.put(url, path.read_bytes())
    take(iterator, 40)
    bucket.put(url, write(path, records[::-1]).read_bytes())
    for _ in range(2):
        with pytest.raises(GrainmixError, match="was replaced during the run"):
            list(iterator)


def test_no_file_outlives_its_iterator(bucket, tmp_path):
    """The client's thread would free such a file while Python exits, and PyArrow then aborts."""
    url = bucket.upload(write(tmp_path / "a.parquet", ids(3)).parent)
    fsspec.get_filesystem_class(url.partition(":")[0]).clear_instance_cache()
    assert len(values(f"{url}/a.parquet")) == 3
    gc.collect()
    files = [found for found in gc.get_objects() if type(found) is datafile.DataFile]
    assert [file.path for file in files if file.path.startswith(url)] == []


def test_a_failed_listing_is_retried_and_never_taken_for_an_empty_one(bucket, tmp_path, caplog):
    url = bucket.upload(write(tmp_path / "a/0.jsonl", numbered(2)).parents[1])
    passing = 507  # which the clients do not retry themselves
    left = bucket.fail(passing, 2, lambda _, path: "prefix=" in path)
    assert (len(values(f"{url}/*/*.jsonl")), left) == (2, [])
    bucket.fail(passing, 99, lambda _, path: "prefix=" in path and "/a/" in path)
    with pytest.raises(GrainmixError, match=r"cannot list .* in 4 tries"):
        values(f"{url}/*/*.jsonl")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_refusal_is_called_neither_damage_nor_tried_again(bucket, tmp_path, caplog, suffix):
    url = bucket.upload(write(tmp_path / f"a.{suffix}", ids(3)).parent)
    wanted = "alt=media" if url.startswith("gs") else suffix
    bucket.fail(403, 99, lambda method, path: method == "GET" and wanted in path)
    with pytest.raises(GrainmixError, match=rf"a\.{suffix}: could not be read .*(Forbidden|403)"):
        values(url)
    assert "Trying again" not in caplog.text


def test_a_missing_client_names_its_extra(bucket, monkeypatch):
    module, extra = ("gcsfs", "gcs") if bucket.url.startswith("gs") else ("s3fs", "s3")
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(GrainmixError, match=rf'pip install ".\[{extra}\]"'):
        values(f"{bucket.url}/a/*")


def test_convert_writes_the_same_shards_and_half_a_conversion_is_refused(bucket, tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(jsonl(numbered(400))))
    source, out = f"{bucket.upload(tmp_path)}/a.jsonl.gz", bucket.folder()
    run = functools.partial(grainmix.convert, shard_mb=0.006)
    run(source, out, part=(0, 2))
    with pytest.raises(GrainmixError, match="is not finished"):
        texts(f"{out}/*")
    run(source, out, part=(1, 2))
    done, local = run(source, out), run(tmp_path / "a.jsonl.gz", tmp_path / "out")
    assert list(map(fs.read_bytes, done.shards)) == list(map(fs.read_bytes, local.shards))
    assert done.kept == len(done.shards) == 3
    assert texts(f"{out}/*") == texts(done.entry) == texts(local.entry)
    with pytest.raises(GrainmixError, match="differs in: field"):
        run(source, out, field="text")
    assert len(grainmix.convert(source, out, overwrite=True).shards) == len(fs.names(out)) - 1 == 1


def test_pack_writes_to_a_bucket_and_notices_a_replaced_object(bucket):
    source, out = bucket.put(f"{bucket.folder()}/a.jsonl", jsonl(ids(1, 10))), bucket.folder()

    def pack(**options):
        return grainmix.pack({"a": source}, out, seq_len=8, **options)["train"]

    assert [pack().reused, pack().reused] == [False, True]
    bucket.put(source, jsonl(ids(1, 20)))
    with pytest.raises(GrainmixError, match="was packed from other data"):
        pack()
    assert not (packed := pack(overwrite=True)).reused
    assert next(batches({"a": packed.path}))["inputs"][0, :8].tolist() == list(range(20, 28))


def test_orbax_saves_and_restores_and_an_uncommitted_step_does_not_count(bucket, corpus):
    mixture, url = corpus.add("a", [9] * 100).mixture({"a": 1}), bucket.folder()
    in_place = ocp.options.AtomicityOptions(ocp.options.AtomicityMode.COMMIT_FILE)
    options = ocp.CheckpointManagerOptions(atomicity_options=in_place)
    iterator, again = batches(mixture), batches(mixture)
    with ocp.CheckpointManager(url, options=options) as manager:
        for step in (1, 2):
            next(iterator)
            manager.save(step, args=ocp.args.Composite(data=grainmix.MixtureSave(iterator)))
        manager.wait_until_finished()
        manager.restore(2, args=ocp.args.Composite(data=grainmix.MixtureRestore(again)))
    assert plain(next(again)) == plain(next(iterator))
    assert [found.step for found in find_checkpoints(url)] == [1, 2]

    fs.remove(f"{url}/2/commit_success.txt")
    marks = json.loads(fs.read_bytes(path := f"{url}/2/_CHECKPOINT_METADATA"))
    bucket.put(path, json.dumps({**marks, "commit_timestamp_nsecs": None}).encode())
    assert [found.step for found in find_checkpoints(url)] == [1]
    fs.remove(path)
    with pytest.raises(GrainmixError, match="no finished"):
        find_checkpoints(f"{url}/2/data")
