"""Checkpoints of format 2 go on to deliver the tokens that were saved beside them.

Never write the files in format-2 again: they stand for what users have stored. Each run below was
saved through Orbax. Together they use every key that format 2 adds.
"""

import json
from collections import Counter
from pathlib import Path

import pytest

import grainmix
from tests.checkpoint.test_format import restored, targets_of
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


RUNS = {
    "changing": lambda folder: changing(folder, True),
    "ending": ending,
    "streaming": streaming,
    "pairs": pairs,
    "budget": budget,
    "rare": rare,
}


def write_data(folder):
    for name, count in ("a", 5), ("b", 2), ("c", 2):
        write_shards(folder, name, range(count))
    return folder


def contents(elements):
    """What some batches of rows, batches of pairs or lists of records hold, in any order."""
    if isinstance(elements[0], list):
        return Counter(str(plain(record)) for records in elements for record in records)
    if "inputs" in elements[0]:
        return targets_of(elements)
    return Counter(str(row) for batch in elements for row in plain(batch["chosen_ids"]))


@pytest.mark.parametrize("name", RUNS)
def test_a_saved_run_goes_on_to_the_tokens_that_followed(name, tmp_path):
    expected = json.loads((SAVED / "following.json").read_text())[name]
    batches = restored(SAVED, name, RUNS[name](write_data(tmp_path)))
    found = take(batches, 60)
    if name == "changing":  # its rare source would take hundreds of steps to get there
        batches.set_shares({"rare": 1})
        found += take(batches, 12)
    assert not contents(expected) - contents(found)
