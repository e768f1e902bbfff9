"""Opening the sources of a mixture: their files, record counts and fingerprints."""

import contextlib
import json
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from grainmix.errors import GrainmixError, printable, quote
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.source import Source
from grainmix.sources.catalog.counting import Peers, check_countable, count_rest, count_together
from grainmix.sources.catalog.ends import kept_records, read_ends
from grainmix.sources.catalog.listed import Listed, use_index
from grainmix.sources.catalog.listing import list_source
from grainmix.sources.reader import Reader
from grainmix.sources.select.selecting import selected
from grainmix.sources.source import OpenSource
from grainmix.state.fingerprint import Fingerprint
from grainmix.storage import fs
from grainmix.text.decode import Decoder
from grainmix.text.reading import Reading

T = TypeVar("T")

CONVERSION_PLAN = ".convert/plan.json"


def open_sources(
    mixture: Mixture,
    names: Sequence[str],
    reading: Reading,
    reader: Reader,
    saved: Mapping[str, Fingerprint] | None = None,
    opened: Mapping[str, OpenSource] | None = None,
    *,
    in_blocks: Collection[str] = (),
    peers: Peers | None = None,
    adopted: Mapping[str, Sequence[str]] | None = None,
) -> dict[str, OpenSource]:
    """Opens the sources `names`, and reports the faults of all of them at once.

    Args:
        saved: Fingerprints from a checkpoint. A resumed source keeps to its saved files.
        opened: Sources from an earlier call. Each is reused if its options for reading are equal.
        in_blocks: The resumed sources whose saved files must be opened for their blocks. A file
            that is not opened, or is excluded, counts as one block.
        peers: The hosts that make this same call now, and share the counting of records.
        adopted: For some of the saved sources, the names of files to put after the saved ones.
    """
    options = (in_blocks, peers, adopted)
    found, errors = try_sources(mixture, names, reading, reader, saved, opened, *options)
    if failures := [errors[name] for name in names if name in errors]:
        more = [f"... and {len(failures) - 20:,} more."] * (len(failures) > 20)
        raise GrainmixError("\n".join([*map(str, failures[:20]), *more])) from failures[0].__cause__
    check_distinct(list(found.values()))
    return found


def try_sources(
    mixture: Mixture,
    names: Sequence[str],
    reading: Reading,
    reader: Reader,
    saved: Mapping[str, Fingerprint] | None = None,
    opened: Mapping[str, OpenSource] | None = None,
    in_blocks: Collection[str] = (),
    peers: Peers | None = None,
    adopted: Mapping[str, Sequence[str]] | None = None,
) -> tuple[dict[str, OpenSource], dict[str, GrainmixError]]:
    """Like `open_sources`, but returns the sources that open and the errors of the others."""
    errors: dict[str, GrainmixError] = {}
    sources = {
        name: known
        for name in names
        if (known := (opened or {}).get(name))
        and _reads_the_same(known.decoder.source, mixture.leaves[name])
        and name not in in_blocks
        and name not in (adopted or {})
    }

    def each(step: Callable[[str], T], names: Collection[str]) -> dict[str, T]:
        def attempt(name: str) -> T | None:
            try:
                return step(name)
            except GrainmixError as error:
                errors[name] = error
                return None

        results = zip(names, reader.jobs.map(attempt, names), strict=True)
        return {name: result for name, result in results if result is not None}

    def prepare(name: str) -> list[Listed]:
        source, fingerprint = mixture.leaves[name], (saved or {}).get(name)
        more = (adopted or {}).get(name, ())
        choices = list_source(name, source, mixture.folder, reader.files, fingerprint, more)
        for listed in choices:
            listed.needs_blocks = name in in_blocks
            use_index(listed, reader.files)
            if fingerprint and (known := (opened or {}).get(name)):
                _take_counts(listed, known)
            check_countable(listed, reader, peers)
        return choices

    def finish(name: str) -> OpenSource:
        *others, last = choices[name]
        for listed in others:
            with contextlib.suppress(GrainmixError):
                found = (source := _open(listed, reading, reader)).fingerprint
                if listed.saved and (found == listed.saved or found.extends(listed.saved)):
                    return source
        return _open(last, reading, reader)

    try:
        choices = each(prepare, [name for name in names if name not in sources])
    except Exception:
        count_together([], reader, peers)  # the other hosts are waiting
        raise
    count_together([first for first, *_ in choices.values()], reader, peers)
    sources |= each(finish, choices)
    sources = each(
        lambda n: selected(sources[n], mixture.leaves[n], mixture.folder, reader), sources
    )
    return {name: sources[name] for name in names if name in sources}, errors


def _take_counts(listed: Listed, known: OpenSource) -> None:
    """Reuses the counts of files that the running job has already opened."""
    if known.files[0].open == listed.opener and known.fingerprint == listed.saved:
        for number, (path, counted) in enumerate(zip(known.paths, known.counted, strict=True)):
            is_enough = counted.runs is not None or not listed.needs_blocks
            if path in listed.as_saved and number not in known.excluded_files and is_enough:
                listed.counted.setdefault(path, counted)


def _open(listed: Listed, reading: Reading, reader: Reader) -> OpenSource:
    """Counts a source's files and makes its fingerprint, which the planner then checks."""
    counted, files = count_rest(listed, reader), list(map(listed.file, listed.paths))
    was_compressed = bool(listed.as_saved and listed.saved and listed.saved.is_compressed)
    is_compressed = was_compressed or not all(file.random_access for file in counted)
    if listed.as_saved and is_compressed != was_compressed and not listed.needs_blocks:
        # An adopted file makes block order the default, so the others' blocks are needed now.
        known = {p: c for p, c in listed.counted.items() if c.runs or p in listed.excluded}
        return _open(replace(listed, counted=known, needs_blocks=True), reading, reader)
    records, first_place, last_place = kept_records(listed)
    first, ends, is_opaque = read_ends(listed, first_place, last_place, reader.files)
    decoder = Decoder.of(
        listed.source, listed.opener.format, reading, first, listed.name, listed.folder
    )
    fingerprint = Fingerprint(
        listed.names,
        tuple(file.records for file in counted),
        records.start,
        records.stop,
        decoder.describe(),
        ends,
        tuple(file.size for file in counted),
        tuple(file.sample for file in counted) if listed.source.path else (),
        listed.adopted,
        is_compressed,
    )
    notes = [f"{file} {c.warning}" for file, c in zip(files, counted, strict=True) if c.warning]
    may_be_converted = listed.opener.format == "array_record"
    vocabulary = _other_vocabulary(listed.name, listed.paths, reading) if may_be_converted else []
    return OpenSource(
        listed.name,
        tuple(listed.paths),
        fingerprint,
        decoder,
        (*listed.warnings, *notes[:1], *vocabulary),
        files=tuple(files),
        counted=tuple(counted),
        excluded_files=frozenset(k for k, p in enumerate(listed.paths) if p in listed.excluded),
        is_opaque=is_opaque,
    )


def check_distinct(sources: Sequence[OpenSource]) -> None:
    """Refuses two sources that read the same records of the same files in the same way."""
    seen: dict[object, str] = {}
    for source in sources:
        if source.decoder.source.path:
            ends = [os.path.realpath(path) for path in (source.paths[0], source.paths[-1])]
            fingerprint = source.fingerprint
            reading = sorted(item for item in fingerprint.reading.items() if item[0] != "shuffle")
            key = (
                *ends,
                fingerprint.counts,
                fingerprint.start,
                fingerprint.stop,
                source.selection,
                *reading,
            )
            transform = source.decoder.transform
            twin = seen.setdefault((key, transform and id(transform.function)), source.name)
            if twin != source.name:
                raise GrainmixError(
                    f"sources {quote(twin)} and {quote(source.name)} read the same records of "
                    f"{printable(source.paths[0])} in the same way, so each would come twice in "
                    "a pass. Keep one, with the sum of their weights."
                )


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
