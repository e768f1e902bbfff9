"""From stored records to what a lane draws: tokens for a `Loader`, values for `mix()`."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from grainmix.errors import GrainmixError, printable, quote
from grainmix.formats.chunk import Chunk
from grainmix.formats.example import field_names
from grainmix.formats.file import RecordKind
from grainmix.formats.records import Fault, Tokens
from grainmix.formats.table import FORMATS
from grainmix.recipe.source import Source
from grainmix.text.batch import tokenize
from grainmix.text.chat.messages import is_messages
from grainmix.text.chat.source_template import template_of
from grainmix.text.fields import Unusable, has_other_than_ids, is_ids
from grainmix.text.masks import LAYOUT_COLUMNS, LOSS_COLUMNS, MASK_COLUMNS
from grainmix.text.prompts import with_prompt_ids
from grainmix.text.reading import Reading
from grainmix.text.record import CHAT_NAMES, RecordDecoder, attempt
from grainmix.text.transform import Entropy, Transform
from grainmix.text.unused import BESIDE_IDS, LeftOut
from grainmix.text.vocabulary import within_vocabulary

_DEFAULT_FIELDS = ("text", "input_ids", *CHAT_NAMES)


@dataclass(frozen=True)
class Decoder(RecordDecoder):
    """Turns the stored records of one source into tokens or values, a load at a time."""

    packed: bool = False
    """Whether the records are rows from `grainmix pack`."""
    is_chat: bool = False
    has_ids: bool = False
    """Whether the first record is known to hold ids, not text, in `field`."""
    has_mask_file: bool = False
    """Whether the first record came from its file with a loss mask."""
    name: str = "input"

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
        if decoder.record_kind is RecordKind.ROWS and isinstance(first, Tokens):
            return dataclasses.replace(decoder, field=None, packed=True)
        if isinstance(first, Tokens) and first.loss is not None:
            decoder = dataclasses.replace(decoder, has_mask_file=True)
        if source.has_prompts_alone and reading.only_tokens:
            raise GrainmixError(
                f'source {quote(name)} has only one of "prompt" and "completion". Name both '
                "fields, or read prompts alone with mix()."
            )
        if not (source.has_answers or source.has_prompts_alone):
            is_example = decoder.record_kind is RecordKind.EXAMPLES
            if not (reading.wants_tokens or (source.field is None and is_example)):
                return decoder
            decoder = decoder._with_default_field(first)
        if decoder.source.has_answers or source.has_prompts_alone:
            template = template_of(source, reading.tokenizer, name, folder)
            record = attempt(decoder.parse, first)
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
        is_example = self._is_example(first)
        may_be_chat = not is_example or b'"role' in first or b'"from' in first
        if field not in keys or not (self.reading.wants_tokens and may_be_chat):
            return decoder
        record = attempt(self.parse, first)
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
                self.read(first, ())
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
        if self.reading.only_lengths and self.record_kind is RecordKind.TOKENS:
            return None if self.transform else ()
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
        as_stored = not (self.transform or self.source.has_answers or self.source.prompt)
        if as_stored and not self.reading.whole and all(c.values is None for c in chunks):
            return list(map(self._as_stored, chunks))
        stored = [record for chunk in chunks for record in chunk.records()]
        parse_tokens = FORMATS[self.format].parse_tokens
        untouched = self.record_kind is RecordKind.OBJECTS and not self.reading.wants_tokens
        chunk = None
        if as_stored and not untouched and parse_tokens and self.field:
            chunk = parse_tokens(stored, self.field, self._beside_ids)
            chunk = None if chunk is None or has_other_than_ids(chunk.ids) else chunk
        if not self.reading.whole:
            return [chunk or Chunk.of_tokens(self.values(stored, entropy))]
        values = chunk.records() if chunk else self.values(stored, entropy)
        if self.reading.wants_tokens:
            values = [Tokens(value) if type(value) is np.ndarray else value for value in values]
        lengths = [attempt(self._length, value) for value in values]
        values = [n if type(n) is Fault else v for v, n in zip(values, lengths, strict=True)]
        return [Chunk.of_values(values, [0 if type(n) is Fault else n for n in lengths])]

    def values(self, stored: Sequence[Any], entropy: Iterable[Entropy] = ()) -> list[Any]:
        """One result for each stored record. A record that fails becomes a `Fault`."""
        seeded = zip(stored, itertools.chain(entropy, itertools.repeat(())), strict=False)
        values = [attempt(self.read, record, seed) for record, seed in seeded]
        if self.source.has_prompts_alone:
            return with_prompt_ids(values, self.reading, self.source.max_prompt_length)
        if self.reading.wants_tokens or self.source.has_answers:
            tokenize(values, self.reading)
        if self.source.train_on == "all":
            return [Tokens(v.ids, None, v.starts) if type(v) is Tokens else v for v in values]
        return values

    def _as_stored(self, chunk: Chunk) -> Chunk:
        """Checks stored ids. The ids of a whole mapped block are checked later, when copied."""
        is_compact = len(chunk.ids) <= 2 * (chunk.stops - chunk.starts).sum()
        if is_compact and has_other_than_ids(chunk.ids):
            return Chunk.of_tokens(self.values(chunk.records()))
        return chunk._replace(loss=None) if self.source.train_on == "all" else chunk

    def _is_example(self, raw: Any) -> bool:
        is_stored = isinstance(raw, bytes) and not self.transform
        return is_stored and self.record_kind is RecordKind.EXAMPLES

    def _keys(self, raw: Any) -> list[Any]:
        """The fields of a stored record. An `Example` may be large, so it is not decoded."""
        if self._is_example(raw):
            return field_names(raw)
        value = attempt(self.parse, raw)
        return list(value) if isinstance(value, Mapping) else []

    @cached_property
    def _beside_ids(self) -> frozenset[str]:
        """The fields that keep a record of ids from the quick way of parsing."""
        return (MASK_COLUMNS | BESIDE_IDS.difference(self.source.allow_unused)) - {self.field}

    def _length(self, value: Any) -> int:
        if value is None:
            return 0
        if self.reading.length is not None:
            length = self.reading.length(value)
            if not hasattr(length, "__index__") or not 0 <= length < 1 << 62:
                raise Unusable(f"length() gave {printable(repr(length))}. Return a count.")
            return int(length)
        if self.source.has_prompts_alone and isinstance(value, Mapping):
            value = value.get("prompt_ids")
        sized = isinstance(value, Tokens | list) or getattr(value, "ndim", 0) == 1
        return len(value) if sized else -1
