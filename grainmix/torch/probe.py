"""Finding a layout of batches in which a model keeps a row's documents apart, by trying them."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from grainmix.extras import Extra
from grainmix.torch.batch import Layout, make_batch

torch = Extra("torch", "torch", "grainmix.torch")
log = logging.getLogger("grainmix")

_LENGTH = 16
"""The tokens in each of the two documents of a trial row."""


def layout_for(model: Any, packed: Sequence[Layout] = ("rows", "flat")) -> Layout:
    """The first of the `packed` layouts that suits `model`, or else "apart".

    A model that takes no layout at all gets the first, so that training shows the model's error.
    """
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        for layout in packed:
            if (leak := _leak(model, layout)) is not None and leak <= _tolerance(model):
                return layout
        return packed[0] if _leak(model, "apart") is None else "apart"
    finally:
        for module, mode in modes.items():
            module.training = mode


def _tolerance(model: Any) -> float:
    """In a mixture of experts, one document changes how another's sums are rounded."""
    weight = next(model.parameters())
    is_exact = weight.dtype == torch.float32 and weight.device.type == "cpu"
    return 1e-3 if is_exact and not torch.is_autocast_enabled("cpu") else 0.05


def _leak(model: Any, layout: Layout) -> float | None:
    """How much a token's logits depend on the document before, over how much on their own.

    None if the model does not take this layout, or gives no logits.
    """
    try:
        size = getattr(model, "module", model).config.get_text_config().vocab_size
        ids, other = np.random.default_rng(0).integers(
            size // 8, size // 2 + 2, (2, 2, 2 * _LENGTH)
        )
        column = np.arange(2 * _LENGTH)
        as_is, before, within = (
            _logits(model, np.where(is_changed, other, ids), layout)
            for is_changed in (False, column < _LENGTH, (column >= _LENGTH) & (column < column[-1]))
        )
    except Exception as error:
        log.debug("the model does not take the layout %s: %r", layout, error)
        return None
    leak, own = (before - as_is)[:, _LENGTH].abs().mean(), (within - as_is)[:, -1].abs().mean()
    return float(leak / own.clamp(min=1e-30))


def _logits(model: Any, ids: Any, layout: Layout) -> Any:
    segments = np.broadcast_to(1 + np.arange(2 * _LENGTH) // _LENGTH, ids.shape)
    arrays = {"inputs": ids, "targets": ids, "inputs_segmentation": segments}
    batch = make_batch(arrays | {"targets_segmentation": segments}, layout)
    del batch["labels"], batch["shift_labels"]
    with torch.no_grad():
        logits = model(**batch.to(next(model.parameters()).device)).logits
    return logits.float().reshape(*ids.shape, -1)
