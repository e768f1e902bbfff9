"""From rows of pieces to MaxText's six arrays, each built by a few calls of NumPy."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from grainmix.engine.pool import Row
from grainmix.formats.records import Ids, Tokens


def assemble(rows: Sequence[Row], seq_len: int, with_source_ids: bool) -> dict[str, Ids]:
    """The arrays of one batch, of shape `[len(rows), seq_len]`.

    Segments count from 1 in each row, and 0 is padding. A target is the next token of the same
    record; where there is none or no loss is wanted, `targets_segmentation` is 0.
    """
    padding = np.zeros(seq_len, np.int32)
    parts: list[Any] = []  # a run of places: a segment, or a row's padding
    segments: list[int] = []
    follows: dict[int, int] = {}  # the last target of each part that is cut from a longer record
    gaps: list[tuple[int, int]] = []  # where a row ends, and how much of it is padding
    masks: list[tuple[int, Any]] = []  # a place, and whether loss is wanted from there on
    for number, row in enumerate(rows):
        room, before = seq_len, len(parts)
        for size, _, _, first, _, record in row:
            if type(record) is not Tokens and size == len(record):
                parts.append(record)
            else:
                for ids, start, stop in _documents(record, first, first + size):
                    if stop < len(ids):
                        follows[len(parts)] = ids[stop]
                    parts.append(ids[start:stop])
                if type(record) is Tokens and record.loss is not None:
                    wanted = record.loss[first + 1 : first + size + 1]
                    masks.append(((number + 1) * seq_len - room, wanted))
            room -= size
        segments += range(1, len(parts) - before + 1)
        if room:
            parts.append(padding[:room])
            segments.append(0)
            gaps.append(((number + 1) * seq_len, room))

    lengths = np.array(list(map(len, parts)))
    ends = lengths.cumsum()
    lasts = ends - 1
    inputs = np.frombuffer(bytearray().join(parts), np.int32)  # quicker than concatenate
    segmentation = np.array(segments, np.int32).repeat(lengths)
    positions = (ends - lengths).astype(np.int32).repeat(lengths)
    np.subtract(_counting(len(inputs)), positions, out=positions)
    for end, room in gaps:
        positions[end - room : end] = 0
    targets, scored = np.empty_like(inputs), segmentation.copy()
    targets[:-1] = inputs[1:]
    targets[lasts] = scored[lasts] = 0
    cuts = lasts[list(follows)]
    targets[cuts], scored[cuts] = list(follows.values()), segmentation[cuts]
    for place, wanted in masks:
        scored[place : place + len(wanted)] *= wanted
    arrays = {
        "inputs": inputs,
        "inputs_segmentation": segmentation,
        "inputs_position": positions,
        "targets": targets,
        "targets_segmentation": scored,
        "targets_position": positions.copy(),
    }
    if with_source_ids:
        owners, sizes = zip(*((p[1].id, p[0]) for row in rows for p in row), (-1, 0), strict=True)
        arrays["source_ids"] = np.full_like(inputs, -1)
        arrays["source_ids"][segmentation > 0] = np.repeat(owners, sizes)
    return {name: array.reshape(len(rows), seq_len) for name, array in arrays.items()}


def _documents(record: Ids | Tokens, first: int, end: int) -> list[tuple[Ids, int, int]]:
    """The documents that tokens `first` to `end` fall in: the ids of each, and which of them."""
    if not isinstance(record, Tokens):
        return [(record, first, end)]
    edges = [0, *record.starts, len(record.ids)]
    return [
        (record.ids[start:stop], max(first, start) - start, min(end, stop) - start)
        for start, stop in itertools.pairwise(edges)
        if start < end and stop > first
    ]


@functools.lru_cache(4)
def _counting(length: int) -> Ids:
    return np.arange(length, dtype=np.int32)
