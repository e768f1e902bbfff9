"""Opening the sources of a mixture: their files, record counts and fingerprints."""

import bisect
import dataclasses
import hashlib
import itertools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from grainmix.engine.reader import Reader
from grainmix.engine.source import OpenSource
from grainmix.errors import GrainmixError, listing, printable, quote
from grainmix.formats.find import (
    find_files,
    fitting_saved,
    format_of_all,
    relative_names,
)
from grainmix.formats.table import Opener
from grainmix.limits import MAX_RECORDS
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.source import Source
from grainmix.recipe.values import slice_bounds
from grainmix.state.model import Fingerprint
from grainmix.storage import fs
from grainmix.storage.faults import Corrupt
from grainmix.storage.files import FileRef
from grainmix.text.decode import Decoder, Reading

CONVERSION_PLAN = ".convert/plan.json"
UNFINISHED = ".convert/unfinished"
"""Stands in a folder for as long as `grainmix convert` owes it shards."""

RECOUNT_UP_TO = 32
"""A resume opens every file of a source this small. Of a larger one it opens those whose size
changed, and the others are checked when they are first read."""


def open_sources(
    mixture: Mixture,
    names: Sequence[str],
    reading: Reading,
    reader: Reader,
    saved: Mapping[str, Fingerprint] | None = None,
    opened: Mapping[str, OpenSource] | None = None,
) -> dict[str, OpenSource]:
    """Opens the sources `names`, and reports the faults of all of them at once.

    Args:
        saved: Fingerprints from a checkpoint. A source goes on over its saved files.
        opened: Sources from an earlier call, reused where their entries read the same.
    """

    def attempt(name: str) -> OpenSource | GrainmixError:
        source, known = mixture.leaves[name], (opened or {}).get(name)
        if known and _reads_the_same(known.decoder.source, source):
            return known
        try:
            return open_source(
                name, source, mixture.folder, reading, reader, (saved or {}).get(name)
            )
        except GrainmixError as error:
            return error

    results = reader.jobs.map(attempt, names)
    if errors := [result for result in results if isinstance(result, GrainmixError)]:
        more = [f"... and {len(errors) - 20:,} more."] * (len(errors) > 20)
        raise GrainmixError("\n".join([*map(str, errors[:20]), *more])) from errors[0].__cause__
    sources = {source.name: source for source in results if isinstance(source, OpenSource)}
    check_distinct(list(sources.values()))
    return sources


def open_source(
    name: str,
    source: Source,
    folder: str | None,
    reading: Reading,
    reader: Reader,
    saved: Fingerprint | None = None,
) -> OpenSource:
    """Opens one source. The caller compares its fingerprint with `saved`."""
    who = f"source {quote(name)}"
    try:
        paths, format = reader.files.retry(FileRef(name, ""), lambda: _list(source, folder))
    except GrainmixError as error:
        raise GrainmixError(f"{who}: {error}") from error.__cause__
    fitting = fitting_saved(paths, saved.files) if saved and source.path else []
    if not (saved and fitting):
        return _open(
            name, source, format, paths, relative_names(paths), reading, reader, saved, folder
        )
    for kept in fitting:
        opened = _open(name, source, format, kept, saved.files, reading, reader, saved, folder)
        if opened.fingerprint == saved:
            break
    if not (new := sorted(set(paths) - set(kept))):
        return opened
    warning = (
        f"{who} goes on over its {len(kept):,} saved files and leaves out what is new: "
        f"{listing(map(os.path.basename, new))}. Add new files as a source of their own."
    )
    return dataclasses.replace(opened, warnings=(warning, *opened.warnings))


def _open(
    name: str,
    source: Source,
    format: str,
    paths: Sequence[str],
    names: tuple[str, ...],
    reading: Reading,
    reader: Reader,
    saved: Fingerprint | None,
    folder: str | None,
) -> OpenSource:
    files = [FileRef(name, path, Opener.of(format, source)) for path in paths]
    trusted = saved if saved and names == saved.files and len(names) > RECOUNT_UP_TO else None

    def measure(number: int) -> tuple[int, int, str | None]:
        path = paths[number]
        size = reader.files.retry(files[number], lambda: fs.stat(path).size) if path else 0
        if trusted and trusted.sizes[number] == size:
            return trusted.counts[number], size, None
        count, warning = reader.files.use(files[number], lambda file: (file.count, file.warning))
        return count, size, warning and f"{files[number]} {warning}"

    counts, sizes, notes = zip(*reader.reads.map(measure, range(len(files))), strict=True)
    warnings = [note for note in notes if note][:1] + _other_vocabulary(name, paths, reading)
    records = slice_bounds(source.slice, total := sum(counts))
    if not 0 < len(records) <= MAX_RECORDS:
        where = listing(paths, 3) or "its dataset"
        cut = f", and slice {quote(source.slice)} keeps none" if total and not records else ""
        raise GrainmixError(
            f"source {quote(name)} has {total:,} records in {where}{cut}. A source needs from 1 to "
            f"{MAX_RECORDS:,}: correct it, or give it weight 0."
        )
    first, last = (_stored(files, counts, index, reader) for index in (records[0], records[-1]))
    decoder = Decoder.of(source, format, reading, first, name, folder)
    ends = hashlib.sha256(b"".join(_stable_bytes([first, last]))).hexdigest()[:16]
    fingerprint = Fingerprint(
        names, counts, records.start, records.stop, decoder.describe(), ends, sizes
    )
    return OpenSource(name, tuple(paths), fingerprint, decoder, tuple(warnings))


def check_distinct(sources: Sequence[OpenSource]) -> None:
    """Refuses two sources that read the same records of the same files in the same way."""
    seen: dict[object, str] = {}
    for source in sources:
        if source.decoder.source.path:
            ends = [os.path.realpath(path) for path in (source.paths[0], source.paths[-1])]
            mark = source.fingerprint
            reading = sorted(item for item in mark.reading.items() if item[0] != "shuffle")
            key = (*ends, mark.counts, mark.start, mark.stop, *reading)
            twin = seen.setdefault((key, id(source.decoder.source.transform)), source.name)
            if twin != source.name:
                raise GrainmixError(
                    f"sources {quote(twin)} and {quote(source.name)} read the same records of "
                    f"{printable(source.paths[0])} in the same way, so each would come twice in "
                    "a pass. Keep one, with the sum of their weights."
                )


def _list(source: Source, folder: str | None) -> tuple[list[str], str]:
    if source.data is not None:
        return [""], "memory"
    if source.path is None:
        raise GrainmixError(
            'it declares "tokens" and no "path", which serves planning only. Add one.'
        )
    paths = find_files(source.path, folder)
    for parent in {os.path.dirname(path) for path in paths}:
        if fs.exists(mark := os.path.join(parent, UNFINISHED)):
            raise GrainmixError(
                f"the conversion into {printable(parent)} is not finished, so records are missing. "
                f"Run every part of `grainmix convert` to its end, or delete {printable(mark)}."
            )
    return paths, source.format or format_of_all(paths)


def _other_vocabulary(name: str, paths: Sequence[str], reading: Reading) -> list[str]:
    """Warns of tokens that `grainmix convert` made with a tokenizer other than the run's."""
    plan = os.path.join(os.path.dirname(paths[0]), CONVERSION_PLAN)
    try:
        stored = json.loads(fs.read_bytes(plan))["tokenizer"][0]
    except (OSError, ValueError, LookupError, TypeError):
        return []
    if not (reading.tokenizer and reading.tokenizer.name) or stored == reading.tokenizer.identity:
        return []
    return [
        f"source {quote(name)} was converted with tokenizer {printable(stored)}, and text is now "
        f"tokenized with {printable(reading.tokenizer.name)}. Use one tokenizer for both."
    ]


def _reads_the_same(a: Source, b: Source) -> bool:
    keys = Source.model_fields.keys() - {"weight", "max_epochs", "overflow", "tokens", "data"}
    return a.data is b.data and all(getattr(a, key) == getattr(b, key) for key in keys)


def _stored(files: Sequence[FileRef], counts: Sequence[int], index: int, reader: Reader) -> Any:
    firsts = [0, *itertools.accumulate(counts)]
    number = bisect.bisect_right(firsts, index) - 1
    local = index - firsts[number]
    try:
        chunk = reader.files.use(files[number], lambda f: f.read(np.array([local]), None, True))
        return chunk.records()[0]
    except Corrupt as error:
        raise GrainmixError(f"{files[number]}, record {local:,}: {error}") from error
    except (LookupError, TypeError) as error:
        raise GrainmixError(
            f"{files[number]}: data[{local}] raised {type(error).__name__}: {printable(error)}. "
            'Give something that an index reads a record from, such as frame.to_dict("records").'
        ) from error


def _stable_bytes(value: Any) -> Iterator[bytes]:
    """A value as bytes that are the same in every process, so no `repr` with an address."""
    if isinstance(value, bytes):
        yield b"%d:" % len(value) + value
    elif value is None or isinstance(value, str | int | float):
        yield from _stable_bytes(str(value).encode(errors="surrogatepass"))
    elif isinstance(value, Mapping):
        yield from _stable_bytes(sorted(value.items(), key=lambda item: str(item[0])))
    elif isinstance(value, list | tuple):
        yield from itertools.chain.from_iterable(map(_stable_bytes, value))
    elif hasattr(value, "__array__"):
        yield from _stable_bytes(np.asarray(value).tolist())
    elif dataclasses.is_dataclass(value):
        yield from _stable_bytes([getattr(value, f.name) for f in dataclasses.fields(value)])
    else:
        yield type(value).__name__.encode()
