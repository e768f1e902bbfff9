"""The file that `grainmix index` writes: JSON, with a line for each data file."""

import base64
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, ValidationError, model_validator

from grainmix.errors import GrainmixError, printable
from grainmix.formats.counted import Counted
from grainmix.formats.find import relative_names
from grainmix.formats.records import Tokens
from grainmix.formats.table import Opener
from grainmix.limits import MAX_INDEX_BYTES
from grainmix.storage import fs

_MARK = b'{"grainmix_index":'
_MOST_BLOCKS = 1 << 28


class Ends(NamedTuple):
    """What a run needs of a source's first and last records, which cost a block each to read."""

    digest: str
    first: Any
    """The first record, from which the default field is told. See `to_json`."""


class Index(BaseModel):
    """The counts of one set of files, all read in the same way."""

    grainmix_index: Literal[1] = 1
    format: str
    options: dict[str, str | int]
    folder: str
    """The folder that the files share, relative to that of the index if both are in one place."""
    ends: dict[str, Ends] = {}
    """By `ends_key`, for each slice of the files that a source takes."""
    files: dict[str, Counted]

    @classmethod
    def of(cls, path: str, opener: Opener, files: Mapping[str, Counted]) -> "Index":
        """An index to be written to `path`, of `files` by their paths."""
        paths = sorted(files)
        names = relative_names(paths)
        folder, own = paths[0].removesuffix(names[0]), os.path.dirname(path)
        if _root(folder) == _root(own):
            folder = os.path.relpath(f"/{folder}", f"/{own}")
        entries = {name: files[file] for name, file in zip(names, paths, strict=True)}
        return cls(format=opener.format, options=_options(opener), folder=folder, files=entries)

    @classmethod
    def read(cls, path: str) -> "Index | None":
        """None if there is no such file."""
        try:
            if fs.stat(path).size > MAX_INDEX_BYTES:
                raise GrainmixError(
                    f"{printable(path)} is over the limit of {MAX_INDEX_BYTES >> 20} MB for an "
                    "index. Name the file that `grainmix index` wrote, or split the source."
                )
            data = fs.read_bytes(path)
        except FileNotFoundError:
            return None
        try:
            return cls.model_validate(json.loads(data))
        except (ValidationError, ValueError, RecursionError):
            if not data.startswith(_MARK):
                cause = "is not an index of `grainmix index`. Choose another name for the index."
            else:
                cause = "is damaged, or from a newer grainmix. Delete it and run `grainmix index`."
            raise GrainmixError(f"{printable(path)} {cause}") from None

    def write(self, path: str) -> None:
        fields = json.dumps(self.model_dump(exclude={"files"}))
        lines = ",\n".join(f"{json.dumps(n)}: {json.dumps(c)}" for n, c in self.files.items())
        fs.write_bytes(path, f'{fields[:-1]},\n"files": {{\n{lines}\n}}}}\n'.encode())

    def fits(self, opener: Opener) -> bool:
        """Whether its files were divided into records as `opener` divides them."""
        return (self.format, self.options) == (opener.format, _options(opener))

    def names_of(self, path: str, files: Sequence[str]) -> dict[str, str]:
        """For each of `files` that is listed, its name here. The index itself is at `path`.

        If no file is where the index says, they are taken to have moved together.
        """
        folder = self.folder
        if not (os.path.isabs(folder) or fs.is_remote(folder)):
            scheme, mark, own = os.path.dirname(path).rpartition("://")
            folder = scheme + mark + os.path.normpath(os.path.join(own, folder))
        folder = os.path.join(folder, "")
        in_place = [file.removeprefix(folder) for file in files]
        for names in (in_place, relative_names(files)):
            pairs = zip(files, names, strict=True)
            if found := {file: name for file, name in pairs if name in self.files}:
                return found
            if any(os.path.dirname(file) + "/" == folder for file in files):
                break
        return {}

    @model_validator(mode="after")
    def _check_blocks(self) -> Self:
        runs = [file.runs or () for file in self.files.values()]
        totals = [sum(size * repeats for size, repeats in file) for file in runs]
        too_many = sum(repeats for file in runs for _, repeats in file) > _MOST_BLOCKS
        if too_many or totals != [file.records for file in self.files.values()]:
            raise ValueError("the blocks do not add up to the records")
        return self


def ends_key(first: tuple[str, int], last: tuple[str, int]) -> str:
    """Takes the name of a file in the index, and a record's place in the file, for each end."""
    return " to ".join(f"{name}:{place}" for name, place in (first, last))


def to_json(value: Any) -> Any:
    """A stored record as JSON. Dates and other values that JSON lacks become text."""
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"array": [value.tolist(), value.dtype.name]}
    if isinstance(value, Tokens):
        return {"tokens": to_json([value.ids, value.loss, value.starts])}
    if isinstance(value, Mapping):
        return {"fields": {str(key): to_json(item) for key, item in value.items()}}
    if isinstance(value, list | tuple):
        return list(map(to_json, value))
    return value if value is None or isinstance(value, str | int | float) else str(value)


def from_json(value: Any) -> Any:
    match value:
        case {"bytes": text}:
            return base64.b64decode(text)
        case {"array": [items, dtype]}:
            return np.array(items, dtype)
        case {"tokens": parts}:
            ids, loss, starts = from_json(parts)
            return Tokens(ids, loss, tuple(starts))
        case {"fields": fields}:
            return {key: from_json(item) for key, item in fields.items()}
    return list(map(from_json, value)) if isinstance(value, list) else value


def _options(opener: Opener) -> dict[str, Any]:
    return {key: value for key, value in opener.options if value is not None}


def _root(path: str) -> list[str]:
    """A URL's scheme and bucket. It is empty for a local path."""
    return path.split("/")[:3] if fs.is_remote(path) else []
