"""The table of file formats. To add a format, write its module and list it here."""

from dataclasses import dataclass
from typing import Any

from grainmix.formats import array_record, jsonl, memory, parquet
from grainmix.formats.file import File
from grainmix.recipe.source import Source

FORMATS = {module.FORMAT.name: module.FORMAT for module in (memory, array_record, jsonl, parquet)}


@dataclass(frozen=True)
class Opener:
    """Opens the files of a source. Sources that read a file in the same way have equal openers."""

    format: str
    options: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def of(cls, format: str, source: Source) -> "Opener":
        return cls(format, tuple((key, getattr(source, key)) for key in FORMATS[format].options))

    def __call__(self, path: str) -> File:
        file: File = FORMATS[self.format].open(path, **dict(self.options))
        return file


def format_of(path: str) -> str | None:
    """The format that a file's name tells, if any."""
    named = (name for name, f in FORMATS.items() if f.file_names and f.file_names.search(path))
    return next(named, None)
