"""A healthy file of a kind that is not read is named as what it is."""

import gzip
import io
import json
import pickle
import sqlite3
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import grainmix
from grainmix import GrainmixError
from grainmix.formats import foreign
from tests.formats import writers
from tests.formats.writers import BARE, documents, put, read
from tests.support import write_array_record


def written(write):
    write(sink := io.BytesIO())
    return sink.getvalue()


def zipped(sink, name="a.jsonl"):
    with zipfile.ZipFile(sink, "w") as archive:
        archive.writestr(name, "{}")


def tarred(sink):
    with tarfile.open(fileobj=sink, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("0001.txt"))


def database():
    connection = sqlite3.connect(":memory:")
    connection.execute("create table t (a)")
    data = connection.serialize()
    connection.close()
    return data


TENSORS = json.dumps({"ids": {"dtype": "I32", "shape": [1], "data_offsets": [0, 4]}}).encode()
OTHERS = {
    "a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:4d\nsize 12\n",
    "a web page": b"<!DOCTYPE html>\n<html><body>404</body></html>\n",
    "a Python pickle": pickle.dumps([[1, 2], [3]]),
    "a PyTorch file": written(lambda sink: zipped(sink, "archive/data.pkl")),
    "a NumPy .npz archive": written(lambda sink: np.savez(sink, ids=[1])),
    "a zip archive": written(zipped),
    "a tar archive": written(tarred),
    "a safetensors file": len(TENSORS).to_bytes(8, "little") + TENSORS + bytes(4),
    "an HDF5 file": b"\x89HDF\r\n\x1a\n" + bytes(88),
    "an SQLite database": database(),
}
ENDINGS = [
    "",
    ".array_record",
    ".jsonl",
    ".parquet",
    ".bin",
    ".npy",
    ".ds",
    ".arrow",
    ".tfrecord",
    ".mds",
]


@pytest.mark.parametrize("kind", OTHERS)
def test_a_file_of_another_kind_is_named_whatever_it_is_called(tmp_path, kind):
    for ending in ENDINGS:
        with pytest.raises(GrainmixError) as caught:
            read(path := put(tmp_path / f"x{ending}", OTHERS[kind]), **BARE)
        assert f"{path} is {kind}" in str(caught.value)
        assert not {"corrupt", "damaged", "cut"} & set(str(caught.value).split())


@pytest.mark.parametrize(
    ("name", "data", "kind"),
    [
        ("x.csv", b"text,id\nhello,1\n", "a CSV file"),
        ("x.tsv.gz", gzip.compress(b"a\tb\n"), "a CSV file"),
        ("x.tar.gz", gzip.compress(written(tarred)), "a tar archive"),
        ("x.pkl", pickle.dumps([1], 0), "a Python pickle"),
        ("x.safetensors", OTHERS["a safetensors file"], "a safetensors file"),
        ("x.bin.gz", gzip.compress(bytes(100)), "compressed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_such_a_file_is_also_named_when_it_is_given_as_the_mixture(tmp_path, name, data, kind):
    with pytest.raises(GrainmixError, match=f"{name} is {kind}"):
        next(iter(grainmix.mix(put(tmp_path / name, data))))


@pytest.mark.parametrize(
    ("format", "write"),
    [
        ("arrow", writers.arrow),
        ("tfrecord", writers.tfrecord),
        ("llmc", writers.llmc),
        ("npy", writers.npy),
        ("jsonl", lambda x, docs: put(x, "\n".join(json.dumps({"a": d}) for d in docs).encode())),
        ("parquet", lambda x, docs: pq.write_table(pa.table({"ids": docs}), x) or x),
        ("array_record", lambda x, docs: write_array_record(x, ({"ids": d} for d in docs))),
    ],
)
def test_a_file_of_ours_under_another_name_gets_the_format_to_set(tmp_path, format, write):
    docs = documents(5)
    path = str(Path(write(tmp_path / "x", docs)).rename(tmp_path / "data.ds"))
    with pytest.raises(GrainmixError, match=f'Set the source\'s "format" to "{format}"'):
        read(path)
    found = read(path, format=format, separator=writers.EOS)
    assert writers.flat(found, int).tolist() == writers.flat(docs, int).tolist()


@pytest.mark.parametrize(("dtype", "vocabulary"), [("u2", 50257), ("u4", 200_000), ("i8", 50257)])
def test_bare_ids_are_not_taken_for_another_kind(dtype, vocabulary):
    rng = np.random.default_rng(0)
    ids = (rng.zipf(1.2, (2000, 256)) % vocabulary).astype(dtype)
    assert [foreign.refuse("x.bin", row.tobytes(), "ids") for row in ids] == [None] * len(ids)
