"""Reading a record that has answers: a prompt and its completion, a chat, or a preference pair."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from grainmix.errors import quote
from grainmix.formats.records import BadRecord, Tokens
from grainmix.recipe.fields import FieldKeys
from grainmix.text.chat.messages import (
    CHAT_FIELDS,
    Message,
    Warn,
    conversation_of,
    is_messages,
    messages_of,
    spells_messages,
)
from grainmix.text.chat.rendering import Chat, render_chat
from grainmix.text.chat.template import ChatTemplate
from grainmix.text.encode import Completion
from grainmix.text.fields import (
    NO_TOKENIZER,
    Unusable,
    as_ids,
    as_json_data,
    as_text,
    field_of,
    from_json,
)

Draft = Completion | Chat | Tokens
"""One prompt with one answer, as text that awaits tokenizing or as stored ids."""


class PairDraft(NamedTuple):
    """A preference pair, with the prompt before each of its answers."""

    chosen: Draft
    rejected: Draft
    has_prompt: bool


@dataclass
class AnswerReader:
    """Takes the fields that a source's keys name out of each record."""

    keys: FieldKeys
    template: ChatTemplate | None
    has_tokenizer: bool
    drops_nulls: bool
    """Whether the format fills the keys that a dict lacks with None."""
    warn: Warn

    def read(self, record: Any) -> Draft | PairDraft:
        keys = self.keys
        if keys.messages is not None:
            turns = self._data(field_of(record, keys.messages))
            return self._chat(record, messages_of(turns, keys.messages), 0)
        names = [name for name in (keys.completion, keys.chosen, keys.rejected) if name is not None]
        prompt = self._prompt(record)
        answers = [self._field(record, name) for name in names]
        if any(type(value) is list for value in (prompt, *answers)):
            prompt, *answers = map(_empty_as_messages, (prompt, *answers))
        kinds = {type(value) for value in (prompt, *answers) if value is not None}
        if any(type(value) is str and spells_messages(value) for value in (prompt, *answers)):
            self.warn(
                "messages stored as JSON text are trained on as plain text. Store them as lists, "
                'or parse them in a "transform"'
            )
        drafts: list[Draft]
        if np.ndarray in kinds:
            if len(kinds) > 1:
                raise BadRecord(
                    "its prompt and answer mix text and token ids. Store both in the same way."
                )
            drafts = [_joined(prompt, answer) for answer in answers]
        elif list in kinds or keys.as_chat or keys.chat_template:
            drafts = self._chats(record, prompt, answers)
        else:
            for key in ("system", "history"):
                if key in record and key not in self._prompt_names and self._data(record[key]):
                    self.warn(f'{quote(key)} is read only in a chat. Set "as_chat": true')
            several = len(self._prompt_names) > 1
            drafts = [Completion((prompt or "") + "\n" * several, text) for text in answers]
        has_prompt = prompt is not None or isinstance(drafts[0], Chat)
        return PairDraft(drafts[0], drafts[1], has_prompt) if keys.chosen else drafts[0]

    def is_chat(self, record: Any) -> bool:
        """Whether the source's records pass through the chat template, judging by `record`."""
        keys = self.keys
        if keys.messages is not None or keys.as_chat or keys.chat_template:
            return True
        names = (*self._prompt_names, keys.completion, keys.chosen)
        return isinstance(record, Mapping) and any(is_messages(record.get(n)) for n in names)

    @cached_property
    def _prompt_names(self) -> tuple[str, ...]:
        prompt = self.keys.prompt
        return (prompt,) if isinstance(prompt, str) else prompt or ()

    def _prompt(self, record: Any) -> Any:
        """The prompt. Several fields are joined as lines, and only the first must be present."""
        if not (names := self._prompt_names):
            return None
        if len(names) == 1:
            return self._field(record, names[0])
        field_of(record, names[0])
        for name in set(names) - record.keys():
            self.warn(f"field {quote(name)} of the prompt is missing, and is taken to be empty")
        given = [name for name in names if record.get(name) is not None]
        return "\n".join(filter(None, (as_text(record[n], f"field {quote(n)}") for n in given)))

    def _field(self, record: Any, name: str) -> Any:
        """Text, an array of ids, or a list of messages."""
        if type(value := field_of(record, name)) is str and value.isascii():
            return value
        if is_messages(value):
            return messages_of(self._data(value), name)
        read = as_text if isinstance(value, str | bytes) else as_ids
        found = read(value, f"field {quote(name)}")
        return str(found) if read is as_text else found

    def _chats(self, record: Any, prompt: Any, answers: list[Any]) -> list[Draft]:
        turns = [_as_messages(answer, "assistant") for answer in answers]
        opening = [*self._history(record), *_as_messages(prompt, "user")]
        if 0 < (overlap := min(_overlap(opening, messages) for messages in turns)) < len(opening):
            turns = [opening[:-overlap] + messages for messages in turns]
        # A field may hold the whole chat, with or without a "prompt" that repeats its start.
        if common := _common(*turns) if len(turns) > 1 else _restated(turns[0], opening):
            start = turns[0][:common]
            is_restated = isinstance(prompt, str) and start[0]["role"] in ("system", "user")
            if is_restated and not _repeats(start, opening):
                self.warn(
                    "the prompt is left out, since the two chats start with another one. Remove "
                    '"prompt" from the source'
                )
            if is_restated or _repeats(start, opening):
                opening, turns = start, [messages[common:] for messages in turns]
        return [self._chat(record, opening + messages, len(opening)) for messages in turns]

    def _history(self, record: Any) -> list[Message]:
        """Alpaca's earlier turns, each a question and its answer."""
        if "history" in self._prompt_names:
            return []
        rounds = from_json(self._data(record.get("history")) or [], 'field "history"')
        if is_messages(rounds):
            return messages_of(rounds, "history")
        if not isinstance(rounds, list) or any(type(r) is not list or len(r) != 2 for r in rounds):
            raise BadRecord('field "history" is not a list of [question, answer]. Mend the record.')
        roles = ("user", "assistant")
        turns = [{"role": roles[k], "content": pair[k]} for pair in rounds for k in (0, 1)]
        return messages_of(turns, "history")

    def _chat(self, record: Any, messages: list[Message], first_answer: int) -> Chat:
        if not self.has_tokenizer:
            raise Unusable(NO_TOKENIZER)
        if self.template is None:
            raise Unusable(
                "it is a chat, and the tokenizer has no chat template. Use the tokenizer of a chat "
                'model, or give the source a "chat_template".'
            )
        keys = self.keys
        named = {*self._prompt_names, keys.messages, keys.completion, keys.chosen, keys.rejected}
        others = [key for key in (*CHAT_FIELDS, "chosen") if key in record and key not in named]
        fields = {key: self._data(record[key]) for key in others}
        messages, trained, variables = conversation = conversation_of(
            fields, messages, first_answer, self.warn
        )
        if keys.train_on == "last_answer":
            last = max(at for at, message in enumerate(messages) if message["role"] == "assistant")
            if last not in trained:
                raise BadRecord("its last answer has weight 0. Mend or remove the record.")
            trained = [last]
        variables = {**(keys.chat_template_kwargs or {}), **variables}
        conversation = conversation._replace(trained=trained, variables=variables)
        return render_chat(self.template, conversation, self.warn)

    def _data(self, value: Any) -> Any:
        return as_json_data(value, self.drops_nulls)


def _empty_as_messages(value: Any) -> Any:
    """An empty list is read as ids, but beside a field of messages it is a list of no messages."""
    return [] if isinstance(value, np.ndarray) and not value.size else value


def _as_messages(value: Any, role: str) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value or []


def _common(chosen: list[Message], rejected: list[Message]) -> int:
    """How many messages two chats share at their start, leaving each chat at least one."""
    most = max(0, min(len(chosen), len(rejected)) - 1)
    return next((at for at in range(most) if chosen[at] != rejected[at]), most)


def _restated(completion: list[Message], opening: list[Message]) -> int:
    """How many messages at the start of a completion repeat the prompt `opening`."""
    if not (opening and completion and completion[0]["role"] in ("system", "user")):
        return 0
    rest = iter(_said(completion[:-1]))
    return len(completion) - 1 - len(list(rest)) if all(m in rest for m in _said(opening)) else 0


def _overlap(opening: list[Message], answer: list[Message]) -> int:
    """How many messages at the start of `answer` repeat the end of the prompt `opening`."""
    if not answer or answer[0]["role"] != "user":
        return 0
    before, after = _said(opening), _said(answer[:-1])
    sizes = range(min(len(before), len(after)), 0, -1)
    return next((size for size in sizes if before[-size:] == after[:size]), 0)


def _repeats(start: list[Message], opening: list[Message]) -> bool:
    """Whether every message of `opening` is among those of `start`."""
    return set(_said(opening)) <= set(_said(start))


def _said(messages: list[Message]) -> list[tuple[str, str]]:
    return [(message["role"], message["content"].strip()) for message in messages]


def _joined(prompt: Any, answer: Any) -> Tokens:
    ids = answer if prompt is None else np.concatenate([prompt, answer])
    return Tokens(ids, np.arange(len(ids)) >= len(ids) - len(answer))
