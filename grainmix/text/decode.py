"""From stored records to what a lane draws: tokens for a `Loader`, values for `mix()`."""

import dataclasses
import functools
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
from grainmix.text.answers import AnswerReader
from grainmix.text.batch import tokenize
from grainmix.text.chat.messages import is_messages
from grainmix.text.chat.source_template import template_of
from grainmix.text.chat.template import ChatTemplate
from grainmix.text.fields import (
    NoField,
    Unusable,
    as_ids,
    as_text,
    checked,
    field_of,
    has_other_than_ids,
    is_ids,
)
from grainmix.text.masks import (
    LAYOUT_COLUMNS,
    LOSS_COLUMNS,
    MASK_COLUMNS,
    has_loss_mask,
    with_masks,
)
from grainmix.text.reading import Reading
from grainmix.text.transform import Entropy, Transform
from grainmix.text.unused import BESIDE_IDS, LeftOut, check_beside_ids, refuse
from grainmix.text.vocabulary import within_vocabulary

_NO_IDS = np.zeros(0, np.int32)
_EXAMPLES = ("array_record", "tfrecord")
_CHAT_NAMES = ("messages", "conversations", "conversation")
_DEFAULT_FIELDS = ("text", "input_ids", *_CHAT_NAMES)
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
    first_fields: frozenset[str] = frozenset()
    """The fields of the source's first record."""
    has_ids: bool = False
    """Whether the first record is known to hold ids, not text, in `field`."""
    has_mask_file: bool = False
    """Whether the first record came from its file with a loss mask."""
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
        """Infers what to read from the stored record `first`, and refuses to leave a part out.

        Paths start from `folder`.
        """
        given = source.transform
        transform = None if given is None else Transform.of(given, reading.transforms, name)
        decoder = cls(source, format, reading, source.field, name=name, transform=transform)
        if format == "parquet" and isinstance(first, Tokens):
            return dataclasses.replace(decoder, field=None, packed=True)
        if isinstance(first, Tokens) and first.loss is not None:
            decoder = dataclasses.replace(decoder, has_mask_file=True)
        if not source.has_answers:
            if not (reading.wants_tokens or (source.field is None and format in _EXAMPLES)):
                return decoder
            decoder = decoder._with_default_field(first)
        if decoder.source.has_answers:
            template = template_of(source, reading.tokenizer, name, folder)
            record = _attempt(decoder._value, first)
            fields = frozenset(record if isinstance(record, Mapping) else ())
            decoder = dataclasses.replace(decoder, template=template, first_fields=fields)
            decoder = dataclasses.replace(decoder, is_chat=decoder._answers.is_chat(record))
        decoder._check_first(first)
        return decoder

    def _with_default_field(self, first: Any) -> "Decoder":
        """Chooses the field if the source names none. A field that holds messages is a chat."""
        source, keys, field = self.source, self._keys(first), self.field
        if field is None and len(keys) == 1:
            field = keys[0]
        elif field is None and self.reading.wants_tokens:
            field = next(filter(keys.__contains__, _DEFAULT_FIELDS), "text")
        decoder = dataclasses.replace(self, field=field, first_fields=frozenset(keys))
        is_example = self.format in _EXAMPLES and isinstance(first, bytes) and not self.transform
        may_be_chat = not is_example or b'"role' in first or b'"from' in first
        if field not in keys or not (self.reading.wants_tokens and may_be_chat):
            return decoder
        record = _attempt(self._value, first)
        value = record.get(field) if isinstance(record, Mapping) else None
        if source.as_chat is not False and is_messages(value):
            chat = source.model_copy(update={"field": None, "messages": field})
            return dataclasses.replace(self, source=chat, field=None)
        return dataclasses.replace(decoder, has_ids=is_ids(value))

    def _check_first(self, first: Any) -> None:
        """Refuses at once if a part of the first record would be left out.

        A source that selects its records may never read the first, so it is not judged by it.
        """
        source, fields = self.source, self.first_fields
        has_both = self.field == "text" and "input_ids" in fields
        in_doubt = source.has_answers or has_both or not BESIDE_IDS.isdisjoint(fields)
        if self.reading.wants_tokens and in_doubt and not (source.filter or source.exclude):
            try:
                self._content(first, ())
            except LeftOut as error:
                raise GrainmixError(f"source {quote(self.name)}, first record: {error}") from None
            except Exception:  # any other fault is reported when a lane reaches the record
                return

    def describe(self) -> dict[str, str]:
        """The options that a fingerprint holds."""
        source = self.source
        named = ("prompt", "completion", "messages", "chosen", "rejected", "as_chat", "train_on")
        variables = source.chat_template_kwargs
        options = {
            "field": self.field,
            **{key: value for key, value in source.options().items() if key in named and value},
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
    def may_have_prompts(self) -> bool:
        """Whether the source is known to hold answers or loss masks."""
        has_mask = self.has_mask_file or not self.first_fields.isdisjoint(LOSS_COLUMNS)
        return self.keeps_records_whole or has_mask

    @property
    def takes_rng(self) -> bool:
        """Whether a record's tokens depend on the pass that the record is read in."""
        return self.transform is not None and self.transform.takes_rng

    @cached_property
    def columns(self) -> tuple[str, ...] | None:
        """The fields to read from each record, or None for all fields."""
        if not self.field or self.transform:
            return None
        beside = (self.first_fields & BESIDE_IDS) - set(self.source.allow_unused)
        masks = (*LOSS_COLUMNS, *LAYOUT_COLUMNS, *(sorted(beside) if self.has_ids else ()))
        return tuple(dict.fromkeys((self.field, *masks)))

    @property
    def has_padding(self) -> bool:
        return "attention_mask" in self.first_fields and not self.source.has_answers

    def decode(self, chunks: Sequence[Chunk], entropy: Iterable[Entropy] = ()) -> list[Chunk]:
        """The same records in the same order: as tokens, or for `mix()` as values with lengths.

        A value whose length in tokens is not known has length -1. `entropy` seeds the `rng` of
        each record.
        """
        limit = self.reading.id_limit
        return [within_vocabulary(chunk, limit) for chunk in self._decoded(chunks, entropy)]

    def _decoded(self, chunks: Sequence[Chunk], entropy: Iterable[Entropy]) -> list[Chunk]:
        as_stored = not self.transform and not self.source.has_answers
        if as_stored and not self.reading.whole and all(c.values is None for c in chunks):
            return list(map(self._as_stored, chunks))
        stored = [record for chunk in chunks for record in chunk.records()]
        parse_tokens = FORMATS[self.format].parse_tokens
        untouched = self.format == "memory" and not self.reading.wants_tokens
        chunk = None
        if as_stored and not untouched and parse_tokens and self.field:
            chunk = parse_tokens(stored, self.field, self._beside_ids)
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
        values = [_attempt(self._checked_content, record, seed) for record, seed in seeded]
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

    def _checked_content(self, raw: Any, entropy: Entropy) -> Any:
        """A field that the whole source seems to lack is no flaw of a record, to be skipped."""
        try:
            return self._content(raw, entropy)
        except NoField as error:
            is_absent = self.first_fields and error.field not in self.first_fields
            if is_absent and (error.seems_misspelt or self.format in COLUMNAR):
                raise Unusable(str(error)) from None
            raise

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
            try:
                return self._answers.read(value)
            except RecursionError:
                raise BadRecord("it is nested too deeply. Mend or remove the record.") from None
        if isinstance(value, str | bytes):
            self._check_text(value, record if has_masks else {})
            return as_text(value, self._label)
        ids = self._with_masks(value, record) if has_masks else as_ids(value, self._label)
        if record is not value and not BESIDE_IDS.isdisjoint(record):
            report = functools.partial(refuse, self.source.allow_unused)
            check_beside_ids(record, [self.field], report)
        return ids

    def _check_text(self, text: str | bytes, record: Mapping[str, Any]) -> None:
        """Refuses to train on all of a text whose record says that loss falls on only a part."""
        source = self.source
        if self.field in _CHAT_NAMES and source.as_chat is not False and is_messages(text):
            raise LeftOut(
                f"{self._label} holds a chat as JSON text. Give the source "
                f'"messages": {quote(self.field)}, or "as_chat": false to train on the JSON.'
            )
        is_guess = record and source.field is None and source.train_on != "all"
        if is_guess and "input_ids" in {*record, *self.first_fields} and has_loss_mask(record):
            raise LeftOut(
                'it has "text", and also "input_ids" with a loss mask. Give the source "field": '
                '"input_ids" to use the mask, or "field": "text" to train on all of the text.'
            )

    def _with_masks(self, value: Any, record: Mapping[str, Any]) -> Any:
        others = {key: record[key] for key in MASK_COLUMNS & record.keys() if key != self.field}
        return with_masks(as_ids(value, self._label), others, self.source.train_on != "all")

    @cached_property
    def _answers(self) -> AnswerReader:
        is_table = hasattr(self.source.data, "column_names")  # of Hugging Face's datasets
        return AnswerReader(
            self.source,
            self.template,
            has_tokenizer=self.reading.tokenizer is not None,
            drops_nulls=self.format in COLUMNAR or is_table,
            known_fields=self.first_fields,
            keeps_pair_masks=not self.reading.only_tokens,
        )

    @cached_property
    def _beside_ids(self) -> frozenset[str]:
        """The fields that keep a record of ids from the quick way of parsing."""
        return (MASK_COLUMNS | BESIDE_IDS.difference(self.source.allow_unused)) - {self.field}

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
