"""The files to convert, and their records from first to last."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, get_args

import numpy as np

from grainmix.errors import GrainmixError, printable
from grainmix.formats import foreign, table, textfile
from grainmix.formats.chunk import Int64s
from grainmix.formats.file import File, RecordKind
from grainmix.formats.find import NoMatch, find_files
from grainmix.formats.folders import LEFTOVER, is_private
from grainmix.formats.records import Fault, Tokens
from grainmix.formats.table import Opener, format_of, identify
from grainmix.recipe.files import FormatName
from grainmix.recipe.source import Source
from grainmix.storage import fs
from grainmix.storage.datafile import DataFile
from grainmix.storage.faults import Corrupt, Unreadable
from grainmix.storage.listing import matches

FORMATS = (*get_args(FormatName), "text")
TEXT_UNITS = ("line", "paragraph", "file")

Stored = tuple[int, Any, int]
"""A record's place in its file, the record as a source would read it, and its size."""
Advance = Callable[[int], None]

_UNITS = {None: "line", RecordKind.JSON: "line", RecordKind.ROWS: "row"}
_TEXT = re.compile(r"\.(txt|text)(\.\w+)?$", re.IGNORECASE)


class Input(NamedTuple):
    """A file to convert, as the conversion's plan lists it."""

    path: str
    format: str
    size: int
    version: str

    @property
    def record_kind(self) -> RecordKind | None:
        """None for plain text."""
        return table.FORMATS[self.format].record_kind if self.format in table.FORMATS else None

    def where(self, place: int) -> str:
        unit = _UNITS.get(self.record_kind, "record")
        return f"{printable(self.path)}, {unit} {place:,}"


def find_inputs(patterns: Sequence[str], format: str | None) -> list[Input]:
    """The files that `patterns` name, sorted as a source's are."""
    inputs = []
    for path in sorted({path for pattern in patterns for path in _matches(pattern, format)}):
        try:
            file = DataFile(path)
            kind = format or identify(path) or ("text" if _TEXT.search(path) else None)
            if kind is None:
                foreign.refuse_unread(path, file.head)
                raise GrainmixError(
                    f"{printable(path)}: its name does not tell its format. Narrow the pattern, or "
                    f"give --format as one of: {', '.join(FORMATS)}."
                )
            inputs.append(Input(path, kind, file.size, file.version()))
        except Unreadable as error:
            raise GrainmixError(f"{printable(path)} {error}") from error
        except OSError as error:
            raise _unreadable(path, error) from error
    return inputs


def _matches(pattern: str, format: str | None) -> list[str]:
    """A folder stands for its data files, or failing those for its text and JSON files."""
    if os.path.isfile(pattern) and not pattern.endswith(".idx"):
        return [os.path.abspath(pattern)]
    try:
        return find_files([pattern], None, None if format == "text" else format)
    except NoMatch:
        folders = [
            path for path, is_folder in matches("", fs.absolute(pattern)).items() if is_folder
        ]
        names = [(folder, name) for folder in folders for name in fs.names(folder)]
        visible = [
            f"{f}/{name}" for f, name in names if not (is_private(name) or LEFTOVER.search(name))
        ]
        if found := [path for path in visible if _TEXT.search(path) or format_of(path)]:
            return found
        raise


def read_records(file: Input, text_unit: str, advance: Advance, keys: Source) -> Iterator[Stored]:
    """A file's records in order. `advance` gets the bytes read, and `keys` gives the `dtype`."""
    try:
        if file.format == "text":
            for line, text in textfile.texts(DataFile(file.path), text_unit, advance):
                yield line, {"text": text}, len(text)
        elif file.record_kind is RecordKind.JSON:
            for line, value in textfile.json_values(DataFile(file.path), advance):
                yield line, value, len(value)
        else:
            yield from _in_order(file, Opener.of(file.format, keys), advance)
    except Unreadable as error:
        raise GrainmixError(f"{printable(file.path)} {error}") from error
    except OSError as error:
        raise _unreadable(file.path, error) from error


def _unreadable(path: str, error: OSError) -> GrainmixError:
    return GrainmixError(
        f"{printable(path)} cannot be read ({printable(error.strerror or error)}). Check the file "
        "and its storage, then run this again: finished shards are kept."
    )


def _in_order(file: Input, opener: Opener, advance: Advance) -> Iterator[Stored]:
    """The records of a file with random access, about 1 MB at a time."""
    opened = opener(file.path)
    first, step = 0, 1
    while first < opened.count:
        indices, held = np.arange(first, min(first + step, opened.count)), 0
        for index, raw in enumerate(_read(opened, indices), first):
            if isinstance(raw, Tokens):
                if file.record_kind is RecordKind.ROWS:
                    raise Unreadable(
                        "is packed, and would lose its boundaries. Use it as a source."
                    )
                if raw.loss_tokens < len(raw):
                    raise Unreadable(
                        "has a loss mask, which shards do not hold. Use it as a source."
                    )
                raw = raw.ids
            size = sum(map(_size, raw.values() if isinstance(raw, dict) else [raw]))
            held += size
            yield index, raw, size
        advance(file.size * len(indices) // opened.count)
        first, step = first + step, min(8 * step, 1 + (step << 20) // (held + 1), 1024)


def _read(file: File, indices: Int64s) -> list[Any]:
    """A damaged record becomes a `Fault`, and the others are still read."""
    try:
        return file.read(indices, None, by_blocks=True).records()
    except Corrupt as error:
        if len(indices) == 1:
            return [Fault(str(error), skippable=True)]
        return [_read(file, one)[0] for one in indices[:, None]]


def _size(value: Any) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    return int(value.nbytes) if hasattr(value, "nbytes") else len(repr(value))
