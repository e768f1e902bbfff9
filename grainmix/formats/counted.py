"""A file's record count, size and blocks, and the checks that the file has not changed since."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

from pydantic import Field

from grainmix.change.refusals import AFRESH
from grainmix.formats.blocks import Blocks
from grainmix.formats.chunk import Int64s
from grainmix.limits import MAX_RECORDS
from grainmix.storage.faults import Unreadable
from grainmix.storage.stamp import ALL_RECORDS, Opened, Stamp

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


@dataclass(frozen=True, slots=True)
class Expected:
    """What a source knows of a file. As `FileRef.check`, it refuses any other file."""

    counted: Counted
    index_path: str = ""
    """The index that `counted` is from. Empty if it is from a checkpoint or from this run."""
    command: str = ""
    """The command that brings that index up to date."""

    def __call__(self, opened: Opened) -> None:
        was, file = self.counted, opened.file
        if file.count != was.records:
            amounts = was.records, file.count, "records"
        elif opened.size != was.size and not was.sample.startswith(ALL_RECORDS):
            amounts = was.size, opened.size, "bytes"
        elif opened.fits(was.stamp) and (not self.index_path or file.blocks.runs == was.runs):
            return
        else:
            amounts = 0, 0, ""
        before, now, unit = amounts
        if self.index_path:
            change = f"{now:,} {unit} and had {before:,}" if unit else "other content than it had"
            is_skipped = was.stamp.is_current(opened.parts[0].path)  # a file appeared beside it
            raise Unreadable(
                f"has {change} when {self.index_path} was written, so that index is stale. Restore "
                f"the file, or run `{self.command}{' --recount' * is_skipped}` and start again."
            )
        when = "at the start of the run" if was.version else "when saved"
        change = f"had {before:,} {unit} {when} and has {now:,} now"
        raise Unreadable(
            f"{change if unit else f'has other content than {when}'}, so records could be lost or "
            f"repeated. Restore it, {AFRESH}"
        )


def block_starts(files: list[Counted]) -> Int64s:
    """The first record of every block, over all `files`. An unopened file is one block."""
    listed = [run for file in files if file.records for run in file.runs or [(file.records, 1)]]
    return Blocks(tuple(listed)).firsts
