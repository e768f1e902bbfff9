"""The loss masks, padding and boundaries that pre-tokenized files keep beside their ids."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grainmix.errors import quote, shown
from grainmix.formats.records import BadRecord, Ids, Tokens
from grainmix.text.fields import checked

LOSS_COLUMNS = (
    *("labels", "loss_mask", "completion_mask", "assistant_masks"),
    *("label_mask", "loss_weights", "loss_scale"),
)
LAYOUT_COLUMNS = ("attention_mask", "seq_start_id", "seq_lengths")
MASK_COLUMNS = frozenset(LOSS_COLUMNS + LAYOUT_COLUMNS)

_IGNORED = -100
_REMEDY = 'Mend the record, or set "train_on": "all" to leave the mask out.'

Flags = NDArray[np.bool_]


def with_masks(ids: Ids, record: Mapping[str, Any], reads_loss: bool) -> Ids | Tokens:
    """The ids of a record, with what its `MASK_COLUMNS` say. Loss falls where all masks agree."""
    starts = _starts(record, len(ids))
    loss = None
    for name in LOSS_COLUMNS if reads_loss else ():
        if (values := _column(record, name, len(ids))) is None:
            continue
        if name == "labels":
            flags = _from_labels(values, ids)
        elif name == "loss_mask" and record.get("seq_start_id") is not None:
            # Megatron-Bridge stores at each token whether the next token is predicted.
            flags = _delayed(_flags(values, name))
            flags[starts] = False
        else:
            flags = _flags(values, name)
        loss = flags if loss is None else loss & flags
    attention = _column(record, "attention_mask", len(ids))
    if attention is not None:
        # 0 is padding. Axolotl and LLaMA-Factory number the documents of a packed row from 1.
        real = attention != 0
        starts = np.flatnonzero(real).searchsorted(starts).tolist()
        starts += (np.flatnonzero(np.diff(attention[real])) + 1).tolist()
        ids, loss = ids[real], None if loss is None else loss[real]
        starts = [start for start in starts if start < len(ids)]
    return checked(Tokens(ids, loss, tuple(starts))) if starts or loss is not None else ids


def has_loss_mask(record: Mapping[str, Any]) -> bool:
    """Whether a record has a column of `LOSS_COLUMNS` that keeps some token from the loss."""
    for name in LOSS_COLUMNS:
        values = _numbers(record.get(name))
        if values is not None and (values == (_IGNORED if name == "labels" else 0)).any():
            return True
    return False


def _numbers(value: Any) -> NDArray[Any] | None:
    """A list of numbers as an array, or None for anything else."""
    try:
        values = np.asarray(value)
    except ValueError:
        return None
    return values if values.ndim == 1 and values.dtype.kind in "biuf" else None


def _column(record: Mapping[str, Any], name: str, length: int) -> NDArray[Any] | None:
    if record.get(name) is None:
        return None
    values = _numbers(record[name])
    if values is not None and len(values) == length:
        return values
    if name == "labels" and not _holds_ignored(record[name], values):
        return None  # a class, or the topics of a document
    found = shown(record[name]) if values is None else f"{len(values):,} values"
    remedy = _REMEDY if name in LOSS_COLUMNS else "Mend the record."
    raise BadRecord(f"field {quote(name)} holds {found} for {length:,} ids. {remedy}")


def _holds_ignored(stored: Any, values: NDArray[Any] | None) -> bool:
    """Whether labels of the wrong length or type look like labels for tokens, not for classes."""
    if values is None:
        return isinstance(stored, list) and _IGNORED in stored
    return len(values) > 1 and values.dtype.kind == "i"


def _flags(values: NDArray[Any], name: str) -> Flags:
    flags: Flags = values != 0
    if (odd := values[flags & (values != 1)]).size:
        raise BadRecord(f"field {quote(name)} holds {odd[0]}, and a mask is 0 or 1. {_REMEDY}")
    return flags


def _from_labels(labels: NDArray[Any], ids: Ids) -> Flags:
    """Labels are the ids themselves, or the ids that come next, with -100 for no loss."""
    flags: Flags = labels != _IGNORED
    if (labels == ids)[flags].all():
        return flags
    if (labels[:-1] == ids[1:])[flags[:-1]].all():
        return _delayed(flags)
    raise BadRecord(f'field "labels" holds other values than the ids and -100. {_REMEDY}')


def _delayed(flags: Flags) -> Flags:
    return np.concatenate([np.zeros(min(len(flags), 1), bool), flags[:-1]])


def _starts(record: Mapping[str, Any], length: int) -> list[int]:
    """Where the documents of a packed row begin, by Megatron-Bridge's column or by TRL's."""
    for name in ("seq_start_id", "seq_lengths"):
        if record.get(name) is None:
            continue
        values = _numbers(record[name])
        if values is not None and (values.dtype.kind in "iu" or not values.size):
            given = values.tolist()
            edges = [*given, length] if name == "seq_start_id" else np.cumsum([0, *given]).tolist()
            if edges[0] >= 0 and edges == sorted(edges) and edges[-1] == length:
                return [edge for edge in edges if 0 < edge < length]
        raise BadRecord(
            f"field {quote(name)} holds {shown(record[name])}, which does not divide its "
            f"{length:,} ids. Mend the record."
        )
    return []
