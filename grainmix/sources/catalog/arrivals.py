"""Finding new files that match a source's path and are completely written."""

import functools
import logging
import os
import time

import numpy as np

from grainmix.errors import GrainmixError, printable, quote
from grainmix.formats.counted import look_at
from grainmix.formats.find import LEFTOVER, format_of_all
from grainmix.formats.records import BadRecord
from grainmix.formats.table import FORMATS, Opener
from grainmix.recipe.mixture import Mixture
from grainmix.sources.catalog.listing import (
    UNFINISHED,
    is_excluded,
    matching,
    name_of,
    path_of,
    roots_of,
)
from grainmix.sources.reader import Reader
from grainmix.state.fingerprint import Fingerprint
from grainmix.storage import fs
from grainmix.storage.faults import Unreadable
from grainmix.storage.files import FileRef

log = logging.getLogger("grainmix")

QUIET_SECONDS = 0.5
"""How long a local file must have been unchanged, if its format does not mark its end."""

_GROWING = "is still being written."


def new_files(mixture: Mixture, name: str, saved: Fingerprint, reader: Reader) -> list[str]:
    """The names of the files that a source can adopt now, relative as in its fingerprint.

    With nothing new, this costs one listing. Faults of the saved files are left to `open_sources`.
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
    old = {path_of(roots[0], file): file for file in saved.files}
    new = {path: name_of(roots[0], path) for path in found if path not in old}
    new = {p: n for p, n in new.items() if not (LEFTOVER.search(n) or is_excluded(source, n))}
    if not new:
        return []
    like = [path for path in found if path in old and not is_excluded(source, old[path])]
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


def is_quiet(path: str) -> bool:
    """Waits until a local file is `QUIET_SECONDS` old, and tells whether it stayed as it was."""
    before, age = fs.stat(path), time.time() - os.stat(path).st_mtime
    time.sleep(min(max(QUIET_SECONDS - age, 0), QUIET_SECONDS))
    return fs.stat(path) == before


def _has_records(path: str, opener: Opener) -> bool:
    """Opens a file apart from the run's files, and raises `Unreadable` unless it is whole."""
    if fs.exists(os.path.join(os.path.dirname(path), UNFINISHED)):
        raise Unreadable("is part of a conversion that is not finished.")
    data, file, format = look_at(path), opener(path), FORMATS[opener.format]
    if not file.count or fs.is_remote(path):  # an object appears whole or not at all
        return file.count > 0
    if format.name == "jsonl" and file.random_access and data.read([(data.size - 1, 1)]) != [b"\n"]:
        try:
            format.parse(file.read(np.array([file.count - 1]), None).records()[0])
        except BadRecord:
            raise Unreadable(_GROWING) from None
    has_no_end = file.random_access and (opener.counts_by_scan or format.name == "arrow")
    if (has_no_end and not is_quiet(path)) or fs.stat(path) != data.stat:
        raise Unreadable(_GROWING)
    return True


@functools.lru_cache(4096)
def _say_once(message: str) -> None:
    log.warning("%s", printable(message))
