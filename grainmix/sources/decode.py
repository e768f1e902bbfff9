"""From stored records to what a lane draws: tokens for a `Loader`, items for `mix()`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from grainmix.errors import listing, printable, quote
from grainmix.recipe.source import Source
from grainmix.sources import example
from grainmix.sources.records import BadRecord, Fault, Ids, Item, Tokens
from grainmix.sources.shard import shard_class
from grainmix.sources.tokenizer import Tokenizer

_NO_IDS = np.zeros(0, np.int32)
_SLAB_BYTES = 200_000  # decoded at a time, so that NumPy's temporaries stay in the CPU's cache


@dataclass(frozen=True)
class Reading:
    """How a run reads all of its sources."""

    whole: bool
    """True for `mix()` and `blend()`, which deliver values rather than rows."""
    tokenizer: Tokenizer | None = None
    add_bos: bool = True
    add_eos: bool = True
    shuffle: bool = True
    length: Callable[[Any], int] | None = None

    @property
    def wants_tokens(self) -> bool:
        return not self.whole or self.tokenizer is not None


class Unusable(BadRecord):
    """A fault of the run's set-up rather than of the record, so never skipped."""


@dataclass(frozen=True)
class Decoder:
    source: Source
    format: str
    reading: Reading
    field: str | None
    """The field that is taken of each record. None keeps the record whole."""

    @classmethod
    def of(cls, source: Source, format: str, reading: Reading, first: Any) -> "Decoder":
        """`first`, a stored record, tells the default field."""
        field = source.field
        if field is None and (reading.wants_tokens or format == "array_record"):
            value = _attempt(cls(source, format, reading, None)._value, first)
            if isinstance(value, Mapping) and len(value) == 1:
                field = next(iter(value))
            elif reading.wants_tokens:
                field = "text"
        return cls(source, format, reading, field)

    def describe(self) -> dict[str, str]:
        """The options that a fingerprint holds."""
        transform = getattr(self.source.transform, "func", self.source.transform)
        options = {
            "field": self.field,
            "prompt": self.source.prompt,
            "completion": self.source.completion,
            "messages": self.source.messages,
            "transform": transform and getattr(transform, "__name__", type(transform).__name__),
            "shuffle": None if self.source.shuffle and self.reading.shuffle else "false",
        }
        return {key: str(value) for key, value in options.items() if value is not None}

    @property
    def keeps_records_whole(self) -> bool:
        """Whether cutting a record would part an answer from its prompt."""
        return self.source.prompt is not None or self.source.messages is not None

    def decode(self, raws: Sequence[Any], indices: Sequence[int]) -> list[Any]:
        """One result for each stored record. Those that fail become a `Fault`."""
        values = self._stored_tokens(raws)
        if values is None:
            values = [_attempt(self._content, raw) for raw in raws]
            if self.reading.wants_tokens:
                self._tokenize(values)
        if self.reading.whole:
            pairs = zip(values, indices, strict=True)
            return [_attempt(self._item, value, index) for value, index in pairs]
        return values

    def _stored_tokens(self, raws: Sequence[Any]) -> list[Any] | None:
        """The fast path, for records that hold tokens and need nothing done to them."""
        plain = self.field and not self.source.transform and not self.keeps_records_whole
        encoded = self.format == "array_record" or (
            self.format == "memory" and self.reading.wants_tokens
        )
        if not (plain and encoded and set(map(type, raws)) == {bytes}):
            return None
        step = max(1, _SLAB_BYTES * len(raws) // (sum(map(len, raws)) + 1))
        decoded: list[Any] = []
        for at in range(0, len(raws), step):
            if (slab := example.decode_tokens(raws[at : at + step], str(self.field))) is None:
                return None
            decoded += slab
        return decoded

    def _value(self, raw: Any) -> Any:
        untouched = self.format == "memory" and not self.reading.wants_tokens
        try:
            value = raw if untouched else shard_class(self.format).parse(raw)
        except BadRecord:
            if self.format != "array_record" or self.field is not None:
                raise
            value = raw  # mix() takes any bytes
        return self.source.transform(value) if self.source.transform else value

    def _content(self, raw: Any) -> Any:
        """The record's value; where tokens are wanted, its text or ids."""
        value = self._value(raw)
        if self.field is not None and isinstance(value, Mapping):
            value = field_of(value, self.field)
        elif value is None and self.reading.wants_tokens:
            return _NO_IDS  # a transform filtered it out
        if not self.reading.wants_tokens:
            return _narrowed(value) if self.format == "array_record" else value
        if isinstance(value, Tokens):
            return _checked(value)
        if not isinstance(value, str | bytes):
            return as_ids(value, f"field {quote(self.field)}")
        if self.reading.tokenizer is None:
            raise Unusable(
                'it holds text and no tokenizer is given. Pass tokenizer="bytes", a file or a '
                "hub name."
            )
        return as_text(value, f"field {quote(self.field)}")

    def _tokenize(self, values: list[Any]) -> None:
        """Replaces the texts among `values` by their ids, with one call of the tokenizer."""
        places = [at for at, value in enumerate(values) if isinstance(value, str)]
        if not places or (tokenizer := self.reading.tokenizer) is None:
            return
        bos = [tokenizer.bos] if self.reading.add_bos and tokenizer.bos is not None else []
        eos = [tokenizer.eos] if self.reading.add_eos and tokenizer.eos is not None else []
        head, tail = np.array(bos, np.int32), np.array(eos, np.int32)
        for at, ids in zip(places, tokenizer.encode([values[at] for at in places]), strict=True):
            values[at] = np.concatenate([head, ids, tail])

    def _item(self, value: Any, index: int) -> Item:
        if self.reading.tokenizer is not None and not isinstance(value, Tokens):
            value = Tokens(value)
        if self.reading.length is not None:
            length = self.reading.length(value)
            if not hasattr(length, "__index__") or length < 0:
                raise Unusable(f"length() gave {printable(repr(length))}. Return a count.")
            return Item(index, value, int(length))
        sized = isinstance(value, Tokens | list) or getattr(value, "ndim", 0) == 1
        return Item(index, value, len(value) if sized else None)


def _attempt(step: Callable[..., Any], record: Any, *args: Any) -> Any:
    if isinstance(record, Fault):
        return record
    try:
        return step(record, *args)
    except BadRecord as error:
        return Fault(str(error), skippable=not isinstance(error, Unusable))
    except Exception as error:
        cause = f"{type(error).__name__}: {printable(error)}"
        return Fault(f"your transform or length function raised {cause}. Mend it.", False, error)


def field_of(record: Mapping[str, Any], field: str) -> Any:
    if field not in record:
        raise BadRecord(
            f"it has no field {quote(field)}. Its fields are: {listing(record, 20) or 'none'}. "
            "Name one of them in the source, or mend the record."
        )
    if record[field] is None:
        raise BadRecord(f"field {quote(field)} is null. Mend or remove the record.")
    return record[field]


def as_text(value: Any, what: str) -> str:
    if not isinstance(value, str | bytes):
        raise BadRecord(f"{what} holds {printable(repr(value)[:40])}, not text. Mend the record.")
    try:
        return (value if isinstance(value, bytes) else value.encode()).decode()
    except UnicodeError as error:
        raise BadRecord(f"{what} is not valid UTF-8 ({error.reason}). Mend the record.") from None  # type: ignore[attr-defined]


def as_ids(value: Any, what: str) -> Ids:
    try:
        ids = np.asarray(value)
    except ValueError:
        ids = np.asarray(None)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise BadRecord(
            f"{what} holds {printable(repr(value)[:40])}, which is neither text nor a list of "
            "token ids. Name another field, or mend the record."
        )
    narrow = ids.astype(np.int32, copy=False)
    if narrow is not ids and (narrow != ids).any():
        raise BadRecord(
            f"{what} holds {ids[narrow != ids][0]}, which does not fit in int32. Mend the record."
        )
    return narrow


def _narrowed(value: Any) -> Any:
    """Ints as the fast path gives them, so that a value's type does not depend on its chunk."""
    if isinstance(value, np.ndarray) and value.dtype == np.int64:
        narrow = value.astype(np.int32)
        return narrow if (narrow == value).all() else value
    return value


def _checked(tokens: Tokens) -> Tokens:
    ids = as_ids(tokens.ids, "Tokens.ids")
    loss = None if tokens.loss is None else np.asarray(tokens.loss, bool)
    starts = tuple(sorted({int(start) for start in tokens.starts} - {0}))
    if (loss is not None and loss.shape != ids.shape) or not all(0 < s < len(ids) for s in starts):
        raise BadRecord(f"its loss mask or starts do not fit its {len(ids):,} ids. Mend them.")
    return Tokens(ids, loss, starts)
