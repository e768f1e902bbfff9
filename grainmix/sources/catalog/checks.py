"""What is checked over all sources of a mixture, once they are open."""

import contextlib
import json
import os
from collections.abc import Mapping, Sequence

from grainmix.errors import GrainmixError, listing, printable, quote
from grainmix.formats.file import RecordKind
from grainmix.formats.parquet import open_footer
from grainmix.formats.table import FORMATS
from grainmix.recipe.mixture import Mixture
from grainmix.sources.catalog.counting import FEW_FILES
from grainmix.sources.catalog.named_files import SHARED
from grainmix.sources.catalog.paths import CONVERSION_PLAN
from grainmix.sources.reader import Reader
from grainmix.sources.source import OpenSource
from grainmix.storage import fs
from grainmix.storage.datafile import DataFile
from grainmix.storage.files import FileRef
from grainmix.storage.pool import open_file_limit
from grainmix.text.tokenizers.interface import Tokenizer

PACK_SUMMARY = b"grainmix.summary"
"""The key of what `pack` notes in the metadata of its file."""

_LARGE_PARQUET_BYTES = 1 << 30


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


def check_misses(mixture: Mixture, sources: Mapping[str, OpenSource]) -> None:
    """Refuses an exclusion on a group, or at the top, that matches in none of the sources below."""
    misses = {
        n: s.misses | (s.selector.misses if s.selector else set()) for n, s in sources.items()
    }
    for owner, what in sorted(set().union(*misses.values())):
        below = mixture.groups.get(owner, mixture.leaves)
        if all((owner, what) in misses.get(name, ()) for name in below):
            where = f"group {quote(owner)}" if owner else "the top of the mixture"
            raise GrainmixError(
                f'{where}: in "exclude", {what}. That holds for each source below. Correct the '
                f"entry. {SHARED}"
            )


def check_tokenizers(
    sources: Sequence[OpenSource], tokenizer: Tokenizer | None, reader: Reader
) -> None:
    """Refuses ids that `convert` or `pack` made with another tokenizer than the rest of the run.

    A function is known only by its ids for a few texts, so it is compared only with functions.
    """
    asked = [source for source in sources if not source.decoder.source.same_tokenizer]
    files = [file for source in asked for file in _files_with_notes(source)]
    first: dict[bool, tuple[str, str]] = {}
    if tokenizer:
        own = f"the run's tokenizer is {printable(tokenizer.name or tokenizer.identity)}"
        first[tokenizer.identity.startswith("callable:")] = tokenizer.identity, own
    made_by = reader.reads.map(lambda file: reader.files.retry(file, lambda: _maker(file)), files)
    for file, identity in zip(files, made_by, strict=True):
        if identity:
            made = f"{file} was made with tokenizer {printable(identity)}"
            expected, other = first.setdefault(identity.startswith("callable:"), (identity, made))
            if identity != expected:
                raise GrainmixError(
                    f"{made}, and {other}, so equal ids could mean different text. Convert or pack "
                    'it again with that tokenizer. If the two do agree, add "same_tokenizer": true '
                    f"to source {quote(file.source)}."
                )


def _files_with_notes(source: OpenSource) -> list[FileRef]:
    """A file of each folder that may be a conversion. Of packed files, also the first few."""
    if not (source.decoder.packed or FORMATS[source.decoder.format].is_converts_output):
        return []
    files = [file for k, file in enumerate(source.files) if k not in source.excluded_files]
    of_folders = list({os.path.dirname(file.path): file for file in files}.values())
    if source.decoder.packed:
        return list({file.path: file for file in files[:FEW_FILES] + of_folders}.values())
    return of_folders


def _maker(file: FileRef) -> str | None:
    """The identity of the tokenizer that `convert` or `pack` noted for a file, if either did."""
    absent = (FileNotFoundError, NotADirectoryError, PermissionError)
    with contextlib.suppress(*absent, ValueError, LookupError, TypeError):
        if FORMATS[getattr(file.open, "format", "")].record_kind is RecordKind.ROWS:
            summary = open_footer(DataFile(file.path)).schema_arrow.metadata[PACK_SUMMARY]
            return str(json.loads(summary)["settings"]["tokenizer"] or "")
        plan = fs.read_bytes(os.path.join(os.path.dirname(file.path), CONVERSION_PLAN))
        return str(json.loads(plan)["tokenizer"][0])
    return None


def costly_shuffles(sources: Mapping[str, OpenSource]) -> list[str]:
    """One warning, if some sources have a full shuffle by default and would gain by block order."""
    causes = {name: cause for name, source in sources.items() if (cause := _cause(source))}
    if not causes:
        return []
    names = f"source{'s' * (len(causes) > 1)} {listing(map(quote, causes), 3)}"
    return [
        f"a full shuffle of {names} is costly: {next(iter(causes.values()))}. Add "
        '"shuffle": "blocks" to each source or to the top of the mixture, or "shuffle": true to '
        "each source to keep the full shuffle."
    ]


def _cause(source: OpenSource) -> str | None:
    entry, fingerprint = source.decoder.source, source.fingerprint
    is_chosen = "shuffle" in entry.model_fields_set or fingerprint.reading.get("shuffle")
    if is_chosen or not source.random_access:
        return None
    if (
        FORMATS[source.decoder.format].decodes_blocks
        and sum(fingerprint.sizes) > _LARGE_PARQUET_BYTES
    ):
        return "every host comes to decode all of the Parquet files"
    if source.is_remote:
        return "every host reads all over the bucket, a record or a block at a time"
    if source.decoder.format == "array_record" and len(source.paths) > open_file_limit():
        return f"only {open_file_limit():,} of {len(source.paths):,} files can stay open"
    return None
