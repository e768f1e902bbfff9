"""Brings the messages of OpenAI, ShareGPT, TRL and others to the form that templates are given.

A message is a dict with a `role` and a text `content`. It may have `reasoning_content` and
`tool_calls`.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from grainmix.errors import quote, shown
from grainmix.formats.records import BadRecord
from grainmix.text.chat.calls import Call, calls_of, spelled_calls
from grainmix.text.chat.flags import PIECES, Piece, detailed, flag_of
from grainmix.text.fields import as_text, from_json

Message = dict[str, Any]

_CALLERS = ("function_call", "tool_call")
"""The roles of ShareGPT and ms-swift for a turn whose text is a call."""
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "chatgpt", *_CALLERS), "assistant"),
    **dict.fromkeys(("tool", "observation", "function"), "tool"),
    **dict.fromkeys(("function_response", "tool_response"), "tool"),
    "system": "system",
}
_CONTENT = 'the "content" of a message'
_REASONING = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_BODIES = ("content", "value", "tool_calls", "function_call")
_HAS_ROLE = re.compile(r'\s*(\[\s*"?)?\{.*"(role|from)\\?"\s*:', re.DOTALL)


def is_messages(value: Any) -> bool:
    """Whether a field holds one or more messages, as objects or as JSON text."""
    is_list = isinstance(value, list | tuple) or getattr(value, "dtype", None) == "O"
    first = value[0] if is_list and len(value) else value
    if isinstance(first, bytes):
        first = first.decode(errors="replace")
    return _spells_messages(first) if isinstance(first, str) else isinstance(first, Mapping)


def _spells_messages(text: str) -> bool:
    """Whether `text` is messages in JSON, rather than an answer such as `{"role": "pilot"}`."""
    if not _HAS_ROLE.match(text):
        return False
    try:
        value = from_json(text, "")
        first = from_json(value[0], "") if isinstance(value, list) else value
    except BadRecord:
        return False
    role = first.get("role", first.get("from"))
    has_body = any(key in first for key in _BODIES)
    return isinstance(role, str) and has_body and (role.lower() in _ROLES or first is not value)


def messages_of(turns: Any, name: str) -> list[Message]:
    """The messages in field `name`, which holds a list of them, one alone, or JSON text."""
    turns = from_json(turns, f"field {quote(name)}")
    if isinstance(turns, Mapping):
        turns = [turns]
    if not isinstance(turns, list):
        raise BadRecord(
            f"field {quote(name)} holds {shown(turns)}, not a list of messages. Mend the record."
        )
    messages: list[Message] = []
    for turn in turns:
        if isinstance(turn, str | bytes) and is_messages(turn):
            turn = from_json(turn, "a message")
        message = message_of(turn)
        last = messages[-1] if messages else {}
        # In ms-swift, each call of a turn is a message of its own.
        if turn.get("role") == "tool_call" and last.get("role") == "assistant":
            if (flag_of(message) is False) != (flag_of(last) is False):
                raise BadRecord("only some calls of a turn carry loss. Give them all one flag.")
            last["tool_calls"] = [*last.get("tool_calls", ()), *message.get("tool_calls", ())]
        else:
            messages.append(message)
    return messages


def message_of(turn: Any) -> Message:
    """One stored message in the usual form. Its other keys are kept for the template."""
    if type(turn) is dict and len(turn) == 2 and (message := _plain(turn)):
        return message
    items = turn.items() if isinstance(turn, Mapping) else ()
    message = {key: value for key, value in items if value is not None}
    named = message.get("role", message.get("from"))
    content = message.get("content", message.get("value"))
    calls = calls_of(message.pop("tool_calls")) if message.get("tool_calls") else []
    message.pop("tool_calls", None)
    if older := message.pop("function_call", None):  # some logs repeat a call under this older key
        made = [call["function"] for call in calls]
        calls += [call for call in calls_of(older) if call["function"] not in made]
    reasoning = next((message[key] for key in _REASONING if message.get(key)), "")
    refusal = message.pop("refusal", "")
    is_empty = content is None and not (calls or reasoning or refusal)
    if not isinstance(named, str) or (is_empty and "function_calls" not in message):
        raise BadRecord(
            f'it has the message {shown(turn)}. Give each message a "role" and a "content" as text.'
        )
    named = named.strip()
    role = _ROLES.get(named.lower(), named)
    said, thought = list[Piece](), list[Piece]()
    if isinstance(content, list) and (role != "tool" or all(map(is_part, content))):
        said, thought, more = _parts(content)
        content, calls = "".join(text for text, _ in said), calls + more
    elif role in ("tool", "ipython") and not isinstance(content, str):
        content = json.dumps(content, ensure_ascii=False, default=str)
    content = as_text("" if content is None else content, _CONTENT)
    if named.lower() in _CALLERS and not calls:
        content, calls = spelled_calls(content)
    message |= {"role": role, "content": content + as_text(refusal, 'a "refusal"')}
    if reasoning:
        thought = _parts(reasoning if isinstance(reasoning, list) else [reasoning], True)[1]
    if reasoning := thought and "".join(text for text, _ in thought):
        message |= dict.fromkeys(_REASONING[:2], reasoning)  # templates read it under either name
    if calls:
        message["tool_calls"] = calls
    if (said := detailed(message, content) or said) or thought:
        texts = {"content": [*said, (refusal, None)], "reasoning_content": thought}
        if flagged := {k: v for k, v in texts.items() if any(on is not None for _, on in v)}:
            message[PIECES] = flagged
    return message


def _plain(turn: dict[str, Any]) -> Message | None:
    """The quick way for the usual message, which is only a known role and its text."""
    named, text = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
    if type(named) is str and type(text) is str and named in _ROLES and named not in _CALLERS:
        return turn | {"role": _ROLES[named], "content": as_text(text, _CONTENT)}
    return None


def is_part(part: Any) -> bool:
    """Whether a list's item is a content part, as opposed to data that a tool returned."""
    kinds = (*_TEXT_PARTS, "image", "image_url")
    return isinstance(part, Mapping) and part.get("type") in kinds


def _parts(
    parts: list[Any], is_reasoning: bool = False
) -> tuple[list[Piece], list[Piece], list[Call]]:
    """The text, the reasoning and the tool calls in a list of parts."""
    said, thought, calls = list[Piece](), list[Piece](), list[Call]()
    for part in parts:
        part = part if isinstance(part, Mapping) else {"text": part}
        kind = str(part.get("type") or "text")
        keys = ("text", "value", "content", kind)
        value = next((part[key] for key in keys if part.get(key) is not None), None)
        if kind in _TEXT_PARTS or kind in _REASONING:
            if value is None:
                raise BadRecord(f'a message has the part {shown(part)}. Give the part a "text".')
            pieces = thought if is_reasoning or kind in _REASONING else said
            pieces.append((as_text(value, "a part of a message"), flag_of(part)))
        elif kind != "tool_call":
            raise BadRecord(
                f"a message has a part of type {quote(kind)}, and only text, reasoning and tool "
                "calls can be tokenized. Mend or remove the record."
            )
        elif flag_of(part) is False:
            raise BadRecord("a call has a flag of its own. Put the flag on the whole turn.")
        else:
            calls += calls_of(part if value is None else value)
    return said, thought, calls
