"""Reading a record that has answers: a prompt and its completion, a chat, or a preference pair."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from grainmix.errors import listing, quote
from grainmix.formats.records import BadRecord, Tokens
from grainmix.recipe.fields import FieldKeys
from grainmix.text.chat.conversation import CHAT_FIELDS, SYSTEM_FIELDS, conversation_of
from grainmix.text.chat.messages import Message, is_messages, messages_of
from grainmix.text.chat.prompts import as_messages, history_of, restated, without_repeats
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
)
from grainmix.text.masks import LOSS_COLUMNS
from grainmix.text.unused import (
    MEDIA,
    Report,
    Unused,
    check_beside_ids,
    check_wanted,
    has_value,
    refuse,
)

_CHAT_ONLY = (*SYSTEM_FIELDS, "history", "tools", "functions")
_INPUTS = ("input", "context")
"""What goes with an "instruction" in Alpaca and in Dolly."""
ANSWER_FIELDS = frozenset((*CHAT_FIELDS, *_CHAT_ONLY, *_INPUTS, "chosen"))
"""The fields beside a record's prompt and answers that have a meaning."""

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
    known_fields: frozenset[str] = frozenset()
    """The fields of the source's first record."""
    keeps_pair_masks: bool = True
    """False for a `Loader`, whose arrays of pairs have no loss mask."""

    def read(self, record: Any) -> Draft | PairDraft:
        keys = self.keys
        if keys.messages is not None:
            messages = messages_of(self._data(field_of(record, keys.messages)), keys.messages)
            return self._chat(self._beside(record), messages, 0)
        names = [name for name in (keys.completion, keys.chosen, keys.rejected) if name is not None]
        prompt = self._prompt(record)
        answers = [self._answer(record, name, prompt) for name in names]
        beside = self._beside(record)
        if any(type(value) is list for value in (prompt, *answers)):
            prompt, *answers = map(_empty_as_messages, (prompt, *answers))
        kinds = {type(value) for value in (prompt, *answers) if value is not None}
        drafts: list[Draft]
        if np.ndarray in kinds:
            if len(kinds) > 1:
                raise BadRecord(
                    "its prompt and answer mix text and token ids. Store both in the same way."
                )
            check_beside_ids(record, self._named, self._report)
            drafts = [_joined(prompt, answer) for answer in answers]
        elif list in kinds or keys.as_chat or keys.chat_template:
            self._check_inputs(beside, prompt)
            drafts = self._chats(beside, prompt, answers)
        else:
            if beside:
                self._check_inputs(beside, prompt)
                self._check_beside_text(beside, prompt or answers[0])
            several = len(self._prompt_names) > 1
            drafts = [Completion((prompt or "") + "\n" * several, text) for text in answers]
        has_prompt = prompt is not None or isinstance(drafts[0], Chat)
        return PairDraft(drafts[0], drafts[1], has_prompt) if keys.chosen else drafts[0]

    def is_chat(self, record: Any) -> bool:
        """Whether the source's records pass through the chat template, judging by `record`."""
        keys = self.keys
        if keys.messages is not None or keys.as_chat or keys.chat_template:
            return True
        try:
            prompt = self._prompt(record)
            answer = self._answer(record, str(keys.completion or keys.chosen), prompt)
        except BadRecord:
            names = self._named if isinstance(record, Mapping) else ()
            return any(self._holds_messages(record.get(name)) for name in names)
        return list in (type(prompt), type(answer))

    @cached_property
    def _report(self) -> Report:
        return functools.partial(refuse, self.keys.allow_unused)

    @cached_property
    def _named(self) -> frozenset[str]:
        keys = self.keys
        names = (*self._prompt_names, keys.messages, keys.completion, keys.chosen, keys.rejected)
        return frozenset(filter(None, names))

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
        for name in names:
            if name not in record and name not in self.known_fields:
                self._check_missing(record, name)
        given = [name for name in names if record.get(name) is not None]
        return "\n".join(filter(None, (as_text(record[n], f"field {quote(n)}") for n in given)))

    def _answer(self, record: Any, name: str, prompt: Any) -> Any:
        """Like `_field`. JSON of a chat that does not start from the prompt is an answer's text."""
        answer = self._field(record, name)
        is_spelled = type(answer) is list and isinstance(record[name], str | bytes)
        if is_spelled and self.keys.completion and isinstance(prompt, str):
            is_whole_chat = answer[0]["role"] in ("system", "user")
            if is_whole_chat and not restated(answer, as_messages(prompt, "user")):
                return as_text(record[name], f"field {quote(name)}")
        return answer

    def _holds_messages(self, value: Any) -> bool:
        is_kept_as_text = self.keys.as_chat is False and isinstance(value, str | bytes)
        return not is_kept_as_text and is_messages(value)

    def _field(self, record: Any, name: str) -> Any:
        """Text, an array of ids, or a list of messages."""
        value = field_of(record, name)
        if type(value) is str and value.isascii() and "{" not in value:
            return value
        if self._holds_messages(value):
            return messages_of(self._data(value), name)
        read = as_text if isinstance(value, str | bytes) else as_ids
        found = read(value, f"field {quote(name)}")
        return str(found) if read is as_text else found

    def _beside(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """The record's `ANSWER_FIELDS`, apart from those that the source names."""
        if ANSWER_FIELDS.isdisjoint(record):
            return {}
        if self.keys.chosen is None:
            check_wanted(record, self._named, self._report)
        unnamed = ANSWER_FIELDS.intersection(record) - self._named
        if "input_ids" in record:  # the masks are those of the ids
            unnamed -= set(LOSS_COLUMNS)
        return {key: self._data(record[key]) for key in unnamed}

    def _check_missing(self, record: Mapping[str, Any], name: str) -> None:
        """A later field of a prompt may be absent, unless its name may stand for another field."""
        texts = [key for key, value in record.items() if isinstance(value, str | bytes)]
        if unread := [key for key in texts if key not in self._named]:
            cause = f"field {quote(name)} is missing, and these are not read: {listing(unread)}"
            self._report(Unused(name, cause, 'Correct the name in "prompt"'))

    def _check_inputs(self, beside: Mapping[str, Any], prompt: Any) -> None:
        for key in _INPUTS if "instruction" in self._prompt_names else ():
            if isinstance(prompt, str) and _is_left_out(beside.get(key), prompt):
                names = ", ".join(map(quote, (*self._prompt_names, key)))
                cause = f"its {quote(key)} would be left out of the prompt"
                self._report(Unused(key, cause, f'Set "prompt": [{names}]'))

    def _check_beside_text(self, beside: Mapping[str, Any], prompt: str) -> None:
        for key in (*_CHAT_ONLY, *MEDIA):
            if not _is_left_out(beside.get(key), prompt):
                continue
            if key in MEDIA:
                cause = f"it has {quote(key)}, and only text can be tokenized"
                self._report(Unused(key, cause, "Filter such records out", is_stray=True))
            else:
                cause = f"its {quote(key)} would be left out, as that is read only in a chat"
                self._report(Unused(key, cause, 'Set "as_chat": true'))

    def _chats(self, beside: Mapping[str, Any], prompt: Any, answers: list[Any]) -> list[Draft]:
        opening = [*history_of(beside.get("history")), *as_messages(prompt, "user")]
        turns = [as_messages(answer, "assistant") for answer in answers]
        opening, turns, is_kept = without_repeats(opening, turns, isinstance(prompt, str))
        if not is_kept:
            cause = "its prompt would be left out, as the two chats start with another one"
            remedy = 'Remove "prompt" from the source'
            self._report(Unused(self._prompt_names[0], cause, remedy, is_stray=True))
        return [self._chat(beside, opening + messages, len(opening)) for messages in turns]

    def _chat(self, beside: Mapping[str, Any], messages: list[Message], first_answer: int) -> Chat:
        template = self._needed_template()
        keys = self.keys
        conversation = conversation_of(beside, messages, first_answer, self._report)
        if keys.train_on == "last_answer":
            roles = enumerate(message["role"] for message in conversation.messages)
            last = max((at for at, role in roles if role == "assistant"), default=None)
            if last is None or last not in conversation.trained:
                raise BadRecord("its last answer has weight 0. Mend or remove the record.")
            conversation = conversation._replace(trained=[last])
        defaults = keys.chat_template_kwargs or {}
        chat = render_chat(template, conversation, defaults, self._report)
        if keys.chosen and not self.keeps_pair_masks:
            answers = [m for m in messages[first_answer:] if m["role"] == "assistant"]
            if chat.muted or len(conversation.trained) < len(answers):
                cause = "a part of an answer is marked as without loss, and pairs have no mask"
                self._report(Unused("flags", cause, "Read the pairs with mix()"))
        return chat

    def _needed_template(self) -> ChatTemplate:
        if not self.has_tokenizer:
            raise Unusable(NO_TOKENIZER)
        if self.template is None:
            raise Unusable(
                "it is a chat, and the tokenizer has no chat template. Use the tokenizer of a chat "
                'model, or give the source a "chat_template".'
            )
        return self.template

    def _data(self, value: Any) -> Any:
        return as_json_data(value, self.drops_nulls)


def _is_left_out(value: Any, prompt: str) -> bool:
    """Whether a field holds something that the prompt does not already say."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else value
    return has_value(text) and not (isinstance(text, str) and text.strip() in prompt)


def _empty_as_messages(value: Any) -> Any:
    """An empty list is read as ids, but beside a field of messages it is a list of no messages."""
    return [] if isinstance(value, np.ndarray) and not value.size else value


def _joined(prompt: Any, answer: Any) -> Tokens:
    ids = answer if prompt is None else np.concatenate([prompt, answer])
    return Tokens(ids, np.arange(len(ids)) >= len(ids) - len(answer))
