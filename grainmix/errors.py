"""The one exception that users catch, and the wording that its messages share."""

import difflib
import importlib
import reprlib
from collections.abc import Iterable
from types import ModuleType
from typing import Any


class GrainmixError(Exception):
    """The base class of every error that a user can cause.

    The message says where the fault is, what was found, and what to do about it.

    Examples:
        >>> import grainmix
        >>> try:
        ...     grainmix.load_mixture({"web": {"path": "web/", "wieght": 1}})
        ... except grainmix.GrainmixError as error:
        ...     print(error)
        mixture: source "web": wieght: unknown key "wieght". Did you mean "weight"?
    """


def printable(text: object) -> str:
    """`text` with control characters spelled out, so that it cannot drive a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def quote(text: object) -> str:
    """A user's name or value, as messages show it."""
    return f'"{printable(text)}"'


def shown(value: object) -> str:
    """A value that was found, however long or deep it is, as messages show it."""
    return printable(repr(value[:60]) if isinstance(value, str) else reprlib.repr(value))


def listing(items: Iterable[object], limit: int = 8) -> str:
    """The first few of `items`, and how many more there are."""
    names = [printable(item) for item in items]
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def suggest(word: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of `known`, or lists them if none is near."""
    choices = sorted(known)
    folded = {choice.casefold(): choice for choice in choices}
    if nearest := difflib.get_close_matches(str(word).casefold(), folded, n=1):
        return f"Did you mean {quote(folded[nearest[0]])}?"
    return f"Use one of: {listing(choices, 20)}."


def whole_number(name: str, value: object, least: int = 1) -> int:
    """The argument `name` as an int, refused unless it is one and at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise GrainmixError(f"{name} is {value!r}. Give a whole number, {least} or more.")
    return int(value.__index__())


def one_of(name: str, value: str, choices: tuple[str, ...]) -> str:
    """The argument `name`, refused unless it is among `choices`."""
    if value not in choices:
        raise GrainmixError(f"{name} is {quote(value)}. {suggest(value, choices)}")
    return value


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports an optional dependency, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise GrainmixError(
            f"{purpose} needs {module.partition('.')[0]}, which cannot be imported ({error}). "
            f'Run this in your clone of grainmix: pip install ".[{extra}]"'
        ) from error


class Extra:
    """Stands in for an optional dependency's module, and imports the module on first use."""

    def __init__(self, module: str, extra: str, purpose: str) -> None:
        self._needed = (module, extra, purpose)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # tools such as doctest probe for these
            raise AttributeError(name)
        value = vars(self)[name] = getattr(require(*self._needed), name)
        return value
