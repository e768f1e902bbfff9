"""What counts as an edit of the mixture, and that `watch` and a resume agree on it."""

import gzip
import json
import shutil

import pytest

import grainmix
from tests.support import plain, take
from tests.text.texts import jsonl


def batches(mixture, **options):
    return iter(grainmix.Loader(mixture, global_batch_size=2, seq_len=4, prefetch=0, **options))


def records(first):
    return jsonl([{"input_ids": [first + k] * 4} for k in range(25)])


@pytest.mark.parametrize("place", ["source", "top"])
def test_watch_applies_a_full_shuffle_as_a_resume_does(tmp_path, place):
    for n in range(4):
        (tmp_path / f"{n}.jsonl.gz").write_bytes(gzip.compress(records(100 * n + 1)))
    source, file = {"path": "*.jsonl.gz"}, tmp_path / "mix.json"
    file.write_text(json.dumps(top := {"sources": {"a": source}}))
    watching, unedited = batches(file, watch=1), batches(file)
    take(watching, 5)
    unedited.set_state(state := watching.get_state())
    {"source": source, "top": top}[place]["shuffle"] = True
    file.write_text(json.dumps(top))
    (resumed := batches(file)).set_state(state)
    assert plain(take(watching, 80)) == plain(take(resumed, 80)) != plain(take(unedited, 80))


def test_moving_data_with_its_index_is_no_edit(tmp_path):
    def under(top):
        source = {"path": f"{tmp_path}/{top}/a.jsonl", "index": f"{tmp_path}/{top}/a.index.json"}
        return batches({"a": source}, on_change="strict")

    (tmp_path / "x").mkdir()
    (tmp_path / "x/a.jsonl").write_bytes(records(1))
    grainmix.index(tmp_path / "x/a.jsonl", tmp_path / "x/a.index.json")
    shutil.copytree(tmp_path / "x", tmp_path / "y")
    first, moved = under("x"), under("y")
    next(first)
    moved.set_state(first.get_state())
    assert moved.get_state()["digest"] == first.get_state()["digest"]
    assert plain(take(moved, 5)) == plain(take(first, 5))
