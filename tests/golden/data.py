"""The records that the golden runs read. They come from SHA-256 alone, so they never change."""

import functools
import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np

import grainmix
from tests.support import write_array_record

SAMPLES = Path(__file__).with_name("samples")
BAD = [0.5, 1.5]
"""A record that cannot be read as token ids."""


def number(below, *key):
    """A number from 0 to `below` - 1 that depends only on `key`."""
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:8]) % below


@functools.cache
def ids(name, count, longest=40):
    """Records of token ids. One in five has up to `longest` tokens, the rest up to a quarter."""
    first, records = 10_000 * number(200_000, name), []
    for index in range(count):
        most = max(1, longest // 4) if number(5, name, index, "kind") else longest
        length = 1 + number(most, name, index)
        records.append(np.arange(first, first + length, dtype=np.int32))
        first += length
    return records


def with_holes(records, *holes):
    """`records` with a third of those between the first and the last replaced by `holes`."""
    inner = [
        record if number(3, "hole", index) else holes[number(len(holes), "which", index)]
        for index, record in enumerate(records[1:-1])
    ]
    return [records[0], *inner, records[-1]]


def masked(name, count, longest=40):
    """`Tokens` whose loss begins at any place, or nowhere."""
    return [
        grainmix.Tokens(record, np.arange(len(record)) >= number(len(record) + 1, name, index, 0))
        for index, record in enumerate(ids(name, count, longest))
    ]


def prepacked(name, count, longest=40):
    """`Tokens` that hold several documents each. Every second record also has a loss mask."""
    return [
        grainmix.Tokens(
            record.ids,
            record.loss if index % 2 else None,
            tuple(at for at in range(1, len(record)) if not number(4, name, index, at)),
        )
        for index, record in enumerate(masked(name, count, longest))
    ]


def text(most_words, *key):
    words = ("a", "token", "naïve", "日本語", "mix\n", "🌾", "of")
    count = 1 + number(most_words, *key)
    return " ".join(words[number(len(words), *key, at)] for at in range(count))


def texts(count):
    return [{"text": text(20, "text", index)} for index in range(count)]


def pairs(count):
    return [{"q": text(12, "q", index), "a": text(6, "a", index)} for index in range(count)]


def chats(count):
    def turns(index):
        roles = ["system"] * (index % 3 == 0) + ["user", "assistant"] * (1 + index % 2)
        return [{"role": role, "content": text(3, index, at)} for at, role in enumerate(roles)]

    return [{"chat": turns(index)} for index in range(count)]


def source(name, count, weight=None, longest=40, **keys):
    """The entry of an in-memory source."""
    return {"data": ids(name, count, longest), "weight": weight, **keys}


def trio(longest=40, **keys):
    """Three sources, of which the smallest soon starts a second pass."""
    sizes = {"web": (61, 5), "code": (37, 3), "math": (11, 2)}
    return {"sources": {n: source(n, *size, longest) for n, size in sizes.items()}, **keys}


def many(count, **keys):
    """Small sources, many of them with equal weights."""
    sources = {f"s{k}": source(f"s{k}", 2 + k % 5, 1 + k % 7, 24) for k in range(count)}
    return {"sources": sources, **keys}


def edited(mixture, **changes):
    """A copy in which the named sources have further keys, or are removed by None."""
    old = mixture["sources"]
    new = {name: keys and {**old.get(name, {}), **keys} for name, keys in changes.items()}
    return {**mixture, "sources": {name: keys for name, keys in (old | new).items() if keys}}


def write_files(folder):
    """Fills the folder that the runs' relative paths start from."""
    for name, count, files in (("web", 90, 3), ("code", 40, 1), ("math", 13, 1)):
        records = ids(name, count)
        for part in range(files):
            features = ({"text": record} for record in records[part::files])
            write_array_record(folder / name / f"{part}.array_record", features)
    for name, lines in (("texts", texts(40)), ("pairs", pairs(30)), ("chats", chats(20))):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        os.utime(folder / f"{name}.jsonl", (10**9, 10**9))  # convert notes the time of its inputs
    maxtext = folder / "maxtext" / "50" / "iter"
    maxtext.mkdir(parents=True)
    for host, (web, code, math) in enumerate([(21, 13, 9), (24, 12, 7)]):
        read = {"code": code, "math": math, "web": web}
        mixer = {
            "parents": {name: {"next_index": count} for name, count in read.items()},
            "index": sum(read.values()),
            "stop": False,
        }
        state = {"parent": mixer, "next_row": 0, "counter": 8}
        (maxtext / f"process_{host}-of-2.json").write_text(json.dumps(state))
    shutil.copytree(SAMPLES, folder, dirs_exist_ok=True)
