"""Chats: a template makes their text, and loss falls on what the model would generate in it."""

import bisect
import difflib
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from grainmix.errors import quote
from grainmix.formats.records import BadRecord
from grainmix.text.chat import anchors
from grainmix.text.chat.anchors import CALL, CLOSE, OPEN, TEXT, Part
from grainmix.text.chat.messages import Conversation, Warn
from grainmix.text.chat.template import ChatTemplate
from grainmix.text.fields import as_text

Span = tuple[int, int]

_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_ATOM = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]+\]|\w+|.", re.DOTALL)
"""A tag, a word or a character. Renderings are compared atom by atom, so no tag is cut."""
_MARKS = {"_open": Part(0, OPEN).anchor, "_close": Part(0, CLOSE).anchor}
_OTHER_TEMPLATE = 'Use a "chat_template" that has a place for it, or mend the record.'
_NO_STOP = (
    "no special token with loss ends the assistant's turn, so stopping is not taught. End the turn "
    "with one in the chat template"
)
_TAIL = 400
"""How many characters at the end of a generation prompt are searched for in the text."""


class Chat(NamedTuple):
    """A rendered conversation."""

    text: str
    spans: list[Span]
    """Where loss falls in `text`, in order."""
    template: ChatTemplate


def render_chat(template: ChatTemplate, conversation: Conversation, warn: Warn) -> Chat:
    """Renders a conversation. It is a bad record if the template leaves out a turn or a call."""
    if conversation.variables.get("tools"):
        template = template.for_tools or template
    rendering = _Rendering(template, conversation)
    rendering.check_parts(warn)
    _check_names(template, conversation, rendering.text, warn)
    spans = list(rendering.marked_spans() if template.has_marks else rendering.turn_spans(warn))
    if not any(start < stop for start, stop in spans):
        raise BadRecord(f"the chat template shows nothing to learn from. {_OTHER_TEMPLATE}")
    if template.has_marks and not template.special_pattern.search(rendering.text, *spans[-1]):
        warn(_NO_STOP)
    return Chat(rendering.text, spans, template)


def _check_names(template: ChatTemplate, conversation: Conversation, text: str, warn: Warn) -> None:
    for key in conversation.variables.keys() - template.words:
        warn(f"the chat template makes no use of {quote(key)}. Remove it, or change the template")
    for message in conversation.messages:
        if (role := message["role"]) not in _ROLES and role not in template.words:
            warn(f'role {quote(role)} carries no loss. If it is the model\'s, call it "assistant"')
        if role in ("user", "assistant") and str(message.get("name", "")) not in text:
            warn('the chat template leaves out the "name" of a speaker. Put it in the content')


class _Rendering:
    """One conversation under one template: its text, and where each of its parts is."""

    def __init__(self, template: ChatTemplate, conversation: Conversation) -> None:
        self._template = template
        self._messages, self._trained, self._variables = conversation
        self.text = as_text(template.render(self._messages, self._variables), "the chat")
        pairs = list(itertools.starmap(anchors.anchored, enumerate(self._messages)))
        self._anchored, self._parts = map(list, zip(*pairs, strict=True))
        marked = template.render(self._anchored, self._variables | _MARKS)
        if anchors.without(marked) != self.text:
            self._remove_noticed_anchors()
            marked = template.render(self._anchored, self._variables | _MARKS)
        found = anchors.places(marked, self.text)
        self._found = [(part, place) for part, place in found if part.message < len(pairs)]
        self._places = dict(reversed(self._found))  # the first place of each part
        self._sorted = sorted(self._places.values())
        self._by_role: dict[str, list[int]] = {"user": [], "assistant": []}
        for at, message in enumerate(self._messages):
            self._by_role.setdefault(message["role"], []).append(at)

    def _remove_noticed_anchors(self) -> None:
        """Drops anchors that change the rendering, as when the template compares a text."""
        messages = self._messages
        for at, message in enumerate(self._anchored):
            trial = [*messages[:at], message, *messages[at + 1 :]]
            if anchors.without(self._template.render(trial, self._variables)) != self.text:
                self._anchored[at], self._parts[at] = messages[at], []

    def check_parts(self, warn: Warn) -> None:
        for part in itertools.chain.from_iterable(self._parts):
            message = self._messages[part.message]
            if part in self._places and part.kind != CALL:
                continue
            where = f"message {part.message}, of role {quote(message['role'])}"
            if part.kind == CALL:
                function = message["tool_calls"][part.call]["function"]
                is_whole = self._template.shows_arguments or not function["arguments"]
                if part in self._places and is_whole:
                    continue
                what = "the arguments of " * (part in self._places)
                where = f"{what}the call of {quote(function['name'])} in {where}"
            elif part.kind != TEXT or "tool_calls" in message:
                # Reasoning models are not shown what they thought in earlier turns.
                if part.anchor in self._window(part.message, part.message + 1):
                    warn(
                        "the chat template leaves out the reasoning of turns before the last. To "
                        "train on it, make a record that ends with each such turn"
                    )
                    continue
                if part.kind != TEXT:
                    warn("the chat template leaves out reasoning. To train on it, change template")
                    continue
                where = f"the text beside the call in {where}"
            raise BadRecord(f"the chat template leaves out {where}. {_OTHER_TEMPLATE}")

    def marked_spans(self) -> Iterator[Span]:
        """The template's `{% generation %}` blocks that belong to turns with loss."""
        turns, trained = self._by_role["assistant"], set(self._trained)
        blocks: list[tuple[Span, set[int]]] = []
        start, latest, inside = 0, turns[0], set[int]()
        for part, place in self._found:
            if part.kind == OPEN:
                start, inside = place, set()
            elif part.kind == CLOSE:
                blocks.append(((start, place), inside or {latest}))
                inside = set()
            elif self._messages[part.message]["role"] == "assistant":
                inside.add(latest := part.message)
        for number, (span, owners) in enumerate(blocks):
            owners = {turns[number]} if len(blocks) == len(turns) else owners
            if owners <= trained:
                yield span
            elif owners & trained:
                raise BadRecord(
                    f"the chat template marks messages {min(owners)} to {max(owners)} as one, and "
                    "only some of them should carry loss. Join them, or give them one weight."
                )

    def turn_spans(self, warn: Warn) -> Iterator[Span]:
        """Each turn with loss, from the end of its generation prompt through its stop token."""
        stop = 0
        for at in self._trained:
            start = max(stop, self._start(at))
            stop, is_closed = self._stop(at, start)
            if not is_closed:
                warn(_NO_STOP)
            yield start, stop

    def _start(self, at: int) -> int:
        own = [self._places[part] for part in self._parts[at] if part in self._places]
        limit = min(own, default=len(self.text))
        place, prompt = self._tail(at, at, add_generation_prompt=True)
        if self.text.startswith(prompt, place, limit):
            return place + len(prompt)
        # The prompt may open a reasoning block that the turn lacks, or end the chat in its own way.
        place += (skipped := max(0, len(prompt) - _TAIL))
        wanted = _ATOM.findall(prompt[skipped:])
        found = _ATOM.findall(self.text, place, min(limit, place + len(prompt) - skipped + 40))
        match = difflib.SequenceMatcher(None, wanted, found, autojunk=False).find_longest_match()
        return place + len("".join(found[: match.b + match.size]))

    def _stop(self, at: int, start: int) -> tuple[int, bool]:
        """Where a turn ends, and whether a special token ends it."""
        template, text = self._template, self.text
        closing, message = template.closing, self._messages[at]
        is_plain = "tool_calls" not in message and str(closing) not in message["content"]
        last = self._places.get(Part(at, TEXT))
        if closing and is_plain and last and text.startswith(closing, last):
            return last + len(closing), True  # the usual case, which needs no further rendering
        place, ending = self._tail(at, at + 1)
        common = _common_start(ending := ending.rstrip(), text, place)
        stop = max(start, place + len(common))
        if closing and (closed := text.rfind(closing, max(start, place), stop)) >= 0:
            return closed + len(closing), True
        is_open_ended = not closing and any(template.openings)
        if common == ending and ending.endswith(template.special) and not is_open_ended:
            return stop, True
        # Either the closing token differs in mid-chat, or the next turn's first token is the stop.
        later = bisect.bisect_right(self._sorted, stop)
        limit = self._sorted[later] if later < len(self._sorted) else len(text)
        token = template.special_pattern.search(text, stop, limit)
        if token and (common != ending or not text[stop : token.start()].strip()):
            return token.end(), True
        opening = template.openings["tool_calls" in message]
        if opening and not text[stop:].strip():
            self.text += opening
            return len(self.text), True
        return stop, False

    def _tail(self, at: int, stop: int, **variables: bool) -> tuple[int, str]:
        """A place in the text, and what follows that place if the chat ends before `stop`.

        The place is that of the last part before message `stop`, or else the start of the text.
        """
        first = self._window_start(at)
        parts = [part for parts in self._parts[first:stop] for part in parts]
        parts = sorted(self._places.keys() & parts, key=self._places.__getitem__, reverse=True)
        window = self._window(at, stop, **variables) if parts else ""
        for part in parts:
            if (tail := anchors.after(part, window)) is not None:
                return self._places[part], tail
        if stop:
            return 0, self._template.render(self._messages[:stop], self._variables | variables)
        # The chat opens with an answer, and templates need a message to render a prompt.
        said = self._template.render([{"role": "assistant", "content": "Ax"}], self._variables)
        return 0, said.partition("Ax")[0]

    def _window_start(self, at: int) -> int:
        """The number of the last user or assistant message before message `at`."""
        return max(self._last("user", at), self._last("assistant", at), 0)

    def _window(self, at: int, stop: int, **variables: bool) -> str:
        """Renders a few messages around `at`, so that cost is linear in the number of turns."""
        first, question = self._window_start(at), self._last("user", at)
        system = 0 if self._messages[0]["role"] in ("system", "developer") else -1
        numbers = [*(k for k in (system, question) if 0 <= k < first), *range(first, stop)]
        variables = self._variables | variables
        try:
            return self._template.render([self._anchored[k] for k in numbers], variables)
        except BadRecord:  # the template needs more of the chat
            return self._template.render(self._anchored[:stop], variables)

    def _last(self, role: str, before: int) -> int:
        numbers = self._by_role[role]
        return numbers[k - 1] if (k := bisect.bisect_left(numbers, before)) else -1


def _common_start(ending: str, text: str, place: int) -> str:
    """As much of `ending` as `text` has at `place`, in whole atoms."""
    if text.startswith(ending, place):
        return ending
    pairs = zip(_ATOM.finditer(ending), _ATOM.finditer(text, place), strict=False)
    return ending[: next((a.start() for a, b in pairs if a[0] != b[0]), len(text) - place)]
