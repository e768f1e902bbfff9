"""Taking text and ids out of a record, or saying what is wrong with it."""

import difflib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grainmix.errors import listing, quote, shown
from grainmix.formats.records import BadRecord, Ids, JsonObject, Tokens

NAME_A_FIELD = "Name one of them in the source, or mend the record."
NO_TOKENIZER = (
    'it holds text and no tokenizer is given. Give a tokenizer: "bytes", a file or a hub name.'
)


class Unusable(BadRecord):
    """A record fails because of the run's set-up, so `on_bad_record="skip"` does not skip it."""


class NoField(BadRecord):
    """A record lacks a field that its source names."""

    def __init__(self, field: str, record: Mapping[Any, Any]) -> None:
        near = difflib.get_close_matches(field, [str(key) for key in record], n=1)
        hint = f"Did you mean {quote(near[0])}? " if near else ""
        super().__init__(
            f"it has no field {quote(field)}. Its fields are: {listing(record, 20) or 'none'}. "
            f"{hint}{NAME_A_FIELD}"
        )
        self.field, self.seems_misspelt = field, bool(near)


def field_of(record: Any, field: str) -> Any:
    if not isinstance(record, Mapping):
        raise BadRecord(
            f"it is {shown(record)}, which has no field {quote(field)}. Mend the "
            "record, or the transform that gave it."
        )
    if field not in record:
        raise NoField(field, record)
    if record[field] is None:
        raise BadRecord(f"field {quote(field)} is null. Mend or remove the record.")
    return record[field]


def as_text(value: Any, what: str) -> str:
    if not isinstance(value, str | bytes):
        raise BadRecord(f"{what} holds {shown(value)}, not text. Mend the record.")
    try:
        if isinstance(value, bytes):
            return value.decode()
        if not value.isascii():
            value.encode()  # JSON can spell half a surrogate pair
        return value
    except UnicodeError as error:
        remedy = "Save the text as UTF-8" if isinstance(value, bytes) else "Mend the record"
        raise BadRecord(f"{what} is not valid UTF-8 ({error.reason}). {remedy}.") from None  # type: ignore[attr-defined]


def as_ids(value: Any, what: str) -> Ids:
    try:
        ids = np.asarray(value)
    except ValueError:
        ids = np.asarray(None)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        remedy = "Name another field, or mend the record"
        if ids.ndim == 1 and isinstance(ids[0], Mapping):
            remedy = 'If the field is a chat, name it as the source\'s "messages"'
        raise BadRecord(
            f"{what} holds {shown(value)}, which is neither text nor a list of token ids. {remedy}."
        )
    narrow = ids.astype(np.int32, order="C", copy=False)
    if narrow is not ids and (narrow != ids).any():
        raise BadRecord(
            f"{what} holds {ids[narrow != ids][0]}, which does not fit in int32. Mend the record."
        )
    if narrow.size and (least := narrow.min()) < 0:
        is_labels = int(least) == -100
        remedy = 'Name the field with the ids, such as "input_ids"' if is_labels else "Mend it"
        raise BadRecord(f"{what} holds {least}, which is no token id. {remedy}.")
    return narrow


def is_ids(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return bool(value.dtype.kind != "O")
    return isinstance(value, list) and all(isinstance(item, int) for item in value)


def has_other_than_ids(ids: NDArray[Any]) -> bool:
    """Whether an array of whole numbers has one that is negative or over int32."""
    is_negative = ids.dtype.kind == "i" and ids.min(initial=0) < 0
    return bool(is_negative or (not np.can_cast(ids.dtype, np.int32) and ids.max(initial=0) >> 31))


def from_json(value: Any, what: str) -> Any:
    """Parses a value that is kept as JSON text, as in `tf.train.Example` and OpenAI's calls."""
    if not isinstance(value, str | bytes):
        return list(value) if isinstance(value, tuple) else value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise BadRecord(
            f"{what} holds the text {shown(value)}, which is not a list or an object in JSON. "
            "Mend the record."
        ) from None


def as_json_data(value: Any, drop_nulls: bool) -> Any:
    """A stored value as lists and dicts.

    Args:
        drop_nulls: For columnar formats, which give each dict the keys of all others, as None.
    """
    if value is None or type(value) is str:
        return value
    if type(value) is dict and set(map(type, value.values())) == {str}:  # the usual message
        return value
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        if not (drop_nulls and value and all(type(item) is tuple for item in value)):
            return [as_json_data(item, drop_nulls) for item in value]
        return {key: as_json_data(item, drop_nulls) for key, item in value}  # Arrow's map type
    if isinstance(value, Mapping):
        drops = drop_nulls and type(value) is not JsonObject
        kept = (item for item in value.items() if not (drops and item[1] is None))
        return {key: as_json_data(item, drop_nulls) for key, item in kept}
    return value


def checked(tokens: Tokens) -> Tokens:
    """Validates a `Tokens` from a file or a transform, and casts it to the engine's types."""
    ids = as_ids(tokens.ids, "Tokens.ids")
    loss = None if tokens.loss is None else np.asarray(tokens.loss, bool)
    starts = tuple(sorted({int(start) for start in tokens.starts} - {0}))
    if (loss is not None and loss.shape != ids.shape) or not all(0 < s < len(ids) for s in starts):
        raise BadRecord(f"its loss mask or starts do not fit its {len(ids):,} ids. Mend them.")
    return type(tokens)(ids, loss, starts)
