"""Brings OpenAI's, ShareGPT's and TRL's conversations to the one form that templates are given.

A message is a dict with a `role` and a text `content`. It may have `reasoning_content`, and
`tool_calls` of the form `{"type": "function", "function": {"name": ..., "arguments": {...}}}`.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from grainmix.errors import quote, shown
from grainmix.formats.records import BadRecord
from grainmix.text.fields import as_text, from_json

Message = dict[str, Any]
Warn = Callable[[str], object]

MEDIA = ("images", "image", "videos", "video", "audios", "audio")
CHAT_FIELDS = ("system", "tools", "functions", "chat_template_kwargs", "kto_tag", "label", *MEDIA)
"""The fields beside a record's messages that have a meaning."""

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "chatgpt", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response"), "tool"),
    "system": "system",
}
_WEIGHTS = ("weight", "loss_weight", "loss", "train", "training")
_REASONING = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_BODIES = ("content", "value", "tool_calls", "function_call")
_HAS_ROLE = re.compile(r'\s*(\[\s*)?\{.*"(role|from)"\s*:', re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


class Conversation(NamedTuple):
    """What a chat template renders."""

    messages: list[Message]
    trained: list[int]
    """The numbers of the messages that carry loss."""
    variables: dict[str, Any]
    """The record's `tools` and its `chat_template_kwargs`."""


def is_messages(value: Any) -> bool:
    """Whether a field holds one or more messages. A `tf.train.Example` stores them as JSON."""
    if isinstance(value, bytes):
        return spells_messages(value.decode(errors="replace"))
    is_list = isinstance(value, list | tuple) or getattr(value, "dtype", None) == "O"
    first = value[0] if is_list and len(value) else value
    return isinstance(first, Mapping)


def spells_messages(text: str) -> bool:
    """Whether `text` is messages in JSON, rather than an answer such as `{"role": "pilot"}`."""
    if not _HAS_ROLE.match(text):
        return False
    try:
        value = from_json(text, "")
    except BadRecord:
        return False
    first = value[0] if isinstance(value, list) else value
    role = first.get("role", first.get("from"))
    return isinstance(role, str) and (role in _ROLES or any(key in first for key in _BODIES))


def messages_of(turns: Any, name: str) -> list[Message]:
    """The messages in field `name`, which holds a list of them, one alone, or JSON text."""
    turns = from_json(turns, f"field {quote(name)}")
    if isinstance(turns, Mapping):
        turns = [turns]
    if not isinstance(turns, list):
        raise BadRecord(
            f"field {quote(name)} holds {shown(turns)}, not a list of messages. Mend the record."
        )
    return list(map(_message, turns))


def conversation_of(
    record: Mapping[str, Any], messages: list[Message], first_answer: int, warn: Warn
) -> Conversation:
    """Adds the record's `CHAT_FIELDS`. Messages before number `first_answer` carry no loss."""
    if media := next((key for part in (record, *messages) for key in MEDIA if part.get(key)), None):
        raise BadRecord(
            f"it has {quote(media)}, and only text can be tokenized. Remove that key or the record."
        )
    # A tf.train.Example stores False as [0].
    if record.get("kto_tag") in (False, [0]):
        raise BadRecord('its "kto_tag" marks the answer as undesirable. Filter such records out.')
    if record.get("label") is False or record.get("label") == [0]:
        warn('"label" is false, and the answer is trained on. If it is unwanted, filter it out')
    if record.get("chosen") and messages and messages[-1]["role"] != "assistant":
        warn('"chosen" and "rejected" are not read. Name them, with the chat as "prompt"')
    if system := record.get("system"):
        opening = _message({"role": "system", "content": _stored_parts(system)})
        if not messages or messages[0]["role"] not in ("system", "developer"):
            messages, first_answer = [opening, *messages], first_answer + 1
        elif messages[0]["content"] != opening["content"]:
            warn('"system" is left out, as the chat has a system message of its own. Keep one')
    trained = [
        at
        for at, message in enumerate(messages)
        if _is_trained(message, warn) and at >= first_answer
    ]
    if not trained:
        raise BadRecord('it has no turn of role "assistant" to learn from. Mend or remove it.')
    return Conversation(messages, trained, _variables(record))


def _stored_parts(content: Any) -> Any:
    """Parses a list of parts that a `tf.train.Example` stores as JSON. Text is left as it is."""
    if isinstance(content, bytes) and content.startswith(b"[{"):
        with suppress(BadRecord):
            if all(map(_is_part, parts := from_json(content, ""))):
                return parts
    return content


def _is_trained(message: Message, warn: Warn) -> bool:
    key = next((key for key in _WEIGHTS if key in message), None)
    if message["role"] != "assistant":
        if key and message[key]:
            warn(f"{quote(key)} is ignored on a turn that is not the assistant's. Remove it")
        return False
    if key and message[key] not in (0, 1):
        raise BadRecord(
            f"a turn has {quote(key)} {shown(message[key])}, and loss is on or off. Give 0 or 1."
        )
    return not key or bool(message[key])


def _variables(record: Mapping[str, Any]) -> dict[str, Any]:
    tools = from_json(record.get("tools") or record.get("functions") or [], 'field "tools"')
    given = from_json(record.get("chat_template_kwargs") or {}, 'field "chat_template_kwargs"')
    if not isinstance(given, Mapping | None):
        raise BadRecord(f'field "chat_template_kwargs" holds {shown(given)}, not a dict. Mend it.')
    variables = dict(given or {})
    if tools:
        variables["tools"] = list(map(_tool, tools if isinstance(tools, list) else [tools]))
    return variables


def _tool(tool: Any) -> Any:
    if isinstance(tool, str) and tool.lstrip().startswith("{"):
        tool = from_json(tool, "a tool")
    is_bare = isinstance(tool, Mapping) and "name" in tool and "function" not in tool
    if is_bare and tool.get("type", "function") == "function":
        return {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}
    return tool


def _message(turn: Any) -> Message:
    items = turn.items() if isinstance(turn, Mapping) else ()
    message = {key: value for key, value in items if value is not None}
    named = message.get("role", message.get("from"))
    content = message.get("content", message.get("value"))
    calls = _calls(message.pop("tool_calls", None) or [])
    if older := message.pop("function_call", None):  # some logs repeat a call under this older key
        made = [call["function"] for call in calls]
        calls += [call for call in _calls(older) if call["function"] not in made]
    reasoning = next((message[key] for key in _REASONING if message.get(key)), "")
    refusal = message.pop("refusal", "")
    if not isinstance(named, str) or (content is None and not (calls or reasoning or refusal)):
        raise BadRecord(
            f'it has the message {shown(turn)}. Give each message a "role" and a "content" as text.'
        )
    named = named.strip()
    role = _ROLES.get(named.lower(), named)
    if isinstance(content, list) and (role != "tool" or all(map(_is_part, content))):
        content, thought, more = _parts(content)
        reasoning, calls = reasoning or thought, calls + more
    elif role in ("tool", "ipython") and not isinstance(content, str):
        content = json.dumps(content, ensure_ascii=False, default=str)
    content = as_text("" if content is None else content, 'the "content" of a message')
    if named.lower() == "function_call" and not calls:
        content, calls = _spelled_calls(content)
    message |= {"role": role, "content": content + as_text(refusal, 'a "refusal"')}
    if reasoning:  # templates read it under either name
        message |= dict.fromkeys(_REASONING[:2], as_text(reasoning, "the reasoning of a message"))
    if calls:
        message["tool_calls"] = calls
    return message


def _is_part(part: Any) -> bool:
    """Whether a list's item is a content part, as opposed to data that a tool returned."""
    kinds = (*_TEXT_PARTS, "image", "image_url")
    return isinstance(part, Mapping) and part.get("type") in kinds


def _parts(parts: list[Any]) -> tuple[str, str, list[Message]]:
    """The text, the reasoning and the tool calls in a content that is a list of parts."""
    text, reasoning, calls = "", "", []
    for part in parts:
        part = part if isinstance(part, Mapping) else {"text": part}
        kind = str(part.get("type") or "text")
        value = next((part[k] for k in ("text", "value", kind) if part.get(k) is not None), None)
        if kind in _TEXT_PARTS:
            text += as_text(value, "a part of a message")
        elif kind in _REASONING:
            reasoning += as_text(value, "a part of a message")
        elif kind == "tool_call":
            calls += _calls(part if value is None else value)
        else:
            raise BadRecord(
                f"a message has a part of type {quote(kind)}, and only text, reasoning and tool "
                "calls can be tokenized. Mend or remove the record."
            )
    return text, reasoning, calls


def _spelled_calls(value: str) -> tuple[str, list[Message]]:
    """ShareGPT's "function_call" turn is JSON, which may follow a thought or stand in tags."""
    if not value.lstrip().startswith(("{", "[")) and "</tool_call>" in value:
        calls = [call for text in _TAGGED_CALL.findall(value) for call in _calls(text)]
        return _TAGGED_CALL.sub("", value).strip(), calls
    if value.lstrip().startswith("<think>"):
        thought, closing, value = value.partition("</think>")
        return thought + closing, _calls(value)
    return "", _calls(value)


def _calls(stored: Any) -> list[Message]:
    calls = from_json(stored, "a tool call")
    return list(map(_call, calls if isinstance(calls, list) else [calls]))


def _call(stored: Any) -> Message:
    stored = from_json(stored, "a tool call")
    items = stored.items() if isinstance(stored, Mapping) else ()
    call = {key: value for key, value in items if value is not None}
    function = from_json(call.get("function", call), "a tool call")
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise BadRecord(f'it has the tool call {shown(stored)}. Give the call a "name".')
    what = f"the call of {quote(function['name'])}"
    arguments = from_json(function.get("arguments") or function.get("parameters") or {}, what)
    if not isinstance(arguments, Mapping):
        raise BadRecord(f"{what} has the arguments {shown(arguments)}. Give a JSON object.")
    rest = {k: v for k, v in call.items() if k not in ("name", "arguments", "parameters")}
    function = {"name": function["name"], "arguments": dict(arguments)}
    return rest | {"type": "function", "function": function}
