"""From a conversation to its text, and the spans of that text that carry loss."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from grainmix.errors import quote
from grainmix.formats.records import BadRecord
from grainmix.text.chat.conversation import Conversation
from grainmix.text.chat.escapes import escaped, may_spell
from grainmix.text.chat.flags import PIECES, unflagged_have_loss
from grainmix.text.chat.messages import Message
from grainmix.text.chat.template import TAG, ChatTemplate
from grainmix.text.chat.turns import OTHER_TEMPLATE, Rendering, Span
from grainmix.text.unused import Report, Unused, has_value

_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "environment")
_TOOL_KEYS = ("tools", "functions", "function_calls")
"""The keys of a message that only some templates read, such as OLMo's."""


class Chat(NamedTuple):
    """A rendered conversation."""

    text: str
    """It has a `BREAK` wherever a message spells a turn token."""
    spans: list[Span]
    """Where loss falls in `text`, in order."""
    template: ChatTemplate
    muted: list[int]
    """Where each part that is marked as without loss begins. No token of it carries loss."""


def render_chat(
    template: ChatTemplate, conversation: Conversation, defaults: Mapping[str, Any], report: Report
) -> Chat:
    """Renders a conversation whole, or says what the template leaves out.

    Args:
        defaults: The source's variables for the template. The conversation's take precedence.
    """
    template, messages, rendering = _checked(template, conversation, defaults, report, {})
    trained = conversation.trained
    spans, muted = [], []
    if any(messages[at]["role"] == "assistant" for at in trained):
        spans = list(rendering.marked_spans() if template.has_marks else rendering.turn_spans())
    if spans and not _is_stopped(template, rendering.text[slice(*spans[-1])]):
        cause = "no token with loss ends the assistant's turn, so stopping would not be taught"
        report(Unused("eos_token", cause, "End the turn with {{ eos_token }} in the chat template"))
    for at in trained:
        if PIECES in messages[at] or messages[at]["role"] != "assistant":
            for span, has_loss in _flagged_spans(template, rendering, messages[at], at):
                spans = sorted([*_outside(spans, span), *[span] * has_loss])
                muted += [] if has_loss else [span[0]]
    if not (spans := [(start, stop) for start, stop in spans if start < stop]):
        raise BadRecord(
            f"the chat template shows nothing to learn from. {OTHER_TEMPLATE}, or mend the record."
        )
    return Chat(rendering.text, spans, template, muted)


def render_prompt(
    template: ChatTemplate, conversation: Conversation, defaults: Mapping[str, Any], report: Report
) -> Chat:
    """Renders a conversation as at inference, up to where the model's answer begins."""
    asking = {"add_generation_prompt": True}
    template, _, rendering = _checked(template, conversation, defaults, report, asking)
    return Chat(rendering.text, [], template, [])


def _checked(
    template: ChatTemplate,
    conversation: Conversation,
    defaults: Mapping[str, Any],
    report: Report,
    fixed: Mapping[str, Any],
) -> tuple[ChatTemplate, list[Message], Rendering]:
    """The template that applies, the escaped messages, and a rendering that leaves nothing out."""
    messages, trained, variables = conversation
    if variables.get("tools"):
        template = template.for_tools or template
    tokens = template.turn_pattern
    messages = [escaped(m, tokens) if may_spell(m, tokens) else m for m in messages]
    variables = variables and escaped(variables, tokens)
    merged = {**defaults, **variables, **fixed}
    rendering = Rendering(template, Conversation(messages, trained, merged))
    rendering.check_parts(report)
    _check_variables(template, variables, defaults, report)
    _check_messages(template, messages, rendering.text, report)
    return template, messages, rendering


def _is_stopped(template: ChatTemplate, answer: str) -> bool:
    """Whether the text with loss of an answer has a token at which generation can stop."""
    end = answer.rstrip()[-64:]
    is_tagged = any(tag.end() == len(end) for tag in TAG.finditer(end))
    return is_tagged or bool(template.special_pattern.search(answer))


def _check_variables(
    template: ChatTemplate, own: Mapping[str, Any], defaults: Mapping[str, Any], report: Report
) -> None:
    """A template that has no switch for thinking loses nothing by a record's `enable_thinking`."""
    given = [key for key in own if key != "enable_thinking" and has_value(own[key])]
    for key in (*given, *defaults):
        if key not in template.words:
            report(Unused(key, f"the chat template makes no use of {quote(key)}", OTHER_TEMPLATE))


def _check_messages(
    template: ChatTemplate, messages: list[Message], text: str, report: Report
) -> None:
    speakers: dict[str, str] = {}
    for message in messages:
        if (role := message["role"]) not in _ROLES and role not in template.words:
            cause = f"role {quote(role)} is not known, so its turns would carry no loss"
            report(Unused(role, cause, 'Call it "assistant" if it is the model', is_stray=True))
        if len(message) == 2:  # only a role and a content
            continue
        for key in _TOOL_KEYS:
            if key in message and key not in template.words and has_value(message[key]):
                cause = f"the chat template makes no use of a message's {quote(key)}"
                report(Unused(key, cause, OTHER_TEMPLATE))
        if role in ("user", "assistant") and (name := str(message.get("name", ""))):
            first = speakers.setdefault(role, name)
            if name != first and not (name in text and first in text):
                cause = 'the chat template leaves out the "name" that tells two speakers apart'
                report(Unused("name", cause, "Put the names in the content"))


def _flagged_spans(
    template: ChatTemplate, rendering: Rendering, message: Message, at: int
) -> Iterator[tuple[Span, bool]]:
    """The spans of a message whose loss is not that of its role, and whether each has loss."""
    is_answer, default = message["role"] == "assistant", unflagged_have_loss(message)
    texts = message.get(PIECES) or {"content": [(message["content"], None)]}
    for key, pieces in texts.items():
        whole = message.get(key, "")
        flags = [default if on is None else on for _, on in pieces]
        if not whole.strip() or all(on == is_answer for on in flags):
            continue
        origin = rendering.origin(at, key)
        if origin is None and key != "content" and whole.strip() not in rendering.text:
            continue  # reasoning that is not shown
        edges = list(itertools.accumulate((len(text) for text, _ in pieces), initial=0))
        if origin is None or edges[-1] != len(whole):
            raise BadRecord(
                f"the chat template rewrites message {at}, so the flags in it cannot be placed. "
                "Store the text as the template shows it."
            )
        first, last = len(whole) - len(whole.lstrip()), len(whole.rstrip())
        if rendering.text.startswith(whole, origin):
            first, last = 0, len(whole)
        if not is_answer and flags[-1] and (closing := template.closing):
            is_closed = rendering.text.startswith(closing, origin + last)
            edges[-1] = last = last + len(closing) * is_closed
        for (start, stop), on in zip(itertools.pairwise(edges), flags, strict=True):
            if on != is_answer and max(start, first) < min(stop, last):
                yield (origin + max(start, first), origin + min(stop, last)), on


def _outside(spans: list[Span], hole: Span) -> Iterator[Span]:
    """What is left of `spans` when `hole` is taken out."""
    for start, stop in spans:
        sides = (start, min(stop, hole[0])), (max(start, hole[1]), stop)
        yield from (side for side in sides if side[0] < side[1])
