"""Loss masks and labels that lie beside a token file, with a value for each of its tokens.

OLMo's tools write token_ids_part_0000.npy with labels_mask_part_0000.npy, or input_ids.npy with
label_mask.npy. GPT-NeoX writes X_document.bin with X_label_document.bin, and scripts in nanoGPT's
style write X.bin with X_mask.bin. Labels are the ids again, with -100 where there is no loss. They
are given a signed type here, and masks an unsigned one.
"""

import os
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grainmix.credentials import is_signed
from grainmix.formats.tokens import arrays
from grainmix.formats.tokens.file import COPY_BOTH, Ids, beside
from grainmix.storage import fs
from grainmix.storage.datafile import DataFile
from grainmix.storage.faults import Unreadable

_IDS = re.compile(r"(token|input)_ids(?=[^/]*\.(npy|bin)$)|tokens(?=\.(npy|bin)$)")
_KINDS = ("labels_mask", "label_mask", "loss_mask", "labels", "attention_mask")
"""What stands for `_IDS` in a mask's name, best first. The last keeps loss off the padding."""
_PART = re.compile(r"(?<=labels_mask_part_)\d+")


def names(path: str) -> dict[str, str]:
    """The paths that the mask of a token file may have, best first, each with its kind."""
    if (stem := path.removesuffix("_document.bin")) != path:
        return {f"{s}_label_document.bin": "labels" for s in (stem, stem.removesuffix("_text"))}
    if _IDS.search(path):
        return {_IDS.sub(kind, path, 1): kind for kind in _KINDS}
    return {f"{path[:-4]}_mask.bin": "mask"} if path.endswith(".bin") else {}


def mask_of(ids: Ids) -> Ids | None:
    """The mask or the labels beside a token file, if it has any."""
    paths = names(ids.file.path)
    if is_signed(ids.file.path) and "_ids" not in os.path.basename(ids.file.path):
        # The user lists each signed file, and nothing in this one's name promises a mask.
        paths = {path: kind for path, kind in paths.items() if is_signed(path)}
    for path, kind in paths.items():
        if (file := optional(path)) and (mask := _open(file, ids, kind)):
            return mask
    if part := _PART.search(wanted := next(iter(paths), "")):
        first_parts = (_PART.sub(f"{n:0{len(part[0])}}", wanted) for n in (0, 1))
        if any(map(fs.exists, first_parts)):
            raise Unreadable(
                f"lacks {beside(wanted, 'loss mask')}, and other parts have theirs. Restore it."
            )
    return None


def labels_of(ids: Ids) -> Ids | None:
    """`mask_of` for Megatron's format, which looks only where GPT-NeoX may have written labels."""
    may_have = ids.dtype == np.int32 and ids.file.path.endswith("_document.bin")
    return mask_of(ids) if may_have else None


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
