import codecs
import gzip
import json
import os
import shutil
import signal
import tempfile
from pathlib import Path

import fsspec
import numpy as np
import psutil
import pytest
import zstandard
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given, settings
from hypothesis import strategies as st

import grainmix
from grainmix import GrainmixError
from grainmix.formats import jsonl
from grainmix.formats.jsonl import JsonlFile
from grainmix.storage.cache import cache_folder
from grainmix.storage.fs import atomic
from tests.support import resumed, take
from tests.text.texts import (
    TEXTS,
    numbered,
    one_pass,
    start_python,
    texts,
    values,
    wait_until,
    write_jsonl,
)
from tests.text.texts import jsonl as as_jsonl

RECORDS = [{"text": text} for text in TEXTS]
CLEAN = as_jsonl(RECORDS)
BOM = codecs.BOM_UTF8


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr("grainmix.storage.faults.RETRY_SECONDS", (0, 0))


def indexes():
    return sorted(cache_folder().glob("entries/*/[!.]*"))


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        BOM + CLEAN,
        BOM + b"\r\n" + CLEAN,
        CLEAN.replace(b"\n", b"\r\n"),
        b"\n\n" + CLEAN.replace(b"\n", b"\n \t\r\n\r\n\n"),
        CLEAN.rstrip(),
        CLEAN + b"  ",
        CLEAN.replace(b"\n", b" \n  "),
        CLEAN.replace(b"\n", b"\n" + BOM),
    ],
    ids=[
        "clean",
        "bom",
        "bom-blank",
        "crlf",
        "blank-lines",
        "no-last-newline",
        "last-blank",
        "indented",
        "joined",
    ],
)
def test_file_saved_another_way_reads_and_resumes_as_the_clean_one(tmp_path, saved):
    path = tmp_path / "a b é.jsonl"
    path.write_bytes(CLEAN)
    before = iter(grainmix.mix(one_pass(path), shuffle=False))
    next(before)
    state = before.get_state()
    before.close()

    path.write_bytes(saved)
    assert texts(path) == TEXTS
    after = iter(grainmix.mix(one_pass(path), shuffle=False))
    after.set_state(state)
    assert [record.value for record in after] == RECORDS[1:]


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from([b"\n", b"\r\n", b" ", b"7", b'"long text"']), max_size=30),
    st.integers(1, 9),
)
def test_index_finds_every_line_wherever_blocks_end(parts, block_bytes):
    data = b"".join(parts)
    lines = {n: line.strip() for n, line in enumerate(data.split(b"\n"), 1) if line.strip()}
    with tempfile.NamedTemporaryFile() as file, pytest.MonkeyPatch.context() as patch:
        patch.setattr(jsonl, "_SCAN_BYTES", block_bytes)
        Path(file.name).write_bytes(data)
        shard = JsonlFile(file.name)
        found = {
            shard.where(i): shard.read(np.array([i]), None).records()[0] for i in range(shard.count)
        }
    assert found == {f"line {n}": line for n, line in lines.items()}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b'{"txt": "a"}', 'no field "text". Its fields are: txt'),
        (b'{"text": null}', "is null"),
        (b"null", "neither text nor"),
        (b'{"text": 5}', "neither text nor"),
        (b'{"text": ["a"]}', "neither text nor"),
        (b'{"text": "\xe9"}', "not valid UTF-8"),
        (b'{"text": "\\ud800"}', "not valid UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_record_gives_file_and_line_or_is_skipped(tmp_path, line, cause):
    path = tmp_path / "bad.jsonl"
    path.write_bytes(b'{"text": "a"}\n\n\r\n' + line + b'\n{"text": "b"}\n')
    with pytest.raises(GrainmixError, match=f"bad.jsonl, line 4: .*{cause}"):
        texts(path)
    assert texts(path, on_bad_record="skip") == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("it's $(x).jsonl.gz", gzip.compress(CLEAN)),
        ("a.jsonl.zst", zstandard.compress(CLEAN)),
        ("a.dat", CLEAN.decode().encode("utf-16")),
        ("a.json", json.dumps(RECORDS).encode()),
    ],
    ids=["gzip", "zstd", "utf-16", "array"],
)
def test_file_without_random_access_is_unpacked(tmp_path, name, saved):
    (tmp_path / name).write_bytes(saved)
    assert texts({"path": str(tmp_path / name), "format": "jsonl"}) == TEXTS


def test_lines_of_token_ids_are_not_taken_for_a_json_array(tmp_path):
    path = write_jsonl(tmp_path / "ids.jsonl", [[1, 2, 3], [4]])
    assert [t.ids.tolist() for t in values(path, tokenizer="bytes")] == [[1, 2, 3], [4]]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("size", [5, 70_000, 3 << 20])
def test_lines_of_lists_are_records_however_long_the_first_is(tmp_path, size, pack):
    chats = [[{"role": "user", "content": "x" * n}] for n in (size, 5, 6)]
    for saved in (
        as_jsonl(chats),
        json.dumps(chats).encode(),
        json.dumps(chats, indent=1).encode(),
    ):
        (tmp_path / "a.jsonl").write_bytes(pack(saved))
        assert values(tmp_path / "a.jsonl") == chats


def test_text_that_spells_another_formats_magic_is_read(tmp_path):
    records = [{"text": "x" * 246 + "mustard " * 10_000}]
    assert values(write_jsonl(tmp_path / "a.jsonl", records)) == records


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("edited", ["a  b c", "ab  c", "a b x", "a bc "])
def test_an_edit_of_any_record_is_refused_on_a_resume(tmp_path, edited, pack):
    def write(middle):
        texts = ["x" * 99] * 3000 + [middle] + ["y" * 99] * 5000
        (tmp_path / "a.jsonl").write_bytes(pack(as_jsonl([{"text": text} for text in texts])))

    write("a b c")
    records = grainmix.mix(one_pass(tmp_path / "a.jsonl"))
    with iter(records) as before:
        next(before)
        state = before.get_state()
    write(edited)
    with pytest.raises(GrainmixError, match=r"a\.jsonl.* Restore"):
        list(resumed(grainmix.mix(one_pass(tmp_path / "a.jsonl")), state))


@pytest.mark.parametrize("end", [b"", b"\n"])
def test_line_over_the_limit_is_refused(tmp_path, monkeypatch, end):
    monkeypatch.setattr(jsonl, "MAX_RECORD_BYTES", 1 << 20)
    (tmp_path / "a.jsonl").write_bytes(b"1\n\n" + b"2" * (3 << 20) + end)
    with pytest.raises(GrainmixError, match="MB in line 3"):
        values(tmp_path / "a.jsonl")


def test_index_is_built_once_and_never_beside_the_data(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", RECORDS)
    assert texts(path) == TEXTS
    (index,) = indexes()
    built = index.stat()
    assert texts(path) == TEXTS
    assert (index.stat().st_ino, index.stat().st_mtime_ns) == (built.st_ino, built.st_mtime_ns)
    assert os.listdir(tmp_path) == ["a.jsonl"]
    assert Path(path).read_bytes() == CLEAN


def test_changed_file_gets_a_new_index_even_with_the_same_size_and_time(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["a", "bbbbb"])
    assert values(path) == ["a", "bbbbb"]
    stat = os.stat(path)
    write_jsonl(tmp_path / "a.jsonl", ["a", "b", "c"])
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert values(path) == ["a", "b", "c"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-20],
        lambda data: data[:200] + bytes(200) + data[400:],
        lambda data: data[:200] + b"\xff" * 200 + data[400:],
        lambda data: data[:200] + bytes([data[200] ^ 2]) + data[201:],
    ],
    ids=["empty", "cut", "zeros", "ones", "one-bit"],
)
def test_damaged_index_is_rebuilt(tmp_path, damage):
    path = write_jsonl(tmp_path / "a.jsonl", numbered(50))
    values(path)
    (index,) = indexes()
    sound = index.read_bytes()
    index.write_bytes(damage(sound))
    assert values(path) == numbered(50)
    assert index.read_bytes() == sound


def test_cache_may_be_deleted_during_a_run(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", numbered(3000))
    records = iter(grainmix.mix(one_pass(path), shuffle=False))
    first = take(records, 1)
    shutil.rmtree(cache_folder())
    assert [record.value for record in [*first, *records]] == numbered(3000)


def test_file_that_grows_during_a_run_is_refused(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", numbered(3000))
    records = iter(grainmix.mix(one_pass(path)))
    next(records)
    write_jsonl(tmp_path / "a.jsonl", numbered(3001))
    with pytest.raises(GrainmixError, match=r"had 3,000 records .* 3,001"):
        list(records)


def test_an_open_file_holds_no_descriptor(tmp_path):
    paths = [write_jsonl(tmp_path / f"{n}.jsonl", RECORDS) for n in range(10)]

    def held():
        places = (str(tmp_path), str(cache_folder()))
        return sum(file.path.startswith(places) for file in psutil.Process().open_files())

    shards = list(map(JsonlFile, paths))
    assert all(shard.read(np.array([0]), None).records() for shard in shards)
    assert held() == 0


BUILD = """
import sys, time
from grainmix.formats import jsonl

def blocks(file, real=jsonl._blocks):
    print("building", flush=True)
    for block in real(file):
        yield block
        time.sleep(float(sys.argv[2]))

jsonl._blocks = blocks
print(jsonl.JsonlFile(sys.argv[1]).count)
"""


def test_processes_that_start_at_once_share_one_build(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", numbered(100))
    processes = [start_python(BUILD, path, 0.5) for _ in range(3)]
    outputs = sorted(process.communicate()[0] for process in processes)
    assert outputs == ["100\n", "100\n", "building\n100\n"]


def test_index_of_a_killed_build_is_not_used(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", numbered(600))
    with start_python(BUILD, path, 100) as process:
        wait_until(lambda: list(cache_folder().glob("entries/*/*.tmp")))
        process.send_signal(signal.SIGKILL)
    assert not indexes()
    assert JsonlFile(path).count == 600
    assert not list(cache_folder().glob("entries/*/*.tmp"))


def test_failed_write_leaves_the_earlier_file(tmp_path):
    (tmp_path / "a").write_text("whole")

    def write():
        with atomic(tmp_path / "a") as draft:
            draft.write_text("half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write()
    assert {p.name: p.read_text() for p in tmp_path.iterdir()} == {"a": "whole"}


def test_remote_file_reads_as_a_local_one():
    class Bucket(MemoryFileSystem):
        protocol = "az"

        @classmethod
        def _strip_protocol(cls, path):
            return "/" + path.removeprefix("az://").strip("/")

    fsspec.register_implementation("az", Bucket, clobber=True)
    Bucket().pipe_file("az://bucket/a.jsonl", BOM + CLEAN.rstrip())
    assert texts("az://bucket/a.jsonl") == TEXTS
