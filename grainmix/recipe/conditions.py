"""A source's `filter`, in the form of PyArrow's and pandas' `filters`."""

import datetime
import math
from collections.abc import Collection, Mapping, Set
from typing import Annotated, Any

from pydantic import PlainValidator, WithJsonSchema

from grainmix.errors import quote, shown, suggest
from grainmix.limits import MAX_INLINE_ENTRIES

Condition = tuple[str, str, Any]
"""A field, an operator and a value."""

COMPARISONS = ("==", "=", "!=", "<", "<=", ">", ">=")
MEMBERSHIPS = ("in", "not in")

_EXAMPLE = '[["score", ">=", 3], ["language", "in", ["en", "de"]]]'


def as_tuple(values: Any) -> tuple[Any, ...] | None:
    """The items of a list, array or set, in an order that is the same on every host."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Collection):
        return None
    items = [item.item() if hasattr(item, "item") else item for item in values]
    return tuple(sorted(items, key=repr) if isinstance(values, Set) else items)


def _parse_filter(given: Any) -> tuple[tuple[Condition, ...], ...]:
    """Returns alternatives, each of which is a tuple of conditions that must all hold."""
    if given is None or (isinstance(given, list | tuple) and not given):
        return ()
    alternatives = given
    for _ in range(3 - _depth(given)):
        alternatives = [alternatives]
    if not all(isinstance(conditions, list | tuple) and conditions for conditions in alternatives):
        raise ValueError(f"found {shown(given)}. Give a list of conditions, such as {_EXAMPLE}.")
    return tuple(tuple(map(_parse_condition, conditions)) for conditions in alternatives)


def _depth(value: Any) -> int:
    """How many lists are around the first field's name, up to the 3 of a list of alternatives."""
    depth = 0
    while depth < 3 and isinstance(value, list | tuple) and value:
        depth, value = depth + 1, value[0]
    return depth


def _parse_condition(given: Any) -> Condition:
    if not (isinstance(given, list | tuple) and len(given) == 3 and isinstance(given[0], str)):
        raise ValueError(
            f"found {shown(given)}. A condition is a field, an operator and a value. Give a list "
            f"of them, such as {_EXAMPLE}."
        )
    field, operator, value = given
    if not isinstance(operator, str) or operator not in COMPARISONS + MEMBERSHIPS:
        hint = suggest("", COMPARISONS + MEMBERSHIPS)
        raise ValueError(f"{shown(operator)} is not an operator. {hint}")
    where, values = f"{quote(field)} {operator}", as_tuple(value)
    if operator in COMPARISONS:
        if value is None or values is not None:
            raise ValueError(
                f"{where} takes one value, and found {shown(value)}. For several values or for "
                'null, use "in" or "not in" with a list.'
            )
        return field, operator, _parse_value(value, where)
    if values is None or len(values) > MAX_INLINE_ENTRIES:
        raise ValueError(
            f"{where} takes a list of up to {MAX_INLINE_ENTRIES:,} values, and found "
            f'{shown(value)}. Give a list, or for more values use "exclude" with a "key".'
        )
    return field, operator, tuple(_parse_value(item, where) for item in values)


def _parse_value(value: Any, where: str) -> Any:
    """A value as JSON holds it, since the mixture is saved with the run."""
    value = value.item() if hasattr(value, "item") else value
    if isinstance(value, datetime.date):
        return value.isoformat()
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    if not (is_number or value is None or isinstance(value, str)):
        raise ValueError(f"{where} has {shown(value)}. Give text, a finite number, true or false.")
    return value


def _list_of(items: Any) -> dict[str, Any]:
    return {"type": "array", "items": items}


_CONDITION = {
    "type": "array",
    "prefixItems": [{"type": "string"}, {"enum": [*COMPARISONS, *MEMBERSHIPS]}, {}],
    "minItems": 3,
    "maxItems": 3,
}
_FORMS = [_list_of(_CONDITION), _list_of(_list_of(_CONDITION)), _CONDITION, {"type": "null"}]

Filter = Annotated[
    tuple[tuple[Condition, ...], ...],
    PlainValidator(_parse_filter),
    WithJsonSchema({"anyOf": _FORMS}),
]
