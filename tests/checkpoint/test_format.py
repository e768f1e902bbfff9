"""A checkpoint of format 1 goes on to deliver the tokens that were saved beside it.

Never write the files in format-1 again: they stand for what users have stored. The checkpoint was
saved through Orbax after a rename, a removal, a re-deal, an `update()` and a skip, in the middle of
a ramp, with pieces pending.
"""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp

import grainmix
from tests.support import Corpus, plain, take

SAVED = Path(__file__).parent / "format-1"
FINAL = {
    "unit": "tokens",
    "sources": {
        "web": {"path": "a", "weight": 3, "slice": ":90%"},
        "text": {"path": "text.jsonl", "weight": 1, "prompt": "q", "completion": "a"},
        "late": {"path": "c", "weight": 0, "max_epochs": 1.5},
    },
    "schedule": [{"step": 6, "weights": {"late": 2}, "ramp": 8}],
}


def write_data(folder):
    corpus = Corpus(folder)
    for k, name in enumerate("abc"):
        corpus.add(name, [1 + (n * (7 + k)) % 41 for n in range(90 - 30 * k)], files=2)
    lines = (json.dumps({"q": f"{n}+{n}=", "a": str(2 * n)}) for n in range(50))
    (folder / "text.jsonl").write_text("\n".join(lines))
    (folder / "mixture.json").write_text(json.dumps(FINAL))
    return folder / "mixture.json"


def rows(file, **options):
    return grainmix.Loader(
        file, global_batch_size=6, seq_len=16, seed=7, tokenizer="bytes", **options
    )


def wide():
    """Enough sources for nested mixers, under a stage of Grain's."""
    sources = {f"s{k}": {"data": range(k, k + 9), "weight": 1 + k % 7} for k in range(70)}
    return grainmix.mix(sources, seed=7).map_with_index(lambda _, record: record[:2])


def restored(folder, item, dataset):
    args = ocp.args.Composite(**{item: grainmix.MixtureRestore(iter(dataset))})
    with ocp.CheckpointManager(
        folder, options=ocp.CheckpointManagerOptions(read_only=True)
    ) as manager:
        return manager.restore(manager.latest_step(), args=args)[item]


def targets_of(batches):
    """How often each token is followed by each target."""
    rows = [{key: np.asarray(array) for key, array in batch.items()} for batch in batches]
    cells = (zip(b["inputs"].flat, b["targets"].flat, strict=True) for b in rows)
    return Counter(cell for some in cells for cell in some if cell[1])


def test_a_loader_goes_on_to_the_tokens_that_followed(tmp_path):
    expected = json.loads((SAVED / "following.json").read_text())
    batches = restored(SAVED, "rows", rows(write_data(tmp_path)))
    assert not batches.report.changed
    assert not targets_of(expected["rows"]) - targets_of(take(batches, 80))
    batches.update({"b": {"path": "b"}})  # it was parked before the checkpoint
    assert not targets_of(expected["re-added"]) - targets_of(take(batches, 30))


def test_a_stream_goes_on_with_the_saved_records():
    expected = json.loads((SAVED / "following.json").read_text())
    assert plain(take(restored(SAVED, "stream", wide()), 300)) == expected["stream"]
