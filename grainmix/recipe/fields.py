"""The keys of a source that say which parts of a record are trained on."""

from typing import Self

from pydantic import StrictStr, model_validator

from grainmix.recipe.validation import Invalid, Model


class FieldKeys(Model):
    """Names the fields that hold a record's text or tokens."""

    field: StrictStr | None = None
    """The field with the text or tokens. By default "text", or a record's only field."""
    prompt: StrictStr | None = None
    """The field with the prompt, which carries no loss. Goes with `completion`."""
    completion: StrictStr | None = None
    """The field with the completion. Goes with `prompt`."""
    messages: StrictStr | None = None
    """The field with a chat. Loss falls on the assistant's turns."""

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        if (self.prompt is None) != (self.completion is None):
            raise Invalid('has only one of "prompt" and "completion". Name both fields.')
        if sum(name is not None for name in (self.field, self.prompt, self.messages)) > 1:
            raise Invalid('has more than one of "field", "prompt" and "messages". Keep one.')
        return self
