"""Checkpoints of format 2 go on with the batches that were saved beside them.

Never write the files in format-2 again: they stand for what users have stored. Each run below was
saved through Orbax after its `history`. Together they use every key that format 2 adds.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest

import grainmix
from tests.checkpoint.test_format import restored
from tests.support import plain, take

SAVED = Path(__file__).parent / "format-2"


def write_shards(folder, name, numbers):
    """JSONL, whose bytes do not depend on the version of a writer."""
    (folder / name).mkdir(exist_ok=True)
    for number in numbers:
        first = 100_000 * (ord(name[0]) - ord("a") + 1) + 2_000 * number
        records = (
            {"id": f"{number}-{n}", "score": n % 5, "text": [*range(k, k + 1 + n * 7 % 29)]}
            for n, k in enumerate(range(first, first + 1_200, 40))
        )
        (folder / name / f"{number}.jsonl").write_text("\n".join(map(json.dumps, records)))


class Counting:
    def __init__(self, lane, lanes):
        self.number, self.step = lane, lanes

    def __iter__(self):
        return self

    def __next__(self):
        self.number += self.step
        return [self.number] * (1 + self.number % 9)

    def state_dict(self):
        return {"number": self.number}

    def load_state_dict(self, state):
        self.number = state["number"]


def changing(folder, is_final):
    web = {"path": str(folder / "a"), "weight": 6, "shuffle": "blocks", "new_files": "adopt"}
    code = {"path": str(folder / "b"), "weight": 3, "holdout": 4}
    if is_final:
        web["exclude"] = {"files": ["1.jsonl"], "records": ["0-3", "2-4"], "key": "id"}
        code["filter"] = [["score", ">=", 1]]
    sources = {"web": web, "code": code, "rare": {"path": str(folder / "c"), "weight": 0.08}}
    schedule = [
        {"tokens": 500, "global_batch_size": 12},
        {"tokens": 2_400, "seq_len": 24, "global_batch_size": 6},
    ]
    mixture = {"unit": "tokens", "sources": sources, "schedule": schedule}
    return grainmix.Loader(
        mixture, global_batch_size=6, seq_len=16, seed=7, lanes=3 if is_final else 2
    )


def change(folder):
    """An addition of files, exclusions, a filter, a re-deal and fixed shares."""
    (folder / "a/4.jsonl").unlink()
    before = iter(changing(folder, False))
    take(before, 5)
    write_shards(folder, "a", [4])
    batches = iter(changing(folder, True))
    batches.set_state(before.get_state())
    take(batches, 3)
    batches.set_shares({"web": 0.5, "code": 0.49, "rare": 0.01})
    batches.extra["controller"] = {"calls": 1}
    take(batches, 2)
    return batches


def ending(folder):
    mixture = {"sources": {"once": {"path": str(folder / "c"), "max_epochs": 1}}}
    return grainmix.Loader(mixture, global_batch_size=4, seq_len=16, seed=7, lanes=4)


def streaming(folder):
    mixture = {"stream": {"data": Counting, "weight": 1}, "b": {"data": [[1, 2]], "weight": 1}}
    return grainmix.Loader(mixture, global_batch_size=2, seq_len=16, seed=7, lanes=2)


def pairs(folder):
    data = [{"q": f"{n}+{n}=", "good": str(2 * n), "bad": "no"} for n in range(20)]
    source = {"data": data, "prompt": "q", "chosen": "good", "rejected": "bad"}
    return grainmix.Loader(
        {"pairs": source}, global_batch_size=2, seq_len=16, max_prompt_length=9, tokenizer="bytes"
    )


def budget(folder):
    records = grainmix.mix({"b": {"path": str(folder / "b")}}, seed=7, tokenizer="bytes")
    batches = records.batch_by_tokens(64, warmup_steps=8, warmup_tokens=32)
    return batches.map(lambda batch: [record.index for record in batch])


def rare(folder):
    common, long = [[1] * 256] * 50, [[2] * 5_000] * 50
    sources = {"common": {"data": common, "weight": 99}, "long": {"data": long, "weight": 1}}
    records = grainmix.mix({"unit": "tokens", "sources": sources}, seed=7)
    return records.batch_by_tokens(20_000).map(lambda batch: [record[:2] for record in batch])


class Run(NamedTuple):
    dataset: Callable
    steps: int = 3
    history: Callable | None = None

    def play(self, folder):
        if self.history:
            return self.history(folder)
        take(batches := iter(self.dataset(folder)), self.steps)
        return batches


RUNS = {
    "changing": Run(lambda folder: changing(folder, True), history=change),
    "ending": Run(ending, 9),
    "streaming": Run(streaming),
    "pairs": Run(pairs),
    "budget": Run(budget),
    "rare": Run(rare),
}


def write_data(folder):
    for name, count in ("a", 5), ("b", 2), ("c", 2):
        write_shards(folder, name, range(count))
    return folder


def following(batches):
    return plain(take(batches, 8))


@pytest.mark.parametrize("name", RUNS)
def test_a_saved_run_and_the_same_run_played_now_give_the_saved_batches(name, tmp_path):
    expected = json.loads((SAVED / "following.json").read_text())[name]
    batches = restored(SAVED, name, RUNS[name].dataset(write_data(tmp_path)))
    assert following(batches) == expected
    assert following(RUNS[name].play(tmp_path)) == expected
