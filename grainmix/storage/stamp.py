"""Has this file, or a file beside it, changed? Every such question is answered here.

A file's *version* is its time or its store's tag. It costs no read, and a copy has another. Its
*digest* is a hash of content, which a copy keeps. Equal versions mean that nothing changed, and
otherwise the digests decide.
"""

import hashlib
import math
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import xxhash

from grainmix.storage import fs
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
    """A hash of three samples, then one of all that is hashed, in 8 digits each. If the store has
    a hash of the file, a space follows, with 4 digits for that hash's kind and 8 for its value.
    Older checkpoints and indexes hold only the first 8 digits."""
    version: str = ""
    """The data file's version, then the name and version of each file beside it."""

    @property
    def key(self) -> tuple[int, str]:
        """Equal for stamps that fit each other, if both have a digest."""
        return 0 if self.digest.startswith(ALL_RECORDS) else self.size, self.digest[:8]

    def is_current(self, path: str) -> bool:
        """Whether the file at `path`, and those beside it, have this version. None is opened."""
        folder, names = os.path.dirname(path), self.version.split("|")[1::2]
        try:
            stats = {p: fs.stat(p) for p in (path, *(os.path.join(folder, n) for n in names))}
        except FileNotFoundError:
            return False
        return self.version != "" and (stats[path].size, _version(stats)) == (
            self.size,
            self.version,
        )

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
        self.parts = sorted(parts, key=lambda part: part.path != path)
        self.size = self.parts[0].size if parts else 0
        self.version = _version({part.path: part.stat for part in self.parts})
        self.descriptors = sum(part.descriptors for part in parts)
        self.checked_at = -math.inf
        """No local part's last check is older than this time."""
        self._stamp: Stamp | None = None

    @property
    def stamp(self) -> Stamp:
        """Reads the bytes that the digest covers, unless `fits` has recognised the version."""
        return self._stamp or self._read_stamp(is_portable=False)

    def fits(self, known: Stamp) -> bool:
        """Whether this is the file that `known` describes. Only a new version costs a read."""
        if self.version and (self.size, self.version) == (known.size, known.version):
            self._stamp = self._stamp or known
            return True
        ours, theirs = self._stamp, known.digest.partition(" ")[0]
        is_portable = len(theirs) > 8 and not known.digest.endswith(self._store_hash() or " ")
        if ours is None or (is_portable and len(ours.digest.partition(" ")[0]) < len(theirs)):
            ours = self._read_stamp(is_portable)
        return known.fits(ours)

    def is_copy_of(self, known: Stamp) -> bool:
        """Whether the digests prove that every byte or record is the same."""
        parts = enumerate(self._distinct)
        is_whole = hasattr(self.file, "digest") or all(_is_whole(part, k > 0) for k, part in parts)
        return is_whole and len(known.digest.partition(" ")[0]) >= 16 and self.fits(known)

    def check_reads(self, local_since: float = math.inf) -> None:
        """See `DataFile.check_reads`."""
        oldest = math.inf
        for part in self.parts:
            oldest = min(oldest, part.check_reads(local_since))
        self.checked_at = oldest

    @property
    def _distinct(self) -> list[DataFile]:
        return list({part.path: part for part in self.parts}.values())

    def _read_stamp(self, is_portable: bool) -> Stamp:
        """A store's hash saves the requests for more samples, but only that store can match it."""
        if hasattr(self.file, "digest"):
            digest = f"{ALL_RECORDS}{self.file.digest}"
        elif self.parts:
            stored = self._store_hash()
            is_brief = stored and self.size > SMALL_BYTES and not is_portable
            digest = (_three(self.parts[0]) if is_brief else _both(*self._distinct)) + stored
        else:
            digest = ""
        self.check_reads()
        self._stamp = Stamp(self.size, digest, self.version)
        return self._stamp

    def _store_hash(self) -> str:
        kinds, _, values = zip(*(p.stat.hash.rpartition(":") for p in self._distinct), strict=True)
        kind, value = (_short(" ".join(words).encode()) for words in (kinds, values))
        return f" {kind[:4]}{value}" if all(values) else ""


def _version(stats: Mapping[str, fs.Stat]) -> str:
    if not stats or any(stat.version == "" for stat in stats.values()):
        return ""
    folder = os.path.join(os.path.dirname(next(iter(stats))), "")
    words = [w for path, s in stats.items() for w in (path.removeprefix(folder), str(s.version))]
    return "|".join(words[1:])


def _both(data: DataFile, *beside: DataFile) -> str:
    """The two hashes of a digest."""
    if data.size <= SMALL_BYTES:
        found = _read(data, [(0, data.size)])
        first = _three(data, lambda span: found[0][slice(*span)])
    elif data.is_scanned:
        first, found = _three(data), [data.whole_hash()]
    else:
        places = _sampled((0, data.size), 0)
        bounds = data.bounds(data) if callable(data.bounds) else data.bounds
        found = _read(data, places + _sampled(bounds, SMALL_BOUNDS_BYTES))
        first = _three(data, lambda span: found[places.index(span)])
    for part in beside:
        if part.is_scanned and part.size > SMALL_BOUNDS_BYTES:
            found.append(part.whole_hash())
        else:
            found += _read(part, _sampled((0, part.size), SMALL_BOUNDS_BYTES))
    return first + _short(b"".join(found))


def _three(file: DataFile, held: Callable[[Span], bytes] | None = None) -> str:
    """A hash of the first, middle and last bytes, which may be `held` already."""
    last = max(0, file.size - _SAMPLE_BYTES)
    spans = [(at, at + _SAMPLE_BYTES) for at in dict.fromkeys([0, last // 2, last])]
    samples = map(held, spans) if held else _read(file, spans)
    return hashlib.sha256(b"".join(samples)).hexdigest()[:8]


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
