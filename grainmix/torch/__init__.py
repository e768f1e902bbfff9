"""Mixtures for PyTorch, and for the trainers of Transformers and TRL."""

import importlib
from typing import TYPE_CHECKING, Any

from grainmix.extras import Extra

if TYPE_CHECKING:
    from grainmix.torch.loader import DataLoader as DataLoader
    from grainmix.torch.sft import SFTTrainer as SFTTrainer
    from grainmix.torch.trainer import Trainer as Trainer

# Each name has its module, and the package that it needs, which is also the name of our extra.
_HOMES = {
    "DataLoader": ("loader", "torch"),
    "SFTTrainer": ("sft", "trl"),
    "Trainer": ("trainer", "transformers"),
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'grainmix.torch' has no attribute {name!r}")
    module, package = _HOMES[name]
    Extra(package, package, f"grainmix.torch.{name}").imported()
    return getattr(importlib.import_module(f"grainmix.torch.{module}"), name)
