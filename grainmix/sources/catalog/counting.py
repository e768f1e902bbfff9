"""Each file's count of records: from an index, from a checkpoint, or by opening the file.

Hosts share the opening, and too much of it is refused.
"""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from pydantic import TypeAdapter

from grainmix import limits
from grainmix.errors import GrainmixError, listing, printable, quote
from grainmix.formats.counted import Counted
from grainmix.formats.index import Index
from grainmix.progress import progress
from grainmix.sources.catalog.source_files import SourceFiles
from grainmix.sources.reader import Reader
from grainmix.storage import fs
from grainmix.storage.files import FileRef
from grainmix.storage.stamp import Opened

FEW_FILES = 32
"""Each host opens every file of a local source this small, also on a resume. Of a larger source a
resume opens the files whose size changed, and the others are checked when they are first read."""

_MOST_KEPT_OPEN = 2048
"""Of more local files than this, most would be closed again before their first read."""
_SIZES_SAMPLED = 16
_MESSAGE = TypeAdapter(dict[str, dict[str, Counted]])


class Peers(Protocol):
    """The hosts of a job, as one of them sees them."""

    @property
    def index(self) -> int: ...

    @property
    def count(self) -> int: ...

    @property
    def agree(self) -> Callable[[str], Sequence[str]] | None:
        """An all-gather of one string from each host. None if hosts cannot communicate."""


def use_index(source: SourceFiles, reader: Reader) -> None:
    """Takes counts from the source's index, if it names one. No data file is opened."""
    if not (path := source.index_path):
        return
    index = reader.files.retry(FileRef(source.name, path), lambda: Index.read(path))
    who = f"source {quote(source.name)}: its index {printable(path)}"
    if index is None or not index.fits(source.opener):
        cause = "is missing" if index is None else 'has another "format", "dtype" or "separator"'
        source.warnings.append(f"{who} {cause}, so every file is counted. Run: {source.command}")
        return
    wanted = [file for file in source.paths if file not in source.excluded]
    names = index.names_of(path, wanted)
    if _counts_lone_separators(source, {file: index.files[n] for file, n in names.items()}, reader):
        source.warnings.append(
            f"{who} counts lone separators as documents, so every file is counted. Run: "
            f"{source.command} --recount"
        )
        return
    for file, name in names.items():
        entry, saved = index.files[name], source.as_saved.get(file)
        # A file without records is never read, so nothing else would notice that it has grown.
        has_grown = not entry.records and _stat(source, file, reader).size != entry.size
        if not has_grown and (saved is None or saved.fits(entry)):
            source.indexed[file], source.counted[file] = name, entry
    source.index = index
    if new := [os.path.basename(file) for file in wanted if file not in source.indexed]:
        source.warnings.append(
            f"{who} has no valid entry for {listing(new, 3)}, which must be counted at every "
            f"start. Run: {source.command}"
        )


def _counts_lone_separators(
    source: SourceFiles, entries: dict[str, Counted], reader: Reader
) -> bool:
    """Whether a new run would take release 0.2's documents from its index. One file tells."""
    old = (file for file, entry in entries.items() if len(entry.sample) == 8 and entry.records > 1)
    if source.saved or not source.opener.separates or not (file := next(old, None)):
        return False
    return bool(reader.files.use(source.file(file), lambda f: f.count) < entries[file].records)


def count_together(sources: Sequence[SourceFiles], reader: Reader, peers: Peers | None) -> None:
    """Counts this host's share of the files of large or remote sources, and gathers the rest.

    Every host calls `agree` once. What no host could count is left for `count_rest`.
    """
    agree = peers and peers.agree
    own, hosts = (peers.index, peers.count) if peers and agree else (0, 1)
    large = [s for s in sources if len(s.paths) > FEW_FILES or fs.is_remote(s.paths[0])]
    tasks = [(source, number) for source in large for number in _uncounted(source)][own::hosts]
    message: dict[str, dict[str, Counted]] = {}

    def count(shared: Iterator[tuple[SourceFiles, int]]) -> None:
        for source, number in shared:
            try:
                if not source.error:
                    counted = _count(source, number, reader)
                    message.setdefault(source.name, {})[source.names[number]] = counted
            except GrainmixError as error:
                source.error = error
            advance(1)

    try:
        if tasks:
            with progress("Counting records", len(tasks)) as advance:
                # Threads share one iterator, as a future for each file would slow the collector.
                reader.reads.map(count, [iter(tasks)] * min(len(tasks), reader.reads.limit or 1))
    except Exception:
        count_together([], reader, peers)  # the other hosts are waiting
        raise
    finally:
        tasks.clear()  # which stops the threads after Ctrl-C
    heard: dict[str, dict[str, Counted]] = {}
    for text in agree(json.dumps(message)) if agree else ():
        for name, files in _MESSAGE.validate_python(json.loads(text)).items():
            heard.setdefault(name, {}).update(files)
    for source in large:
        pairs, files = zip(source.paths, source.names, strict=True), heard.get(source.name, {})
        source.counted |= {path: files[file] for path, file in pairs if file in files}


def count_rest(source: SourceFiles, reader: Reader) -> list[Counted]:
    """The counts of all of a source's files. It opens those that are not yet counted."""
    if source.error:
        raise source.error
    reader.reads.map(lambda number: _count(source, number, reader), _uncounted(source))
    return [source.counted[path] for path in source.paths]


def check_countable(source: SourceFiles, reader: Reader, peers: Peers | None) -> None:
    """Refuses a new source that would keep each host counting for a long time."""
    hosts = peers.count if peers and peers.agree else 1
    paths = [source.paths[number] for number in _uncounted(source)]
    if source.saved or not paths or not paths[0]:
        return
    is_remote = fs.is_remote(paths[0])
    most = limits.MAX_REMOTE_FILES_TO_COUNT if is_remote else limits.MAX_FILES_TO_COUNT
    if len(paths) > most * hosts:
        work, limit = f"open {len(paths):,} files", f"{most:,} files"
    elif (size := _bytes_to_scan(source, paths, reader)) > limits.MAX_BYTES_TO_COUNT * hosts:
        work, limit = f"read about {size >> 30:,} GB", f"{limits.MAX_BYTES_TO_COUNT >> 30} GB"
    else:
        return
    add = "" if source.index_path else f' add "index": "{source.new_index}" to the source, and'
    raise GrainmixError(
        f"source {quote(source.name)}: counting its records would {work}, and the limit is "
        f"{limit} for each host ({hosts} here). To count them once,{add} run: {source.command}"
    )


def _bytes_to_scan(source: SourceFiles, paths: Sequence[str], reader: Reader) -> int:
    """An estimate, from the sizes of a few files."""
    if not source.opener.counts_by_scan:
        return 0
    sampled = paths[:: -(-len(paths) // _SIZES_SAMPLED)]
    sizes = reader.reads.map(lambda path: _stat(source, path, reader).size, sampled)
    return sum(sizes) * len(paths) // len(sizes)


def _uncounted(source: SourceFiles) -> list[int]:
    return [number for number, path in enumerate(source.paths) if path not in source.counted]


def _count(source: SourceFiles, number: int, reader: Reader) -> Counted:
    path = source.paths[number]
    counted = source.as_saved.get(path)
    is_trusted = len(source.paths) > FEW_FILES and not source.needs_blocks
    if not (counted and is_trusted and counted.size == _stat(source, path, reader).size):
        file = source.file(path)
        if len(source.paths) > _MOST_KEPT_OPEN and not fs.is_remote(path):
            counted = reader.files.retry(file, lambda: _count_and_close(file))
        else:
            counted = reader.files.inspect(file, Counted.of_opened)
    return source.counted.setdefault(path, counted)


def _count_and_close(file: FileRef) -> Counted:
    opened = Opened(file.open, file.path)
    if file.check:
        file.check(opened)
    return Counted.of_opened(opened)


def _stat(source: SourceFiles, path: str, reader: Reader) -> fs.Stat:
    return reader.files.retry(source.file(path), lambda: fs.stat(path))
