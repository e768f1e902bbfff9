"""A source's first and last records, which its fingerprint hashes."""

import bisect
import itertools
from typing import Any

import numpy as np

from grainmix.errors import GrainmixError, listing, printable, quote
from grainmix.formats.hashing import content_hash, has_content
from grainmix.formats.index import ends_key, from_json
from grainmix.formats.records import Fault
from grainmix.limits import MAX_RECORDS
from grainmix.recipe.values import slice_bounds
from grainmix.sources.catalog.source_files import SourceFiles
from grainmix.storage.faults import Corrupt
from grainmix.storage.files import FileRef, Files

Place = tuple[str, int]
"""A file's path, and the index of a record in that file."""


def kept_records(found: SourceFiles) -> tuple[range, Place, Place]:
    """The records that a counted source's `slice` keeps, and where the first and the last are.

    Adopted files do not count for the last.
    """
    firsts = [0, *itertools.accumulate(found.counted[path].records for path in found.paths)]
    records = slice_bounds(found.source.slice, total := firsts[-1])
    if not 0 < len(records) <= MAX_RECORDS:
        where = listing(found.paths, 3) or "its dataset"
        cut = f", and slice {quote(found.source.slice)} keeps none" * bool(total and not records)
        needed = f"at most {MAX_RECORDS:,}" if records else "at least one"
        raise GrainmixError(
            f"source {quote(found.name)} has {total:,} records in {where}{cut}. A source needs "
            f"{needed}: correct it, or give it weight 0."
        )

    def place(index: int) -> Place:
        number = bisect.bisect_right(firsts, index) - 1
        return found.paths[number], index - firsts[number]

    last = min(records[-1], firsts[-1 - found.adopted] - 1)
    return records, place(records[0]), place(max(last, records[0]))


def read_ends(found: SourceFiles, first: Place, last: Place, files: Files) -> tuple[Any, str, bool]:
    """The first record, a hash of the first and last, and whether the records are opaque objects.

    The records are not read if the index has them, or if a file of theirs is excluded.
    """
    if found.saved and not found.excluded.isdisjoint([first[0], last[0]]):
        usable = (p for p in found.paths if found.counted[p].records and p not in found.excluded)
        path, at = (next(usable), 0) if first[0] in found.excluded else first
        return _stored(found.file(path), at, files), found.saved.ends, False
    if found.index and first[0] in found.indexed and last[0] in found.indexed:
        key = ends_key(*((found.indexed[path], at) for path, at in (first, last)))
        if ends := found.index.ends.get(key):
            if ends.first is None or found.source.transform:  # which needs the exact record
                return _stored(found.file(first[0]), first[1], files), ends.digest, False
            return from_json(ends.first), ends.digest, False
    stored = {(p, at): _stored(found.file(p), at, files) for p, at in dict.fromkeys([first, last])}
    records = [stored[first], stored[last]]
    digest = content_hash(list(map(found.opener.hashed, records)))
    return records[0], digest, not (first[0] or has_content(records))


def hash_of_dataset(found: SourceFiles, ends: str, files: Files) -> tuple[str, ...]:
    """`Fingerprint.samples` for data in memory: its `ends`, as they are without a slice."""
    if not found.source.slice:
        return (ends,)
    try:
        return (read_ends(found, ("", 0), ("", found.counted[""].records - 1), files)[1],)
    except GrainmixError:  # the slice may be there to avoid those records
        return ()


def _stored(file: FileRef, index: int, files: Files) -> Any:
    try:
        chunk = files.use(file, lambda opened: opened.read(np.array([index]), None))
        if isinstance(record := chunk.records()[0], Fault):
            raise Corrupt(record.message)
        return record
    except Corrupt as error:
        raise GrainmixError(f"{file}, record {index:,}: {error}{file.advice}") from error
    except (LookupError, TypeError, OSError) as error:
        raise GrainmixError(
            f"{file}: data[{index}] raised {type(error).__name__}: {printable(error)}. "
            'Give something that an index reads a record from, such as frame.to_dict("records").'
        ) from error
