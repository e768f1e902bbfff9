"""The keys of a source that say how its files are read."""

from typing import Literal

from grainmix.recipe.validation import Model


class FileKeys(Model):
    """Says what the files' names and headers do not."""

    format: Literal["array_record", "jsonl", "parquet"] | None = None
    """The files' format, where their names do not tell."""
