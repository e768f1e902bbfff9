"""The keys of a source that say which parts of a record are trained on."""

from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    JsonValue,
    StrictBool,
    StrictInt,
    StrictStr,
    WithJsonSchema,
    field_validator,
)

from grainmix.errors import quote, shown
from grainmix.recipe.validation import Invalid, Model

_STRING = {"type": "string"}
_Fields = Annotated[
    str | tuple[str, ...],
    WithJsonSchema({"anyOf": [_STRING, {"type": "array", "items": _STRING, "minItems": 1}]}),
]
_Variables = Annotated[dict[str, JsonValue], WithJsonSchema({"type": "object"})]


class FieldKeys(Model):
    """Names the fields that hold a record's text or tokens, and says where loss falls."""

    field: StrictStr | None = None
    """The field with the text or tokens. By default the only field, or one of the usual names."""
    prompt: _Fields | None = None
    """The field with the prompt, or a list of fields that make it up. Alone, it is for RL."""
    completion: StrictStr | None = None
    """The field with the completion. Goes with `prompt`."""
    messages: StrictStr | None = None
    """The field with a chat. Loss falls on the assistant's turns."""
    chosen: StrictStr | None = None
    """The field with the better answer of a preference pair. Goes with `rejected`."""
    rejected: StrictStr | None = None
    """The field with the worse answer of a preference pair. Goes with `chosen`."""
    max_prompt_length: Annotated[StrictInt, Field(gt=0)] | None = None
    """For a source of prompts alone: a prompt with more tokens is dropped, and counted."""
    as_chat: StrictBool | None = None
    """True makes a text prompt and its answer a chat. False keeps messages in JSON text as text."""
    chat_template: StrictStr | None = None
    """A Jinja template, or its file, to use in place of the tokenizer's. Implies `as_chat`."""
    chat_template_kwargs: _Variables | None = None
    """Variables for the template. A record's own `chat_template_kwargs` take precedence."""
    train_on: Literal["answers", "last_answer", "all"] = "answers"
    """Where loss falls: on every answer, on a chat's last answer, or on every token."""
    allow_unused: tuple[StrictStr, ...] = ()
    """The parts of a record, such as "system" or "tools", that may be left out of training."""

    @property
    def has_answers(self) -> bool:
        """Whether records are prompts with completions, chats or preference pairs."""
        return not (self.completion is None and self.messages is None and self.chosen is None)

    @property
    def has_prompts_alone(self) -> bool:
        return self.prompt is not None and not self.has_answers

    @property
    def names_fields(self) -> bool:
        return self.field is not None or self.prompt is not None or self.has_answers

    @field_validator("prompt", mode="before")
    @classmethod
    def _check_prompt(cls, value: Any) -> Any:
        names = value if isinstance(value, list | tuple) else [value]
        if value is not None and not (names and all(isinstance(name, str) for name in names)):
            raise Invalid(f"is {shown(value)}. Give the name of a field, or a list of names.")
        return names[0] if len(names) == 1 else tuple(names)

    def misplaced_keys(self) -> set[str]:
        """The keys that are set and mean nothing for this kind of record."""
        if self.has_answers or self.has_prompts_alone:
            has_no_mask = self.chosen is not None or self.has_prompts_alone
            return {"train_on"} if has_no_mask and self.train_on != "answers" else set()
        is_set = {
            "chat_template": self.chat_template is not None,
            "chat_template_kwargs": self.chat_template_kwargs is not None,
            "as_chat": self.as_chat,
            "train_on": self.train_on == "last_answer",
        }
        return {key for key, found in is_set.items() if found}

    def check_fields(self) -> None:
        """Checks a source that has the keys of its groups filled in."""
        if (self.chosen is None) != (self.rejected is None):
            raise Invalid('has only one of "chosen" and "rejected". Name both fields.')
        if self.chosen is not None:
            for key in ("field", "completion", "messages"):
                if getattr(self, key) is not None:
                    raise Invalid(
                        f'has {quote(key)} beside "chosen" and "rejected". Name what comes before '
                        'the two answers as "prompt", or leave it out.'
                    )
        elif self.prompt is None and self.completion is not None:
            raise Invalid('has only one of "prompt" and "completion". Name both fields.')
        if sum(name is not None for name in (self.field, self.prompt, self.messages)) > 1:
            raise Invalid('has more than one of "field", "prompt" and "messages". Keep one.')
        if self.max_prompt_length and not self.has_prompts_alone:
            cause = 'applies only to a source that names a "prompt" and no answer.'
            cause += " Name its prompt alone, or remove this key."
            raise Invalid(cause, "max_prompt_length")
        if misplaced := self.misplaced_keys():
            if self.has_answers or self.has_prompts_alone:
                kind = "preference pairs" if self.has_answers else "prompts alone"
                raise Invalid(f"does not apply to {kind}. Remove it.", "train_on")
            remedy = 'Name the source\'s "messages", or its "prompt" and "completion".'
            raise Invalid(f"applies only to chats. {remedy}", min(misplaced))
