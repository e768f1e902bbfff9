"""Chats: a template makes their text, and loss falls on what the assistant says in it."""

import datetime
import functools
import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np

from grainmix.errors import GrainmixError, printable, quote, require, shown
from grainmix.formats.records import BadRecord, Ids, Tokens
from grainmix.state.model import digest_of
from grainmix.text.fields import Unusable, as_text, field_of

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}
_MARK = "\ue000grainmix\ue000"
_GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_TODAY = datetime.datetime(2025, 1, 1)
"""What a template takes for the date, since a record must read the same on every day."""


class Chat(NamedTuple):
    text: str
    edges: list[int]
    """Where each of the assistant's turns starts and stops in `text`."""


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    variables: Mapping[str, str] = field(default_factory=dict)
    """The special tokens that it may name, such as `eos_token`."""
    special: tuple[str, ...] = ()
    """Every special token. One of them ends a turn."""

    @property
    def identity(self) -> str:
        return digest_of(self.source.replace("\r\n", "\n").removesuffix("\n"))

    def render(self, record: Any, name: str) -> Chat:
        """The chat in field `name` of a record."""
        messages = messages_of(record, name)
        answers = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        show = functools.partial(self._show, tools=_unpacked(record.get("tools") or None, "tools"))
        text = as_text(show(messages), f"field {quote(name)}")
        edges = [edge for at in answers for edge in self._span(text, messages, at, show)]
        return Chat(text, list(itertools.accumulate(edges, max)))

    def _span(
        self, text: str, messages: list[Any], at: int, show: Callable[..., str]
    ) -> tuple[int, int]:
        """Where a turn is in `text`: from the generation prompt through its end-of-turn token."""
        try:
            before = show(messages[:at], add_generation_prompt=True) if at else None
            through = text if at + 1 == len(messages) else show(messages[: at + 1])
        except BadRecord:
            before, through = None, ""
        if before is not None and through.startswith(before) and text.startswith(through):
            return len(before), len(through.rstrip())

        # Some templates show a turn differently once others follow it, or prompt with more than
        # they show. The turn is then the part of the text that changes when it is replaced.
        replaced = [*messages[:at], {"role": "assistant", "content": _MARK}, *messages[at + 1 :]]
        head, found, tail = show(replaced).partition(_MARK)
        if not found:
            raise BadRecord(f"the chat template leaves out message {at}. Mend or remove it.")
        start = _shared(_letters(head), _letters(text))
        stop = len(text) - _shared(_letters(tail)[::-1], _letters(text[start:])[::-1])
        after = text[stop:].lstrip()
        closing = max((token for token in self.special if after.startswith(token)), default="")
        return start, text.index(closing, stop) + len(closing)

    def _show(self, messages: list[Any], tools: Any, add_generation_prompt: bool = False) -> str:
        template = _compiled(self.source)
        try:
            text: str = template.render(
                messages=messages,
                tools=tools,
                documents=None,
                add_generation_prompt=add_generation_prompt,
                **self.variables,
            )
        except Exception as error:
            cause = printable(error)
            raise BadRecord(f"the chat template refuses it ({cause}). Mend the record.") from None
        return text


def messages_of(record: Any, name: str) -> list[dict[str, Any]]:
    turns = _unpacked(field_of(record, name), name)
    if not isinstance(turns, list | tuple):
        raise BadRecord(
            f"field {quote(name)} holds {shown(turns)}, not a list of messages. Mend the record."
        )
    messages = list(map(_message, turns))
    if not any(message["role"] == "assistant" for message in messages):
        raise BadRecord('it has no turn of role "assistant" to learn from. Mend or remove it.')
    return messages


def tokenize_chats(chats: Sequence[Chat], encode: Callable[[list[str]], list[Ids]]) -> list[Tokens]:
    """Tokenizes each chat whole, as at inference, and in parts to learn where its turns are."""
    texts = [
        [text, *(text[a:b] for a, b in itertools.pairwise([0, *edges]))] for text, edges in chats
    ]
    encoded = iter(encode(list(itertools.chain.from_iterable(texts))))
    records = []
    for text, edges in chats:
        ids, *parts = itertools.islice(encoded, len(edges) + 1)
        cuts = list(itertools.accumulate(map(len, parts)))
        if not np.array_equal(np.concatenate(parts), ids[: cuts[-1]]):
            # Tokens merge across an edge. Such a token belongs to what follows the edge.
            cuts = [_shared(start, ids) for start in encode([text[:edge] for edge in edges])]
        loss = np.zeros(len(ids), bool)
        for start, stop in zip(cuts[::2], cuts[1::2], strict=True):
            loss[start:stop] = True
        records.append(Tokens(ids, loss))
    return records


def _shared(a: Ids, b: Ids) -> int:
    """How many ids the two have in common at their start."""
    size = min(len(a), len(b))
    return int(np.append(a[:size] != b[:size], True).argmax())


def _letters(text: str) -> Ids:
    return np.frombuffer(text.encode("utf-32-le"), np.int32)


def _unpacked(value: Any, name: str) -> Any:
    """Formats without nesting, such as `tf.train.Example`, keep it as JSON text."""
    if not isinstance(value, str | bytes):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise BadRecord(
            f"field {quote(name)} holds the text {shown(value)}, not a list. "
            "Name another field, or mend the record."
        ) from None


def _message(turn: Any) -> dict[str, Any]:
    """A turn as templates expect it. Parquet gives None for a key that only other turns have."""
    items = turn.items() if isinstance(turn, Mapping) else ()
    message = {key: value for key, value in items if value is not None}
    role = message.get("role", message.get("from"))
    content = message.get("content", message.get("value", "" if "tool_calls" in message else None))
    if not isinstance(role, str) or not isinstance(content, str):
        raise BadRecord(
            f'it has the message {shown(turn)}. Give that a "role" and a "content" that are text.'
        )
    return {**message, "role": _ROLES.get(role, role), "content": content}


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> Any:
    """Templates come from the hub, so they run in a sandbox, set up as their authors expect."""
    try:
        sandbox = require("jinja2.sandbox", "tokenizers", "A chat template")
    except GrainmixError as error:
        raise Unusable(str(error)) from error
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals.update(raise_exception=_refuse, strftime_now=_TODAY.strftime)
    plain = _GENERATION.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if 1") + tag[3], source)
    try:
        return environment.from_string(plain)
    except Exception as error:
        cause = f"line {getattr(error, 'lineno', 1)}: {printable(error)}"
        raise Unusable(f"the tokenizer's chat template is not valid ({cause}). Mend it.") from None


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
