"""What holds for every format of stored tokens, wherever its files are."""

import json
import os

import numpy as np
import pytest

import grainmix
from grainmix.formats.table import FORMATS, Opener, identify
from grainmix.recipe.files import FormatName
from grainmix.storage import datafile
from tests.buckets import s3_server
from tests.formats import writers
from tests.formats.writers import EOS, KINDS, documents, read
from tests.support import assert_resumes, plain, shared, take, tokens_of

every_kind = pytest.mark.parametrize("kind", KINDS)


def write(kind, folder, docs, files=3):
    writer, keys = KINDS[kind]
    for number, part in enumerate(np.array_split(np.arange(len(docs)), files)):
        writer(folder / f"part-{number}", [docs[k] for k in part])
    return {"path": str(folder), **keys}


def batches(source, **options):
    mixture = {"sources": {"a": source}, "max_epochs": 1}
    return grainmix.Loader(mixture, global_batch_size=2, seq_len=32, **options)


@pytest.fixture(scope="module")
def bucket():
    with s3_server() as server:
        yield server


def test_a_source_can_name_every_format_of_the_table():
    assert set(FormatName.__args__) == FORMATS.keys() - {"memory"}


@every_kind
def test_a_folder_or_a_pattern_gives_each_document_and_nothing_is_written_there(kind, tmp_path):
    source = write(kind, tmp_path / "a", docs := documents())
    before = sorted(os.listdir(tmp_path / "a"))
    assert read(**source) == read(**source | {"path": str(tmp_path / "a" / "*")}) == docs
    assert sorted(os.listdir(tmp_path / "a")) == before


@every_kind
def test_batches_do_not_depend_on_the_format_or_on_the_storage(kind, tmp_path, bucket):
    docs = documents()
    source = write(kind, tmp_path / "a", docs) | {"shuffle": True}  # some default to blocks
    expected = plain(list(batches({"data": docs})))
    assert plain(list(batches(source))) == expected
    assert plain(list(batches(source | {"path": bucket.upload(tmp_path / "a")}))) == expected


@every_kind
@pytest.mark.parametrize("by_blocks", [False, True])
def test_a_network_mount_is_read_without_a_map(kind, by_blocks, tmp_path, monkeypatch):
    writer, keys = KINDS[kind]
    path = writer(tmp_path / "x", docs := documents(200))
    monkeypatch.setattr(datafile, "is_on_network", lambda path: True)
    monkeypatch.setattr(datafile, "map_file", None)
    monkeypatch.setattr("grainmix.formats.blocks.BLOCK_BYTES", 700)
    monkeypatch.setattr("grainmix.formats.arrow.BLOCK_BYTES", 700)
    format = identify(path)
    file = Opener.of(format, grainmix.Source(path=path, **keys))(path)
    assert file.blocks.firsts[0] == 0
    assert (np.diff(file.blocks.firsts, append=file.count) > 0).all()
    assert len(file.blocks.firsts) > 3 or not file.random_access
    for indices in (range(200), range(3, 200, 17), [199], [0]):
        stored = file.read(np.array(indices), ("ids",), by_blocks).records()
        found = [FORMATS[format].parse(record) for record in stored]
        found = [record["ids"] if isinstance(record, dict) else record for record in found]
        assert plain(found) == [docs[k] for k in indices]


@every_kind
def test_a_shard_without_documents_is_empty_and_not_cut(kind, tmp_path):
    source = write(kind, tmp_path / "a", docs := documents(2), files=4)
    assert read(**source) == docs


def test_formats_mix_resume_and_run_in_workers(tmp_path):
    docs = {kind: documents(8, 100 + 1000 * k) for k, kind in enumerate(KINDS)}
    sources = {kind: write(kind, tmp_path / kind, docs[kind], 2) for kind in KINDS}
    mixture = {"sources": sources, "max_epochs": 1}
    loader = grainmix.Loader(mixture, global_batch_size=4, seq_len=128)
    ids = sorted(id for kind in docs.values() for doc in kind for id in doc)
    assert sorted(tokens_of(list(loader))) == ids
    assert_resumes(loader, 3)
    in_worker = grainmix.Loader(mixture, global_batch_size=4, seq_len=128, workers=1)
    assert plain(list(in_worker)) == plain(list(loader))
    blend = grainmix.blend({"sources": sources}, size=8 * len(KINDS))
    records = [blend[k] for k in range(len(blend))]
    stored = [r.value["ids"] if isinstance(r.value, dict) else r.value for r in records]
    assert sorted(np.concatenate(stored)) == ids


@pytest.mark.parametrize(
    "kind", ["megatron", "olmo", "datatrove", "arrow", "tfrecord", "mds", "mds zstd"]
)
def test_the_path_of_a_file_is_a_mixture(kind, tmp_path):
    path = KINDS[kind][0](tmp_path / "x", docs := documents(5))
    records = take(iter(grainmix.mix(path, shuffle=False, tokenizer="bytes")), 5)
    assert [record.value.ids.tolist() for record in records] == docs


@pytest.mark.parametrize("kind", ["megatron", "olmo alone", "datatrove", "arrow", "mds"])
def test_pack_and_convert_keep_every_token(kind, tmp_path):
    source = write(kind, tmp_path / "a", docs := documents())
    grainmix.pack({"a": source}, tmp_path / "packed", seq_len=128)
    packed = read(str(tmp_path / "packed"))
    assert sorted(id for row in packed for id in row) == sorted(writers.flat(docs, int))
    keys = {key: value for key, value in source.items() if key != "path"}
    done = grainmix.convert(source["path"], tmp_path / "out", **keys)
    assert read(**done.entry) == docs


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("megatron_uint16", {}),
        ("megatron_int32", {}),
        ("megatron_multimodal", {}),
        ("megatron_empty_doc", {}),
        ("olmo_uint16", {}),
        ("datatrove_uint16", {}),
        ("mds_ndarray", {"field": "input_ids"}),
        ("mds_bytes_zstd", {"dtype": "int64"}),
        ("mds_text", {"field": "text"}),
        ("hf_save_to_disk", {"field": "text"}),
        ("hf_dataset_dict/train", {"field": "text"}),
        ("tfrecord_tf", {"field": "text"}),
        ("tfrecord_tf_gzip", {"field": "text"}),
    ],
)
def test_files_of_the_real_writers_give_their_documents(name, keys):
    expected = json.loads(shared(f"formats/{name.split('/')[0]}.expected.json").read_text())
    found = read(str(shared(f"formats/{name}")), **keys)
    if keys.get("field") == "text":
        assert [bytes(ids[1:-1]).decode() for ids in found] == expected["documents"]
    else:
        assert found == [doc for doc in expected["documents"] if doc]
    for field in {"ids", "input_ids"} & expected.keys():
        assert read(str(shared(f"formats/{name}")), field=field) == expected[field]


def test_files_of_llmc_itself_give_their_documents_with_one_cut_in_two():
    expected = json.loads(shared("formats/llmc_gpt2.expected.json").read_text())["documents"]
    found = read(str(shared("formats/llmc_gpt2")))
    (tail,) = [k for k, doc in enumerate(found) if doc[0] != EOS]
    assert [*found[: tail - 1], found[tail - 1] + found[tail], *found[tail + 1 :]] == expected
