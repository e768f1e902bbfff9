"""What identifies the data of a source, so that a resume can tell whether the data has changed."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from grainmix.storage.stamp import Stamp

STREAM_SIZE = (1 << 40) - 87
"""The size that a sequential source is given. A lane skips what is left of it after each pass."""


def digest_of(value: object) -> str:
    """A short hash of JSON data."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Fingerprint:
    """Everything that decides which tokens stand at a source's positions, but for the seed."""

    files: tuple[str, ...]
    """Relative to the folder that they share, so that a source can move."""
    counts: tuple[int, ...]
    start: int
    stop: int
    """The records that `slice` keeps."""
    reading: Mapping[str, str]
    """The options that turn a record into tokens."""
    ends: str
    """A hash of the first and last records."""
    sizes: tuple[int, ...] = field(compare=False)
    """Bytes in each file. This field and those below are no part of the digest."""
    samples: tuple[str, ...] = field(default=(), compare=False)
    """For each file, its `Stamp.digest`, or "" if that is not known."""
    adopted: int = field(default=0, compare=False)
    """How many of the last files were adopted, and so had no part in `ends`."""
    is_compressed: bool = field(default=False, compare=False)
    """Whether some file has no random access."""

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def is_sequential(self) -> bool:
        """Whether the source is a stream, which has no random access and no known size."""
        return self.counts == (STREAM_SIZE,)

    @property
    def stamps(self) -> list[Stamp]:
        return list(map(Stamp, self.sizes, self.samples or [""] * len(self.files)))

    def has_content_of(self, saved: "Fingerprint") -> bool:
        """For an equal fingerprint: whether every file also fits its saved stamp."""
        return all(map(Stamp.fits, saved.stamps, self.stamps))

    def extends(self, saved: "Fingerprint") -> bool:
        """Whether this is `saved` with more files after its own."""
        files = len(saved.files)
        before = replace(
            self, files=self.files[:files], counts=self.counts[:files], stop=saved.stop
        )
        return len(self.files) > files and before == saved

    @cached_property
    def digest(self) -> str:
        return digest_of([self.files, self.counts, self.start, self.stop, self.reading, self.ends])
