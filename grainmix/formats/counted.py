"""A file's record count, size and blocks, and the checks that the file has not changed since."""

import hashlib
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from pydantic import Field

from grainmix.change.refusals import AFRESH
from grainmix.formats.blocks import Blocks
from grainmix.formats.chunk import Int64s
from grainmix.formats.file import File
from grainmix.limits import MAX_RECORDS
from grainmix.state.fingerprint import is_same_file
from grainmix.storage import fs
from grainmix.storage.datafile import DataFile, opened_files
from grainmix.storage.faults import Unreadable
from grainmix.storage.stamp import ALL_RECORDS as WHOLE
from grainmix.storage.stamp import Opened, Stamp

_SAMPLE_BYTES = 4096
_Positive = Annotated[int, Field(gt=0, le=MAX_RECORDS)]
Runs = tuple[tuple[_Positive, _Positive], ...]
"""`Blocks.runs`, with the bounds that are checked when an index is read."""


class Counted(NamedTuple):
    """One counted file. Indexes store these, and hosts send them to each other, as JSON."""

    size: Annotated[int, Field(ge=0)]
    records: Annotated[int, Field(ge=0, le=MAX_RECORDS)]
    runs: Runs | None = None
    """None if the count was taken from a checkpoint, without opening the file."""
    random_access: bool = True
    version: str = ""
    sample: str = ""
    """`Stamp.digest`."""
    warning: str | None = None

    @classmethod
    def of(cls, file: File, stat: fs.Stat, sample: str = "") -> "Counted":
        version, runs = str(stat.version), file.blocks.runs
        return cls(stat.size, file.count, runs, file.random_access, version, sample, file.warning)

    @classmethod
    def of_opened(cls, opened: Opened) -> "Counted":
        file, (size, digest, version) = opened.file, opened.stamp
        runs = file.blocks.runs
        return cls(size, file.count, runs, file.random_access, version, digest, file.warning)

    @property
    def stamp(self) -> Stamp:
        return Stamp(self.size, self.sample, self.version)

    def fits(self, other: "Counted") -> bool:
        """Whether both may be of the same file."""
        return self.records == other.records and self.stamp.fits(other.stamp)


class Expected(NamedTuple):
    """What a source knows of a file. As `FileRef.check`, it refuses any other file."""

    counted: Counted
    index_path: str = ""
    """The index that `counted` is from. Empty if it is from a checkpoint or from this run."""
    command: str = ""
    """The command that brings that index up to date."""

    def __call__(self, opened: Opened) -> None:
        was, file = self.counted, opened.file
        if file.count != was.records:
            change = f"had {was.records:,} records {{}} and has {file.count:,} now"
        elif opened.fits(was.stamp) and (not self.index_path or file.blocks.runs == was.runs):
            return
        elif opened.size != was.size and not was.sample.startswith(WHOLE):
            change = f"had {was.size:,} bytes {{}} and has {opened.size:,} now"
        else:
            change = "has other content than {}"
        if not self.index_path:
            when = "at the start of the run" if was.version else "when saved"
            raise Unreadable(
                f"{change.format(when)}, so records could be lost or repeated. Restore it, {AFRESH}"
            )
        is_touched = (opened.size, opened.version.split()[:1]) != (was.size, [was.version])
        raise Unreadable(
            f"{change.format(f'when {self.index_path} was written')}, so that index is stale. "
            f"Restore the file, or run `{self.command}{' --recount' * (not is_touched)}` and start "
            "again."
        )


class IndexEntry(NamedTuple):
    """An index's entry for a file, which is checked whenever the file is opened."""

    counted: Counted
    index_path: str
    command: str
    """The command that brings the index up to date."""

    def check(self, path: str, file: File) -> None:
        was, now = self.counted, look_at(path)
        stat = now.stat
        touched = (stat.size, str(stat.version)) != (was.size, was.version)
        if file.count != was.records:
            change = f"has {file.count:,} records and had {was.records:,}"
        elif stat.size != was.size:
            change = f"has {stat.size:,} bytes and had {was.size:,}"
        elif file.blocks.runs != was.runs or (touched and not _fits(now, file, was.sample)):
            change = "has other content than it had"
        else:
            return
        recount = "" if touched else " --recount"  # what changed is a file beside this one
        raise Unreadable(
            f"{change} when {self.index_path} was written, so that index is stale. Restore the "
            f"file, or run `{self.command}{recount}` and start again."
        )


@dataclass
class Unchanged:
    """What a checkpoint says of a file, which is checked when the file is first opened."""

    records: int
    size: int
    sample: str
    """Empty if the checkpoint has none."""
    is_checked: bool = False

    def fits(self, entry: Counted) -> bool:
        is_same = is_same_file(self.size, self.sample, entry.size, entry.sample)
        return is_same and self.records == entry.records

    def check(self, path: str, file: File) -> None:
        """Raises if the content changed. The caller reports a changed record count itself."""
        if self.is_checked or file.count != self.records:
            return
        now = look_at(path)
        if now.size != self.size and not self.sample.startswith(WHOLE):
            change = f"had {self.size:,} bytes when saved and has {now.size:,} now"
        elif self.sample and not _fits(now, file, self.sample):
            change = "has other content than when saved"
        else:
            self.is_checked = True
            return
        raise Unreadable(f"{change}, so records could be lost or repeated. Restore it, {AFRESH}")


def _fits(now: DataFile, file: File, sample: str) -> bool:
    return Stamp(0, sample_of(now, file)).fits(Stamp(0, sample))


def look_at(path: str) -> DataFile:
    """Opens a file without `opened_files` counting it as part of the file that `Files` opens."""
    with opened_files():
        return DataFile(path)


def sample_of(file: DataFile, opened: File) -> str:
    """A hash of the first, middle and last bytes, unless the format has one of all its records."""
    if digest := getattr(opened, "digest", None):
        return f"{WHOLE}{digest}"
    last = max(0, file.size - _SAMPLE_BYTES)
    parts = file.read([(at, _SAMPLE_BYTES) for at in dict.fromkeys([0, last // 2, last])])
    return hashlib.sha256(b"".join(parts)).hexdigest()[:8]


def block_starts(files: list[Counted]) -> Int64s:
    """The first record of every block, over all `files`. An unopened file is one block."""
    listed = [run for file in files if file.records for run in file.runs or [(file.records, 1)]]
    return Blocks(tuple(listed)).firsts
