"""Loss masks and labels that lie beside a token file, with a value for each of its tokens.

OLMo's tools write token_ids_part_0000.npy with labels_mask_part_0000.npy, or input_ids.npy with
label_mask.npy. GPT-NeoX writes X_document.bin with X_label_document.bin. Labels are the ids again,
with -100 where there is no loss. They are given a signed type, and masks an unsigned one.
"""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grainmix.formats.tokens import arrays
from grainmix.formats.tokens.file import COPY_BOTH, Ids, beside
from grainmix.storage import fs
from grainmix.storage.datafile import DataFile
from grainmix.storage.faults import Unreadable

_IDS = re.compile(r"(?:token|input)_ids(?=[^/]*\.(?:npy|bin)$)")
_KINDS = ("labels_mask", "label_mask", "loss_mask", "labels", "attention_mask")
"""What stands for `_IDS` in a mask's name, best first. The last keeps loss off the padding."""
_PART = re.compile(r"(?<=labels_mask_part_)\d+")
_DOCUMENT = re.compile(r"(_text)?_document\.bin$")

NAMES = re.compile(r"((labels?|loss|attention)_mask[^/]*|/labels([._-][^/]*)?)\.(npy|bin)$")
LABELS = re.compile(r"_label_document\.bin$")


def mask_of(ids: Ids) -> Ids | None:
    """The mask beside a file of bare ids or a NumPy array, if there is one."""
    if not _IDS.search(path := ids.file.path):
        return None
    for kind in _KINDS:
        if (file := optional(_IDS.sub(kind, path, 1))) and (mask := _open(file, ids, kind)):
            return mask
    wanted = _IDS.sub(_KINDS[0], path, 1)
    if part := _PART.search(wanted):
        others = (_PART.sub(f"{n:0{len(part[0])}}", wanted) for n in (0, 1))
        if any(map(fs.exists, others)):
            raise Unreadable(
                f"lacks {beside(wanted, 'loss mask')}, and other parts have theirs. Restore it."
            )
    return None


def labels_of(ids: Ids) -> Ids | None:
    """The labels beside a Megatron file. GPT-NeoX writes both as int32."""
    path, suffix = ids.file.path, "_label_document.bin"
    if ids.dtype != np.int32 or not _DOCUMENT.search(path) or LABELS.search(path):
        return None
    names = dict.fromkeys(
        [path.removesuffix("_document.bin") + suffix, _DOCUMENT.sub(suffix, path)]
    )
    file = next(filter(None, map(optional, names)), None)
    return _open(file, ids, "labels") if file else None


def optional(path: str) -> DataFile | None:
    try:
        return DataFile(path)
    except FileNotFoundError:
        return None


def _open(file: DataFile, ids: Ids, kind: str) -> Ids | None:
    """None for labels that are not this file's ids, such as one class for each document."""
    name = beside(file.path, "labels" if kind == "labels" else "loss mask")
    offset, width = 0, 1
    if file.head.startswith(arrays.MAGIC):
        try:
            _, dtype, offset = arrays.read_header(file)
        except Unreadable as error:
            raise Unreadable(f"cannot be read, since {name} {error}") from None
        width = dtype.itemsize
    elif kind == "labels":
        width = 8 if file.size == 8 * ids.count else 4
    fits = file.size == offset + ids.count * width
    if kind == "labels":
        labels, tokens = _first(file, f"<i{width}", offset), _first(ids.file, ids.dtype, ids.offset)
        labels, tokens = labels[: len(tokens)], tokens[: len(labels)]
        agree = ((labels == tokens) | (labels < 0)).all()
        if not (labels == -100).any() and not (fits and agree):
            return None
        if not agree:
            raise Unreadable(
                f"has other ids than {name}, which may be shifted by a token. Write labels that "
                "are the ids or -100, or move that file away to train on every token."
            )
    if not fits:
        raise Unreadable(
            f"has {ids.count:,} tokens when read as {ids.dtype}, and {name} has "
            f'{(file.size - offset) // width:,}. One of the two is cut short, or the "dtype" is '
            f"wrong. {COPY_BOTH}"
        )
    return Ids(file, f"<{'i' if kind == 'labels' else 'u'}{width}", offset)


def _first(file: DataFile, dtype: Any, offset: int) -> NDArray[Any]:
    """The values in the head of a file."""
    return np.frombuffer(
        file.head, dtype, (len(file.head) - offset) // np.dtype(dtype).itemsize, offset
    )
