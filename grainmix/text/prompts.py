"""Reading a source of prompts alone, whose answers a policy is to write."""

from dataclasses import replace
from typing import Any, NamedTuple

from grainmix.formats.records import Fault, Tokens
from grainmix.text.answers import AnswerReader
from grainmix.text.batch import tokenize
from grainmix.text.chat.conversation import SYSTEM_FIELDS, conversation_of
from grainmix.text.chat.prompts import as_messages, history_of
from grainmix.text.chat.rendering import render_prompt
from grainmix.text.fields import NO_TOKENIZER, Unusable
from grainmix.text.reading import Reading

_OF_A_CHAT = (*SYSTEM_FIELDS, "tools", "functions", "chat_template_kwargs", "enable_thinking")
_ANSWER = {"role": "assistant", "content": "."}
"""Stands in for the answer, since a conversation must have one."""


class PromptDraft(NamedTuple):
    """A record's fields, and its prompt as ids or as text that awaits tokenizing."""

    fields: dict[str, Any]
    draft: Any


class PromptReader(AnswerReader):
    """Takes the prompt out of each record, and keeps the record's other fields."""

    def read_prompt(self, record: Any) -> PromptDraft:
        keys, prompt = self.keys, self._prompt(record)
        draft = prompt
        if isinstance(prompt, str):
            self._check_inputs(record, prompt)
        if type(prompt) is list or (type(prompt) is str and (keys.as_chat or keys.chat_template)):
            beside = {key: self._data(record[key]) for key in _OF_A_CHAT if key in record}
            turns = [*history_of(self._data(record.get("history"))), *as_messages(prompt, "user")]
            whole = conversation_of(beside, [*turns, _ANSWER], len(turns), self._report)
            prompt = whole.messages[:-1]
            if self.has_tokenizer:
                asked = whole._replace(messages=prompt, trained=[])
                defaults = keys.chat_template_kwargs or {}
                draft = render_prompt(self._needed_template(), asked, defaults, self._report)
        elif isinstance(prompt, str):
            self._check_beside_text(record, prompt)
        if not self.has_tokenizer and isinstance(prompt, str | list):
            if keys.max_prompt_length:
                raise Unusable(NO_TOKENIZER)
            draft = None
        return PromptDraft({**record, "prompt": prompt}, draft)


def with_prompt_ids(drafts: list[Any], reading: Reading, most: int | None) -> list[Any]:
    """Each record's fields with its `prompt_ids`, or None for a prompt of over `most` tokens."""
    encoded = [one.draft if type(one) is PromptDraft else None for one in drafts]
    tokenize(encoded, replace(reading, add_eos=False))
    values: list[Any] = []
    for one, tokens in zip(drafts, encoded, strict=True):
        ids = tokens.ids if isinstance(tokens, Tokens) else tokens
        if type(one) is not PromptDraft or type(ids) is Fault:
            values.append(ids or one)
        elif ids is None:
            values.append(one.fields)
        elif most and len(ids) > most:
            values.append(None if reading.whole else ids[:0])
        else:
            values.append(one.fields | {"prompt_ids": ids} if reading.whole else ids)
    return values
