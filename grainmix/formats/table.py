"""The table of file formats. To add a format, write its module and list it here."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from grainmix.formats import array_record, arrow, foreign, jsonl, mds, memory, parquet, tfrecord
from grainmix.formats.file import File, Format
from grainmix.formats.records import Tokens
from grainmix.formats.tokens import datatrove, ids, llmc, megatron, npy, olmo
from grainmix.recipe.source import Source
from grainmix.storage import fs
from grainmix.storage.faults import Unreadable

_MODULES = (
    memory,
    array_record,
    jsonl,
    parquet,
    megatron,
    llmc,
    ids,
    npy,
    olmo,
    datatrove,
    arrow,
    tfrecord,
    mds,
)
"""Of formats that share a file ending, the first that recognises a file is taken."""

FORMATS: dict[str, Format] = {module.FORMAT.name: module.FORMAT for module in _MODULES}


@dataclass(frozen=True)
class Opener:
    """Opens the files of a source. Sources that read a file in the same way have equal openers."""

    format: str
    options: tuple[tuple[str, Any], ...] = ()
    records: int | None = field(default=None, compare=False)
    """See `counted_as`."""

    @classmethod
    def of(cls, format: str, source: Source) -> "Opener":
        return cls(format, tuple((key, getattr(source, key)) for key in FORMATS[format].options))

    @property
    def counts_by_scan(self) -> bool:
        """Whether counting a file's records may take a read of all of it."""
        has_separator = dict(self.options).get("separator") is not None
        return FORMATS[self.format].counts_by_scan or has_separator

    @property
    def separates(self) -> bool:
        """Whether a separator may divide the files into documents."""
        return "separator" in dict(self.options) and self.counts_by_scan

    def counted_as(self, records: int) -> "Opener":
        """For a file that a checkpoint or an index has counted. It is divided as it was then."""
        return replace(self, records=records) if self.separates else self

    def hashed(self, stored: Any) -> Any:
        """The part of a stored record that a fingerprint hashes.

        A mask beside the ids is left to the file's stamp, as checkpoints from before it was read
        lack it.
        """
        has_mask = isinstance(stored, Tokens) and self.format in ("megatron", "ids", "npy", "olmo")
        return stored.ids if has_mask else stored

    def __call__(self, path: str) -> File:
        known = {} if self.records is None else {"records": self.records}
        try:
            file: File = FORMATS[self.format].open(path, **dict(self.options), **known)
        except Unreadable:
            with contextlib.suppress(OSError):
                foreign.refuse(path, fs.read_bytes(path, foreign.HEAD_BYTES), self.format)
            raise
        return file


def format_of(path: str) -> str | None:
    """The first format that a file's name fits, if any."""
    return next((format.name for format in _named_like(path)), None)


def identify(path: str) -> str | None:
    """A file's format, by its name and, where several formats share that, by a look at the file."""
    for format in _named_like(path):
        with contextlib.suppress(FileNotFoundError, PermissionError):  # opening will report it
            if format.recognises is None or format.recognises(path):
                return format.name
    return None


def _named_like(path: str) -> Iterator[Format]:
    return (f for f in FORMATS.values() if f.file_names and f.file_names.search(path))
