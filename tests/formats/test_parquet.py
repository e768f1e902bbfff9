import datetime
import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import grainmix
from grainmix import GrainmixError
from grainmix.formats import columns, parquet
from grainmix.storage.cache import cache_folder
from tests.support import plain
from tests.text.texts import numbered, one_pass, texts, values


def write(path, records, **options):
    pq.write_table(pa.Table.from_pylist(records), path, **options)
    return str(path)


def test_shuffled_passes_decode_each_row_group_once(tmp_path, monkeypatch):
    path = write(tmp_path / "a.parquet", numbered(9000), row_group_size=5000)
    decoded, real = [], pq.ParquetFile.iter_batches

    def iter_batches(file, rows, groups, names, **options):
        decoded.extend(groups)
        return real(file, rows, groups, names, **options)

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", iter_batches)
    for seed in (0, 1):
        records = list(grainmix.mix(one_pass(path), seed=seed))
        assert [r.index for r in records] != list(range(9000))
        assert [r.value for r in sorted(records)] == numbered(9000)
    assert decoded == [0, 1]


def test_record_is_a_dict_of_columns_with_lists_of_numbers_as_arrays(tmp_path):
    table = pa.table(
        {
            "ids": pa.array([[1, 2], [], [3]], pa.large_list(pa.int64())),
            "kind": pa.array(["a", "b", None]).dictionary_encode(),
            "at": pa.array([1, 2, 3], pa.timestamp("ns")),
        }
    )
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=1)
    read = values(tmp_path / "a.parquet")
    assert all(isinstance(record["ids"], np.ndarray) for record in read)
    at = datetime.datetime(1970, 1, 1)
    assert plain(read) == [
        {"ids": [1, 2], "kind": "a", "at": at},
        {"ids": [], "kind": "b", "at": at},
        {"ids": [3], "kind": None, "at": at},
    ]


@pytest.mark.parametrize(
    ("cell", "cause"),
    [(None, "is null"), ([1, None], "neither text nor"), ([1] * 200, "over the limit")],
)
def test_bad_record_gives_file_and_row_or_is_skipped(tmp_path, monkeypatch, cell, cause):
    monkeypatch.setattr(columns, "MAX_RECORD_BYTES", 1000)
    path = write(tmp_path / "a.parquet", [{"ids": [97]}, {"ids": cell}, {"ids": [98]}])
    with pytest.raises(GrainmixError, match=f"a.parquet, row 1: .*{cause}"):
        texts(path)
    assert texts(path, on_bad_record="skip") == ["a", "b"]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-30], lambda data: data[:4] + bytes(300) + data[304:]],
    ids=["empty", "cut", "zeros"],
)
def test_damaged_file_is_refused_at_once(tmp_path, damage, caplog):
    path = tmp_path / "a.parquet"
    write(path, numbered(500))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(GrainmixError, match=r"a\.parquet is cut short, damaged or not a Parquet"):
        texts(path)
    assert "Trying again" not in caplog.text


@pytest.mark.parametrize("keep", [0, 0.5])
def test_cut_cache_is_rebuilt(tmp_path, keep):
    path = write(tmp_path / "a.parquet", numbered(500), row_group_size=100)
    parquet.ParquetFile(path).read(np.array([0]), None).records()
    (cached,) = cache_folder().glob("entries/*/[!.]*")
    data = cached.read_bytes()
    cached.unlink()
    cached.write_bytes(data[: int(keep * len(data))])
    assert values(path) == numbered(500)


def test_unused_columns_are_not_decoded_and_cannot_spoil_a_row(tmp_path):
    odd = {
        "bytes": pa.array([b"\xff"] * 3).view(pa.string()),
        "far": pa.array([2**60] * 3, pa.timestamp("us")),
        "fine": pa.array([[1]] * 3, pa.list_(pa.duration("ns"))),
        "bulk": [os.urandom(100_000) for _ in range(3)],
    }
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"text": list("abc"), **odd}), path, row_group_size=1)
    assert texts(path) == ["a", "b", "c"]
    first_and_last = 2 * 100_000  # which the fingerprint takes whole
    assert sum(p.stat().st_size for p in cache_folder().glob("entries/*/*")) < first_and_last + 9999
    row = values(path)[1]
    assert (row["bytes"], row["far"]) == (b"\xff", odd["far"][1])
    with pytest.raises(GrainmixError, match=r"row 0: .*not valid UTF-8"):
        texts({"path": str(path), "field": "bytes"})


def test_sparks_far_dates_are_read_as_written(tmp_path):
    rows = [{"text": "a", "until": datetime.datetime(9999, 12, 31)}]
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    assert values(write(tmp_path / "a.parquet", rows, **options)) == rows


@pytest.mark.parametrize("kind", [pa.list_(pa.uint16()), pa.large_list(pa.int64())], ids=str)
def test_a_column_of_ids_is_read_without_python_values(tmp_path, kind):
    rows = [list(range(n, n + n % 7)) for n in range(9000)]
    table = pa.table({"ids": pa.array(rows, kind), "id": range(9000)})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=5000)
    file, indices = parquet.ParquetFile(str(tmp_path / "a.parquet")), np.arange(1, 9000, 13)
    chunk = file.read(indices, ["ids", "loss_mask"])
    assert (chunk.values, file.blocks.firsts.tolist()) == (None, [0, 5000])
    assert plain(chunk.records()) == rows[1::13]


def test_an_id_beyond_int32_is_refused_and_not_wrapped(tmp_path):
    path = write(tmp_path / "a.parquet", [{"ids": [97]}, {"ids": [2**32 + 98]}, {"ids": [99]}])
    assert texts(path, on_bad_record="skip") == ["a", "c"]


def test_packed_rows_keep_their_boundaries_and_masks_and_are_never_cut(tmp_path):
    rows = {
        "tokens": [[1, 2, 3, 4, 5], [6, 7, 8, 9, 10]],
        "loss_mask": [[False, True, False, False, True], [True] * 5],
        "boundaries": [[0, 2], [0]],
        "sources": [["a", "b"], ["a"]],
    }
    pq.write_table(pa.table(rows, metadata={parquet.PACKED: b"1"}), tmp_path / "a.parquet")
    mixture = one_pass(tmp_path / "a.parquet")
    loader = grainmix.Loader(
        mixture, global_batch_size=2, seq_len=7, shuffle=False, packing="concat"
    )
    (batch,) = plain(list(loader))
    assert batch["inputs"] == [[1, 2, 3, 4, 5, 0, 0], [6, 7, 8, 9, 10, 0, 0]]
    assert batch["inputs_segmentation"][0] == [1, 1, 2, 2, 2, 0, 0]
    assert batch["inputs_position"][0] == [0, 1, 0, 1, 2, 0, 0]
    assert batch["targets_segmentation"] == [[1, 0, 0, 2, 0, 0, 0], [1, 1, 1, 1, 0, 0, 0]]


@pytest.mark.parametrize("kind", ["padded ids", "repeated text"])
def test_compressible_rows_are_decoded_a_few_at_a_time(tmp_path, kind):
    """The rows take 130 MB once decoded, and a few KB in the file."""
    row = np.zeros(32_768, np.int32) if kind == "padded ids" else "abcd" * 32_768
    pq.write_table(pa.table({"x": [row] * 1000}), path := tmp_path / "x.parquet")
    program = (
        "import sys, grainmix, pyarrow\n"
        "next(iter(grainmix.mix({'a': {'path': sys.argv[1], 'field': 'x', 'slice': ':2'}})))\n"
        "print(pyarrow.default_memory_pool().max_memory() >> 20)"
    )
    run = subprocess.run([sys.executable, "-c", program, path], capture_output=True, check=True)
    assert int(run.stdout) < 64
