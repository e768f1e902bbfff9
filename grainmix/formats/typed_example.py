"""Any record as a `tf.train.Example`, in a way that lets a filter see the original values.

An `Example` has no nulls, dates, objects or 64-bit floats. Nulls are left out and the others become
JSON text. The feature `TYPES` lists, in JSON, the type and the path of each such value.
"""

import datetime
import decimal
import functools
import json
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from grainmix.formats.example import TYPES, encode_example, parse_all
from grainmix.formats.records import BadRecord

_RESTORE: dict[str, Callable[[Any], Any]] = {
    "json": json.loads,
    "NoneType": lambda _: None,
    "date": datetime.date.fromisoformat,
    "datetime": datetime.datetime.fromisoformat,
    "Decimal": decimal.Decimal,
}


def parse_typed(raw: bytes) -> Any:
    """`example.parse`, but the fields of a converted record have the types that they had before."""
    record = parse_all(raw)
    if not isinstance(record, dict) or TYPES not in record:
        return record
    try:
        for kind, *path, name in json.loads(record.pop(TYPES)):
            fields = functools.reduce(operator.getitem, path, record)
            fields[name] = _RESTORE[kind](fields.get(name))
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
        raise BadRecord(f'its feature "{TYPES}" is damaged. Convert the data again.') from None
    return record


def encode_record(record: Mapping[str, Any], original: Mapping[str, Any]) -> bytes:
    """An `Example` of any fields. `original` is `record` with the nulls that it had when stored."""
    features = {name: _feature(value) for name, value in record.items() if value is not None}
    types = [
        ["json", name]
        for name, feature in features.items()
        if isinstance(feature, str) and not isinstance(record[name], str | list | np.ndarray)
    ]
    types += _types_within({name: original.get(name, record[name]) for name in record})
    return encode_example(features | {TYPES: json.dumps(types)} if types else features)


def _feature(value: Any) -> Any:
    """Text, bytes and whole numbers stay as they are. Anything else becomes JSON text."""
    if isinstance(value, str | bytes):
        return value
    if isinstance(value, np.ndarray):
        if np.can_cast(value.dtype, np.int64):
            return value.astype(np.int64)
    else:
        items = value if isinstance(value, list) else [value]
        if set(map(type, items)) <= {int, bool} and max(map(abs, items), default=0) < 1 << 63:
            return np.array(items, np.int64)
    return json.dumps(value, ensure_ascii=False, default=_plain)


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value.tolist() if isinstance(value, np.ndarray) else str(value)


def _types_within(fields: Mapping[str, Any], *path: str) -> Iterator[list[str]]:
    for name, value in fields.items():
        if type(value).__name__ in _RESTORE:
            yield [type(value).__name__, *path, name]
        elif isinstance(value, dict):
            yield from _types_within(value, *path, name)
