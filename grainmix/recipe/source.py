"""One entry of a mixture: a source of records, or a group of sources."""

import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    PlainValidator,
    StrictBool,
    StrictStr,
    WithJsonSchema,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from grainmix.errors import listing, quote, shown
from grainmix.recipe.fields import FieldKeys
from grainmix.recipe.files import FileKeys
from grainmix.recipe.selection import SelectionKeys
from grainmix.recipe.validation import Invalid
from grainmix.recipe.values import BY_NAME, Count, Epochs, Name, Slice, Weight

_STRING = {"type": "string", "minLength": 1}
_Patterns = Annotated[
    tuple[StrictStr, ...],
    WithJsonSchema({"anyOf": [_STRING, {"type": "array", "items": _STRING, "minItems": 1}]}),
]


def _as_patterns(value: Any) -> Any:
    patterns = value if isinstance(value, list | tuple) else [value] * (value is not None)
    if not all(_is_path(pattern) and os.fspath(pattern).strip() for pattern in patterns):
        raise ValueError(f"found {shown(value)}. Give a file, a folder or a pattern, or a list.")
    return tuple(map(os.fspath, patterns)) or None


def _parse_transform(value: Any) -> Any:
    if not (callable(value) or (isinstance(value, str) and value.strip())):
        raise ValueError(f"found {shown(value)}. Give the name of a transform, or a function.")
    return value


_Transform = Annotated[
    str | Callable[..., Any], PlainValidator(_parse_transform), WithJsonSchema(_STRING)
]


class SourceKeys(SelectionKeys, FieldKeys, FileKeys):
    """The keys of a source that may also stand on a group or at the top, as defaults."""

    path: _Patterns | None = None
    """A file, a folder or a pattern, or a list of them."""
    data: SkipJsonSchema[Any] = None
    """In place of `path`: an object with `__len__` and `__getitem__`, or a stream with a state."""
    attributes: Annotated[_Patterns | None, BeforeValidator(_as_patterns)] = None
    """Tables with a row for each record, in the same order. Filters and keys see their columns."""
    max_epochs: Epochs | None = None
    """How many passes may be read."""
    slice: Slice | None = None
    """The records to use, taken before shuffling: ":98%", "1000:"."""
    overflow: Literal["split", "truncate", "drop"] | None = None
    """What happens to this source's records when they are longer than a row."""
    mask_repeats: StrictBool = False
    """True takes the loss off a piece in which 1 to 13 tokens repeat 32 times or more in a row."""
    tokens: Count | None = None
    """The source's size, for planning without its files, and for its share if it has no weight."""
    same_tokenizer: StrictBool = False
    """True if the ids that `convert` or `pack` stored with another tokenizer fit the run."""
    transform: _Transform | None = None
    """A name from `Loader(transforms=...)`, or in Python a function, applied to each record."""

    def options(self) -> dict[str, Any]:
        """The keys that differ from their defaults, in the form that a file has."""
        options, excludes = super().options(), [one.options() for one in self.exclude]
        return (
            options | {"exclude": excludes if excludes[1:] else excludes[0]}
            if excludes
            else options
        )

    @model_validator(mode="before")
    @classmethod
    def _sort_out_path(cls, entry: Any) -> Any:
        """Accepts a bare path or dataset as an entry, and a dataset as a path."""
        parts = (entry.get("path"), entry.get("data")) if isinstance(entry, Mapping) else ()
        for part in (entry, *parts):
            if holds_splits(part):
                raise Invalid(
                    f"is a {type(part).__name__}, which holds splits ({listing(part)}). "
                    f"Pick one, as in dataset[{quote(next(iter(part), 'train'))}]."
                )
        if not isinstance(entry, Mapping):
            if not (_is_path(entry) or _is_dataset(entry)):
                return entry
            entry = {"path": entry}
        fields = dict(entry)
        path = fields.get("path")
        if _is_path(path):
            fields["path"] = (os.fspath(path),)  # type: ignore[arg-type]
        elif isinstance(path, list | tuple) and (not path or any(map(_is_path, path))):
            fields["path"] = tuple(os.fspath(item) if _is_path(item) else item for item in path)
        elif _is_dataset(path) and fields.get("data") is None:
            fields["data"] = fields.pop("path")
        return fields

    @model_validator(mode="after")
    def _check_place(self) -> Self:
        if self.path is not None and self.data is not None:
            raise Invalid('has both "path" and "data". Keep one.')
        if self.path is not None and not (self.path and all(p.strip() for p in self.path)):
            raise Invalid("is empty. Give a file, a folder or a pattern.", "path")
        if self.data is not None and not (_is_dataset(self.data) or is_stream(self.data)):
            raise Invalid(
                "has no __len__ and __getitem__, and is no stream that can save its place. Give a "
                "list, a dataset, a grain.IterDataset or a function of (lane, lanes).",
                "data",
            )
        return self


class Source(SourceKeys):
    """One entry of a mixture: where its records come from, how to read them, and their weight.

    Its keyword arguments are the keys of a source in the mixture file. An entry with `sources` is
    a group, whose other keys are the defaults of its members.

    Examples:
        >>> Source(path="web/*.parquet", weight=3, field="content").path
        ('web/*.parquet',)
    """

    sources: Annotated[dict[Name, "Source"], BY_NAME] | None = None
    """The members of a group, which split its weight."""
    weight: Weight | None = None
    """Relative to the entry's siblings. 0 is the same as absence."""
    keep_share: StrictBool = False
    """On a group: when a member reaches its cap, its share goes to the other members."""

    def options(self) -> dict[str, Any]:
        """Also has three keys wherever they are spelled out, since a run's digests count on it."""
        spelled_out = self.model_fields_set & {"shuffle", "new_files", "holdout"}
        return super().options() | {key: getattr(self, key) for key in sorted(spelled_out)}

    @model_validator(mode="after")
    def _check_group(self) -> Self:
        if self.keep_share and self.sources is None:
            raise Invalid("applies only to a group. Set it on the source's group.", "keep_share")
        return self


def is_stream(value: Any) -> bool:
    """Whether `data` is a function, a Hugging Face `IterableDataset` or a `grain.IterDataset`."""
    has_state = callable(value) or hasattr(value, "state_dict") or hasattr(value, "mp_prefetch")
    return has_state and not _is_dataset(value)


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def holds_splits(value: Any) -> bool:
    """Whether `value` is a dict of splits from Hugging Face's datasets."""
    return isinstance(value, Mapping) and type(value).__name__.endswith("DatasetDict")


def _is_dataset(value: Any) -> bool:
    indexed = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    return indexed and not isinstance(value, str | bytes | Mapping)
