"""A record's messages with the fields beside them, such as `system` and `tools`."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from grainmix.errors import quote, shown
from grainmix.formats.records import BadRecord
from grainmix.text.chat.calls import tools_of
from grainmix.text.chat.flags import is_trained
from grainmix.text.chat.messages import Message, is_part, message_of
from grainmix.text.fields import from_json
from grainmix.text.unused import MEDIA, Report, Unused, as_flag, has_value

SYSTEM_FIELDS = ("system", "system_prompt")
CHAT_FIELDS = (
    *SYSTEM_FIELDS,
    *("tools", "functions", "chat_template_kwargs", "enable_thinking"),
    *("kto_tag", "label", "mask", "unmask", "loss_mask"),
    *MEDIA,
)
"""The fields beside a record's messages that have a meaning."""


class Conversation(NamedTuple):
    """What a chat template renders."""

    messages: list[Message]
    trained: list[int]
    """The numbers of the messages that carry loss."""
    variables: dict[str, Any]
    """The record's `tools`, `enable_thinking` and `chat_template_kwargs`."""


def conversation_of(
    fields: Mapping[str, Any], messages: list[Message], first_answer: int, report: Report
) -> Conversation:
    """Adds the record's `CHAT_FIELDS`. Messages before number `first_answer` carry no loss."""
    _check_unread(fields, messages, report)
    for key in SYSTEM_FIELDS:
        if not fields.get(key):
            continue
        opening = message_of({"role": "system", "content": _stored_parts(fields[key])})
        if not messages or messages[0]["role"] not in ("system", "developer"):
            messages, first_answer = [opening, *messages], first_answer + 1
        elif opening["content"].strip() not in messages[0]["content"]:
            cause = f"its {quote(key)} would be left out, as the chat has another system message"
            report(Unused(key, cause, "Keep only one of the two"))
    trained = [at for at in range(first_answer, len(messages)) if is_trained(messages[at], report)]
    if not trained:
        raise BadRecord('it has no turn of role "assistant" to learn from. Mend or remove it.')
    return Conversation(messages, trained, _variables(fields) if fields else {})


def _check_unread(fields: Mapping[str, Any], messages: list[Message], report: Report) -> None:
    """Reports media, the answers of a pair, and the masks that are given for a whole chat."""
    for part in (fields, *messages):
        for key in sorted(part.keys() & MEDIA):
            if has_value(part[key]):
                cause = f"it has {quote(key)}, and only text can be tokenized"
                report(Unused(key, cause, "Filter such records out", is_stray=True))
    if not fields:
        return
    if fields.get("chosen") and messages and messages[-1]["role"] != "assistant":
        remedy = 'Name "chosen" and "rejected", with the chat as "prompt"'
        report(Unused("chosen", 'its last answer is in "chosen", which is not read', remedy))
    masks = {
        "mask": "assistant" in str(fields.get("mask")).lower(),  # NeMo's roles without loss
        "unmask": as_flag(fields.get("unmask")),
        "loss_mask": has_value(fields.get("loss_mask")),
    }
    for key in filter(masks.get, masks):
        cause = f"its {quote(key)} is not read, so loss would fall on the assistant's turns"
        report(Unused(key, cause, 'Give each turn "train": true or false in its place'))


def _stored_parts(content: Any) -> Any:
    """Parses a list of parts that a `tf.train.Example` stores as JSON. Text is left as it is."""
    if isinstance(content, bytes) and content.startswith(b"[{"):
        with suppress(BadRecord):
            if all(map(is_part, parts := from_json(content, ""))):
                return parts
    return content


def _variables(fields: Mapping[str, Any]) -> dict[str, Any]:
    given = from_json(fields.get("chat_template_kwargs") or {}, 'field "chat_template_kwargs"')
    if not isinstance(given, Mapping | None):
        raise BadRecord(f'field "chat_template_kwargs" holds {shown(given)}, not a dict. Mend it.')
    variables = dict(given or {})
    if has_value(stored := fields.get("enable_thinking")):
        if (thinks := as_flag(stored)) is None:
            raise BadRecord(f'field "enable_thinking" holds {shown(stored)}. Give true or false.')
        variables.setdefault("enable_thinking", thinks)
    if tools := tools_of(fields.get("tools") or fields.get("functions") or []):
        variables["tools"] = tools
    return variables
