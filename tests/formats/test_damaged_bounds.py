"""A damaged entry in a token file's index never makes a document cover another's tokens."""

import numpy as np
import pytest

import grainmix
from grainmix.storage import datafile
from tests.formats import writers

DOCS = [list(range(1 + 5 * k, 6 + 5 * k)) for k in range(400)]
DAMAGE = {
    "zero": lambda ends: [0],
    "far too low": lambda ends: [ends[20]],
    "a little low": lambda ends: [ends[198]],
    "a little high": lambda ends: [ends[202]],
    "far too high": lambda ends: [ends[390]],
    "beyond the end": lambda ends: [1 << 40],
    "two low": lambda ends: [ends[3], ends[5]],
    "zeroed page": lambda ends: [0] * 64,
    "filled page": lambda ends: [ends[350]] * 64,
}


def read(path):
    source = {"a": {"path": path, "max_epochs": 1}}
    records = grainmix.mix(source, shuffle=False, on_bad_record="skip", max_bad_records=400)
    return [record.value.tolist() for record in records]


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("on_network", [False, True])
@pytest.mark.parametrize("kind", ["megatron", "datatrove"])
def test_only_sound_documents_are_delivered(tmp_path, monkeypatch, kind, on_network, damage):
    monkeypatch.setattr(datafile, "is_on_network", lambda path: on_network)
    monkeypatch.setattr("grainmix.formats.blocks.BLOCK_BYTES", 1000)
    path = writers.KINDS[kind][0](tmp_path / "x", DOCS)
    index = tmp_path / ("x.idx" if kind == "megatron" else "x.ds.index")
    ends = np.memmap(index, np.int64, "r+", index.stat().st_size - 8 * len(DOCS))
    wrong = DAMAGE[damage](ends.tolist())
    ends[200 : 200 + len(wrong)] = wrong
    ends.flush()
    found = [doc for doc in read(path) if doc]
    assert found == [doc for doc in DOCS if doc in found]
    lost = [k for k, doc in enumerate(DOCS) if doc not in found]
    assert 199 <= min(lost) <= max(lost) <= 201 + len(wrong)


@pytest.mark.parametrize("on_network", [False, True])
@pytest.mark.parametrize("kind", ["megatron", "datatrove"])
def test_long_runs_of_empty_documents_are_no_damage(tmp_path, monkeypatch, kind, on_network):
    monkeypatch.setattr(datafile, "is_on_network", lambda path: on_network)
    monkeypatch.setattr("grainmix.formats.blocks.BLOCK_BYTES", 1000)
    docs = [*[[]] * 20, *DOCS[:200], *[[]] * 300, *DOCS[200:], *[[]] * 20]
    path = writers.KINDS[kind][0](tmp_path / "x", docs)
    assert [doc for doc in read(path) if doc] == DOCS
