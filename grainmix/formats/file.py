"""What every format offers to the loader and to the commands."""

import enum
import re
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import Any, Protocol

from grainmix.formats.blocks import Blocks
from grainmix.formats.chunk import Chunk, Int64s

COPY_AGAIN = "Copy it again, or narrow the pattern to leave it out."


class TooMuch(Exception):
    """The records of one read would take more memory than was allowed. Ask for fewer."""

    def __init__(self, record_bytes: int) -> None:
        super().__init__(record_bytes)
        self.record_bytes = record_bytes


class File(Protocol):
    """One open file. Any thread may read it, and dropping the last reference closes it."""

    count: int
    random_access: bool
    """False if reading one record costs as much as reading the whole file."""
    warning: str | None
    """Something that the user should hear once, such as that the file is slow to read."""

    @property
    def blocks(self) -> Blocks:
        """The runs of records that are cheap to read together. Only the content decides them."""

    def read(
        self, indices: Int64s, columns: Sequence[str] | None, by_blocks: bool = False
    ) -> Chunk:
        """The records at `indices`, which ascend, as token ids or else as they are stored.

        Args:
            columns: The only fields that the caller will use, or None for all. The file need not
                have all of them. If it has just one, and that holds ids, the chunk may hold ids.
                With none, a token file may give zeros in place of its ids.
            by_blocks: The rest of these records' blocks will be read soon. A file on remote
                storage then fetches each block whole, into the cache.

        Raises:
            Corrupt: Some of the records are damaged.
            Unreadable: The whole file is.
        """

    def where(self, index: int) -> str:
        """A record's place as a person would look for it, such as "line 12"."""


class RecordKind(enum.Enum):
    """What a format's stored records are. Code outside `formats` goes by this, not by its name."""

    TOKENS = enum.auto()
    EXAMPLES = enum.auto()
    """Bytes, which are usually a `tf.train.Example`."""
    JSON = enum.auto()
    """The bytes of one JSON value."""
    ROWS = enum.auto()
    """Dicts that each have every column of their table, with None for what they lack."""
    SAMPLES = enum.auto()
    """Dicts whose fields are decoded already."""
    OBJECTS = enum.auto()
    """The user's own values."""


@dataclass(frozen=True)
class Format:
    """A file format's entry in the table."""

    name: str
    file_names: re.Pattern[str] | None
    """Found in the path of a file of this format."""
    open: Callable[..., File]
    """Takes a path, and the source's `options` as keyword arguments."""
    options: tuple[str, ...] = ()
    """The keys of a source that decide how its files are divided into records."""
    parse: Callable[[Any], Any] = lambda stored: stored
    """From a stored record to its value, which is usually a dict. It may raise `BadRecord`."""
    parse_tokens: Callable[[Sequence[Any], str, Set[str]], Chunk | None] | None = None
    """The ids in one field of many stored records at once, or None if any needs `parse`."""
    recognises: Callable[[str], bool] | None = None
    """For a format that shares its file ending with a later one: whether a file is of this one."""
    counts_by_scan: bool = False
    """Whether counting a file's records takes a read of all of it."""
    record_kind: RecordKind = RecordKind.TOKENS
    may_end_anywhere: bool = False
    """Whether half of a file would pass for a whole one, although no scan counts its records."""
    decodes_blocks: bool = False
    """Whether reading one record costs as much as decoding its whole block."""
    is_converts_output: bool = False
    """Whether `grainmix convert` writes such files, with its notes beside them."""
    companions: re.Pattern[str] | None = None
    """Found in the path of an index or other file that lies beside the data files."""
    manifests: tuple[str, ...] = ()
    """The names of JSON files that list the data files of their folder."""
    members: Callable[[str, Any, Set[str]], list[str]] | None = None
    """The data files, from a manifest's path, its content, and the paths found with it."""
