"""Joining a prompt to its answers, whose fields may repeat some or all of the prompt."""

from typing import Any

from grainmix.formats.records import BadRecord
from grainmix.text.chat.messages import Message, is_messages, messages_of
from grainmix.text.fields import from_json


def as_messages(value: str | list[Message] | None, role: str) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value or []


def history_of(stored: Any) -> list[Message]:
    """Alpaca's earlier turns, each a question and its answer."""
    rounds = from_json(stored or [], 'field "history"')
    if is_messages(rounds):
        return messages_of(rounds, "history")
    if not isinstance(rounds, list) or any(type(r) is not list or len(r) != 2 for r in rounds):
        raise BadRecord('field "history" is not a list of [question, answer]. Mend the record.')
    roles = ("user", "assistant")
    turns = [{"role": roles[k], "content": pair[k]} for pair in rounds for k in (0, 1)]
    return messages_of(turns, "history")


def without_repeats(
    opening: list[Message], answers: list[list[Message]], is_text: bool
) -> tuple[list[Message], list[list[Message]], bool]:
    """The messages before the answers, those of each answer, and whether the prompt is kept.

    Args:
        is_text: Whether the prompt `opening` was stored as text. Such a prompt gives way to the
            one that the two chats of a pair start with.
    """
    if 0 < (overlap := min(_overlap(opening, messages) for messages in answers)) < len(opening):
        answers = [opening[:-overlap] + messages for messages in answers]
    if common := _common(*answers) if len(answers) > 1 else restated(answers[0], opening):
        start = answers[0][:common]
        is_kept = set(_said(opening)) <= set(_said(start))
        if is_kept or (is_text and start[0]["role"] in ("system", "user")):
            return start, [messages[common:] for messages in answers], is_kept
    return opening, answers, True


def _common(chosen: list[Message], rejected: list[Message]) -> int:
    """How many messages two chats share at their start, leaving each chat at least one."""
    most = max(0, min(len(chosen), len(rejected)) - 1)
    return next((at for at in range(most) if chosen[at] != rejected[at]), most)


def restated(completion: list[Message], opening: list[Message]) -> int:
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


def _said(messages: list[Message]) -> list[tuple[str, str]]:
    return [(message["role"], message["content"].strip()) for message in messages]
