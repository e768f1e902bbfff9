"""What every kind of file offers, and which kind a file is."""

import functools
import importlib
import re
from collections.abc import Sequence
from typing import Any, Protocol

from grainmix.errors import GrainmixError
from grainmix.sources import example


class Shard(Protocol):
    """One open file. Dropping the last reference closes it. Any thread may read."""

    count: int
    warning: str | None
    """Something that the user should hear once, such as that the file is slow to read."""

    def read(self, indices: Sequence[int], patient: bool) -> list[Any]:
        """The stored records at `indices`, which ascend.

        A `patient` read expects to wait, and must let other threads run meanwhile.
        """

    def where(self, index: int) -> str:
        """A record's place as a person would look for it, such as "line 12"."""


class Unreadable(GrainmixError):
    """A fault of a file that trying again will not cure, unlike most kinds of `OSError`.

    The message follows the file's path, and gives the cause and a remedy.
    """


class Corrupt(GrainmixError):
    """Some of the records asked for are damaged. Others in the file may be sound."""


class MemoryShard:
    """Any object with `__len__` and `__getitem__`."""

    warning = None

    def __init__(self, data: Any) -> None:
        self._data = data
        self.count = len(data)

    def read(self, indices: Sequence[int], patient: bool) -> list[Any]:
        return [self._data[index] for index in indices]

    def where(self, index: int) -> str:
        return f"record {index:,}"

    @staticmethod
    def parse(raw: Any) -> Any:
        return example.parse(raw) if isinstance(raw, bytes) else raw


# Each class takes a path, is a `Shard`, and has a static `parse` from a stored record to a value.
_CLASSES = {
    "memory": "shard.MemoryShard",
    "array_record": "array_record.ArrayRecordShard",
    "jsonl": "jsonl.JsonlShard",
    "parquet": "parquet.ParquetShard",
}
_SUFFIXES = {
    "array_record": re.compile(r"\.array_?record[^/]*$", re.IGNORECASE),
    "jsonl": re.compile(r"\.(jsonl|ndjson|json)(\.\w+)?$", re.IGNORECASE),
    "parquet": re.compile(r"\.(parquet|pq)$", re.IGNORECASE),
}


@functools.cache
def shard_class(format: str) -> Any:
    """Imported on first use, since some formats need an extra."""
    module, _, name = _CLASSES[format].partition(".")
    return getattr(importlib.import_module(f"grainmix.sources.{module}"), name)


def format_of(path: str) -> str | None:
    """The format that a file's name tells, if any."""
    return next((name for name, suffix in _SUFFIXES.items() if suffix.search(path)), None)
