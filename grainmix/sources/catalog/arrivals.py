"""Noticing new data files and edited lists of exclusions, once they are completely written."""

import functools
import logging
import os
import time
from collections.abc import Callable, Collection, Mapping

import numpy as np

from grainmix.errors import GrainmixError, printable, quote
from grainmix.formats.file import RecordKind
from grainmix.formats.find import format_of_all
from grainmix.formats.records import BadRecord
from grainmix.formats.table import FORMATS, Opener
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.source import Source
from grainmix.sources.catalog.paths import files_under, is_unfinished, left_out, matching, roots_of
from grainmix.sources.reader import Reader
from grainmix.sources.select.exclusions import RecordList
from grainmix.state.fingerprint import Fingerprint
from grainmix.state.selection import lists_of
from grainmix.storage import fs
from grainmix.storage.datafile import DataFile
from grainmix.storage.faults import Unreadable
from grainmix.storage.files import FileRef

log = logging.getLogger("grainmix")

QUIET_SECONDS = 0.5
"""How long a local file must have been unchanged, if its format does not mark its end."""

_GROWING = "is still being written."


def new_files(
    mixture: Mixture,
    name: str,
    saved: Fingerprint,
    reader: Reader,
    only: Callable[[Mapping[str, str]], Collection[str]] | None = None,
) -> list[str]:
    """The names of the files that a source can adopt now, relative as in its fingerprint.

    With nothing new, this costs one listing. Faults of the saved files are left to `open_sources`.

    Args:
        only: Takes the paths of all files by name, and gives the names that may be adopted.
    """
    source = mixture.leaves[name]
    if source.path is None:
        return []
    try:
        found = reader.files.retry(
            FileRef(name, ""), lambda: matching(source, mixture.folder, saved.files)
        )
    except GrainmixError as error:
        _say_once(f"source {quote(name)}: cannot look for new files: {error}")
        return []
    if not (roots := roots_of(found, saved.files, source)):
        return []
    files = files_under(roots[0], saved.files, found)
    skipped, old = left_out(source, mixture.folder, files), set(saved.files)
    new = {p: n for n, p in files.items() if n not in old and n not in skipped}
    if only:
        chosen = only(files)
        new = {path: file for path, file in new.items() if file in chosen}
    if not new:
        return []
    like = sorted({files[file] for file in old - skipped}.intersection(found))
    opener = Opener.of(source.format or format_of_all(like[:1] or [*new]), source)

    def is_whole(path: str) -> bool:
        try:
            return _has_records(path, opener)
        except (GrainmixError, OSError) as error:
            cause = error if isinstance(error, Unreadable) else f"cannot be read ({error})."
            _say_once(f"source {quote(name)} waits for a new file: {path} {cause}")
            return False

    whole = reader.reads.map(is_whole, new)
    return [file for file, ready in zip(new.values(), whole, strict=True) if ready]


def list_was_edited(
    name: str, source: Source, folder: str | None, selection: str, reader: Reader
) -> bool:
    """Whether a file of excluded records differs from `selection`, and is completely written."""
    lists = RecordList.of(source, folder)
    local = (r.where for r in lists if isinstance(r.where, str) and not fs.is_remote(r.where))
    if not all(_is_quiet(path) for path in local if fs.exists(path)):
        return False
    now = (records.read(name, reader.files).part for records in lists)
    return [part for part in now if part.size] != lists_of(selection)


def _is_quiet(path: str) -> bool:
    """Waits until a local file is `QUIET_SECONDS` old, and tells whether it stayed as it was."""
    before, age = fs.stat(path), time.time() - os.stat(path).st_mtime
    time.sleep(min(max(QUIET_SECONDS - age, 0), QUIET_SECONDS))
    return fs.stat(path) == before


def _has_records(path: str, opener: Opener) -> bool:
    """Opens a file apart from the run's files, and raises `Unreadable` unless it is whole."""
    if is_unfinished(os.path.dirname(path)):
        raise Unreadable("is part of a conversion that is not finished.")
    data, file, format = DataFile(path), opener(path), FORMATS[opener.format]
    if not file.count or fs.is_remote(path):  # an object appears whole or not at all
        return file.count > 0
    if (
        format.record_kind is RecordKind.JSON
        and file.random_access
        and data.read([(data.size - 1, 1)]) != [b"\n"]
    ):
        try:
            format.parse(file.read(np.array([file.count - 1]), None).records()[0])
        except BadRecord:
            raise Unreadable(_GROWING) from None
    has_no_end = file.random_access and (opener.counts_by_scan or format.may_end_anywhere)
    if (has_no_end and not _is_quiet(path)) or fs.stat(path) != data.stat:
        raise Unreadable(_GROWING)
    return True


@functools.lru_cache(4096)
def _say_once(message: str) -> None:
    log.warning("%s", printable(message))
