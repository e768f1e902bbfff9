"""From stored records to the records of a shard. This runs in the worker processes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from grainmix.errors import GrainmixError, quote
from grainmix.formats import example
from grainmix.formats.file import RecordKind
from grainmix.formats.records import BadRecord, Fault, Tokens
from grainmix.formats.table import FORMATS
from grainmix.formats.typed_example import encode_record
from grainmix.recipe.source import Source
from grainmix.text.answers import ANSWER_FIELDS
from grainmix.text.chat.conversation import conversation_of
from grainmix.text.chat.messages import is_messages, messages_of
from grainmix.text.decode import Decoder
from grainmix.text.fields import NAME_A_FIELD, as_ids, as_json_data, as_text, field_of
from grainmix.text.masks import MASK_COLUMNS
from grainmix.text.reading import Reading
from grainmix.text.unused import BESIDE_IDS

CHAT_NEEDS_MASK = (
    "a chat's tokens need a loss mask, which shards do not hold. Leave out --tokenizer and --raw "
    "to keep it as text, or tokenize it once with `grainmix pack`."
)

_READ_AS = {"text": "memory"}


class Encoded(NamedTuple):
    """The encoded records of one block, and their count of tokens."""

    records: list[bytes | Fault]
    tokens: int


@dataclass(frozen=True, eq=False)
class RecordEncoder:
    """Serializes stored records for a shard, as their fields or as token ids."""

    source: Source
    """Names the fields to keep. Without a name or a tokenizer, all fields are kept."""
    reading: Reading
    raw: bool

    @property
    def writes_tokens(self) -> bool:
        return self.raw or self.reading.tokenizer is not None

    def default_field(self, format: str, first: Any) -> str | None:
        """The field that a source would take, going by its first record."""
        try:
            decoder = Decoder.of(self.source, _READ_AS.get(format, format), self.reading, first)
        except GrainmixError as error:
            raise GrainmixError(with_options(str(error).removeprefix('source "input": '))) from None
        if decoder.source.messages:
            raise GrainmixError(CHAT_NEEDS_MASK)
        return decoder.field

    def fields(self, format: str, first: Any) -> list[str]:
        """The fields that the stored record `first` has once it is converted."""
        (record,) = self.encode(format, [first]).records
        try:
            value = example.parse(record) if isinstance(record, bytes) else None
        except BadRecord:
            return []
        return list(value) if isinstance(value, Mapping) else []

    def encode(self, format: str, raws: Sequence[Any]) -> Encoded:
        format = _READ_AS.get(format, format)
        if not self.writes_tokens:
            return Encoded([self._as_stored(format, raw) for raw in raws], 0)
        chat = self.reading.tokenizer.chat if self.reading.tokenizer else None
        decoder = Decoder(self.source, format, self.reading, self.source.field, template=chat)
        values = decoder.values(raws)
        records = [value if isinstance(value, Fault) else self._tokens(value) for value in values]
        return Encoded(records, sum(len(v) for v in values if not isinstance(v, Fault)))

    def _tokens(self, value: Any) -> bytes | Fault:
        source = self.source
        if not isinstance(value, Tokens):
            fields = {str(source.field): value}
            return example.encode_raw(value) if self.raw else example.encode_example(fields)
        loss = np.ones(len(value), bool) if value.loss is None else value.loss
        if self.raw and (value.starts or not loss.all()):
            return Fault("it has a mask, which a raw record cannot hold. Leave out --raw.", False)
        if self.raw:
            return example.encode_raw(value.ids)
        if source.completion is None:
            lengths = np.diff([0, *value.starts, len(value)])
            masks = {"loss_mask": loss.astype(int), "seq_lengths": lengths}
            return example.encode_example({str(source.field): value.ids, **masks})
        if loss[: (cut := len(value) - value.loss_tokens)].any():
            return Fault("it is a chat. Leave out --tokenizer, or use `grainmix pack`.", False)
        names = (str(source.prompt), source.completion)
        return example.encode_example(dict(zip(names, np.split(value.ids, [cut]), strict=True)))

    def _as_stored(self, format: str, raw: Any) -> bytes | Fault:
        if isinstance(raw, Fault):
            return raw
        source = self.source
        named = [str(name) for name in (source.field, source.prompt, source.completion) if name]
        kind = FORMATS[format].record_kind
        is_example = kind is RecordKind.EXAMPLES and raw[:4] not in example.RAW_TYPES
        if is_example and not (named or source.messages):
            return raw  # type: ignore[no-any-return]
        try:
            record = FORMATS[format].parse(raw)
            if kind is RecordKind.OBJECTS:
                as_text(record["text"], "it")
            if not isinstance(record, Mapping):
                record = {source.field or "text": _text_or_ids(record, "it")}
            original = record
            if kind is RecordKind.ROWS:
                record = {k: _without_nulls(value) for k, value in record.items()}
            if named or source.messages:
                record = _kept(record, named, source.messages)
            return encode_record(record, original)
        except BadRecord as error:
            return Fault(str(error), skippable=True)
        except UnicodeError as error:
            cause = getattr(error, "reason", error)
            return Fault(f"it is not valid UTF-8 ({cause}). Mend the record.", skippable=True)
        except (ValueError, OverflowError) as error:  # a Parquet cell that Python cannot hold
            return Fault(f"it cannot be written as JSON ({error}). Mend the record.", True)


def with_options(message: str) -> str:
    """A message about a record, with the command's options in place of a source's keys."""
    remedy = "Name one with --field, or two with --prompt and --completion."
    message = message.replace(NAME_A_FIELD, remedy)
    return re.sub(
        r'give the source "allow_unused": \[(.*)\]',
        lambda found: "add --allow-unused " + found[1].replace(", ", " --allow-unused "),
        message,
    )


def _kept(record: Mapping[str, Any], named: list[str], messages: str | None) -> dict[str, Any]:
    """The named fields, checked, and the fields beside them that change what they mean."""
    kept = {name: field_of(record, name) for name in ([messages] if messages else named)}
    beside = set(ANSWER_FIELDS) if len(named) != 1 else set()
    for name, value in kept.items():
        if messages or is_messages(value):
            turns = messages_of(value, name)
            beside |= ANSWER_FIELDS
            if messages:
                conversation_of({}, turns, 0, str)
        else:
            kept[name] = value = _text_or_ids(value, f"field {quote(name)}")
            beside |= set() if isinstance(value, str) else MASK_COLUMNS | BESIDE_IDS
    return {name: record[name] for name in record if name in beside} | kept


def _without_nulls(value: Any) -> Any:
    return as_json_data(value, drop_nulls=True) if isinstance(value, list | dict) else value


def _text_or_ids(value: Any, what: str) -> Any:
    return as_text(value, what) if isinstance(value, str | bytes) else as_ids(value, what)
