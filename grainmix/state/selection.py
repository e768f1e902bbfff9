"""What a state keeps of a source's exclusions and filter: a count and a digest of each part."""

from collections.abc import Mapping
from typing import NamedTuple

from grainmix.order.sample import Sample


class Part(NamedTuple):
    """The "files" or the "records" that a source excludes, or the conditions of its "filter".

    Three parts store only a count of records: "holdout", "elsewhere" for those that other sources
    hold out, and "absent" for all that are left out. The part "sample" has its size,
    and then its seed and a digest of the keys that decided the size. "tokens" is the size of a
    source whose share goes by its tokens, and each column of attributes in use has a digest.
    """

    size: int = 0
    digest: str = ""


def selection_text(parts: Mapping[str, Part]) -> str:
    """The form that `SourceState.selection` has. Parts of size 0 are left out."""
    return " ".join(f"{kind}:{size}:{digest}" for kind, (size, digest) in parts.items() if size)


def part_of(selection: str, kind: str) -> Part:
    """One part of a `selection_text`."""
    for word in selection.split():
        name, _, rest = word.partition(":")
        size, _, digest = rest.partition(":")
        if name == kind and size.isdecimal() and len(size) < 20:
            return Part(int(size), digest)
    return Part()


def rules_of(selection: str) -> list[str]:
    """The parts that stay as they are when a source adopts files."""
    return [word for word in selection.split() if not word.startswith(("absent:", "tokens:"))]


def list_kind(number: int) -> str:
    """The name of the part for one of a source's lists of records, counted from 0."""
    return f"records{number or ''}"


def lists_of(selection: str) -> list[Part]:
    """The parts of the lists of records that are not empty."""
    kinds = (word.partition(":")[0] for word in selection.split())
    return [part_of(selection, kind) for kind in kinds if kind.startswith(list_kind(0))]


def sample_of(size: int, selection: str) -> Sample | None:
    """The sample of a source of `size` records, if it has one."""
    count, digest = part_of(selection, "sample")
    return Sample(int(digest.partition("-")[0]), size, (count,)) if count else None


def kept_size(size: int, selection: str) -> int:
    """What a source's share goes by where it has no weight: its tokens, or else its records.

    Those that are known or estimated to be left out do not count. It is 0 if the source keeps no
    record at all. Such a source has no share.
    """
    records = max(0, size - part_of(selection, "absent").size)
    return records and (part_of(selection, "tokens").size or records)


def selection_notes(before: str, after: str) -> list[str]:
    """How a report words a change of selection."""
    if before == after:
        return []
    notes = []
    files = [[part_of(selection, "files")] for selection in (before, after)]
    for kind, parts in (("file", files), ("record", [lists_of(before), lists_of(after)])):
        if parts[0] != parts[1]:
            was, count = (sum(part.size for part in some) for some in parts)
            earlier = f" ({was:,} before)" * bool(was)
            notes.append(f"excludes {count:,} {kind}{'s' * (count != 1)}{earlier}")
    old, new = part_of(before, "filter"), part_of(after, "filter")
    if old != new:
        notes.append(f"filter {'removed' if not new.size else 'changed' if old.size else 'added'}")
    old, new = part_of(before, "sample"), part_of(after, "sample")
    if old.size != new.size:
        change = "grown" if new.size > old.size else "shrunk"
        notes.append(f"sample {'removed' if not new.size else change if old.size else 'added'}")
    old, new = part_of(before, "elsewhere"), part_of(after, "elsewhere")
    if old != new:
        notes.append(f"leaves out {new.size:,} records that other sources hold out")
    old, new = part_of(before, "holdout"), part_of(after, "holdout")
    return notes + [f"holdout {old.size:,} → {new.size:,}"] * (old != new)
