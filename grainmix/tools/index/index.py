"""`index`: counts each file's records once, so that a run starts without opening every file."""

import dataclasses
import json
import os
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import NamedTuple

from grainmix.errors import GrainmixError, printable, quote
from grainmix.formats.counted import Counted
from grainmix.formats.index import Ends, Index, ends_key, to_json
from grainmix.progress import progress
from grainmix.recipe.load import MixtureLike, load_mixture
from grainmix.sources.catalog.ends import kept_records, read_ends
from grainmix.sources.catalog.source_files import SourceFiles, list_source
from grainmix.sources.reader import Reader
from grainmix.storage import fs
from grainmix.storage.files import FileRef, Files
from grainmix.storage.paths import expand
from grainmix.storage.stamp import Opened
from grainmix.tools.cluster import run_all
from grainmix.tools.index.fields import update_fields

SAVE_SECONDS = 30.0
"""How often the counts so far are written, so that a killed command loses little."""

_LONGEST_FIRST = 1 << 20
_LISTING_KEYS = ("path", "index", "format", "dtype", "separator", "slice", "excluded_files")


@dataclasses.dataclass(frozen=True)
class Indexed:
    """One index that `index` wrote."""

    path: str
    sources: tuple[str, ...]
    files: int
    counted: int
    """How many of the files were new or changed. The others kept their entries."""
    records: int
    fields: tuple[str, ...] = ()
    """The fields that are stored beside the index."""


class _Task(NamedTuple):
    """One file to count, on any machine."""

    file: FileRef
    known: Counted | None
    """The file's entry in the old index."""


def index(
    mixture: MixtureLike,
    out: str | os.PathLike[str] | None = None,
    *,
    fields: str | Sequence[str] = (),
    split: str | None = None,
    recount: bool = False,
    executor: Executor | None = None,
) -> list[Indexed]:
    """Writes the index of each source that names one with `"index"`, or brings it up to date.

    Args:
        mixture: A mixture, or the path of one source.
        out: Index every source, into this file.
        fields: Fields to store for each record, besides those that the index has. A filter on them
            reads no record that it rejects.
        split: The split to take from a Megatron manifest.
        recount: Count every file, not only those that are new or have changed.
        executor: Counts the files, for example on a Dask cluster. By default, threads do.

    Examples:
        >>> (written,) = index("corpus/*.parquet", "corpus.index.json")  # doctest: +SKIP
        >>> source = {"path": "corpus/*.parquet", "index": written.path}  # doctest: +SKIP
    """
    parsed = load_mixture(mixture, split=split)
    chosen = {} if out is None else {"index": fs.absolute(expand(out))}
    sources = {
        name: source.model_copy(update=chosen)
        for name, source in parsed.leaves.items()
        if source.path and (chosen or source.index)
    }
    if not sources:
        raise GrainmixError(
            'no source with files names an index. Add "index": "NAME.index.json" to each source '
            "to be counted, or give --out."
        )
    groups: dict[str, list[SourceFiles]] = defaultdict(list)
    names, alike = defaultdict[str, list[str]](list), dict[str, SourceFiles]()
    added = [fields] if isinstance(fields, str) else list(fields)
    with Reader() as reader:
        for name, source in sources.items():
            # Members that differ only in their filter are listed once, unless it picks partitions.
            key = repr([getattr(source, key) for key in _LISTING_KEYS])
            if (listed := alike.get(key)) is None or listed.partitions:
                (listed,) = list_source(name, source, parsed.folder, reader.files)
            names[str(alike.setdefault(key, listed).index_path)].append(name)
            if listed.name == name:
                groups[str(listed.index_path)].append(listed)
        for path, group in groups.items():
            _check_alike(path, group)
        return [
            dataclasses.replace(
                _update(path, group, added, recount, executor, reader), sources=tuple(names[path])
            )
            for path, group in groups.items()
        ]


def _check_alike(path: str, sources: Sequence[SourceFiles]) -> None:
    if odd := [source for source in sources if source.opener != sources[0].opener]:
        raise GrainmixError(
            f"sources {quote(sources[0].name)} and {quote(odd[0].name)} differ in their format, "
            f'"dtype" or "separator", so they cannot share {printable(path)}. Give each an "index" '
            "of its own."
        )


def _update(
    path: str,
    sources: Sequence[SourceFiles],
    fields: Sequence[str],
    recount: bool,
    executor: Executor | None,
    reader: Reader,
) -> Indexed:
    """Writes one index. If some files cannot be counted, the others' entries are still saved."""
    files = {file: source.file(file) for source in sources for file in source.paths}
    opener, place = sources[0].opener, FileRef(sources[0].name, path)
    old = reader.files.retry(place, lambda: Index.read(path))  # raises if the file is no index
    entries: dict[str, Counted] = {}
    if old and old.fits(opener) and not recount:
        entries = {file: old.files[name] for file, name in old.names_of(path, [*files]).items()}

    def save(finish: bool = False) -> None:
        if entries:
            written = Index.of(path, opener, entries)
            if finish:
                written.ends = _ends(written, sources, entries, reader.files)
            try:
                written.write(path)
            except OSError as error:
                raise GrainmixError(
                    f"{printable(path)} cannot be written ({printable(error.strerror or error)}). "
                    "Choose a place that you can write to."
                ) from error

    tasks = [_Task(file, entries.get(file.path)) for file in files.values()]
    errors, counted, saved_at = {}, 0, time.monotonic()
    with progress("Counting records", len(tasks)) as advance:
        try:
            for task, result in run_all(executor or reader.jobs, count_file, tasks):
                counted += result != task.known
                if isinstance(result, Counted):
                    entries[task.file.path] = result
                else:
                    errors[task.file.path] = result
                    entries.pop(task.file.path, None)
                if time.monotonic() - saved_at > SAVE_SECONDS:
                    save()
                    saved_at = time.monotonic()
                advance(1)
        except BaseException:
            save()
            raise
    if errors:
        save()
        lines = [errors[file] for file in sorted(errors)[:20]]
        raise GrainmixError(
            "\n".join([*lines, f"{len(errors):,} of {len(files):,} files could not be counted."])
        )
    save(finish=True)
    records = sum(entry.records for entry in entries.values())
    stored = update_fields(sources, entries, fields, recount, executor, reader)
    return Indexed(path, (), len(files), counted, records, stored)


def count_file(task: _Task) -> Counted | str:
    """A file's entry, or the message of its error. An unchanged file is not opened."""
    files, file = Files(), task.file

    def count() -> Counted:
        if task.known and task.known.stamp.is_current(file.path):
            return task.known
        return Counted.of_opened(Opened(file.open, file.path))

    try:
        return files.retry(file, count)
    except GrainmixError as error:
        return str(error)
    finally:
        files.close()


def _ends(
    written: Index, sources: Sequence[SourceFiles], entries: dict[str, Counted], files: Files
) -> dict[str, Ends]:
    names = dict(zip(sorted(entries), written.files, strict=True))
    ends = {}
    for source in sources:
        source.counted = entries
        _, first, last = kept_records(source)
        record, digest, _ = read_ends(source, first, last, files)
        stored = to_json(record)
        stored = stored if len(json.dumps(stored)) <= _LONGEST_FIRST else None
        ends[ends_key((names[first[0]], first[1]), (names[last[0]], last[1]))] = Ends(
            digest, stored
        )
    return dict(sorted(ends.items()))
