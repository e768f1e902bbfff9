"""Chat templates: running one in a sandbox, and learning which form of messages it reads."""

import datetime
import functools
import itertools
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from jinja2 import sandbox

from grainmix.errors import printable
from grainmix.formats.records import BadRecord
from grainmix.state.fingerprint import digest_of
from grainmix.text.chat.escapes import BREAK
from grainmix.text.chat.messages import Message
from grainmix.text.fields import Unusable

TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]+\]")
"""What a token of a template looks like, whether or not the tokenizer calls it special."""

_REASONING_TAG = re.compile(r"(?i)think|thought|reason|<\|channel>|<channel\|>")
_GENERATION = re.compile(r"(\{%[-+]?)\s*(end)?generation\s*([-+]?%\})")
_TODAY = datetime.datetime(2025, 1, 1)
"""The date that templates see. It is fixed, so that a record renders the same on every day."""

_USUAL_ROLES = {"developer": "system", "ipython": "tool", "environment": "tool"}
_SYSTEM: Message = {"role": "system", "content": "Sx"}
_ASK: Message = {"role": "user", "content": "Qx"}
_ANSWER: Message = {"role": "assistant", "content": "Ax"}
_THINKER: Message = _ANSWER | {"reasoning_content": "Tx", "thinking": "Tx"}
_FUNCTION = {"name": "Fx", "arguments": {"Kx": "Vx"}}
_CALLS = [{"id": "call12345", "type": "function", "function": _FUNCTION}]
_CALL: Message = {"role": "assistant", "content": "", "tool_calls": _CALLS}
_RESULT: Message = {"role": "tool", "content": "Rx", "name": "Fx", "tool_call_id": "call12345"}


class Dialect(NamedTuple):
    """How the messages that a template expects differ from the form in `messages.py`."""

    parts: bool = False
    """Content is a list of parts."""
    flat_calls: bool = False
    """A call's name and arguments are not inside a `function`."""
    null_content: bool = False
    """A turn with only calls has None for its content."""
    text_arguments: bool = False
    """A call's arguments are JSON text."""


@dataclass(frozen=True)
class ChatTemplate:
    """A Jinja template, with what it needs to know of its tokenizer."""

    source: str
    variables: Mapping[str, str] = field(default_factory=dict)
    """The special tokens that the template may name, such as `eos_token`."""
    special: tuple[str, ...] = ()
    """Every special token. One of them ends a turn."""
    for_tools: "ChatTemplate | None" = None
    """The template to use instead for a chat with tools."""
    saved_as: str | None = None
    """The identity that checkpoints hold for this template, if not the digest of `source`."""

    @property
    def identity(self) -> str:
        return self.saved_as or digest_of(self.source.replace("\r\n", "\n").removesuffix("\n"))

    @functools.cached_property
    def has_marks(self) -> bool:
        """Whether the template has `{% generation %}` marks, which say where loss falls."""
        return bool(_GENERATION.search(re.sub(r"(?s)\{#.*?#\}", "", self.source)))

    @functools.cached_property
    def words(self) -> frozenset[str]:
        """The words in the template's source, which include every variable and role it names."""
        return frozenset(re.findall(r"\w+", self.source))

    @functools.cached_property
    def special_pattern(self) -> re.Pattern[str]:
        return any_of(self.special)

    @functools.cached_property
    def turn_pattern(self) -> re.Pattern[str]:
        """Finds the tokens that open or close a turn or a chat, and `BREAK`.

        The tags around reasoning and calls are not among them, since answers spell those out.
        """
        dialect = self._dialect[0]
        chats = ([_SYSTEM, _ASK, _ANSWER, _ASK], [_ASK, _THINKER])
        plain = "".join(self._try(chat, dialect) for chat in chats)
        _, _, result = self._try([_ASK, _CALL, _RESULT, _ANSWER], dialect).rpartition("Vx")
        before, _, after = result.partition("Rx")
        around_result = [
            *self.special_pattern.findall(self._after("Vx", [_ASK, _CALL]))[-1:],
            *self.special_pattern.findall(before)[-1:],
            *self.special_pattern.findall(after),
        ]
        ends = [self.variables.get(key, "") for key in ("bos_token", "eos_token")]
        found = {*TAG.findall(plain), *self.special_pattern.findall(plain), *around_result, *ends}
        tokens = [t for t in found if len(t.strip()) > 1 and not _REASONING_TAG.search(t)]
        return any_of([BREAK, *tokens, *filter(None, self.openings)])

    def check_syntax(self) -> None:
        """Raises `Unusable` if the template is not valid Jinja."""
        _compiled(self.source)
        if self.for_tools:
            self.for_tools.check_syntax()

    def render(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        """The text of `messages`. The variables `_open` and `_close` stand at generation marks."""
        return self._render(messages, variables, self._dialect[0])

    @property
    def shows_arguments(self) -> bool:
        return self._dialect[1]

    @functools.cached_property
    def closing(self) -> str | None:
        """The special token that ends an answer, or None if only the next turn does."""
        ending = self._after("Ax", [_ASK, _ANSWER])
        between = self._after("Ax", [_ASK, _ANSWER, _ASK]).partition("Qx")[0]
        tokens = self.special_pattern.findall(ending)
        always = [token for token in tokens if token in between] or tokens
        if not always or (eos := self.variables.get("eos_token")) in always:
            return eos if always else None
        # Words after the answer are a header: some templates end every chat with a prompt.
        return str(always[0 if self.special_pattern.sub("", ending).strip() else -1])

    @functools.cached_property
    def openings(self) -> tuple[str, str]:
        """The special tokens that begin the turn after an answer, and the turn after a call."""
        after_answer = self._after("Ax", [_ASK, _ANSWER, _ASK])
        call = self._after("Vx", [_ASK, _CALL])
        after_call = self._after("Vx", [_ASK, _CALL, _RESULT]).removeprefix(call.rstrip())
        found = [self.special_pattern.match(text.lstrip()) for text in (after_answer, after_call)]
        first, second = (match[0] if match else "" for match in found)
        return first, second or first

    @functools.cached_property
    def _dialect(self) -> tuple[Dialect, bool]:
        """The first dialect that renders sample chats right, and whether call arguments appear."""
        as_text, as_parts = (self._try([_ASK, _ANSWER], Dialect(parts)) for parts in (False, True))
        parts = "Ax" not in as_text and "Ax" in as_parts
        for choice in itertools.product((False, True), repeat=3):
            text = self._try([_ASK, _CALL], Dialect(parts, *choice))
            if "Fx" in text and "Vx" in text and "{'Kx'" not in text and '\\"Kx' not in text:
                return Dialect(parts, *choice), True
        return Dialect(parts), "Vx" in self._try([_ASK, _CALL], Dialect(parts))

    def _after(self, word: str, messages: list[Message]) -> str:
        return self._try(messages, self._dialect[0]).partition(word)[2]

    def _try(self, messages: list[Message], dialect: Dialect) -> str:
        for opening in ([], [_SYSTEM]):  # some templates insist on a system message
            try:
                return self._render([*opening, *messages], {}, dialect)
            except Unusable:
                raise
            except BadRecord:
                continue
        return ""

    def _render(
        self, messages: list[Message], variables: Mapping[str, Any], dialect: Dialect
    ) -> str:
        template = _compiled(self.source)
        context = {"tools": None, "documents": None, "add_generation_prompt": False}
        spoken = [self._in_dialect(message, dialect) for message in messages]
        try:
            return str(template.render({**context, **self.variables, **variables}, messages=spoken))
        except Exception as error:
            cause = printable(error)
            raise BadRecord(f"the chat template refuses it ({cause}). Mend the record.") from None

    def _in_dialect(self, message: Message, dialect: Dialect) -> Message:
        role, content = message["role"], message["content"]
        message = dict(message)
        if role not in self.words:
            message["role"] = _USUAL_ROLES.get(role, role)
        if "value" in message:  # for templates that are written for ShareGPT's keys
            message["value"] = content
        if dialect.parts:
            message["content"] = [{"type": "text", "text": content}]
        if "tool_calls" in message:
            message["tool_calls"] = [_call_in(dialect, call) for call in message["tool_calls"]]
            if dialect.null_content and not content:
                message["content"] = None
        return message


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """A pattern that finds each of `tokens`, and prefers the longest."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _call_in(dialect: Dialect, call: Message) -> Message:
    function = call["function"]
    if dialect.text_arguments:
        function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
    return call | (function if dialect.flat_calls else {"function": function})


@functools.lru_cache(maxsize=32)
def _compiled(source: str) -> Any:
    """Templates come from the hub, so they run in a sandbox, set up as their authors expect."""
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals.update(raise_exception=_refuse, strftime_now=_TODAY.strftime)
    try:
        template = environment.from_string(_GENERATION.sub(_plain_jinja, source))
    except Exception as error:
        cause = f"line {getattr(error, 'lineno', 1)}: {printable(error)}"
        raise Unusable(f"the chat template is not valid ({cause}). Mend the template.") from None
    template.globals = dict(template.globals)  # every rendering copies these, and a dict is quicker
    return template


def _plain_jinja(tag: re.Match[str]) -> str:
    """A generation mark as a variable, between tags that trim whitespace as the mark does."""
    return f"{tag[1]} if 1 %}}{{{{ {'_close' if tag[2] else '_open'} }}}}{{% endif {tag[3]}"


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
