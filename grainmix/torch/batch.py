"""A `Loader`'s arrays as the keyword arguments of a Transformers language model."""

import copy
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from grainmix.extras import Extra

torch = Extra("torch", "torch", "grainmix.torch")

NO_LOSS = -100
"""The label that PyTorch's cross-entropy ignores."""

Layout = Literal["rows", "flat", "positions", "apart"]
"""How a model is told where documents end.

"rows" has packed rows with positions and cumulative lengths, "flat" joins those rows into one, and
"positions" leaves out the cumulative lengths. "apart" has one document a row, and a mask.
"""


class Batch(dict[str, Any]):
    """A dict for `model(**batch)`. Most of its values are tensors.

    Attributes:
        ends_step: Whether this is the last micro-batch of its step.
        padding: How many of its places hold no token.
    """

    ends_step = True
    padding = 0

    def to(self, device: Any, non_blocking: bool = False) -> "Batch":
        """A copy whose tensors are on `device`."""
        moved = copy.copy(self)
        for name, value in self.items():
            if torch.is_tensor(value):
                moved[name] = value.to(device, non_blocking=non_blocking)
        return moved


def as_tensors(values: Mapping[str, Any], pin_memory: bool = False) -> Batch:
    """Call this on the training thread: pinning uses the calling thread's current device."""
    batch = Batch()
    for name, value in values.items():
        if isinstance(value, np.ndarray):
            value = torch.from_numpy(np.ascontiguousarray(value))
            value = value.pin_memory() if pin_memory else value
        batch[name] = value
    return batch


def make_batch(
    arrays: Mapping[str, Any], layout: Layout, multiple: int = 1, pin_memory: bool = False
) -> Batch:
    batch = as_tensors(model_inputs(arrays, layout, multiple), pin_memory)
    if "inputs" in arrays:
        tokens = np.count_nonzero(arrays["inputs_segmentation"])
        batch.padding = batch["input_ids"].numel() - int(tokens)
    return batch


def model_inputs(
    arrays: Mapping[str, Any], layout: Layout = "rows", multiple: int = 1
) -> dict[str, Any]:
    """The values of a `Batch`, with NumPy arrays in place of tensors.

    A packed layout has no `attention_mask`, because Transformers would then let a row's documents
    attend to each other.

    Args:
        multiple: The loader's `pad_documents_to`.
    """
    if "inputs" not in arrays:  # preference pairs, which keep their names
        return {name: array.astype(np.int64) for name, array in arrays.items()}
    segments = arrays["inputs_segmentation"]
    begins = document_starts(segments, multiple)
    bounds = np.append(np.flatnonzero(begins), begins.size).astype(np.int32)
    lengths = np.diff(bounds)

    # When a record is cut, only shift_labels has room for the target of the last token kept.
    shift_labels = np.where(arrays["targets_segmentation"], arrays["targets"], np.int64(NO_LOSS))
    labels = np.roll(shift_labels, 1, axis=1)
    labels[begins | (segments == 0)] = NO_LOSS
    rows = {"input_ids": arrays["inputs"].astype(np.int64), "labels": labels}
    rows["shift_labels"] = shift_labels
    if "source_ids" in arrays:
        rows["source_ids"] = arrays["source_ids"].astype(np.int64)
    # With a key-value cache, Transformers does not look for documents in position_ids.
    others: dict[str, Any] = {"use_cache": False}
    if layout == "apart":
        mask = rows["attention_mask"] = (segments > 0).astype(np.int64)
        mask[:, 0] = 1  # a row with nothing to attend to gives NaN in some models
        return {name: array[:, : mask.sum(1).max()] for name, array in rows.items()} | others
    rows["position_ids"] = np.arange(begins.size, dtype=np.int64) - bounds[:-1].repeat(lengths)
    rows["seq_idx"] = np.arange(len(lengths), dtype=np.int32).repeat(lengths)
    if layout != "positions":
        others |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), bounds)
        others |= dict.fromkeys(("max_length_q", "max_length_k"), int(lengths.max()))
    shape = (1, -1) if layout == "flat" else segments.shape
    return {name: array.reshape(shape) for name, array in rows.items()} | others


def document_starts(segments: Any, multiple: int) -> NDArray[np.bool_]:
    """Where documents begin. What is left of a row is one more document, which carries no loss."""
    begins = np.zeros(segments.shape, bool)
    begins[:, ::multiple] = np.diff(segments[:, ::multiple], prepend=-1) != 0
    return begins


def micro_batches(arrays: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
    """The rows of `arrays` in `count` consecutive parts, as even as they can be."""
    parts = {name: np.array_split(array, count) for name, array in arrays.items()}
    return [{name: parts[name][number] for name in parts} for number in range(count)]
