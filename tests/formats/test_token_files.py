"""Megatron, OLMo, NumPy, datatrove, llm.c and bare ids: their own rules, and their faults."""

import gc
import os
import struct
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import grainmix
from grainmix import GrainmixError
from grainmix.formats.table import Opener, identify
from grainmix.storage import datafile
from grainmix.storage.faults import Corrupt, Unreadable
from tests.formats import writers
from tests.formats.writers import BARE, EOS, KINDS, documents, put, read

DOCS = documents()


def cut(path, count):
    os.truncate(path, os.path.getsize(path) - count)


def patch(path, at, data):
    with open(path, "r+b") as file:
        file.seek(at)
        file.write(data)


def refusal(path, **keys):
    with pytest.raises(GrainmixError) as caught:
        read(str(path), **keys)
    return str(caught.value)


@pytest.mark.parametrize(
    "name", ["x_document", "x_document.bin", "x_document.idx", "*_document", "*.idx", "x*", "", "*"]
)
def test_megatron_files_go_by_any_of_their_names(tmp_path, name):
    writers.megatron(tmp_path / "x_document", DOCS)
    assert read(f"{tmp_path}/{name}") == DOCS
    assert next(iter(grainmix.mix(f"{tmp_path}/{name}", shuffle=False))).value.tolist() == DOCS[0]


@pytest.mark.parametrize("dtype", writers.MEGATRON_CODES)
def test_every_integer_type_of_megatron_is_read(tmp_path, dtype):
    docs = [[1, 2, 3], [127], [4, 5]]
    assert read(writers.megatron(tmp_path / "x", docs, dtype, sentence=2)) == docs


def test_an_index_without_documents_gives_its_sequences(tmp_path):
    path = writers.megatron(tmp_path / "x", DOCS)
    patch(tmp_path / "x.idx", 26, struct.pack("<Q", 1))
    cut(tmp_path / "x.idx", 8 * len(DOCS))
    assert read(path) == DOCS


def test_opening_a_megatron_file_and_reading_it_copy_neither_index_nor_ids(tmp_path):
    count = 500_000
    starts = np.arange(count + 1)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, count, count + 1)
    tables = [np.ones(count, np.int32), 4 * starts[:-1], starts]
    put(tmp_path / "x.idx", header + b"".join(table.tobytes() for table in tables))
    path = put(tmp_path / "x.bin", starts[:-1].astype(np.int32).tobytes())
    read(writers.megatron(tmp_path / "warm", DOCS))
    tracemalloc.start()
    chunk = Opener("megatron")(path).read(np.array([7, count - 1]), None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert chunk.ids[chunk.starts].tolist() == [7, count - 1]
    assert peak < 200_000


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: cut(f"{x}.bin", 2), r"x\.bin is cut short.* its index x\.idx counts .*Copy"),
        (lambda x: put(f"{x}.bin", bytes(9000)), r"x\.bin has 9,000 bytes, and its index x\.idx"),
        (lambda x: cut(f"{x}.idx", 3), r"its index x\.idx is cut short.*Copy"),
        (lambda x: put(f"{x}.idx", b""), r"its index x\.idx is cut short.*Copy"),
        (lambda x: put(f"{x}.idx", b"0 12\n12 40\n"), "is not a Megatron index"),
        (lambda x: put(f"{x}.idx", b"TNTIDX\0\0" + bytes(40)), "is a fairseq index"),
        (lambda x: patch(f"{x}.idx", 9, b"\2"), "has version 2"),
        (lambda x: patch(f"{x}.idx", 17, b"\6"), "floating-point numbers"),
        (lambda x: patch(f"{x}.idx", 17, b"\x09"), "unknown type 9"),
        (lambda x: patch(f"{x}.idx", 34 + 20 * 40, b"\x27"), "only those from 0 to 39"),
        (lambda x: os.remove(f"{x}.idx"), r"no Megatron \.idx beside it\. Restore.*\"dtype\""),
        (lambda x: os.remove(f"{x}.bin"), r"x\.bin.*No such file"),
    ],
)
def test_a_megatron_pair_that_does_not_fit_is_refused(tmp_path, damage, message):
    writers.megatron(tmp_path / "x", DOCS)
    damage(tmp_path / "x")
    for path in (tmp_path / "x", tmp_path):
        with pytest.raises(GrainmixError, match=message):
            read(str(path))


@pytest.mark.parametrize(("ending", "message"), [("idx", "lacks its index"), ("bin", "No such")])
def test_a_folder_does_not_pass_over_half_a_megatron_pair(tmp_path, ending, message):
    for name in "ab":
        writers.megatron(tmp_path / name, DOCS)
    os.remove(tmp_path / f"b.{ending}")
    assert message in refusal(tmp_path)


def test_a_wrong_entry_in_an_index_is_a_bad_record(tmp_path):
    path = writers.megatron(tmp_path / "x", DOCS)
    patch(tmp_path / "x.idx", 34 + 4 * 5, struct.pack("<i", len(DOCS[5]) + 1))
    assert "x.bin, document 5: its entry in its index x.idx disagrees" in refusal(path)
    source = {"a": {"path": path, "max_epochs": 1}}
    records = grainmix.mix(source, shuffle=False, on_bad_record="skip")
    assert [record.value.tolist() for record in records] == DOCS[:5] + DOCS[6:]


@pytest.mark.parametrize("mapped", [True, False])
@pytest.mark.parametrize(
    ("kind", "index"), [("megatron sentences", "x.idx"), ("datatrove", "x.ds.index")]
)
def test_no_damage_to_an_index_points_outside_the_ids(tmp_path, monkeypatch, kind, index, mapped):
    monkeypatch.setattr(datafile, "is_on_network", lambda path: not mapped)
    monkeypatch.setattr("grainmix.formats.blocks.BLOCK_BYTES", 200)
    path = KINDS[kind][0](tmp_path / "x", DOCS[:12])
    sound, rng, refused = (tmp_path / index).read_bytes(), np.random.default_rng(0), 0
    for _ in range(150 if mapped else 50):
        data, at = bytearray(sound), rng.integers(len(sound))
        data[at] = rng.choice([1, 8, 127, 128, 255])
        put(tmp_path / index, data)
        try:
            file = Opener(identify(path))(path)
            chunk = file.read(np.arange(file.count), None, by_blocks=True)
        except (Corrupt, Unreadable):
            refused += 1
            continue
        refused += bool(chunk.faults)
        assert (chunk.starts >= 0).all()
        assert ((chunk.starts <= chunk.stops) & (chunk.stops <= len(chunk.ids))).all()
    assert refused > 25


def test_the_parts_of_a_pythia_corpus_are_named_with_the_command_that_joins_them(tmp_path):
    data = Path(writers.megatron(tmp_path / "document", DOCS)).read_bytes()
    os.remove(tmp_path / "document.bin")
    for number in (0, 1):
        put(tmp_path / f"document-{number:05}-of-00001.bin", data[number * 100 :][:100])
    for path in (tmp_path / "*.bin", tmp_path):
        assert "`cat document-*-of-*.bin > document.bin`" in refusal(path, **BARE)


@pytest.mark.parametrize("writer", [writers.olmo, writers.datatrove, writers.megatron])
def test_an_index_decides_where_a_document_ends_even_if_it_holds_the_separator(tmp_path, writer):
    docs = [[1, EOS, 2, EOS], [3, 4], [5, EOS]]
    assert read(writer(tmp_path / "x", docs), **BARE) == docs


def test_what_follows_the_last_separator_is_a_document(tmp_path, monkeypatch):
    monkeypatch.setattr("grainmix.formats.tokens.ids._SCAN_BYTES", 16)
    docs = [[EOS], *DOCS, [7, 8]]
    assert read(writers.bare(tmp_path / "x", docs), **BARE) == docs


@pytest.mark.parametrize(("dtype", "first"), [("uint16", EOS), ("uint32", 128000)])
def test_llmc_documents_begin_with_the_separator(tmp_path, monkeypatch, dtype, first):
    monkeypatch.setattr("grainmix.formats.tokens.ids._SCAN_BYTES", 16)
    docs = [[first, *doc[:-1]] for doc in DOCS]
    assert read(writers.llmc(tmp_path / "whole", docs, dtype)) == docs
    assert read(writers.llmc(tmp_path / "tail", [[1, 2], *docs], dtype)) == [[1, 2], *docs]
    assert read(writers.llmc(tmp_path / "own", [[9, 1, 9, 2]], dtype), separator=9) == [
        [9, 1],
        [9, 2],
    ]


def test_a_numpy_array_has_a_record_in_each_row_unless_it_has_a_separator(tmp_path):
    rows = np.arange(12, dtype=np.uint64).reshape(3, 4)
    np.save(tmp_path / "x.npy", rows)
    assert read(str(tmp_path)) == rows.tolist()
    assert read(str(tmp_path), separator=5) == [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 10, 11]]


def test_numpy_files_open_while_threads_switch_inside_the_collector(tmp_path):
    rows = np.arange(1, 401).reshape(100, 4)
    for k, row in enumerate(rows):
        np.save(tmp_path / f"{k:03}.npy", row[None])

    def switch(*_):
        time.sleep(0)

    thresholds = gc.get_threshold()
    gc.callbacks.append(switch)
    gc.set_threshold(10, 10**6, 10**6)
    try:
        mixture = {"a": {"path": str(tmp_path), "shuffle": False, "max_epochs": 1}}
        got = [record.value.tolist() for record in grainmix.mix(mixture)]
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(switch)
    assert got == rows.tolist()


def test_a_numpy_array_may_have_olmos_sidecar(tmp_path):
    writers.sidecar(tmp_path / "x", DOCS)
    assert read(writers.npy(tmp_path / "x", DOCS)) == DOCS


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([[1], [2, 3]], object), "pickled objects, which grainmix never loads"),
        (np.zeros(4), "array of float64"),
        (np.zeros((2, 2, 2), int), "shape (2, 2, 2)"),
        (np.arange(4, dtype=">i4"), "big-endian"),
        (np.arange(6).reshape(2, 3).T, "column-major"),
        (np.array([1, -100, 2]), "has -100 as token 1"),
    ],
)
def test_a_numpy_array_that_holds_no_ids_is_described(tmp_path, array, message):
    np.save(tmp_path / "x.npy", array)
    assert message in refusal(tmp_path, separator=2)


@pytest.mark.parametrize("mapped", [True, False])
def test_datatroves_loss_file_decides_which_tokens_are_targets(tmp_path, monkeypatch, mapped):
    monkeypatch.setattr(datafile, "is_on_network", lambda path: not mapped)
    path = writers.datatrove(tmp_path / "x", DOCS, loss=lambda ids: ids % 3 > 0)
    mixture = {"a": {"path": path, "max_epochs": 1}}
    targets = [
        np.asarray(batch["targets"])[np.asarray(batch["targets_segmentation"]) > 0]
        for batch in grainmix.Loader(mixture, global_batch_size=2, seq_len=128)
    ]
    assert sorted(np.concatenate(targets)) == sorted(i for d in DOCS for i in d[1:] if i % 3)
    cut(tmp_path / "x.ds.loss", 1)
    assert "its loss file x.ds.loss has" in refusal(path)


def test_a_zero_byte_datatrove_shard_is_empty_unless_its_index_says_otherwise(tmp_path):
    writers.datatrove(tmp_path / "a", DOCS)
    put(tmp_path / "b.ds", b"")
    assert read(str(tmp_path)) == DOCS
    put(tmp_path / "b.ds.index", struct.pack("<Q", 5))
    assert "b.ds has 0 bytes" in refusal(tmp_path)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "arrow file"])
@pytest.mark.parametrize("count", [1, 41])
def test_a_cut_file_is_refused_by_name_with_a_remedy(tmp_path, kind, count):
    writer, keys = KINDS[kind]
    marker = 8 * (kind == "arrow")  # a stream's last bytes are an optional end marker
    cut(path := writer(tmp_path / "x", DOCS), count + marker)
    message = refusal(path, **keys)
    assert path in message
    assert "cut short" in message
    assert "Copy" in message


@pytest.mark.parametrize("writer", [writers.olmo, writers.datatrove, writers.llmc, writers.npy])
def test_a_file_that_is_cut_between_two_ids_is_refused(tmp_path, writer):
    cut(path := writer(tmp_path / "x", DOCS), 8)
    assert "cut short" in refusal(path, separator=EOS)


@pytest.mark.parametrize(
    "writer", [writers.megatron, writers.olmo, writers.datatrove, writers.llmc]
)
def test_a_dtype_that_the_files_contradict_is_refused(tmp_path, writer):
    assert "uint32" in refusal(writer(tmp_path / "x", DOCS), dtype="uint32")


@pytest.mark.parametrize("kind", ["olmo alone", "ids"])
def test_what_a_bare_file_does_not_record_is_asked_for(tmp_path, kind):
    path = KINDS[kind][0](tmp_path / "x", DOCS)
    assert 'set the source\'s "dtype"' in refusal(path)
    assert 'set the source\'s "separator"' in refusal(path, dtype="uint16")
    assert "none can be 100257" in refusal(path, dtype="uint16", separator=100257)


def test_a_separator_that_never_occurs_is_refused_unless_there_is_none(tmp_path, monkeypatch):
    narrow = writers.bare(tmp_path / "narrow", DOCS * 2)
    assert "has no id 2 when read as uint16" in (
        message := refusal(narrow, dtype="uint16", separator=2)
    )
    assert '"separator": -1' in message
    assert read(narrow, dtype="uint16", separator=-1) == [writers.flat(DOCS * 2, int).tolist()]
    monkeypatch.setattr("grainmix.formats.tokens.ids.MAX_RECORD_BYTES", 1000)
    assert "has no id 3 in the" in refusal(narrow, dtype="uint16", separator=3)


@pytest.mark.parametrize(
    ("rows", "message"),
    [(b"0,2\n3,6\n", "line 2 has '3,6'"), (b"start,end\n", "line 1"), (b"0,4\n4,2\n", "line 2")],
)
def test_a_sidecar_that_skips_or_repeats_tokens_is_refused(tmp_path, rows, message):
    path = writers.olmo(tmp_path / "x", [[1, 2, 3, 4, 5, 6]])
    put(tmp_path / "x.csv.gz", writers.gzip.compress(rows))
    assert f"its sidecar x.csv.gz, whose {message}" in refusal(path)


def test_a_cut_sidecar_is_named(tmp_path):
    path = writers.olmo(tmp_path / "x", DOCS)
    cut(tmp_path / "x.csv.gz", 30)
    assert "its sidecar x.csv.gz is cut short" in refusal(path)
