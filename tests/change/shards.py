"""Sources whose shards arrive and go. Each record has an id and a score, and its own token ids."""

import gzip
import json
import os
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import grainmix
from tests.formats import writers
from tests.support import ledgered, lengths, tokens_of, write_array_record


class Doc(NamedTuple):
    source: str
    file: str
    at: int
    id: str
    score: int
    tokens: list

    @property
    def place(self):
        return f"{self.file}:{self.at}"

    @property
    def row(self):
        return {"text": self.tokens, "id": self.id, "score": self.score}


def _lines(docs):
    return "".join(json.dumps(doc.row) + "\n" for doc in docs).encode()


def _table(docs):
    return pa.Table.from_pylist([doc.row for doc in docs])


def _examples(docs):
    return [{**doc.row, "score": [doc.score]} for doc in docs]


def _mds(path, docs):
    columns = {"id": ("str", None), "score": ("int", 8), "text": ("ndarray:uint32", None)}
    samples = [
        [
            d.id.encode(),
            struct.pack("<q", d.score),
            struct.pack(f"<BI{len(d.tokens)}I", 6, len(d.tokens), *d.tokens),
        ]
        for d in docs
    ]
    writers.mds_shard(path.with_suffix(""), columns, samples)


def _bare(writer, dtype):
    return lambda path, docs: writer(path.with_suffix(""), [doc.tokens for doc in docs], dtype)


BARE = {
    "bin": _bare(writers.megatron, "int32"),
    "npy": _bare(writers.olmo, "uint32"),
    "ds": _bare(writers.datatrove, "uint32"),
}
"""The formats that have no fields."""

WRITERS = {
    "array_record": lambda path, docs: write_array_record(path, _examples(docs)),
    "jsonl": lambda path, docs: path.write_bytes(_lines(docs)),
    "jsonl.gz": lambda path, docs: path.write_bytes(gzip.compress(_lines(docs))),
    "parquet": lambda path, docs: pq.write_table(_table(docs), path, row_group_size=6),
    "arrow": lambda path, docs: writers.arrow(path.with_suffix(""), _table(docs)),
    "tfrecord": lambda path, docs: writers.tfrecord(path.with_suffix(""), _examples(docs)),
    "mds": _mds,
    **BARE,
}
"""By file ending."""


class Shards:
    """The data of a test, in `folder`, and a mixture file that names it."""

    def __init__(self, folder):
        self.folder, self.file = Path(folder), Path(folder) / "mixture.json"
        self.docs, self.endings, self._next_token = [], {}, 1
        self._lists = 0

    def add(self, source, count=20, ending="jsonl", mean=8, name=None):
        """Writes one more shard of a source, and returns its records."""
        ending = self.endings.setdefault(source, ending)
        name = f"{name or f'part-{len(self.files(source)):03}'}.{ending}"
        docs = []
        for at, size in enumerate(lengths(count, mean, len(self.docs))):
            tokens = list(range(self._next_token, self._next_token + size))
            self._next_token += size
            ledgered([tokens])
            docs.append(Doc(source, name, at, f"doc {len(self.docs) + at}", at % 5, tokens))
        (self.folder / source).mkdir(parents=True, exist_ok=True)
        WRITERS[ending](self.folder / source / name, docs)
        for path in (self.folder / source).glob(f"{name.partition('.')[0]}.*"):
            os.utime(path, (1e9, 1e9 + len(self.docs)))  # long since complete
        self.docs += docs
        return docs

    def of(self, *sources):
        return [doc for doc in self.docs if doc.source in sources]

    def files(self, source):
        return list(dict.fromkeys(doc.file for doc in self.of(source)))

    def lose(self, source, name, damaged=False):
        """A damaged file is replaced, not overwritten, as a running job may have it mapped."""
        for path in list((self.folder / source).glob(f"{name.partition('.')[0]}.*")):
            path.unlink()
            if damaged:
                path.write_bytes(b"\xff damaged")

    def list(self, entries, name="leaked.txt"):
        (self.folder / name).write_text("".join(f"{entry}\n" for entry in entries))
        self._lists += 1
        os.utime(self.folder / name, (1e9, 1e9 + self._lists))  # long since complete
        return name

    def write(self, sources, **options):
        """Writes the mixture file, from the keys of each source."""
        paths = {name: {"path": f"{name}/*.{ending}"} for name, ending in self.endings.items()}
        entries = {name: paths.get(name, {}) | keys for name, keys in sources.items()}
        self.file.write_text(json.dumps({"sources": entries, **options}))
        return self.file

    def loader(self, **arguments):
        return grainmix.Loader(self.file, **{"global_batch_size": 2, "seq_len": 16} | arguments)


def ids_of(docs):
    return sorted(token for doc in docs for token in doc.tokens)


def delivered(batches):
    return np.sort(tokens_of(batches)).tolist()
