"""Testing the fields of a stored record against a source's `filter`."""

import contextlib
import datetime
import itertools
import numbers
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from grainmix.errors import listing, quote, shown, suggest
from grainmix.formats import example, typed_example
from grainmix.formats.records import BadRecord
from grainmix.formats.table import FORMATS
from grainmix.recipe.conditions import MEMBERSHIPS, Condition

_COMPARE: dict[str, Callable[[Any, Any], Any]] = {
    **{"==": operator.eq, "=": operator.eq, "!=": operator.ne},
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
}
_STORED_TIME = re.compile(rb'"(\d{4}-\d\d-\d\d)( [\d:.+-]+)?"')
"""A date or time in shards that were converted without their fields' types."""


def parser_of(format: str) -> Callable[[Any], Any]:
    """From a stored record to the fields that filters and keys see."""
    parse = FORMATS[format].parse
    return typed_example.parse_typed if parse is example.parse else parse


def plain_field(record: Any, field: str, user: str) -> Any:
    """A field's value as Python has it. A name with dots may lead into nested objects.

    Args:
        user: The key or option that names the field, for error messages.
    """
    if not isinstance(record, Mapping):
        raise BadRecord(
            f"{user} names the field {quote(field)}, and the record has no fields. Records of bare "
            'ids or text get fields from "attributes".'
        )
    value: Any = record
    for name in [field] if field in record else field.split("."):
        if value is None:
            return None
        if not (isinstance(value, Mapping) and name in value):
            names = list(map(str, value if isinstance(value, Mapping) else record))
            hint = suggest(name, names)
            fields = f"Its fields are: {listing(names, 20)}. " * hint.startswith("Did")
            raise BadRecord(
                f"{user} names the field {quote(field)}, which the record lacks. {fields}{hint}"
            )
        value = value[name]
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        return value.item()  # a tf.train.Example keeps each number in a list
    if isinstance(value, bytes) and (time := _STORED_TIME.fullmatch(value)):
        with contextlib.suppress(ValueError):
            kind = datetime.datetime if time[2] else datetime.date
            return kind.fromisoformat(value[1:-1].decode())
    return value.decode(errors="replace") if isinstance(value, bytes) else value


class Predicate:
    """A filter: a record passes if all conditions of some alternative hold."""

    def __init__(self, alternatives: Sequence[Sequence[Condition]]) -> None:
        self._alternatives = [list(map(Test, conditions)) for conditions in alternatives]
        self.fields = tuple(dict.fromkeys(c[0] for conditions in alternatives for c in conditions))

    def __call__(self, record: Any, among: Sequence[bool] = ()) -> bool:
        """Every condition is tested, so that a mistake in any of them shows on the first record.

        Args:
            among: For each alternative, whether the record may pass by it. By default it may.
        """
        values = {field: plain_field(record, field, '"filter"') for field in self.fields}
        results = [[test(values[test.field]) for test in tests] for tests in self._alternatives]
        return any(map(all, itertools.compress(results, among) if len(among) else results))

    def verdict(self, partition: Mapping[str, Any]) -> bool | None:
        """Whether the records of a file pass, or None if its partition columns do not tell."""
        results = [[test.verdict(partition) for test in tests] for tests in self._alternatives]
        if not results or any(map(all, results)):
            return True
        return False if all(False in tests for tests in results) else None


class Test:
    """One condition. As in PyArrow, null fails every comparison, and is "in" a list with null."""

    def __init__(self, condition: Condition) -> None:
        self.field, self._operator, given = condition
        self._given = given if self._operator in MEMBERSHIPS else (given,)
        self._operands: dict[tuple[type, bool], frozenset[Any]] = {}

    def operands(self, value: Any) -> frozenset[Any]:
        """The condition's values, in a type that can be compared with `value`."""
        kind = (type(value), getattr(value, "tzinfo", None) is not None)
        if (operands := self._operands.get(kind)) is None:
            operands = frozenset(self._like(value, given) for given in self._given)
            self._operands[kind] = operands
        return operands

    def __call__(self, value: Any) -> bool:
        operands = self.operands(value)
        if self._operator in MEMBERSHIPS:
            return (bool(operands) and value in operands) == (self._operator == "in")
        return value is not None and bool(_COMPARE[self._operator](value, *operands))

    def verdict(self, partition: Mapping[str, Any]) -> bool | None:
        """A value of another kind decides nothing: the file may store the column with its type."""
        try:
            return self(partition[self.field]) if self.field in partition else None
        except BadRecord:
            return None

    def _like(self, value: Any, given: Any) -> Any:
        """The filter's value in a type that can be compared with the record's."""
        if value is None or (given is None and isinstance(value, str | numbers.Number)):
            return given
        if isinstance(value, str if isinstance(given, str) else numbers.Number):
            return given
        if isinstance(value, datetime.date) and (given is None or isinstance(given, str)):
            try:
                return given and _as_time(given, value)
            except ValueError:
                pass
        raise BadRecord(
            f'"filter" compares the field {quote(self.field)} with {shown(given)}, and the field '
            f"holds {shown(value)}. Give a value of the same kind."
        )


def _as_time(text: str, like: datetime.date) -> datetime.date:
    """An ISO date or time. A time that names no zone is in UTC."""
    if not isinstance(like, datetime.datetime):
        return datetime.date.fromisoformat(text)
    time = datetime.datetime.fromisoformat(text)
    time = time.astimezone(datetime.UTC) if time.tzinfo else time
    return time.replace(tzinfo=like.tzinfo and datetime.UTC)
