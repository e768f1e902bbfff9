"""Finding each turn, and each text of a turn, in what a template makes of a conversation."""

import bisect
import difflib
import itertools
import re
from collections.abc import Iterator

from grainmix.errors import quote
from grainmix.formats.records import BadRecord
from grainmix.text.chat import anchors
from grainmix.text.chat.anchors import CALL, CLOSE, OPEN, REASONING, TEXT, THOUGHT, Anchor
from grainmix.text.chat.conversation import Conversation
from grainmix.text.chat.template import TAG, ChatTemplate
from grainmix.text.fields import as_text
from grainmix.text.unused import Report, Unused

Span = tuple[int, int]

OTHER_TEMPLATE = 'Use a "chat_template" that has a place for it'

_ATOM = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)
"""A tag, a word or a character. Renderings are compared atom by atom, so no tag is cut."""
_MARKS = {"_open": Anchor(0, OPEN).marker, "_close": Anchor(0, CLOSE).marker}
_TAIL = 400
"""How many characters at the end of a generation prompt are searched for in the text."""


class Rendering:
    """One conversation under one template: its text, and where each of its parts is."""

    def __init__(self, template: ChatTemplate, conversation: Conversation) -> None:
        self._template = template
        self._messages, trained, self._variables = conversation
        self._trained = set(trained)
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

    def check_parts(self, report: Report) -> None:
        """A record is bad if the template leaves out a text or a call, or reasoning with loss."""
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
            elif part.kind != TEXT:
                # Reasoning models are not shown what they thought in earlier turns.
                if part.message in self._trained:
                    report(self._unused_reasoning(part))
                continue
            elif "tool_calls" in message:
                if part.marker in self._window(part.message, part.message + 1):
                    if part.message in self._trained:  # as the last turn, it is shown as reasoning
                        report(self._unused_reasoning(part))
                    continue
                where = f"the text beside the call in {where}"
            raise BadRecord(
                f"the chat template leaves out {where}. {OTHER_TEMPLATE}, or mend the record."
            )

    def _unused_reasoning(self, part: Anchor) -> Unused:
        if part.marker not in self._window(part.message, part.message + 1):
            return Unused("reasoning", "the chat template leaves out reasoning", OTHER_TEMPLATE)
        cause = (
            "the chat template leaves out the reasoning of turns before the last, so these turns "
            "would teach answering without it"
        )
        return Unused("reasoning", cause, 'Set "train_on": "last_answer"')

    def origin(self, at: int, key: str) -> int | None:
        """Where the text `key` of message `at` starts, or None if the template rewrites it.

        If the template trims the text, this is where the untrimmed text would start.
        """
        whole, kinds = self._messages[at][key], (TEXT, THOUGHT) if key == "content" else REASONING
        for part in reversed(self._parts[at]):
            if part.kind in kinds and part in self._places:
                rest = anchors.after(part, self._anchored[at][key]) or ""
                origin = self._places[part] - len(whole) + len(rest)
                lead = len(whole) - len(whole.lstrip())
                return origin if self.text.startswith(whole.strip(), origin + lead) else None
        return None

    def marked_spans(self) -> Iterator[Span]:
        """The template's `{% generation %}` blocks that belong to turns with loss."""
        turns, trained = self._by_role["assistant"], self._trained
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

    def turn_spans(self) -> Iterator[Span]:
        """Each answer with loss, from the end of its generation prompt through its stop token."""
        stop = 0
        for at in filter(self._trained.__contains__, self._by_role["assistant"]):
            start = max(stop, self._start(at))
            yield start, (stop := self._stop(at, start))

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

    def _stop(self, at: int, start: int) -> int:
        """Where a turn ends, which is after its stop token if it has one."""
        template, text = self._template, self.text
        closing, message = template.closing, self._messages[at]
        is_plain = "tool_calls" not in message and str(closing) not in message["content"]
        last = self._places.get(Anchor(at, TEXT))
        if closing and is_plain and last and text.startswith(closing, last):
            return last + len(closing)  # the usual case, which needs no further rendering
        place, ending = self._tail(at, at + 1)
        common = _common_start(ending := ending.rstrip(), text, place)
        stop = max(start, place + len(common))
        if closing and (closed := text.rfind(closing, max(start, place), stop)) >= 0:
            return closed + len(closing)
        is_open_ended = not closing and any(template.openings)
        if common == ending and ending.endswith(template.special) and not is_open_ended:
            return stop
        # Either the closing token differs in mid-chat, or the next turn's first token is the stop.
        later = bisect.bisect_right(self._sorted, stop)
        limit = self._sorted[later] if later < len(self._sorted) else len(text)
        token = template.special_pattern.search(text, stop, limit)
        if token and (common != ending or not text[stop : token.start()].strip()):
            return token.end()
        opening = template.openings["tool_calls" in message]
        if opening and not text[stop:].strip():
            self.text += opening
            return len(self.text)
        return stop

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
