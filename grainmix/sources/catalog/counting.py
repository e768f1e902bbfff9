"""Counting the files that no index lists. Hosts share that work, and too much of it is refused."""

import json
from collections.abc import Callable, Sequence
from typing import Protocol

from pydantic import TypeAdapter

from grainmix import limits
from grainmix.errors import GrainmixError, quote
from grainmix.formats.counted import Counted, look_at, sample_of
from grainmix.formats.file import File
from grainmix.progress import progress
from grainmix.sources.catalog.listed import Listed
from grainmix.sources.reader import Reader
from grainmix.storage import fs

FEW_FILES = 32
"""Each host opens every file of a local source this small, also on a resume. Of a larger source a
resume opens the files whose size changed, and the others are checked when they are first read."""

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


def count_together(sources: Sequence[Listed], reader: Reader, peers: Peers | None) -> None:
    """Counts this host's share of the files of large or remote sources, and gathers the rest.

    Every host calls `agree` once. What no host could count is left for `count_rest`.
    """
    agree = peers and peers.agree
    own, hosts = (peers.index, peers.count) if peers and agree else (0, 1)
    large = [s for s in sources if len(s.paths) > FEW_FILES or fs.is_remote(s.paths[0])]
    tasks = [(source, number) for source in large for number in _uncounted(source)][own::hosts]
    message: dict[str, dict[str, Counted]] = {}

    def count(task: tuple[Listed, int]) -> None:
        source, number = task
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
                reader.reads.map(count, tasks)
    except Exception:
        count_together([], reader, peers)  # the other hosts are waiting
        raise
    heard: dict[str, dict[str, Counted]] = {}
    for text in agree(json.dumps(message)) if agree else ():
        for name, files in _MESSAGE.validate_python(json.loads(text)).items():
            heard.setdefault(name, {}).update(files)
    for source in large:
        pairs, files = zip(source.paths, source.names, strict=True), heard.get(source.name, {})
        source.counted |= {path: files[file] for path, file in pairs if file in files}


def count_rest(source: Listed, reader: Reader) -> list[Counted]:
    """The counts of all of a source's files. It opens those that are not yet counted."""
    if source.error:
        raise source.error
    reader.reads.map(lambda number: _count(source, number, reader), _uncounted(source))
    return [source.counted[path] for path in source.paths]


def check_countable(source: Listed, reader: Reader, peers: Peers | None) -> None:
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


def _bytes_to_scan(source: Listed, paths: Sequence[str], reader: Reader) -> int:
    """An estimate, from the sizes of a few files."""
    if not source.opener.counts_by_scan:
        return 0
    sampled = paths[:: -(-len(paths) // _SIZES_SAMPLED)]
    sizes = reader.reads.map(lambda path: _stat(source, path, reader).size, sampled)
    return sum(sizes) * len(paths) // len(sizes)


def _uncounted(source: Listed) -> list[int]:
    return [number for number, path in enumerate(source.paths) if path not in source.counted]


def _count(source: Listed, number: int, reader: Reader) -> Counted:
    path = source.paths[number]
    ref, saved = source.file(path), source.as_saved.get(path)
    if not path:
        counted = reader.files.use(ref, lambda file: Counted.of(file, fs.Stat(0, "")))
        return source.counted.setdefault(path, counted)
    data = reader.files.retry(ref, lambda: look_at(path))

    def count(file: File) -> Counted:
        if saved:
            saved.check(path, file)  # the file may have been open already
        return Counted.of(file, data.stat, (saved and saved.sample) or sample_of(data, file))

    is_trusted = len(source.paths) > FEW_FILES and not source.needs_blocks
    if saved and is_trusted and saved.size == data.size:
        counted = Counted(saved.size, saved.records, sample=saved.sample)
    else:
        counted = reader.files.use(ref, count)
    return source.counted.setdefault(path, counted)


def _stat(source: Listed, path: str, reader: Reader) -> fs.Stat:
    return reader.files.retry(source.file(path), lambda: fs.stat(path))
