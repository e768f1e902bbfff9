"""A Delta table gives the rows of one version. Iceberg and Hudi tables are refused."""

import datetime
import json
import shutil
import struct
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

import grainmix
from grainmix import GrainmixError
from tests.buckets import s3_server
from tests.formats.writers import put, values


def append(path, numbers, **options):
    rows = {"n": list(numbers), "part": [f"{n % 2:02}" for n in numbers]}
    write_deltalake(path, pa.table(rows), mode="append", **options)


@pytest.fixture
def table(tmp_path):
    """A table with the numbers below 20 that 5 does not divide, and files that it has dropped."""
    append(path := str(tmp_path / "my table"), range(10), partition_by=["part"])
    append(path, range(10, 20))
    DeltaTable(path).delete("n % 5 = 0")
    DeltaTable(path).optimize.compact()
    DeltaTable(path).create_checkpoint()
    return path


LIVE = [n for n in range(20) if n % 5]


def run(path, state=None, **keys):
    source = {"path": path, "field": "n", "max_epochs": 1, **keys}
    records = iter(grainmix.mix({"a": source}))
    if state:
        records.set_state(state)
    return records


def begin(path, **keys):
    with run(path, **keys) as records:
        return [next(records).value for _ in range(5)], records.get_state()


def rest(path, state, **keys):
    with run(path, state, **keys) as records:
        return [record.value for record in records]


def commit(path, *actions):
    number = DeltaTable(path).version() + 1
    put(f"{path}/_delta_log/{number:020}.json", "\n".join(map(json.dumps, actions)).encode())


@pytest.mark.parametrize("pattern", ["", "/", "/*/*.parquet", "/**/*.parquet"])
def test_only_the_rows_of_the_newest_version_are_read(table, pattern):
    assert sorted(values(table + pattern, field="n")) == LIVE


def test_one_partition_may_be_named_or_filtered(table):
    odd = [n for n in LIVE if n % 2]
    assert sorted(values(f"{table}/part=01", field="n")) == odd
    assert sorted(values(table, field="n", filter=[["part", "==", "01"]])) == odd


def test_partition_columns_have_the_types_that_the_table_declares(tmp_path):
    time = datetime.datetime(2024, 1, 2, 3, tzinfo=datetime.UTC)
    rows = [{"n": 1, "code": "007", "ok": False, "day": time.date(), "time": time, "big": 1 << 40}]
    write_deltalake(tmp_path, pa.Table.from_pylist(rows), partition_by=list(rows[0])[1:])
    assert values(str(tmp_path)) == rows


@pytest.mark.parametrize("new_files", ["ignore", "adopt"])
def test_a_resume_keeps_to_its_version_when_the_table_is_rewritten(table, tmp_path, new_files):
    first, state = begin(table, new_files=new_files)
    DeltaTable(table).optimize.compact()
    DeltaTable(table).delete("n < 8")
    append(table, [100])
    moved = shutil.move(table, str(tmp_path / "moved"))
    assert sorted(first + rest(moved, state, new_files=new_files)) == LIVE


def test_appended_rows_can_be_adopted(table):
    first, state = begin(table)
    append(table, [101, 102])
    assert sorted(first + rest(table, state, new_files="adopt")) == [*LIVE, 101, 102]


def test_a_resume_after_a_vacuum_is_refused_and_never_reads_the_rewritten_rows(table):
    first, state = begin(table)
    (gone,) = (
        f"part=01/{path.rpartition('/')[2]}"
        for path in DeltaTable(table).file_uris()
        if "part=01" in path
    )
    DeltaTable(table).delete("n = 1")
    DeltaTable(table).vacuum(0, dry_run=False, enforce_retention_duration=False)
    with pytest.raises(GrainmixError, match="no longer matches"):
        rest(table, state, new_files="adopt")
    found = rest(table, state, new_files="adopt", exclude={"files": [gone]})
    assert sorted(found) == [n for n in LIVE if n % 2 == 0 and n not in first]


def test_a_run_that_began_on_dropped_files_is_told_to_exclude_them(table, tmp_path):
    shutil.move(f"{table}/_delta_log", tmp_path / "log")
    _, state = begin(table)
    shutil.move(tmp_path / "log", f"{table}/_delta_log")
    with pytest.raises(GrainmixError, match='"exclude": ') as refusal:
        rest(table, state)
    exclude = json.loads(str(refusal.value).rpartition('"exclude": ')[2].splitlines()[0])
    found = rest(table, state, exclude=exclude)
    assert len(LIVE) - 5 <= len(set(found)) == len(found)
    assert set(found) <= set(LIVE)


def test_deletion_vectors_are_refused_once_a_row_is_deleted_by_one(tmp_path):
    path = str(tmp_path)
    append(path, range(10), configuration={"delta.enableDeletionVectors": "true"})
    first, state = begin(path)
    (file,) = pa.table(DeltaTable(path).get_add_actions()).to_pylist()
    entry = {"path": file["path"], "size": file["size_bytes"], "partitionValues": {}}
    entry |= {"dataChange": True, "modificationTime": 1, "stats": '{"numRecords": 10}'}
    # A Roaring bitmap of row 3, in Z85.
    bitmap = struct.pack("<IQIIIHHIH2x", 1681511377, 1, 0, 12346, 1, 0, 0, 16, 3)
    digits = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"
    words = struct.unpack(">9I", bitmap)
    text = "".join(digits[word // 85**k % 85] for word in words for k in range(4, -1, -1))
    vector = {"storageType": "i", "pathOrInlineDv": text, "sizeInBytes": 34, "cardinality": 1}
    commit(path, {"remove": entry}, {"add": {**entry, "deletionVector": vector}})
    with pytest.raises(GrainmixError, match=r"has deletion vectors.*PURGE"):
        values(path)
    assert sorted(first + rest(path, state)) == list(range(10))


def test_column_mapping_is_refused(tmp_path):
    append(tmp_path, range(4), configuration={"delta.columnMapping.mode": "name"})
    for path in str(tmp_path), f"{tmp_path}/*/*.parquet":
        with pytest.raises(GrainmixError, match="uses column mapping"):
            values(path)


def test_a_damaged_log_is_refused(table):
    put(f"{table}/_delta_log/{DeltaTable(table).version() + 1:020}.json", b'{"add": ')
    with pytest.raises(GrainmixError, match=r"the log of Delta table .* cannot be read"):
        values(table)


def test_without_the_extra_the_error_names_it(table, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(GrainmixError, match=r"\[delta\]"):
        values(table)


@pytest.mark.parametrize(
    ("kind", "data", "log"),
    [
        ("an Iceberg", "data/day=1/00000-0-a.parquet", "metadata/v2.metadata.json"),
        ("a Hudi", "day=1/a.parquet", ".hoodie/hoodie.properties"),
        ("a Hudi", "2024/01/a-0_0-21-22_20240101120000123.parquet", ".hoodie/hoodie.properties"),
    ],
)
def test_other_tables_are_refused_unless_their_files_are_listed(tmp_path, kind, data, log):
    put(tmp_path / log, b"{}")
    pq.write_table(pa.table({"n": [1]}), put(tmp_path / data, b""))
    for path in str(tmp_path), f"{tmp_path}/**/*.parquet":
        with pytest.raises(GrainmixError, match=f"is {kind} table"):
            values(path)
    assert values([str(tmp_path / data)], field="n") == [1]


def test_a_table_in_a_bucket_is_read(table):
    with s3_server(counted=False) as bucket:
        url = bucket.upload(Path(table), f"{bucket.url}/table")
        assert sorted(values(url, field="n")) == LIVE
