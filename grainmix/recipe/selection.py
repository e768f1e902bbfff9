"""The keys of a source that say which of its records are used, and in which order."""

from typing import Annotated, Any, Literal

from pydantic import PlainValidator, StrictStr, WithJsonSchema

from grainmix.errors import shown
from grainmix.recipe.validation import Model


def _parse_shuffle(value: Any) -> Any:
    if value is not True and value is not False and value != "blocks":
        raise ValueError(f'found {shown(value)}. Give true, false or "blocks".')
    return value


Shuffle = Annotated[
    bool | Literal["blocks"],
    PlainValidator(_parse_shuffle),
    WithJsonSchema({"enum": [True, False, "blocks"]}),
]
NewFiles = Literal["ignore", "adopt"]

INHERITED = ("shuffle", "new_files")
"""The keys that a source takes from the top of the mixture, unless the source has its own."""


class Exclude(Model):
    """What a source leaves out. It may be edited during a run."""

    files: tuple[StrictStr, ...] = ()
    """Names or patterns of files, relative to the folder that the source's files share."""


class SelectionKeys(Model):
    """Chooses a source's records and their order."""

    shuffle: Shuffle = True
    """"blocks" shuffles runs of neighbouring records, and false keeps the stored order."""
    new_files: NewFiles = "ignore"
    """Whether files that come to match the path during a run join the current pass."""
    exclude: Exclude | None = None
    """Files and records that are not delivered."""
