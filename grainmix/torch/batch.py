"""A `Loader`'s arrays as the keyword arguments of a Transformers language model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from grainmix.extras import Extra

torch = Extra("torch", "torch", "grainmix.torch")

NO_LOSS = -100
"""The label that PyTorch's cross-entropy ignores."""


class Batch(dict[str, Any]):
    """A dict for `model(**batch)`. Most of its values are tensors."""

    def to(self, device: Any, non_blocking: bool = False) -> "Batch":
        """A copy whose tensors are on `device`."""
        return Batch(
            (name, value.to(device, non_blocking=non_blocking) if torch.is_tensor(value) else value)
            for name, value in self.items()
        )


def make_batch(arrays: Mapping[str, Any], pin_memory: bool) -> Batch:
    """Call this on the training thread: pinning uses the calling thread's current device."""
    batch = Batch()
    for name, value in model_inputs(arrays).items():
        if isinstance(value, np.ndarray):
            value = torch.from_numpy(value).pin_memory() if pin_memory else torch.from_numpy(value)
        batch[name] = value
    return batch


def model_inputs(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """The values of a `Batch`, with NumPy arrays in place of tensors.

    A row's padding counts as one more document, which carries no loss. There is no
    `attention_mask`, because Transformers would then let a row's documents attend to each other.
    """
    if "inputs" not in arrays:  # preference pairs, which keep their names
        return {name: array.astype(np.int64) for name, array in arrays.items()}
    segments = arrays["inputs_segmentation"]
    begins = np.ones(segments.shape, bool)
    begins[:, 1:] = segments[:, 1:] != segments[:, :-1]
    bounds = np.append(np.flatnonzero(begins), begins.size).astype(np.int32)
    lengths = np.diff(bounds)
    positions = np.arange(begins.size, dtype=np.int64) - bounds[:-1].repeat(lengths)
    documents = np.arange(len(lengths), dtype=np.int32).repeat(lengths)

    # When a record is cut, only shift_labels has room for the target of the last token kept.
    shift_labels = np.where(arrays["targets_segmentation"], arrays["targets"], np.int64(NO_LOSS))
    labels = np.roll(shift_labels, 1, axis=1)
    labels[begins] = NO_LOSS
    inputs = {
        "input_ids": arrays["inputs"].astype(np.int64),
        "labels": labels,
        "shift_labels": shift_labels,
        "position_ids": positions.reshape(segments.shape),
        "seq_idx": documents.reshape(segments.shape),
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": int(lengths.max()),
        "max_length_k": int(lengths.max()),
        # With a key-value cache, Transformers does not look for documents in position_ids.
        "use_cache": False,
    }
    if "source_ids" in arrays:
        inputs["source_ids"] = arrays["source_ids"].astype(np.int64)
    return inputs


def micro_batches(arrays: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
    """The rows of `arrays` in `count` consecutive parts, as even as they can be."""
    parts = {name: np.array_split(array, count) for name, array in arrays.items()}
    return [{name: parts[name][number] for name in parts} for number in range(count)]
