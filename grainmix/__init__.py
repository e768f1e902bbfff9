"""Weighted dataset mixtures that can change mid-run without losing or repeating a token."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from grainmix.checkpoint.handler import MixtureCheckpointHandler as MixtureCheckpointHandler
    from grainmix.checkpoint.handler import MixtureRestore as MixtureRestore
    from grainmix.checkpoint.handler import MixtureSave as MixtureSave
    from grainmix.conversion.convert import convert as convert
    from grainmix.errors import GrainmixError as GrainmixError
    from grainmix.loader.blend import blend as blend
    from grainmix.loader.iterator import MixtureIterator as MixtureIterator
    from grainmix.loader.loader import Loader as Loader
    from grainmix.loader.stream import mix as mix
    from grainmix.maxtext.importer import import_maxtext as import_maxtext
    from grainmix.maxtext.loaders import loaders_from_config as loaders_from_config
    from grainmix.prepack.pack import pack as pack
    from grainmix.recipe.load import load_mixture as load_mixture
    from grainmix.recipe.mixture import Mixture as Mixture
    from grainmix.recipe.source import Source as Source
    from grainmix.recipe.weighting import temperature_weights as temperature_weights
    from grainmix.recipe.weighting import unimax_weights as unimax_weights
    from grainmix.sources.records import Record as Record
    from grainmix.sources.records import Tokens as Tokens
    from grainmix.state.codec import merge_states as merge_states

# Names load on first use, since Grain and Orbax import JAX and that takes seconds.
_HOMES = {
    "GrainmixError": "errors",
    "Loader": "loader.loader",
    "Mixture": "recipe.mixture",
    "MixtureCheckpointHandler": "checkpoint.handler",
    "MixtureIterator": "loader.iterator",
    "MixtureRestore": "checkpoint.handler",
    "MixtureSave": "checkpoint.handler",
    "Record": "sources.records",
    "Source": "recipe.source",
    "Tokens": "sources.records",
    "blend": "loader.blend",
    "convert": "conversion.convert",
    "import_maxtext": "maxtext.importer",
    "load_mixture": "recipe.load",
    "loaders_from_config": "maxtext.loaders",
    "merge_states": "state.codec",
    "mix": "loader.stream",
    "pack": "prepack.pack",
    "temperature_weights": "recipe.weighting",
    "unimax_weights": "recipe.weighting",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'grainmix' has no attribute {name!r}")
    return getattr(importlib.import_module(f"grainmix.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
