"""The keys of a source that say which of its records are used, and in which order."""

import math
import os
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PlainValidator,
    PrivateAttr,
    StrictBool,
    StrictInt,
    StrictStr,
    WithJsonSchema,
)

from grainmix.errors import shown
from grainmix.limits import MAX_HOLDOUT, MAX_INLINE_ENTRIES
from grainmix.recipe.conditions import Filter, as_tuple
from grainmix.recipe.validation import Model
from grainmix.recipe.values import Count, SampleSize, parse_count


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


def _parse_holdout(value: Any) -> int:
    with suppress(ValueError):
        if (count := parse_count(value)) <= MAX_HOLDOUT:
            return count
    raise ValueError(f"found {shown(value)}. Give a number of records, from 0 to {MAX_HOLDOUT:,}.")


Holdout = Annotated[Count, BeforeValidator(_parse_holdout)]


def _parse_records(value: Any) -> Any:
    if isinstance(value, str | os.PathLike) and os.fspath(value).strip():
        return os.fspath(value)
    if entries := as_tuple(value):  # pandas holds whole numbers as floats once a value is missing
        present = (entry for entry in entries if not (type(entry) is float and math.isnan(entry)))
        entries = tuple(int(e) if type(e) is float and e.is_integer() else e for e in present)
    if entries is None or not all(type(entry) in (str, int) for entry in entries):
        raise ValueError(
            f"found {shown(value)}. Give the path of a text file, or a list of places or keys."
        )
    if len(entries) > MAX_INLINE_ENTRIES:
        raise ValueError(
            f"has {len(entries):,} entries, and every checkpoint holds the mixture. Put a list of "
            f"over {MAX_INLINE_ENTRIES:,} in a text file, one entry a line, and give its path."
        )
    return entries


_ENTRIES = {"type": "array", "items": {"type": ["string", "integer"]}}
_Records = Annotated[
    str | tuple[str | int, ...],
    PlainValidator(_parse_records),
    WithJsonSchema({"anyOf": [{"type": "string", "minLength": 1}, _ENTRIES]}),
]


class Exclude(Model):
    """What a source leaves out. It may be edited during a run."""

    files: tuple[StrictStr, ...] = ()
    """Files, folders or patterns, from the folder that the files share or from the mixture's."""
    records: _Records = ()
    """A list, or a text file with one entry a line. An entry is "<file>:<index in file>"."""
    key: StrictStr | None = None
    """A field, such as "id". The entries of `records` are then values of this field."""
    shared: StrictBool = False
    """True if the entries are also meant for other data, so that they need not match."""

    _owner: str | None = PrivateAttr(None)

    @property
    def owner(self) -> str | None:
        """The group that a source has this from, "" for the top, or None if it is the source's."""
        return self._owner

    def owned_by(self, owner: str) -> Self:
        copy = self.model_copy()
        copy._owner = owner
        return copy

    def options(self) -> dict[str, Any]:
        """Written out on one source, a group's entries are also meant for other data."""
        return super().options() | ({} if self._owner is None else {"shared": True})


def _as_several(value: Any) -> Any:
    return () if value is None else value if isinstance(value, list | tuple) else (value,)


_Excludes = Annotated[
    tuple[Exclude, ...],
    BeforeValidator(_as_several, json_schema_input_type=Exclude | list[Exclude] | None),
]


class SelectionKeys(Model):
    """Chooses a source's records and their order."""

    shuffle: Shuffle = True
    """"blocks" shuffles runs of neighbouring records, and false keeps the stored order."""
    new_files: NewFiles = "ignore"
    """Whether files that come to match the path during a run join the current pass."""
    restart: Annotated[StrictInt, Field(ge=0)] = 0
    """A change of this number starts the source afresh, so that it repeats what it gave."""
    reshuffle: Annotated[StrictInt, Field(ge=0)] = 0
    """A change of this number gives a new order to what is unread."""
    exclude: _Excludes = ()
    """Files and records that are not delivered. A list of such objects adds up."""
    filter: Filter = ()
    """Conditions that a record must meet, such as [["score", ">=", 3]]."""
    sample: SampleSize | None = None
    """A random subset, the same in every pass: a number of records, or a percentage like "10%"."""
    holdout: Holdout = 0
    """How many records, chosen at random, are never trained on. `validation()` delivers them."""

    @property
    def excluded_files(self) -> list[str]:
        """The entries of every `exclude.files`."""
        return [entry for one in self.exclude for entry in one.files]

    @property
    def lists(self) -> list[Exclude]:
        """The exclusions that list records."""
        return [one for one in self.exclude if one.records]
