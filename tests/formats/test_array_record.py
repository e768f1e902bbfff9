"""ArrayRecord files, sound and not."""

import os

import numpy as np
import pytest

import grainmix
from grainmix import GrainmixError
from tests.support import lengths, plain, tokens_of, write_array_record

EDGES = [0, 1, -1, 127, 128, 2**14, 2**21 - 1, 2**21, 2**28 - 1, 2**28, 2**31 - 1, -(2**31)]


def batches(path, **keys):
    mixture = {"web": {"path": str(path), "max_epochs": 1, "shuffle": False, **keys}}
    return iter(grainmix.Loader(mixture, global_batch_size=2, seq_len=64, packing="none"))


def refusal(path, **keys):
    with pytest.raises(GrainmixError) as caught:
        list(batches(path, **keys))
    assert str(caught.value).startswith('source "web"')
    assert str(path) in str(caught.value)
    return str(caught.value)


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number >> 7)


def nested(field, content):
    return bytes([field << 3 | 2]) + varint(len(content)) + content


def example(ids, packed):
    """Encoded by hand, as TensorFlow and other writers do it."""
    unpacked = b"".join(b"\x08" + varint(n) for n in ids)
    ints = nested(1, b"".join(map(varint, ids))) if packed else unpacked
    return nested(1, nested(1, nested(1, b"text") + nested(2, nested(3, ints))))


@pytest.mark.parametrize("packed", [True, False])
def test_any_int32_that_is_not_negative_is_a_token(tmp_path, packed):
    edges = [edge for edge in EDGES if edge >= 0]
    for number, ids in enumerate([edges, [0, 0], *([edge, 5] for edge in edges)]):
        path = write_array_record(tmp_path / f"{number}.array_record", [example(ids, packed)] * 2)
        assert tokens_of(batches(path)).tolist() == ids * 2


@pytest.mark.parametrize("value", [-1, -100, -(2**31)])
def test_a_negative_value_is_never_delivered_as_a_token(tmp_path, value):
    path = write_array_record(tmp_path / "x.array_record", [{"text": [5, value]}])
    with pytest.raises(grainmix.GrainmixError, match=r"x\.array_record, record 0: .*token id"):
        list(batches(path))


@pytest.mark.parametrize("token", [2**31, -(2**31) - 1, 2**32 + 7])
def test_an_id_beyond_int32_is_refused_and_not_wrapped(tmp_path, token):
    path = write_array_record(tmp_path / "x.array_record", [{"text": [1]}, {"text": [1, token]}])
    assert "record 1" in refusal(path)


def test_a_missing_file_and_a_pattern_without_matches_are_refused(tmp_path):
    assert "matches no file" in refusal(tmp_path / "x.array_record")
    assert "matches no file" in refusal(tmp_path / "*.array_record")
    (tmp_path / "x.array_record").symlink_to("nowhere")
    assert "No such file" in refusal(tmp_path / "x.array_record")


@pytest.mark.parametrize("size", [0, 10, 65_536, 70_000, -65_536, -1])
def test_an_empty_or_cut_file_is_refused_without_retries(corpus, caplog, size):
    path = corpus.add("a", [20] * 30).folder / "a/part-0000.array_record"
    path.write_bytes(path.read_bytes()[:size])
    assert "is empty, cut short or not an ArrayRecord file" in refusal(path)
    assert "Trying again" not in caplog.text


def test_words_in_a_path_are_not_taken_for_the_cause(tmp_path):
    (path := tmp_path / "Permanent error" / "x.array_record").parent.mkdir()
    path.write_bytes(b"{}\n" * 50_000)
    assert "not an ArrayRecord file" in refusal(path)


def test_a_source_without_records_is_refused_but_one_empty_file_is_not(tmp_path):
    path = write_array_record(tmp_path / "0.array_record", [])
    assert "has 0 records" in refusal(path)
    assert "needs at least one" in refusal(path)
    path = write_array_record(tmp_path / "1.array_record", [{"text": [7]}])
    write_array_record(tmp_path / "2.array_record", [])
    assert tokens_of(batches(tmp_path)).tolist() == [7]
    assert 'slice "1:" keeps none' in refusal(path, slice="1:")


def test_a_missing_field_lists_those_present(tmp_path):
    path = write_array_record(tmp_path / "x.array_record", [{"ids": [1], "url": "u"}])
    for keys in ({}, {"field": "tokens"}):
        message = refusal(path, **keys)
        assert "ids" in message
        assert "url" in message.removeprefix(f'source "web": {path}')
    assert tokens_of(batches(path, field="ids")).tolist() == [1]


def test_a_record_that_is_no_example_is_refused(tmp_path):
    path = write_array_record(tmp_path / "x.array_record", [{"text": [1]}, b"\xff\xff plain"])
    assert "record 1: it is not a tf.train.Example" in refusal(path)


def test_a_record_over_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("grainmix.sources.fetching.MAX_RECORD_BYTES", 1 << 20)
    records = [{"text": [1]}, {"text": np.ones(1 << 20, int)}, {"text": [1]}]
    message = refusal(write_array_record(tmp_path / "x.array_record", records))
    assert "record 1: it has 1,048," in message
    assert "over the limit of 1 MB" in message


def test_grouped_records_read_the_same_with_one_warning(tmp_path, caplog):
    records = [{"text": np.arange(n) + k} for k, n in enumerate(lengths(50, mean=5))]
    single = write_array_record(tmp_path / "1.array_record", records)
    expected = plain(list(batches(single, shuffle=True)))
    assert "group_size" not in caplog.text
    grouped = write_array_record(tmp_path / "16.array_record", records, "group_size:16")
    assert plain(list(batches(grouped, shuffle=True))) == expected
    assert caplog.text.count(f"{os.fspath(grouped)} was written with group_size:16") == 1
