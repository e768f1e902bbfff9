"""Has this file, or a file beside it, changed? Every such question is answered here.

A file's *version* is its time or its store's tag. It costs no read, and a copy has another. Its
*digest* is a hash of content, which a copy keeps. Equal versions mean that nothing changed, and
otherwise the digests decide.
"""

import hashlib
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import xxhash

from grainmix.storage.datafile import DataFile, opened_files
from grainmix.storage.ranges import Span

SMALL_BYTES = 1 << 20
"""A data file up to this size is hashed whole."""
SMALL_BOUNDS_BYTES = 8 << 20
"""The same for a footer, or a file beside the data file."""
ALL_RECORDS = "="
"""Begins a digest of a file's records, which holds whatever their layout and the file's size."""

_SAMPLES, _SAMPLE_BYTES = 17, 4096


class Stamp(NamedTuple):
    """What is known of a file and the files beside it. Unknown parts are empty."""

    size: int
    digest: str = ""
    """Two hashes of 8 digits, of which older checkpoints and indexes hold only the first. If the
    store has a hash of the file, a space, 4 digits for the kind of hash and 8 of it follow."""
    version: str = ""

    @property
    def key(self) -> tuple[int, str]:
        """Equal for stamps that fit each other, if both have a digest."""
        return 0 if self.digest.startswith(ALL_RECORDS) else self.size, self.digest[:8]

    def fits(self, other: "Stamp") -> bool:
        """Whether both may be of the same content. Only the parts that both have are compared."""
        ours, _, our_hash = self.digest.partition(" ")
        theirs, _, their_hash = other.digest.partition(" ")
        return (
            (self.size == other.size or ALL_RECORDS in (ours[:1], theirs[:1]))
            and (ours.startswith(theirs) or theirs.startswith(ours))
            and (our_hash == their_hash or our_hash[:4] != their_hash[:4])
        )


class Opened:
    """An open file of some format, and each `DataFile` that was made while it was opened.

    The first of those `parts` is the data file. A format whose `digest` attribute is a hash of all
    its records is known by that hash. A dataset in memory has no parts.
    """

    def __init__(self, open: Callable[[str], Any], path: str) -> None:
        with opened_files() as parts:
            self.file = open(path)
        self.parts = sorted({p.path: p for p in parts}.values(), key=lambda p: p.path != path)
        self.size = self.parts[0].size if parts else 0
        versions = [str(part.stat.version) for part in self.parts]
        self.version = " ".join(versions) if all(versions) else ""

    @cached_property
    def stamp(self) -> Stamp:
        """Reads the bytes that the digest covers."""
        digest = self._digest() if self.parts else ""
        self.check_unchanged()
        return Stamp(self.size, digest, self.version)

    def fits(self, known: Stamp) -> bool:
        """Whether this is the file that `known` describes. Only a new version costs a read."""
        if self.version and (self.size, self.version) == (known.size, known.version):
            return True
        return known.fits(self.stamp if known.digest else Stamp(self.size))

    @property
    def is_hashed_whole(self) -> bool:
        """Whether any edit at all would change the digest."""
        parts = enumerate(self.parts)
        return hasattr(self.file, "digest") or all(_is_whole(part, k > 0) for k, part in parts)

    def check_unchanged(self) -> None:
        """Raises `ESTALE` if any part has another version than when it was opened."""
        for part in self.parts:
            part.check_unchanged()

    def _digest(self) -> str:
        if hasattr(self.file, "digest"):
            return f"{ALL_RECORDS}{self.file.digest}"
        data, *beside = self.parts
        last = max(0, data.size - _SAMPLE_BYTES)
        three = [(at, at + _SAMPLE_BYTES) for at in dict.fromkeys([0, last // 2, last])]
        if data.size <= SMALL_BYTES:
            found = _read(data, [(0, data.size)])
            samples = [found[0][start:stop] for start, stop in three]
        else:
            places = _sampled((0, data.size), 0)
            found = _read(data, places + _sampled(data.bounds, SMALL_BOUNDS_BYTES))
            samples = [found[places.index(span)] for span in three]
            found = [data.whole_hash()] if data.is_scanned else found
        for part in beside:
            is_scanned = part.is_scanned and part.size > SMALL_BOUNDS_BYTES
            spans = _sampled((0, part.size), SMALL_BOUNDS_BYTES)
            found += [part.whole_hash()] if is_scanned else _read(part, spans)
        first = hashlib.sha256(b"".join(samples)).hexdigest()[:8]
        return first + _short(b"".join(found))


def _is_whole(part: DataFile, is_beside: bool) -> bool:
    return part.is_scanned or part.size <= (SMALL_BOUNDS_BYTES if is_beside else SMALL_BYTES)


def _sampled(span: Span, most: int) -> list[Span]:
    """All of a span of at most `most` bytes, or else even samples of it."""
    start, stop = span
    if stop - start <= most:
        return [span]
    room = stop - start - _SAMPLE_BYTES
    places = (start + room * k // (_SAMPLES - 1) for k in range(_SAMPLES))
    return [(at, at + _SAMPLE_BYTES) for at in places]


def _read(file: DataFile, spans: list[Span]) -> list[bytes]:
    return file.read([(start, stop - start) for start, stop in spans])


def _short(data: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)[:8]
