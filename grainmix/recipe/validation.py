"""The base of the recipe's models, and pydantic's findings put in plain words."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from grainmix.errors import GrainmixError, printable, quote, shown, suggest
from grainmix.recipe.text import Place, located

_SHOWN = 20
_KEYS: dict[str, list[str]] = {}


class Invalid(ValueError):
    """Raised by a validator to point below the value that it was given."""

    def __init__(self, message: str, *place: str | int) -> None:
        super().__init__(message)
        self.place = place


class _Explained(type(BaseModel)):  # type: ignore[misc]
    """Makes `Source(...)` raise our error. Pydantic does not come here for nested models."""

    def __call__(cls, **fields: Any) -> Any:
        try:
            return super().__call__(**fields)
        except ValidationError as error:
            raise explain(error, cls.__name__) from None


class Model(BaseModel, metaclass=_Explained):
    """Frozen, keyword-only, and intolerant of unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        _KEYS[cls.__name__] = list(cls.model_fields)

    def options(self) -> dict[str, Any]:
        """The keys that differ from their defaults."""
        values = (
            (key, getattr(self, key), f.default) for key, f in type(self).model_fields.items()
        )
        return {
            key: value
            for key, value, default in values
            if value is not default and (default is None or value != default)
        }


def explain(
    error: ValidationError, origin: str, lines: Mapping[Place, int] | None = None
) -> GrainmixError:
    """One error that lists every finding, each with its file, line and source."""
    findings = []
    for found in error.errors()[:_SHOWN]:
        cause = found.get("ctx", {}).get("error")
        place = (*found["loc"], *getattr(cause, "place", ()))
        where = [located(origin, lines or {}, *place), *_describe(place)]
        findings.append(": ".join([*where, str(cause or _reword(found, error.title))]))
    if (more := error.error_count() - _SHOWN) > 0:
        findings.append(f"... and {more:,} more.")
    return GrainmixError("\n".join(findings))


def _describe(place: Sequence[str | int]) -> list[str]:
    """Turns ("sources", "a", "weight") into ['source "a"', "weight"]."""
    words: list[str] = []
    while len(place) >= 2 and place[0] == "sources":
        words, place = [f"source {quote(place[1])}"], place[2:]
    if len(place) >= 2 and place[0] == "schedule" and isinstance(place[1], int):
        words, place = [f"schedule entry {place[1] + 1}"], place[2:]
    if keys := [printable(key) for key in place if isinstance(key, str) and key != "[key]"]:
        words.append(".".join(keys))
    return words


def _reword(found: Mapping[str, Any], model: str) -> str:
    place, given = found["loc"], found["input"]
    match found["type"]:
        case "extra_forbidden":
            kind, rest = model, place[:-1]
            while len(rest) > 1 and rest[0] in ("sources", "schedule"):
                kind, rest = "Source" if rest[0] == "sources" else "ScheduleEntry", rest[2:]
            keys = _KEYS["Exclude" if rest else kind]
            return f"unknown key {quote(place[-1])}. {suggest(place[-1], keys)}"
        case "missing":
            return "this key is missing. Add it."
        case "literal_error":
            choices = re.findall(r"'(\w+)'", found["ctx"]["expected"])
            return (
                f"found {shown(given)}. {suggest(given if isinstance(given, str) else '', choices)}"
            )
        case "recursion_loop" | "recursion_depth_exceeded":
            return "groups are nested too deep, or one holds itself. Use fewer."
        case "model_type" if place[-2:-1] == ("sources",) and isinstance(given, int | float):
            return (
                f'found {shown(given)}, expected an object with a "path" and a "weight". To change '
                "only weights in Python, use load_mixture(file).with_weights({name: weight})."
            )
        case "dict_type" if place[-1:] == ("sources",):
            return (
                f"found {shown(given)}, expected an object with a key for each source. "
                'Write "sources": {"name": {"path": ..., "weight": ...}}.'
            )
        case "model_type" | "dict_type":
            wanted = "an object, in braces"
        case "tuple_type":
            wanted = "a list, in brackets"
        case _:
            wanted = found["msg"].removeprefix("Input should be ")
    return f"found {shown(given)}, expected {wanted}. Correct it."
