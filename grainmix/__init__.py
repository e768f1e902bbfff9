"""Weighted dataset mixtures that can change mid-run without losing or repeating a token."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from grainmix.checkpoint.handler import MixtureCheckpointHandler as MixtureCheckpointHandler
    from grainmix.checkpoint.handler import MixtureRestore as MixtureRestore
    from grainmix.checkpoint.handler import MixtureSave as MixtureSave
    from grainmix.errors import GrainmixError as GrainmixError
    from grainmix.formats.records import Record as Record
    from grainmix.formats.records import Tokens as Tokens
    from grainmix.loader.blend import blend as blend
    from grainmix.loader.iterator import MixtureIterator as MixtureIterator
    from grainmix.loader.loader import Loader as Loader
    from grainmix.loader.stream import mix as mix
    from grainmix.maxtext.importer import import_maxtext as import_maxtext
    from grainmix.maxtext.loaders import loaders_from_config as loaders_from_config
    from grainmix.recipe.load import load_mixture as load_mixture
    from grainmix.recipe.mixture import Mixture as Mixture
    from grainmix.recipe.source import Source as Source
    from grainmix.recipe.weighting import temperature_weights as temperature_weights
    from grainmix.recipe.weighting import unimax_weights as unimax_weights
    from grainmix.state.codec import merge_states as merge_states
    from grainmix.tools.convert.convert import convert as convert
    from grainmix.tools.history.trace import trace as trace
    from grainmix.tools.pack.pack import pack as pack

# Names load on first use, since Grain and Orbax import JAX and that takes seconds.
_HOMES = {
    "GrainmixError": "errors",
    "Loader": "loader.loader",
    "Mixture": "recipe.mixture",
    "MixtureCheckpointHandler": "checkpoint.handler",
    "MixtureIterator": "loader.iterator",
    "MixtureRestore": "checkpoint.handler",
    "MixtureSave": "checkpoint.handler",
    "Record": "formats.records",
    "Source": "recipe.source",
    "Tokens": "formats.records",
    "blend": "loader.blend",
    "convert": "tools.convert.convert",
    "import_maxtext": "maxtext.importer",
    "load_mixture": "recipe.load",
    "loaders_from_config": "maxtext.loaders",
    "merge_states": "state.codec",
    "mix": "loader.stream",
    "pack": "tools.pack.pack",
    "temperature_weights": "recipe.weighting",
    "trace": "tools.history.trace",
    "unimax_weights": "recipe.weighting",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'grainmix' has no attribute {name!r}")
    return getattr(importlib.import_module(f"grainmix.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
