"""Records as a model gets them, turned back into text for a person to read."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TypedDict

import numpy as np

from grainmix.formats.records import Fault, Tokens
from grainmix.sources.reader import Reader
from grainmix.sources.source import OpenSource
from grainmix.text.pairs import PARTS
from grainmix.text.tokenizers.interface import Tokenizer
from grainmix.tools.sizes import Fallback


class ShownPart(TypedDict):
    """A document of a record, or a part of a preference pair."""

    name: str
    runs: list[tuple[str, bool]]
    """The text, in runs of tokens that all carry loss or all do not."""


class Shown(TypedDict):
    """One record as `check --show` prints it."""

    source: str
    index: int
    tokens: int
    loss_tokens: int
    parts: list[ShownPart]


def first_records(sources: Sequence[OpenSource], count: int) -> list[Shown]:
    """The first `count` records of each source, less any that are bad, excluded or filtered."""
    with Reader() as reader:
        return [shown for source in sources if count for shown in _read(source, count, reader)]


def _read(source: OpenSource, count: int, reader: Reader) -> Iterator[Shown]:
    tokenizer = source.decoder.reading.tokenizer
    if isinstance(tokenizer, Fallback):
        tokenizer.used = False
    indices = np.array(range(source.fingerprint.start, source.fingerprint.stop)[:count])
    records = reader.load(source, indices).records()
    if isinstance(tokenizer, Fallback) and not tokenizer.used:
        tokenizer = None  # the source stores ids, and they are not bytes
    is_pair = source.decoder.source.chosen is not None
    for index, record in zip(indices.tolist(), records, strict=True):
        if isinstance(record, Fault):
            continue
        tokens = record if isinstance(record, Tokens) else Tokens(record)
        loss = np.ones(len(tokens), bool) if tokens.loss is None else tokens.loss.copy()
        edges = [0, *tokens.starts, len(tokens)]
        if len(tokens) and not is_pair:
            loss[edges[:-1]] = False  # nothing predicts the first token of a document
        names = [f"document {k}" * bool(tokens.starts) for k in range(1, len(edges))]
        parts = [
            ShownPart(
                name=name, runs=_runs(tokenizer, tokens.ids[a:b].tolist(), loss[a:b].tolist())
            )
            for name, a, b in zip(PARTS if is_pair else names, edges, edges[1:], strict=False)
        ]
        yield Shown(
            source=source.name,
            index=index,
            tokens=len(tokens),
            loss_tokens=int(loss.sum()),
            parts=parts,
        )


def _runs(tokenizer: Tokenizer | None, ids: list[int], loss: list[bool]) -> list[tuple[str, bool]]:
    """A token's text depends on its neighbours, so each run is decoded with what comes before."""
    runs, stop = [], 0
    for has_loss, flags in itertools.groupby(loss):
        start, stop = stop, stop + len(list(flags))
        before, through = (_text(tokenizer, ids[max(0, start - 8) : end]) for end in (start, stop))
        runs.append((through.removeprefix(before.rstrip("\ufffd")), has_loss))
    return runs


def _text(tokenizer: Tokenizer | None, ids: list[int]) -> str:
    if tokenizer is None:
        return "".join(f" {number}" for number in ids)
    texts = []
    for label, group in itertools.groupby(ids, tokenizer.label):
        numbers = list(group)
        texts.append(label * len(numbers) if label else tokenizer.decode(numbers) or "")
    return "".join(texts)
