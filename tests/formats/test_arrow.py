"""Arrow files from any writer give the rows that PyArrow gives."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import grainmix
from grainmix import GrainmixError
from tests.buckets import s3_server
from tests.formats import writers
from tests.formats.writers import put, read, values

TABLE = pa.table(
    {
        "text": [f"a row that is long enough for a buffer, {k}" for k in range(30)],
        "label": pa.array(["a", "b", None] * 10).dictionary_encode(),
        "chat": [[{"role": "user", "content": str(k)}] for k in range(30)],
    }
)


def frame(columns=TABLE.column_names):
    parts = [pl.from_arrow(TABLE.select(columns).slice(at, 10)) for at in (0, 10, 20)]
    return pl.concat(parts, rechunk=False)


def pyarrow_writer(new, **options):
    def write(path):
        with new(path, TABLE.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
            writer.write_table(TABLE.slice(0, 10), 4)
            writer.write_batch(TABLE.to_batches()[0].slice(0, 0))
            writer.write_table(TABLE.slice(10), 7)

    return write


WRITERS = {
    "polars": lambda path: frame().write_ipc(path),
    "polars, no dictionary": lambda path: frame(["text", "chat"]).write_ipc(path),
    "polars zstd": lambda path: frame().write_ipc(path, compression="zstd"),
    "polars sink": lambda path: frame().lazy().sink_ipc(path),
    "polars stream": lambda path: frame().write_ipc_stream(path),
    "pandas": lambda path: pd.DataFrame({"text": list("abc")}).to_feather(path),
    "arrow 0.14 file": pyarrow_writer(pa.ipc.new_file, use_legacy_format=True),
    "arrow 0.14 stream": pyarrow_writer(pa.ipc.new_stream, use_legacy_format=True),
    "lz4 stream": pyarrow_writer(pa.ipc.new_stream, compression="lz4"),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_rows_are_those_that_pyarrow_reads(tmp_path, writer):
    WRITERS[writer](path := str(tmp_path / "x.arrow"))
    opened = (pa.ipc.open_stream if "stream" in writer else pa.ipc.open_file)(path)
    assert values(path) == opened.read_all().to_pylist() != []


def test_a_stream_may_replace_its_dictionary(tmp_path):
    parts = [pa.record_batch({"d": pa.array(list(t)).dictionary_encode()}) for t in ("aab", "cdd")]
    with pa.ipc.new_stream(sink := io.BytesIO(), parts[0].schema) as writer:
        for part in parts:
            writer.write_batch(part)
    assert values(put(tmp_path / "x.arrow", sink.getvalue()), field="d") == list("aabcdd")


def test_big_endian_ids_are_swapped(tmp_path):
    """PyArrow writes only the machine's order, so the schema's flag is set in its bytes."""
    ids = pa.FixedSizeListArray.from_arrays(pa.array([0x0100, 0x0200, 0x0301], pa.uint16()), 3)
    batch = pa.record_batch({"ids": ids})
    schema = bytearray(batch.schema.serialize().to_pybytes())
    # The schema's table of offsets gets a place for the flag, which points at a new last word.
    table = schema.index(b"\x08\x00\x08\x00\x00\x00\x04\x00")
    schema[table + 4] = len(schema) - (table + 8)
    schema[4] += 8
    data = bytes(schema) + b"\1" + bytes(7) + batch.serialize().to_pybytes()
    assert pa.ipc.open_stream(data).read_all()["ids"].to_pylist() == [[1, 2, 0x0103]]
    assert read(put(tmp_path / "x.arrow", data)) == [[1, 2, 0x0103]]


def test_values_that_break_their_type_are_read_as_in_pyarrow(tmp_path):
    table = pa.table({"text": ["a"], "day": pa.array([86_400_001]).view(pa.date64())})
    assert values(writers.arrow(tmp_path / "x", table)) == table.to_pylist()


@pytest.mark.parametrize("as_file", [False, True])
def test_a_file_that_is_cut_short_is_refused_at_the_start(tmp_path, as_file):
    with open(writers.arrow(tmp_path / "x", TABLE, as_file=as_file), "rb") as file:
        data = file.read()
    for size in 0, 5, 100, len(data) // 2 + 1, len(data) - 20:
        with pytest.raises(GrainmixError, match=r"\.arrow is cut short, damaged or not an Arrow"):
            values(put(tmp_path / f"{size}.arrow", data[:size]))


def test_counting_a_remote_file_does_not_fetch_its_batches(tmp_path):
    ids = list(np.random.default_rng(0).integers(1 << 30, size=(64, 100_000), dtype=np.int32))
    writers.arrow(tmp_path / "a", ids, rows=4)
    writers.arrow(tmp_path / "b", ids[::-1], rows=4, as_file=True, compression="lz4")
    with s3_server() as bucket:
        source = {"path": bucket.upload(tmp_path), "field": "ids"}
        bucket.reset()
        grainmix.index({"a": {**source, "index": str(tmp_path / "index.json")}})
        assert bucket.bytes_sent < 16 << 20  # of 51 MB: the blocks of the first and last rows
        assert np.array_equal(values(**source), ids + ids[::-1])
