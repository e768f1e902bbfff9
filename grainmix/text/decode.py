"""From stored records to what a lane draws: tokens for a `Loader`, values for `mix()`."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from grainmix.errors import GrainmixError, printable, quote
from grainmix.formats.chunk import Chunk
from grainmix.formats.example import field_names
from grainmix.formats.records import BadRecord, Fault, Tokens
from grainmix.formats.table import FORMATS
from grainmix.recipe.source import Source
from grainmix.text.batch import tokenize
from grainmix.text.chat.answers import AnswerReader
from grainmix.text.chat.source_template import template_of
from grainmix.text.chat.template import ChatTemplate
from grainmix.text.fields import (
    Unusable,
    as_ids,
    as_text,
    checked,
    field_of,
    has_other_than_ids,
    is_ids,
)
from grainmix.text.masks import LAYOUT_COLUMNS, LOSS_COLUMNS, MASK_COLUMNS, with_masks
from grainmix.text.reading import Reading, RecordWarnings
from grainmix.text.transform import Entropy, Transform

_NO_IDS = np.zeros(0, np.int32)
_EXAMPLES = ("array_record", "tfrecord")
COLUMNAR = ("parquet", "arrow")
"""The formats that give each dict the keys of all the others, as None."""


@dataclass(frozen=True)
class Decoder:
    """Turns the stored records of one source into tokens or values."""

    source: Source
    format: str
    reading: Reading
    field: str | None
    """The field that is read from each record. None keeps the record whole."""
    packed: bool = False
    """Whether the records are rows from `grainmix pack`."""
    template: ChatTemplate | None = None
    is_chat: bool = False
    has_padding: bool = False
    """Whether the first record has an `attention_mask`."""
    name: str = "input"
    transform: Transform | None = None

    @classmethod
    def of(
        cls,
        source: Source,
        format: str,
        reading: Reading,
        first: Any,
        name: str = "input",
        folder: str | None = None,
    ) -> "Decoder":
        """Infers the default field from the stored record `first`. Paths start from `folder`."""
        if reading.pair_shape if source.chosen is None else not reading.takes_pairs:
            raise GrainmixError(
                f"source {quote(name)}: preference pairs have arrays of their own, so they cannot "
                "share a Loader with other sources. Make a Loader for each kind, or use mix()."
            )
        given = source.transform
        transform = None if given is None else Transform.of(given, reading.transforms, name)
        decoder = cls(source, format, reading, source.field, name=name, transform=transform)
        if format == "parquet" and isinstance(first, Tokens):
            return dataclasses.replace(decoder, field=None, packed=True)
        if source.has_answers:
            template = template_of(source, reading.tokenizer, name, folder)
            is_chat = decoder._answers(str).is_chat(_attempt(decoder._value, first))
            return dataclasses.replace(decoder, template=template, is_chat=is_chat)
        if not (reading.wants_tokens or (source.field is None and format in _EXAMPLES)):
            return decoder
        keys, field = decoder._keys(first), source.field
        if field is None and len(keys) == 1:
            field = keys[0]
        elif field is None and reading.wants_tokens:
            field = "input_ids" if "input_ids" in keys and "text" not in keys else "text"
        return dataclasses.replace(decoder, field=field, has_padding="attention_mask" in keys)

    def describe(self) -> dict[str, str]:
        """The options that a fingerprint holds."""
        source = self.source
        named = ("prompt", "completion", "messages", "chosen", "rejected", "as_chat", "train_on")
        variables = source.chat_template_kwargs
        options = {
            "field": self.field,
            **{key: value for key, value in source.options().items() if key in named},
            "chat template": self.template.identity if self.template and self.is_chat else None,
            "chat_template_kwargs": sorted(variables.items()) if variables else None,
            "transform": self.transform and self.transform.identity,
            "shuffle": None if source.shuffle and self.reading.shuffle else "false",
        }
        return {key: str(value) for key, value in options.items() if value is not None}

    @property
    def keeps_records_whole(self) -> bool:
        """Whether cutting a record would separate an answer from its prompt."""
        return self.packed or self.source.has_answers

    @property
    def takes_rng(self) -> bool:
        """Whether a record's tokens depend on the pass that the record is read in."""
        return self.transform is not None and self.transform.takes_rng

    @cached_property
    def columns(self) -> tuple[str, ...] | None:
        """The fields to read from each record, or None for all fields."""
        if not self.field or self.transform:
            return None
        return tuple(dict.fromkeys((self.field, *LOSS_COLUMNS, *LAYOUT_COLUMNS)))

    @cached_property
    def warnings(self) -> RecordWarnings:
        return RecordWarnings(self.name, self.reading.logs)

    def decode(self, chunks: Sequence[Chunk], entropy: Iterable[Entropy] = ()) -> list[Chunk]:
        """The same records in the same order: as tokens, or for `mix()` as values with lengths.

        A value whose length in tokens is not known has length -1. `entropy` seeds the `rng` of
        each record.
        """
        as_stored = not self.transform and not self.source.has_answers
        if as_stored and not self.reading.whole and all(c.values is None for c in chunks):
            return list(map(self._as_stored, chunks))
        stored = [record for chunk in chunks for record in chunk.records()]
        parse_tokens = FORMATS[self.format].parse_tokens
        untouched = self.format == "memory" and not self.reading.wants_tokens
        chunk = None
        if as_stored and not untouched and parse_tokens and self.field:
            chunk = parse_tokens(stored, self.field, MASK_COLUMNS - {self.field})
            chunk = None if chunk is None or has_other_than_ids(chunk.ids) else chunk
        if not self.reading.whole:
            return [chunk or Chunk.of_tokens(self.values(stored, entropy))]
        values = chunk.records() if chunk else self.values(stored, entropy)
        if self.reading.wants_tokens:
            values = [Tokens(value) if type(value) is np.ndarray else value for value in values]
        lengths = [_attempt(self._length, value) for value in values]
        values = [n if type(n) is Fault else v for v, n in zip(values, lengths, strict=True)]
        return [Chunk.of_values(values, [0 if type(n) is Fault else n for n in lengths])]

    def values(self, stored: Sequence[Any], entropy: Iterable[Entropy] = ()) -> list[Any]:
        """One result for each stored record. A record that fails becomes a `Fault`."""
        seeded = zip(stored, itertools.chain(entropy, itertools.repeat(())), strict=False)
        values = [_attempt(self._content, record, seed) for record, seed in seeded]
        if self.reading.wants_tokens or self.source.has_answers:
            tokenize(values, self.reading)
        if self.source.train_on == "all":
            return [Tokens(v.ids, None, v.starts) if type(v) is Tokens else v for v in values]
        return values

    def _as_stored(self, chunk: Chunk) -> Chunk:
        """Checks stored ids. The ids of a memory-mapped file are checked later, when copied."""
        is_compact = len(chunk.ids) <= 2 * (chunk.stops - chunk.starts).sum()
        if is_compact and has_other_than_ids(chunk.ids):
            return Chunk.of_tokens(self.values(chunk.records()))
        return chunk._replace(loss=None) if self.source.train_on == "all" else chunk

    def _keys(self, raw: Any) -> list[Any]:
        """The fields of a stored record. An `Example` may be large, so it is not decoded."""
        if self.format in _EXAMPLES and isinstance(raw, bytes) and not self.transform:
            return field_names(raw)
        value = _attempt(self._value, raw)
        return list(value) if isinstance(value, Mapping) else []

    def _value(self, raw: Any, entropy: Entropy = ()) -> Any:
        if raw is None:
            return None  # what a filter of Grain's leaves in a dataset
        untouched = self.format == "memory" and not (self.reading.wants_tokens or self.field)
        try:
            value = raw if untouched else FORMATS[self.format].parse(raw)
        except BadRecord:
            if self.format not in _EXAMPLES or self.field is not None or self.reading.wants_tokens:
                raise
            value = raw  # mix() takes any bytes
        return self.transform(value, entropy) if self.transform else value

    def _content(self, raw: Any, entropy: Entropy) -> Any:
        """The record's value or, if tokens are wanted, its ids or the text to tokenize."""
        record = value = self._value(raw, entropy)
        has_masks = False
        if self.field is not None and isinstance(record, Mapping):
            value = field_of(record, self.field)
            has_masks = not MASK_COLUMNS.isdisjoint(record)
        if not (self.reading.wants_tokens or self._has_answers_as_ids(value)):
            if has_masks and is_ids(value) and not record.keys().isdisjoint(LOSS_COLUMNS):
                masked = _attempt(self._with_masks, value, record)
                value = masked if isinstance(masked, Tokens) else value
            return _narrowed(value) if isinstance(raw, bytes) else value
        if value is None and (raw is None or self.transform):
            return _NO_IDS  # filtered out
        if isinstance(value, Tokens):
            return checked(value)
        if self.source.has_answers:
            return self._read_answers(value)
        if not isinstance(value, str | bytes):
            return self._with_masks(value, record) if has_masks else as_ids(value, self._label)
        if has_masks and "input_ids" in record:
            self.warnings.add('"input_ids" and its mask are not read. Name it as the "field"')
        return as_text(value, self._label)

    def _with_masks(self, value: Any, record: Mapping[str, Any]) -> Any:
        others = {key: record[key] for key in MASK_COLUMNS & record.keys() if key != self.field}
        return with_masks(as_ids(value, self._label), others, self.source.train_on != "all")

    def _read_answers(self, record: Any) -> Any:
        warnings: dict[str, None] = {}
        try:
            draft = self._answers(warnings.setdefault).read(record)
        except RecursionError:
            raise BadRecord("it is nested too deeply. Mend or remove the record.") from None
        for warning in warnings:
            self.warnings.add(warning)
        return draft

    def _answers(self, warn: Callable[[str], Any]) -> AnswerReader:
        is_table = hasattr(self.source.data, "column_names")  # of Hugging Face's datasets
        has_tokenizer = self.reading.tokenizer is not None
        drops_nulls = self.format in COLUMNAR or is_table
        return AnswerReader(self.source, self.template, has_tokenizer, drops_nulls, warn)

    def _has_answers_as_ids(self, value: Any) -> bool:
        source = self.source
        names = [n for n in (source.prompt, source.completion, source.chosen, source.rejected) if n]
        return (
            bool(names) and isinstance(value, Mapping) and all(map(is_ids, map(value.get, names)))
        )

    @cached_property
    def _label(self) -> str:
        return "it" if self.field is None else f"field {quote(self.field)}"

    def _length(self, value: Any) -> int:
        if value is None:
            return 0
        if self.reading.length is not None:
            length = self.reading.length(value)
            if not hasattr(length, "__index__") or not 0 <= length < 1 << 62:
                raise Unusable(f"length() gave {printable(repr(length))}. Return a count.")
            return int(length)
        sized = isinstance(value, Tokens | list) or getattr(value, "ndim", 0) == 1
        return len(value) if sized else -1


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


def _narrowed(value: Any) -> Any:
    """Narrows int64 to int32 as `parse_tokens` does, so that both paths give the same dtype."""
    if isinstance(value, np.ndarray) and value.dtype == np.int64:
        narrow = value.astype(np.int32)
        return narrow if (narrow == value).all() else value
    return value
