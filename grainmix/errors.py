"""The one exception that users catch, and the wording that its messages share."""

import difflib
import reprlib
from collections.abc import Iterable
from functools import partial
from typing import Any

from grainmix.credentials import redact


class GrainmixError(Exception):
    """The base class of every error that a user can cause.

    The message says where the fault is, what was found, and what to do about it. It never holds
    the password or the signature of a URL.

    Args:
        args: The message, as for any exception.

    Examples:
        >>> import grainmix
        >>> try:
        ...     grainmix.load_mixture({"web": {"path": "web/", "wieght": 1}})
        ... except grainmix.GrainmixError as error:
        ...     print(error)
        mixture: source "web": wieght: unknown key "wieght". Did you mean "weight"?
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact(arg) if isinstance(arg, str) else arg for arg in args))


class _Short(reprlib.Repr):
    """Hides secrets before it shortens a value, since half of a URL is not recognised as one."""

    def repr_str(self, text: str, level: int) -> str:
        return super().repr_str(redact(text), level)

    def repr_partial(self, function: partial[Any], level: int) -> str:
        return f"partial({self.repr1(function.func, level)}, ...)"


def printable(text: object) -> str:
    """Escapes the control characters in `text`, which could otherwise drive a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def quote(text: object) -> str:
    """Puts a name or value from the user in double quotes, for a message."""
    return f'"{printable(text)}"'


def shown(value: object) -> str:
    """A short `repr` of a value of any length or depth, for a message."""
    return printable(repr(redact(value)[:60]) if isinstance(value, str) else _Short().repr(value))


def listing(items: Iterable[object], limit: int = 8) -> str:
    """Joins the first `limit` of `items` with commas, and says how many more there are."""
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
    """Returns `value` as an int, or raises if argument `name` is no int of `least` or more."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise GrainmixError(f"{name} is {value!r}. Give a whole number, {least} or more.")
    return int(value.__index__())


def one_of(name: str, value: str, choices: tuple[str, ...]) -> str:
    """Returns `value`, or raises if argument `name` is not among `choices`."""
    if value not in choices:
        raise GrainmixError(f"{name} is {quote(value)}. {suggest(value, choices)}")
    return value
