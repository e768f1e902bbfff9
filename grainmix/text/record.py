"""From one stored record to its value, its ids, or the text that awaits tokenizing."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from grainmix.errors import printable, quote
from grainmix.formats.file import RecordKind
from grainmix.formats.records import BadRecord, Fault, Tokens
from grainmix.formats.table import FORMATS
from grainmix.recipe.source import Source
from grainmix.text.chat.messages import is_messages
from grainmix.text.chat.template import ChatTemplate
from grainmix.text.fields import (
    NoField,
    Unusable,
    as_ids,
    as_text,
    checked,
    field_of,
    is_ids,
)
from grainmix.text.masks import (
    LOSS_COLUMNS,
    MASK_COLUMNS,
    has_loss_mask,
    with_masks,
)
from grainmix.text.prompts import PromptReader
from grainmix.text.reading import Reading
from grainmix.text.transform import Entropy, Transform
from grainmix.text.unused import BESIDE_IDS, LeftOut, check_beside_ids, refuse

_NO_IDS = np.zeros(0, np.int32)
CHAT_NAMES = ("messages", "conversations", "conversation")


@dataclass(frozen=True)
class RecordDecoder:
    """Takes what a source names out of each of its records."""

    source: Source
    format: str
    reading: Reading
    field: str | None
    """The field that is read from each record. None keeps the record whole."""
    template: ChatTemplate | None = None
    first_fields: frozenset[str] = frozenset()
    """The fields of the source's first record."""
    transform: Transform | None = None

    @property
    def record_kind(self) -> RecordKind:
        return FORMATS[self.format].record_kind

    def parse(self, raw: Any, entropy: Entropy = ()) -> Any:
        """The stored record as Python values, after the source's transform."""
        if raw is None:
            return None  # what a filter of Grain's leaves in a dataset
        untouched = self.record_kind is RecordKind.OBJECTS and not (
            self.reading.wants_tokens or self.field
        )
        try:
            value = raw if untouched else FORMATS[self.format].parse(raw)
        except BadRecord:
            if (
                self.record_kind is not RecordKind.EXAMPLES
                or self.field is not None
                or self.reading.wants_tokens
            ):
                raise
            value = raw  # mix() takes any bytes
        return self.transform(value, entropy) if self.transform else value

    def read(self, raw: Any, entropy: Entropy) -> Any:
        """See `_content`. A field that the whole source seems to lack is not skipped."""
        try:
            return self._content(raw, entropy)
        except NoField as error:
            is_absent = self.first_fields and error.field not in self.first_fields
            if is_absent and (error.seems_misspelt or self.record_kind is RecordKind.ROWS):
                raise Unusable(str(error)) from None
            raise

    def _content(self, raw: Any, entropy: Entropy) -> Any:
        """The record's value or, if tokens are wanted, its ids or the text to tokenize."""
        record = value = self.parse(raw, entropy)
        if self.source.prompt and self.source.has_prompts_alone and record is not None:
            return self._answers.read_prompt(record)
        has_masks = False
        if self.field is not None and isinstance(record, Mapping):
            value = field_of(record, self.field)
            has_masks = not MASK_COLUMNS.isdisjoint(record)
        if not (self.reading.wants_tokens or self._has_answers_as_ids(value)):
            if has_masks and is_ids(value) and not record.keys().isdisjoint(LOSS_COLUMNS):
                masked = attempt(self._with_masks, value, record)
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
        if self.field in CHAT_NAMES and source.as_chat is not False and is_messages(text):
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
    def _answers(self) -> PromptReader:
        is_table = hasattr(self.source.data, "column_names")  # of Hugging Face's datasets
        return PromptReader(
            self.source,
            self.template,
            has_tokenizer=self.reading.tokenizer is not None,
            drops_nulls=self.record_kind is RecordKind.ROWS or is_table,
            known_fields=self.first_fields,
            keeps_pair_masks=not self.reading.only_tokens,
        )

    def _has_answers_as_ids(self, value: Any) -> bool:
        source = self.source
        names = [n for n in (source.prompt, source.completion, source.chosen, source.rejected) if n]
        return (
            bool(names) and isinstance(value, Mapping) and all(map(is_ids, map(value.get, names)))
        )

    @cached_property
    def _label(self) -> str:
        return "it" if self.field is None else f"field {quote(self.field)}"


def attempt(step: Callable[..., Any], record: Any, *args: Any) -> Any:
    """The result of `step` for a record, or a `Fault` if it fails."""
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
