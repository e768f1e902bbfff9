"""Files with no header and no index give the documents that were written, or are refused."""

import re
import struct

import numpy as np
import pytest

import grainmix
from grainmix import GrainmixError
from tests.formats import writers
from tests.formats.writers import BARE, EOS, documents, put, read
from tests.support import assert_resumes

DOCS = documents()
BOUNDED = [[EOS, *doc] for doc in DOCS]


def refusal(path, **keys):
    with pytest.raises(GrainmixError) as caught:
        read(path, **keys)
    return str(caught.value)


@pytest.mark.parametrize(
    ("write", "keys"),
    [
        (writers.bare, BARE),
        (writers.npy, {"separator": EOS}),
        (writers.llmc, {}),
        (lambda stem, docs: writers.olmo(stem, docs, listed=False), BARE),
        (lambda stem, docs: writers.datatrove(stem, docs, beside=()), BARE),
    ],
)
@pytest.mark.parametrize("docs", [BOUNDED, BOUNDED[:1], [[7, 8, EOS], *BOUNDED, [EOS, 9, 10]]])
def test_a_document_that_begins_and_ends_with_the_separator_stays_one(tmp_path, write, keys, docs):
    assert read(write(tmp_path / "x", docs), **keys) == docs


def test_a_run_over_such_documents_resumes(tmp_path):
    source = {"path": writers.bare(tmp_path / "x", BOUNDED), **BARE}
    assert_resumes(grainmix.Loader({"a": source}, global_batch_size=1, seq_len=64), 3)


@pytest.mark.parametrize(
    "docs",
    [
        [[EOS], *DOCS[:20], [EOS], *DOCS[20:]],
        [part for doc in DOCS for part in (doc, [EOS], [EOS], [EOS])],
    ],
    ids=["empty documents", "padding"],
)
def test_other_lone_separators_join_no_document(tmp_path, docs):
    assert read(writers.bare(tmp_path / "x", docs), **BARE) == docs


def natural(vocabulary, separator, count):
    """Documents whose ids are as unevenly spread as a language's."""
    rng = np.random.default_rng(0)
    ranks = rng.permutation(np.setdiff1d(np.arange(vocabulary), separator))
    rows = (ranks[rng.zipf(1.3, size) % len(ranks)] for size in rng.integers(3, 300, count) * 2 + 1)
    return [[*row.tolist(), separator] for row in rows]


@pytest.mark.parametrize("count", [2, 300])
@pytest.mark.parametrize(
    ("vocabulary", "separator", "stored", "wrong"),
    [
        (32_000, 2, "uint16", "uint32"),
        (32_000, 0, "uint16", "uint32"),
        (50_257, 50_256, "uint16", "int32"),
        (32_000, 2, "uint32", "uint16"),
        (50_280, 0, "uint32", "uint16"),
        (256_000, 1, "uint32", "uint16"),
        (256_000, 1, "uint64", "uint32"),
        (256_000, 1, "uint32", "int64"),
        (6, 0, "uint16", "uint8"),
    ],
)
def test_ids_read_at_the_wrong_width_are_refused_with_the_right_one(
    tmp_path, count, vocabulary, separator, stored, wrong
):
    docs = natural(vocabulary, separator, count)
    path = writers.bare(tmp_path / "x", docs, stored)
    message = refusal(path, dtype=wrong, separator=separator)
    assert re.search(r'"dtype" to "(\w+)"', message)[1] == stored
    assert read(path, dtype=stored, separator=separator) == docs


@pytest.mark.parametrize(
    ("docs", "dtype"),
    [
        ([[n, 0] for n in range(100, 200)], "uint16"),
        ([[10_000_000 + n, 30_000_000 + n, 0] for n in range(100)], "uint32"),
        ([[1, 2, 3, 4, 1, 0]] * 20_000, "uint16"),
        ([[*range(1, 50_000), 0]] * 2, "uint16"),
    ],
    ids=["one token each", "large ids", "few ids", "long documents"],
)
def test_unusual_ids_at_the_right_width_are_read(tmp_path, docs, dtype):
    assert read(writers.bare(tmp_path / "x", docs, dtype), dtype=dtype, separator=0) == docs


def litdata_chunk(docs):
    items = [np.array(doc, "<u2").tobytes() for doc in docs]
    offsets = np.cumsum([4 * (len(docs) + 2), *map(len, items)])
    return struct.pack(f"<{len(docs) + 2}I", len(docs), *offsets) + b"".join(items)


@pytest.mark.parametrize("keys", [{}, BARE, {"format": "olmo", **BARE}])
@pytest.mark.parametrize(
    ("header", "kind"),
    [
        (litdata_chunk(DOCS), "a litdata chunk"),
        (litdata_chunk([[1]] * 20_000), "a litdata chunk"),
        (b"LITPKDS" + struct.pack("<QBQ", 1, 8, 4) + bytes(8), "a packed file of LitGPT"),
        (struct.pack("<3i", 20240522, 1, 5).ljust(1024, b"\0"), "an llm.c file of another kind"),
    ],
    ids=["litdata", "long litdata", "litgpt", "llm.c"],
)
def test_no_advice_leads_to_reading_a_header_as_ids(tmp_path, header, kind, keys):
    assert f"is {kind}" in (message := refusal(put(tmp_path / "x.bin", header), **keys))
    assert "dtype" not in message


@pytest.mark.parametrize("name", ["train.txt.bin", "x.csv.bin", "x.tar.bin", "x.txt", "x.pkl"])
def test_a_name_does_not_make_healthy_ids_another_kind_of_file(tmp_path, name):
    path = put(tmp_path / name, writers.flat(DOCS, "uint16").tobytes())
    assert read(path, format="ids", **BARE) == DOCS
