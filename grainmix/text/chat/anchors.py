"""Finding where a template put each part of a conversation.

The conversation is rendered a second time, with a unique anchor at the end of each text and of
each call's name. An anchor that does not come out shows that the template left that part out.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from grainmix.text.chat.messages import Message

_ANCHOR = re.compile(r"zq7x(\d+)([a-z])(\d+)x7qz")
_LAST_TAG = re.compile(r"(</?[\w|]+>|/no_?think|/think)$")


class Anchor(NamedTuple):
    """Stands for the end of one part of a conversation."""

    message: int
    kind: str
    call: int = 0

    @property
    def marker(self) -> str:
        """The anchor's text, made of letters and digits so that no escaping changes it."""
        return f"zq7x{self.message}{self.kind}{self.call}x7qz"


TEXT, REASONING, THOUGHT, CALL, OPEN, CLOSE = "trhcoe"
"""The kinds of parts. A thought is reasoning that the content holds, up to a `</think>`."""


def anchored(at: int, message: Message) -> tuple[Message, list[Anchor]]:
    """Message number `at` with anchors, and the parts that they stand for."""
    message, parts = dict(message), []

    def with_anchor(text: str, kind: str, call: int = 0) -> str:
        # Templates trim text and look at the tag that ends it, so the anchor goes before those.
        if not (body := text.rstrip()):
            return text
        tag = _LAST_TAG.search(body[-32:]) if body[-1] in ">k" else None
        end = len(body[: -len(tag[0])].rstrip() or body) if tag else len(body)
        parts.append(Anchor(at, kind, call))
        return text[:end] + parts[-1].marker + text[end:]

    if reasoning := message.get("reasoning_content"):
        keys = {"reasoning_content", "thinking", "reasoning"} & message.keys()
        message |= dict.fromkeys(keys, with_anchor(reasoning, REASONING))
    thought, closing, text = "", "", message["content"]
    if message["role"] == "assistant":
        thought, closing, text = text.rpartition("</think>")
    if thought.replace("<think>", "").strip():
        thought = with_anchor(thought, THOUGHT)
    message["content"] = thought + closing + with_anchor(text, TEXT)
    if calls := message.get("tool_calls"):
        names = [with_anchor(call["function"]["name"], CALL, k) for k, call in enumerate(calls)]
        message["tool_calls"] = [
            call | {"function": call["function"] | {"name": name}}
            for call, name in zip(calls, names, strict=True)
        ]
    return message, parts


def places(with_anchors: str, text: str) -> Iterator[tuple[Anchor, int]]:
    """Each anchor of one rendering, and its place in `text`, the rendering without anchors."""
    start = place = 0
    for match in _ANCHOR.finditer(with_anchors):
        before, start = with_anchors[start : match.start()], match.end()
        # The renderings differ only if a template trims around a generation mark.
        while (found := text.find(before, place)) < 0:
            before = before[len(before) // 2 + 1 :]
        place = found + len(before)
        yield Anchor(int(match[1]), match[2], int(match[3])), place


def after(part: Anchor, with_anchors: str) -> str | None:
    """What follows a part in a rendering, or None if the part is not in it."""
    _, found, rest = with_anchors.partition(part.marker)
    return without(rest) if found else None


def without(with_anchors: str) -> str:
    """A rendering with its anchors removed."""
    return _ANCHOR.sub("", with_anchors)
