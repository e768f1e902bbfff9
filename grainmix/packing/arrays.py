"""From rows of pieces to MaxText's six arrays, each built by a few calls of NumPy."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from grainmix.packing.rows import Row
from grainmix.sources.records import Ids, Tokens


def assemble(rows: Sequence[Row], seq_len: int, with_source_ids: bool) -> dict[str, Ids]:
    """The arrays of one batch, of shape `[len(rows), seq_len]`.

    Segments count from 1 in each row, and 0 is padding. A target is the next token of the same
    record; where there is none or no loss is wanted, `targets_segmentation` is 0.
    """
    padding = _zeros(seq_len)
    parts: list[Ids] = []  # a run of places: a segment, or a row's padding
    segments: list[int] = []
    follows: list[int] = []  # the target of each part's last place
    open_ended: list[bool] = []  # whether that target exists
    owners: list[int] = []
    masks: list[tuple[int, Any]] = []  # a place, and whether loss is wanted from there on
    for number, row in enumerate(rows):
        room, segment = seq_len, 0
        for size, feed, _, first, _, record in row:
            end = first + size
            spans: Any = ((record, first, end),)
            if type(record) is Tokens:
                spans = _documents(record, first, end)
                if record.loss is not None:
                    masks.append(((number + 1) * seq_len - room, record.loss[first + 1 : end + 1]))
            for ids, start, stop in spans:
                segment += 1
                more = stop < len(ids)
                parts.append(ids[start:stop] if more or start else ids)
                segments.append(segment)
                follows.append(ids[stop] if more else 0)
                open_ended.append(more)
                owners.append(feed.id)
            room -= size
        if room:
            parts.append(padding[:room])
            segments.append(0)
            follows.append(0)
            open_ended.append(False)
            owners.append(-1)

    lengths = np.array(list(map(len, parts)))
    ends = lengths.cumsum()
    lasts = ends - 1
    inputs = np.concatenate(parts)
    targets = np.empty_like(inputs)
    targets[:-1] = inputs[1:]
    targets[lasts] = follows
    segmentation = np.array(segments, np.int32).repeat(lengths)
    scored = segmentation.copy()
    scored[lasts] *= open_ended
    for place, wanted in masks:
        scored[place : place + len(wanted)] *= wanted
    counting = _counting(seq_len)
    runs = zip(lengths.tolist(), segments, strict=True)
    positions = np.concatenate([(counting if real else padding)[:n] for n, real in runs])
    arrays = {
        "inputs": inputs,
        "inputs_segmentation": segmentation,
        "inputs_position": positions,
        "targets": targets,
        "targets_segmentation": scored,
        "targets_position": positions.copy(),
    }
    if with_source_ids:
        arrays["source_ids"] = np.array(owners, np.int32).repeat(lengths)
    return {name: array.reshape(len(rows), seq_len) for name, array in arrays.items()}


def _documents(record: Tokens, first: int, end: int) -> list[tuple[Ids, int, int]]:
    """The documents that tokens `first` to `end` fall in: the ids of each, and which of them."""
    edges = [0, *record.starts, len(record.ids)]
    return [
        (record.ids[start:stop], max(first, start) - start, min(end, stop) - start)
        for start, stop in itertools.pairwise(edges)
        if start < end and stop > first
    ]


@functools.lru_cache(4)
def _zeros(length: int) -> Ids:
    return np.zeros(length, np.int32)


@functools.lru_cache(4)
def _counting(length: int) -> Ids:
    return np.arange(length, dtype=np.int32)
