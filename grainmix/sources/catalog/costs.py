"""Telling the user when the default order will be costly."""

from collections.abc import Mapping

from grainmix.errors import listing, quote
from grainmix.sources.source import OpenSource
from grainmix.storage.files import open_file_limit

_LARGE_PARQUET_BYTES = 1 << 30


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
    if source.decoder.format == "parquet" and sum(fingerprint.sizes) > _LARGE_PARQUET_BYTES:
        return "every host comes to decode all of the Parquet files"
    if source.is_remote:
        return "every host reads all over the bucket, a record or a block at a time"
    if len(source.paths) > open_file_limit():
        return f"only {open_file_limit():,} of {len(source.paths):,} files can stay open"
    return None
