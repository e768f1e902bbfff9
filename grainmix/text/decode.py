"""From stored records to what a lane draws: tokens for a `Loader`, items for `mix()`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from grainmix.errors import GrainmixError, printable, quote
from grainmix.formats.chunk import Chunk
from grainmix.formats.records import BadRecord, Fault, Ids, Tokens
from grainmix.formats.table import FORMATS
from grainmix.recipe.source import Source
from grainmix.text.chat import Chat, tokenize_chats
from grainmix.text.fields import Unusable, as_ids, as_text, checked, field_of
from grainmix.text.tokenizer import Tokenizer

_NO_IDS = np.zeros(0, np.int32)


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

    def __post_init__(self) -> None:
        for name in ("add_bos", "add_eos", "shuffle"):
            if (value := getattr(self, name)) not in (True, False):
                raise GrainmixError(f"{name} is {value!r}. Give True or False.")

    @property
    def wants_tokens(self) -> bool:
        return not self.whole or self.tokenizer is not None


class _Pair(NamedTuple):
    prompt: str
    completion: str


_PENDING = (str, _Pair, Chat)


@dataclass(frozen=True)
class Decoder:
    source: Source
    format: str
    reading: Reading
    field: str | None
    """The field that is taken of each record. None keeps the record whole."""
    packed: bool = False
    """Whether the records are rows from `grainmix pack`."""

    @classmethod
    def of(cls, source: Source, format: str, reading: Reading, first: Any) -> "Decoder":
        """`first`, a stored record, tells the default field."""
        field = source.field
        if format == "parquet" and isinstance(first, Tokens):
            return cls(source, format, reading, None, packed=True)
        if (
            field is None
            and not _has_roles(source)
            and (reading.wants_tokens or format == "array_record")
        ):
            value = _attempt(cls(source, format, reading, None)._value, first)
            if isinstance(value, Mapping) and len(value) == 1:
                field = next(iter(value))
            elif reading.wants_tokens:
                field = "text"
        return cls(source, format, reading, field)

    def describe(self) -> dict[str, str]:
        """The options that a fingerprint holds."""
        chat = self.source.messages and self.reading.tokenizer and self.reading.tokenizer.chat
        options = {
            "field": self.field,
            "prompt": self.source.prompt,
            "completion": self.source.completion,
            "messages": self.source.messages,
            "chat template": chat.identity if chat else None,
            "transform": self.source.transform and _name_of(self.source.transform),
            "shuffle": None if self.source.shuffle and self.reading.shuffle else "false",
        }
        return {key: str(value) for key, value in options.items() if value is not None}

    @property
    def keeps_records_whole(self) -> bool:
        """Whether cutting a record would part an answer from its prompt."""
        return self.packed or _has_roles(self.source)

    @cached_property
    def columns(self) -> tuple[str, ...] | None:
        """The fields that are used of each record, or None if any may be."""
        return (self.field,) if self.field and not self.source.transform else None

    def decode(self, chunks: Sequence[Chunk]) -> list[Chunk]:
        """The same records in the same order: as tokens, or for `mix()` as values with lengths.

        A value whose length in tokens is not known has length -1.
        """
        as_stored = not self.source.transform and not _has_roles(self.source)
        if as_stored and not self.reading.whole and all(c.values is None for c in chunks):
            return list(chunks)
        stored = [record for chunk in chunks for record in chunk.records()]
        parse_tokens = FORMATS[self.format].parse_tokens
        untouched = self.format == "memory" and not self.reading.wants_tokens
        quick = as_stored and not untouched
        chunk = parse_tokens(stored, self.field) if quick and parse_tokens and self.field else None
        if not self.reading.whole:
            return [chunk or Chunk.of_tokens(self.values(stored))]
        values = [
            _attempt(self._whole, v) for v in (chunk.records() if chunk else self.values(stored))
        ]
        lengths = [_attempt(self._length, value) for value in values]
        values = [n if type(n) is Fault else v for v, n in zip(values, lengths, strict=True)]
        return [Chunk.of_values(values, [0 if type(n) is Fault else n for n in lengths])]

    def values(self, stored: Sequence[Any]) -> list[Any]:
        """One result for each stored record. A record that fails becomes a `Fault`."""
        values = [_attempt(self._content, record) for record in stored]
        if self.reading.wants_tokens:
            self._tokenize(values)
        return values

    def _value(self, raw: Any) -> Any:
        if raw is None:
            return None  # what a filter of Grain's leaves in a dataset
        untouched = self.format == "memory" and not (self.reading.wants_tokens or self.field)
        try:
            value = raw if untouched else FORMATS[self.format].parse(raw)
        except BadRecord:
            if self.format != "array_record" or self.field is not None or self.reading.wants_tokens:
                raise
            value = raw  # mix() takes any bytes
        return self.source.transform(value) if self.source.transform else value

    def _content(self, raw: Any) -> Any:
        """The record's value; where tokens are wanted, its ids or what is left to tokenize."""
        value = self._value(raw)
        if self.field is not None and isinstance(value, Mapping):
            value = field_of(value, self.field)
        if not (self.reading.wants_tokens or self._is_pair_of_ids(value)):
            return _narrowed(value) if isinstance(raw, bytes) else value
        if value is None and (raw is None or self.source.transform):
            return _NO_IDS  # filtered out
        if isinstance(value, Tokens):
            return checked(value)
        if self.source.messages is not None:
            return self._chat(value, self.source.messages)
        if self.source.prompt is not None and self.source.completion is not None:
            return self._pair(value, self.source.prompt, self.source.completion)
        return self._text_or_ids(value, self._labels[self.field])

    def _is_pair_of_ids(self, value: Any) -> bool:
        roles = (self.source.prompt, self.source.completion)
        return isinstance(value, Mapping) and all(
            role and _is_ids(value.get(role)) for role in roles
        )

    @cached_property
    def _labels(self) -> dict[str | None, str]:
        """What messages call each field. Made once, since every record needs one at hand."""
        names = (self.field, self.source.prompt, self.source.completion)
        return {name: "it" if name is None else f"field {quote(name)}" for name in names}

    def _text_or_ids(self, value: Any, label: str) -> str | Ids:
        if not isinstance(value, str | bytes):
            return as_ids(value, label)
        self._tokenizer()
        return as_text(value, label)

    def _pair(self, record: Any, *fields: str) -> _Pair | Tokens:
        prompt, completion = (
            self._text_or_ids(field_of(record, name), self._labels[name]) for name in fields
        )
        if isinstance(prompt, str) and isinstance(completion, str):
            return _Pair(prompt, completion)
        if isinstance(prompt, str) or isinstance(completion, str):
            raise BadRecord("one of its prompt and completion is text and one is ids. Mend it.")
        return _answer([prompt], [completion])

    def _chat(self, record: Any, field: str) -> Chat:
        if (template := self._tokenizer().chat) is None:
            raise Unusable(
                "it is a chat, and the tokenizer has no chat template. Use that of a chat model, "
                'put a chat_template.jinja beside its tokenizer.json, or use "prompt" and '
                '"completion".'
            )
        return template.render(record, field)

    def _tokenizer(self) -> Tokenizer:
        if self.reading.tokenizer is None:
            raise Unusable(
                'it holds text and no tokenizer is given. Pass tokenizer="bytes", a file or a '
                "hub name."
            )
        return self.reading.tokenizer

    def _tokenize(self, values: list[Any]) -> None:
        """Replaces what is left to tokenize among `values`, with one call of the tokenizer."""
        places = [at for at, value in enumerate(values) if isinstance(value, _PENDING)]
        if not places:
            return
        try:
            results: list[Any] = self._encode([values[at] for at in places])
        except Exception:
            results = [self._encode_alone(values[at]) for at in places]
        for at, result in zip(places, results, strict=True):
            values[at] = result

    def _encode_alone(self, value: Any) -> Any:
        """Finds the record that the tokenizer fails on, so that its neighbours are delivered."""
        try:
            return self._encode([value])[0]
        except GrainmixError as error:
            return Fault(str(error), False, error.__cause__)
        except Exception as error:
            cause = f"{type(error).__name__}: {printable(error)}"
            return Fault(f"the tokenizer failed with {cause}. Mend the record.", True, error)

    def _encode(self, values: list[Any]) -> list[Any]:
        tokenizer = self._tokenizer()
        if self.source.messages is not None:
            return tokenize_chats(values, tokenizer.encode_chat)
        bos = [tokenizer.bos] if self.reading.add_bos and tokenizer.bos is not None else []
        eos = [tokenizer.eos] if self.reading.add_eos and tokenizer.eos is not None else []
        head, tail = np.array(bos, np.int32), np.array(eos, np.int32)
        if self.source.prompt is None:
            return [np.concatenate((head, ids, tail)) for ids in tokenizer.encode(values)]
        ids = tokenizer.encode([text for pair in values for text in pair])
        return [_answer([head, p], [c, tail]) for p, c in zip(ids[::2], ids[1::2], strict=True)]

    def _whole(self, value: Any) -> Any:
        """The value that `mix()` delivers."""
        if self.reading.tokenizer is not None and not isinstance(value, Tokens):
            return Tokens(value)
        return value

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


def _name_of(value: Any) -> str:
    """What tells functions apart and is the same in every process: names and plain arguments."""
    if isinstance(value, partial):
        keywords = (f"{key}={_name_of(item)}" for key, item in sorted(value.keywords.items()))
        return f"{_name_of(value.func)}({', '.join([*map(_name_of, value.args), *keywords])})"
    if value is None or type(value) in (str, bool, int, float):
        return repr(value)
    return getattr(value, "__name__", type(value).__name__)


def _is_ids(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (
        isinstance(value, list) and all(isinstance(i, int) for i in value)
    )


def _has_roles(source: Source) -> bool:
    return source.prompt is not None or source.messages is not None


def _answer(prompt: list[Ids], completion: list[Ids]) -> Tokens:
    ids = np.concatenate(prompt + completion)
    return Tokens(ids, np.arange(len(ids)) >= sum(map(len, prompt)))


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
    """Ints as the fast path gives them, so that a value's type does not depend on its chunk."""
    if isinstance(value, np.ndarray) and value.dtype == np.int64:
        narrow = value.astype(np.int32)
        return narrow if (narrow == value).all() else value
    return value
