"""What the tests share: real files in which every token has its own id, and the resume check."""

import dataclasses
import functools
import itertools
import json
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from array_record.python.array_record_module import ArrayRecordWriter

from grainmix.formats.example import encode_example

ROOT = Path(__file__).parents[1]
SOURCE_IDS = 10_000_000
"""Token ids of the k-th source of a `Corpus` start at k times this, for k from 1."""


LAST_IDS = set()
"""The last id of each record of the running test. See `tokens_of`."""


def ledgered(records):
    """Notes where `records` end, in place of earlier records with their ids, and returns them."""
    if LAST_IDS:
        LAST_IDS.difference_update(np.concatenate([[], *records]).tolist())
    LAST_IDS.update(int(record[-1]) for record in records if len(record))
    return records


def shared(name):
    """A file of real data that is kept beside the repository. Without it, the test is skipped."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"{path} is not here")
    return path


@functools.cache
def chat_tokenizer():
    """A folder with the tokenizer of a small public chat model."""
    from huggingface_hub import hf_hub_download

    names = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "config.json"
    paths = [hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name) for name in names]
    return Path(paths[0]).parent


def write_array_record(path, records, options="group_size:1"):
    """`records` are bytes, or dicts of features."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    writer = ArrayRecordWriter(str(path), options)
    for record in records:
        writer.write(record if isinstance(record, bytes) else encode_example(record))
    writer.close()
    return str(path)


def lengths(count, mean=20, seed=0):
    """Uneven lengths, each at least 1."""
    return (np.random.default_rng(seed).exponential(mean - 1, count).astype(int) + 1).tolist()


class Corpus:
    """ArrayRecord sources in one folder. No token id occurs twice in all of them."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.records = {}

    def add(self, name, lengths, files=1):
        first = SOURCE_IDS * (len(self.records) + 1)
        ids = np.arange(first, first + sum(lengths), dtype=np.int32)
        records = self.records[name] = ledgered(np.split(ids, np.cumsum(lengths)[:-1]))
        for number, part in enumerate(np.array_split(np.arange(len(records)), files)):
            path = self.folder / name / f"part-{number:04}.array_record"
            write_array_record(path, ({"text": records[index]} for index in part))
        return self

    def pattern(self, name):
        return str(self.folder / name / "*.array_record")

    def mixture(self, weights, **options):
        """The long form. A weight may be a dict of a source's keys, or None for no weight."""
        entries = {n: w if isinstance(w, dict) else {"weight": w} for n, w in weights.items()}
        sources = {name: {"path": self.pattern(name), **keys} for name, keys in entries.items()}
        return {"sources": sources, **options}

    def write(self, weights, **options):
        """The same, as a file."""
        path = self.folder / "grain_mixture.json"
        path.write_text(json.dumps(self.mixture(weights, **options)))
        return path

    def ids(self, *names):
        return np.concatenate([record for name in names for record in self.records[name]])

    def tokens_by_source(self, batches):
        names = list(self.records)
        return Counter(names[k - 1] for k in (tokens_of(batches) // SOURCE_IDS).tolist())


def take(iterator, count):
    return list(itertools.islice(iterator, count))


def tokens_of(batches, truncated=False, eos=None):
    """The real tokens of `batches`, in order.

    If a cut leaves only a record's last token, that token is delivered as a target and not as an
    input. It counts here if it is `eos` or its record is `ledgered`, unless records are
    `truncated`.
    """
    parts, last = [np.zeros(0, np.int32)], [] if truncated else [eos] if eos else list(LAST_IDS)
    for batch in batches:
        inputs, segments = np.asarray(batch["inputs"]), np.asarray(batch["inputs_segmentation"])
        targets = np.asarray(batch.get("targets", inputs))
        is_cut = (segments > 0) & (np.diff(segments, append=0) != 0) & (targets != 0)
        is_cut[is_cut] = np.isin(targets[is_cut], last) & ("targets" in batch)
        parts.append(np.stack([inputs, targets], -1)[np.stack([segments > 0, is_cut], -1)])
    return np.concatenate(parts)


def plain(value):
    """Batches, records and arrays as Python values, which `==` can compare."""
    if dataclasses.is_dataclass(value):
        return plain(dataclasses.astuple(value))
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return np.asarray(value).tolist() if hasattr(value, "__array__") else value


def resumed(dataset, state):
    """A new iterator at `state`, which first goes through JSON."""
    iterator = iter(dataset)
    iterator.set_state(json.loads(json.dumps(state)))
    return iterator


def assert_resumes(dataset, steps):
    """Takes a state before every element, and checks that each gives the rest of the run."""
    iterator, states, elements = iter(dataset), [], []
    for _ in range(steps):
        states.append(iterator.get_state())
        elements += plain(take(iterator, 1))
    iterator.close()
    assert elements
    for step, state in enumerate(states):
        again = resumed(dataset, state)
        assert plain(take(again, steps - step)) == elements[step:], f"resumed at step {step}"
        again.close()


def on_hosts(count, host):
    """The results of `host(index, agree)` on `count` threads, which hear each other's messages."""
    barrier, messages = threading.Barrier(count, timeout=60), [None] * count

    def agree(index, message):
        messages[index] = message
        barrier.wait()
        heard = list(messages)
        barrier.wait()
        return heard

    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(lambda k: host(k, functools.partial(agree, k)), range(count)))


def run_cli(*args, **options):
    """Runs the `grainmix` command, which must never show a traceback."""
    command = [sys.executable, "-m", "grainmix", *map(str, args)]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert "Traceback" not in result.stderr, result.stderr
    return result
