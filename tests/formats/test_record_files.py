"""Arrow, TFRecord and MDS files, and which files a folder stands for."""

import gzip
import json
import os
import pickle
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import grainmix
from grainmix import GrainmixError
from tests.formats import writers
from tests.formats.writers import documents, put, read, values
from tests.support import plain, resumed, take

DOCS = documents()


def lines(path, *numbers):
    return put(path, "".join(json.dumps({"ids": [n]}) + "\n" for n in numbers).encode())


def test_a_saved_dataset_is_the_files_that_its_state_lists(tmp_path):
    writers.save_to_disk(tmp_path / "a", DOCS[:10], DOCS[10:])
    for stray in ("cache-1234", "data-00000-of-00009"):
        writers.arrow(tmp_path / "a" / stray, [[1]])
    for name in ("a", "a/*", "a/state.json"):
        assert read(str(tmp_path / name)) == DOCS
    done = grainmix.convert(tmp_path / "a", tmp_path / "out")
    assert read(**done.entry) == DOCS
    os.remove(tmp_path / "a" / "data-00001-of-00002.arrow")
    with pytest.raises(GrainmixError, match=r"data-00001-of-00002\.arrow.*No such file"):
        read(str(tmp_path / "a"))


@pytest.mark.parametrize("name", ["a", "a/*"])
def test_a_dataset_dict_is_refused_with_its_splits(tmp_path, name):
    for split in ("train", "test"):
        writers.save_to_disk(tmp_path / "a" / split, DOCS)
    put(tmp_path / "a" / "dataset_dict.json", b'{"splits": ["train", "test"]}')
    message = r"DatasetDict, which holds splits \(train, test\)\. Name one, as in .*a/train"
    with pytest.raises(GrainmixError, match=message):
        read(str(tmp_path / name))
    with pytest.raises(GrainmixError, match=message):
        grainmix.convert(tmp_path / name, tmp_path / "out")


@pytest.mark.parametrize("as_file", [False, True])
@pytest.mark.parametrize("compression", [None, "lz4"])
def test_an_arrow_row_is_what_pyarrow_says(tmp_path, as_file, compression):
    table = pa.table(
        {
            "text": [f"row {k}" for k in range(20)],
            "label": pa.array(["a", "b", None, "c"] * 5).dictionary_encode(),
            "chat": [[{"role": "user", "content": str(k)}] for k in range(20)],
        },
        metadata={"huggingface": "x" * 10_000},
    )
    path = writers.arrow(tmp_path / "x", table, 6, as_file, compression)
    assert values(path) == table.to_pylist()


def test_damage_to_an_arrow_file_is_an_error_and_no_crash(tmp_path):
    columns = {"ids": DOCS[:6], "text": list("abcdef")}
    sound = Path(writers.arrow(tmp_path / "x", columns, rows=3)).read_bytes()
    rng, refused = np.random.default_rng(0), 0
    for number in range(100):
        data = bytearray(sound)
        data[rng.integers(len(data))] = rng.choice([1, 64, 127, 255])
        try:
            values(put(tmp_path / f"{number}.arrow", data))
        except GrainmixError as error:
            refused += f"{number}.arrow" in str(error)
    assert refused > 20


def test_a_tfrecord_with_a_wrong_checksum_is_one_bad_record(tmp_path):
    start = os.path.getsize(writers.tfrecord(tmp_path / "x", DOCS[:3]))
    data = bytearray(Path(path := writers.tfrecord(tmp_path / "x", DOCS)).read_bytes())
    data[start + 28] ^= 1
    with pytest.raises(GrainmixError, match=r"x\.tfrecord, record 3: its checksum is wrong"):
        read(put(path, data))
    source = {"a": {"path": path, "max_epochs": 1, "field": "ids"}}
    records = grainmix.mix(source, shuffle=False, on_bad_record="skip")
    assert [record.value.tolist() for record in records] == DOCS[:3] + DOCS[4:]
    data[start] ^= 1
    with pytest.raises(GrainmixError, match="is damaged at record 3"):
        read(put(path, data))


def test_a_tfds_folder_and_joined_gzip_files_are_read(tmp_path):
    halves = [Path(writers.tfrecord(tmp_path / "x", d)).read_bytes() for d in (DOCS[:9], DOCS[9:])]
    put(tmp_path / "a" / "c4-train.tfrecord-00000-of-00001", b"".join(map(gzip.compress, halves)))
    for name in ("dataset_info.json", "features.json", "c4.tfindex"):
        put(tmp_path / "a" / name, b"{}")
    assert read(str(tmp_path / "a")) == read(str(tmp_path / "a" / "*")) == DOCS


@pytest.mark.parametrize("compression", [None, *writers.COMPRESSIONS])
def test_an_mds_folder_is_the_shards_that_its_index_lists(tmp_path, compression):
    names = ["0/shard.00000", "1/shard.00000"]
    for name, docs in zip(names, (DOCS[:10], DOCS[10:]), strict=True):
        writers.mds(tmp_path / name, docs, compression)
    writers.mds_index(tmp_path, [f"{name}.mds" for name in names], compression)
    assert read(str(tmp_path)) == DOCS


def test_an_mds_shard_that_is_there_both_packed_and_unpacked_counts_once(tmp_path):
    for compression in (None, "zstd"):
        writers.mds(tmp_path / "shard.00000", DOCS, compression)
    writers.mds_index(tmp_path, ["shard.00000.mds"], "zstd")
    assert read(str(tmp_path)) == read(str(tmp_path / "*")) == DOCS


def test_every_mds_encoding_gives_its_value(tmp_path):
    ids = struct.pack("<2h", 1, -2)
    stored = {
        ("str", None): ("é".encode(), "é"),
        ("json", None): (b'[{"a": 1}]', [{"a": 1}]),
        ("bytes", None): (b"\xff", b"\xff"),
        ("int", 8): (struct.pack("<q", -5), -5),
        ("float32", 4): (struct.pack("<f", 0.5), 0.5),
        ("str_int", None): (b"12", 12),
        ("ndarray:int16:2", 4): (ids, [1, -2]),
        ("ndarray:int16", None): (b"\x08\x01\x02" + ids, [[1, -2]]),
        ("ndarray", None): (b"\x11\x05\x02\x00" + ids, [1, -2]),
    }
    columns = {kind[0]: kind for kind in stored}
    path = writers.mds_shard(tmp_path / "x", columns, [[data for data, _ in stored.values()]])
    assert plain(values(path)) == [{kind[0]: value for kind, (_, value) in stored.items()}]


def test_ids_that_mds_stores_as_bytes_take_the_sources_dtype(tmp_path):
    samples = [[writers.flat([doc], "i8").tobytes()] for doc in DOCS]
    path = writers.mds_shard(tmp_path / "x", {"tokens": ("bytes", None)}, samples)
    assert read(path, dtype="int64") == DOCS
    with pytest.raises(GrainmixError, match='"dtype"'):
        read(path)


class _Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_in_an_mds_shard_is_never_loaded(tmp_path, caplog):
    columns = {"domain": ("str", None), "text": ("pkl", None)}
    path = writers.mds_shard(
        tmp_path / "x", columns, [[b"a", pickle.dumps(_Trap(tmp_path / "no"))]]
    )
    with pytest.raises(GrainmixError, match='has pickles in "text", which grainmix never loads'):
        read(path)
    assert values(path) == [{"domain": "a", "text": None}]
    assert "They read as null" in caplog.text
    assert read(path, field="domain") == [[256, 97, 257]]
    assert not (tmp_path / "no").exists()


@pytest.mark.parametrize("ending", [".bak", ".tmp", ".orig", ".part", ".sha256"])
def test_a_folder_does_not_match_backups_and_unfinished_files(tmp_path, ending):
    lines(tmp_path / "train.jsonl", 1, 2)
    lines(tmp_path / f"train.jsonl{ending}", 3)
    put(tmp_path / f"x.array_record{ending}", b"")
    assert read(str(tmp_path)) == [[1], [2]]
    assert read(str(tmp_path / f"train.jsonl{ending}")) == [[3]]


def test_a_checkpoint_that_lists_a_backup_goes_on_over_the_folder(tmp_path):
    both = [lines(tmp_path / "train.jsonl", *range(9)), lines(tmp_path / "train.jsonl.bak", 10, 11)]
    before = iter(grainmix.mix({"a": {"path": both}}))
    take(before, 3)
    after = resumed(grainmix.mix({"a": {"path": str(tmp_path)}}), before.get_state())
    assert plain(take(after, 30)) == plain(take(before, 30))


def test_a_folder_of_jsonl_is_still_that_beside_files_of_newer_formats(tmp_path):
    lines(tmp_path / "corpus.jsonl", 1, 2)
    writers.megatron(tmp_path / "corpus_text_document", DOCS)
    np.save(tmp_path / "lengths.npy", [1])
    assert read(str(tmp_path)) == [[1], [2]]
    assert read(str(tmp_path), format="megatron") == DOCS


def test_json_data_may_have_the_name_of_a_manifest(tmp_path):
    assert read(lines(tmp_path / "index.json", 1, 2)) == [[1], [2]]
    assert read(lines(tmp_path / "state.json", 1)) == [[1]]
