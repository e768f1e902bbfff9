"""What the tests of `pack` share."""

import json
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq

from tests.support import shared

ANSWERS = {"prompt": "question", "completion": "answer"}


class Segment(NamedTuple):
    source: str
    record: int
    ids: list
    loss: list


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def segments_of(path):
    """The segments of a packed file, read without grainmix."""
    segments = []
    for row in pq.read_table(path).to_pylist():
        starts = row["boundaries"]
        assert starts[0] == 0
        assert len(row["loss_mask"]) == len(row["tokens"])
        stops = [*starts[1:], len(row["tokens"])]
        for source, index, a, b in zip(row["sources"], row["indices"], starts, stops, strict=True):
            assert a < b
            segments.append(Segment(source, index, row["tokens"][a:b], row["loss_mask"][a:b]))
    return segments


def plain_best_fit_decreasing(lengths, capacity):
    """The tokens in each row, by the textbook's rule."""
    rows = []
    for length in sorted(lengths, reverse=True):
        if fitting := [fill for fill in rows if fill + length <= capacity]:
            rows[rows.index(max(fitting))] += length
        else:
            rows.append(length)
    return rows


def sums(folder):
    """Three prompt/completion sources at .5/.3/.2, of short, middling and long sums."""
    rng, mixture = np.random.default_rng(0), {}
    for name, weight, most in (("short", 0.5, 8), ("middling", 0.3, 24), ("long", 0.2, 48)):
        terms = [rng.integers(100, size=rng.integers(2, most)).tolist() for _ in range(1000)]
        records = [{"question": "+".join(map(str, t)), "answer": f" makes {sum(t)}"} for t in terms]
        path = write_jsonl(folder / f"{name}.jsonl", records)
        mixture[name] = {"path": path, "weight": weight, **ANSWERS}
    return mixture


def real_answers(folder):
    """The same of real text. Where that is no pair already, its first line is the prompt.

    Some of these records are longer than a row, so the sources ask for truncation.
    """
    keys = {**ANSWERS, "overflow": "truncate"}
    mixture = {"gsm8k": {"path": str(shared("corpus/gsm8k.jsonl")), "weight": 0.5, **keys}}
    for name, weight in (("shakespeare", 0.3), ("selfinstruct", 0.2)):
        with shared(f"corpus/{name}.jsonl").open() as lines:
            parts = [json.loads(line)["text"].partition("\n") for line in lines]
        records = [{"question": first + end, "answer": rest} for first, end, rest in parts]
        path = write_jsonl(folder / f"{name}.jsonl", records)
        mixture[name] = {"path": path, "weight": weight, **keys}
    return mixture
