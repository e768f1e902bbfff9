"""A source's `transform`: finding the function by its name, and seeding its `rng`."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from grainmix.credentials import without_arguments
from grainmix.errors import GrainmixError, quote, shown, suggest

Transforms = Mapping[str, Callable[..., Any]]
"""Functions by the names that a mixture file uses for them."""

Entropy = tuple[int, ...]
"""What seeds the generator of one record in one pass."""


class Transform(NamedTuple):
    """A user's function that a source applies to each record."""

    function: Callable[..., Any]
    identity: str
    """What the fingerprint holds: the name, and a digest of a `functools.partial`'s arguments."""
    takes_rng: bool

    @classmethod
    def of(cls, given: str | Callable[..., Any], known: Transforms, source: str) -> "Transform":
        if not isinstance(given, str):
            return cls(given, without_arguments(_identity(given)), _takes_rng(given))
        if given not in known:
            remedy = (
                f"Pass transforms={{{quote(given)}: function}}, or give the command "
                "--transforms module:name."
            )
            raise GrainmixError(
                f"source {quote(source)}: no function was given for its transform "
                f"{quote(given)}. {suggest(given, known) if known else remedy}"
            )
        function = known[given]
        return cls(function, without_arguments(_identity(function, given)), _takes_rng(function))

    def __call__(self, record: Any, entropy: Entropy) -> Any:
        if self.takes_rng:
            return self.function(record, rng=np.random.default_rng(entropy))
        return self.function(record)


def checked_transforms(transforms: Any) -> Transforms:
    """The `transforms` argument, which may be None, as a dict."""
    if transforms is None:
        return {}
    if not isinstance(transforms, Mapping) or not all(
        isinstance(name, str) and callable(function) for name, function in transforms.items()
    ):
        raise GrainmixError(
            f'transforms is {shown(transforms)}. Give functions by name: {{"fim": function}}.'
        )
    return dict(transforms)


def _takes_rng(function: Callable[..., Any]) -> bool:
    """Whether the function has an `rng` parameter that no default or `partial` already fills."""
    try:
        parameter = inspect.signature(function).parameters.get("rng")
    except (TypeError, ValueError):  # some built-in functions have no signature
        return False
    return parameter is not None and parameter.default in (None, parameter.empty)


def _identity(value: Any, name: str | None = None) -> str:
    """Identifies a function by its name and plain arguments, which match in every process."""
    if isinstance(value, partial):
        keywords = (f"{key}={_identity(item)}" for key, item in sorted(value.keywords.items()))
        arguments = ", ".join([*map(_identity, value.args), *keywords])
        return f"{_identity(value.func, name)}({arguments})"
    if value is None or type(value) in (str, bool, int, float):
        return repr(value)
    return name or str(getattr(value, "__name__", type(value).__name__))
