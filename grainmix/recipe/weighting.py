"""Published rules that turn the sizes of sources into weights."""

import math
import numbers
from collections.abc import Mapping

from grainmix.errors import GrainmixError, quote


def temperature_weights(sizes: Mapping[str, float], temperature: float) -> dict[str, float]:
    """Weights in proportion to `size ** (1 / temperature)`, summing to 1.

    Args:
        sizes: The size of each source, by name. For sizes in tokens, use `unit: tokens`.
        temperature: 1 follows size, and higher ones approach equal weights. mT5 uses 1 / 0.3.

    Examples:
        >>> {k: round(w, 6) for k, w in temperature_weights({"en": 900, "is": 100}, 2).items()}
        {'en': 0.75, 'is': 0.25}
    """
    _check_sizes(sizes)
    if not _is_positive(temperature):
        raise GrainmixError(f"temperature is {temperature!r}. Give a number above 0.")
    largest = max(sizes.values())
    return _normalised({name: (n / largest) ** (1 / temperature) for name, n in sizes.items()})


def unimax_weights(
    sizes: Mapping[str, float], budget: float, max_epochs: float
) -> dict[str, float]:
    """The most even weights that spend `budget` with no source past `max_epochs`.

    This is UniMax (arXiv:2304.09151). From the smallest source up, each takes
    `min(budget left / sources left, size * max_epochs)`.

    Args:
        sizes: The size of each source, by name. For sizes in tokens, use `unit: tokens`.
        budget: How much the run reads in all, in the unit of `sizes`. A budget that the sources
            cannot fill is an error.
        max_epochs: The most passes through any source.

    Examples:
        >>> unimax_weights({"en": 1000, "de": 500, "is": 10}, budget=200, max_epochs=2)
        {'en': 0.45, 'de': 0.45, 'is': 0.1}
    """
    _check_sizes(sizes)
    if not (_is_positive(budget) and _is_positive(max_epochs) and budget < math.inf):
        raise GrainmixError(
            f"budget is {budget!r} and max_epochs is {max_epochs!r}. Give numbers above 0."
        )
    total = math.fsum(sizes.values())
    if budget > total * max_epochs:
        raise GrainmixError(
            f"a budget of {budget:,.0f} is more than {max_epochs:g} epochs of all sources hold "
            f"({total * max_epochs:,.0f}). Lower it, or allow "
            f"{math.ceil(budget / total * 100) / 100:g} epochs."
        )
    spent: dict[str, float] = {}
    for name in sorted(sizes, key=sizes.__getitem__):
        spent[name] = min(budget / (len(sizes) - len(spent)), float(sizes[name]) * max_epochs)
        budget -= spent[name]
    return _normalised({name: spent[name] for name in sizes})


def _check_sizes(sizes: Mapping[str, float]) -> None:
    if not sizes:
        raise GrainmixError("no sizes are given. Give one for each source.")
    for name, size in sizes.items():
        if not (_is_positive(size) and size < math.inf):
            raise GrainmixError(f"source {quote(name)}: its size is {size!r}. Give one above 0.")


def _is_positive(value: object) -> bool:
    return isinstance(value, numbers.Real) and float(value) > 0


def _normalised(amounts: Mapping[str, float]) -> dict[str, float]:
    total = math.fsum(amounts.values())
    return {name: amount / total for name, amount in amounts.items()}
