"""Mixtures for PyTorch, and for the trainers that are built on it."""

import importlib
from typing import TYPE_CHECKING, Any

from grainmix.extras import Extra

if TYPE_CHECKING:
    from grainmix.torch.dpo import DPOTrainer as DPOTrainer
    from grainmix.torch.grpo import GRPOTrainer as GRPOTrainer
    from grainmix.torch.loader import DataLoader as DataLoader
    from grainmix.torch.megatron import MegatronLoader as MegatronLoader
    from grainmix.torch.megatron_lm import megatron_datasets as megatron_datasets
    from grainmix.torch.records import RecordLoader as RecordLoader
    from grainmix.torch.sft import SFTTrainer as SFTTrainer
    from grainmix.torch.titan import TitanLoader as TitanLoader
    from grainmix.torch.trainer import Trainer as Trainer

# Each name has its module, and the package that it needs, which is also the name of our extra.
_HOMES = {
    "DataLoader": ("loader", "torch"),
    "DPOTrainer": ("dpo", "trl"),
    "GRPOTrainer": ("grpo", "trl"),
    "MegatronLoader": ("megatron", "torch"),
    "megatron_datasets": ("megatron_lm", "torch"),
    "RecordLoader": ("records", "torch"),
    "SFTTrainer": ("sft", "trl"),
    "TitanLoader": ("titan", "torchtitan"),
    "Trainer": ("trainer", "transformers"),
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'grainmix.torch' has no attribute {name!r}")
    module, package = _HOMES[name]
    Extra(package, package, f"grainmix.torch.{name}").imported()
    return getattr(importlib.import_module(f"grainmix.torch.{module}"), name)
