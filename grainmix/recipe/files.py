"""The keys of a source that say how its files are read."""

from typing import Annotated, Literal

from pydantic import Field, StrictInt, StrictStr

from grainmix.recipe.validation import Model

FormatName = Literal[
    "array_record",
    "jsonl",
    "parquet",
    "megatron",
    "llmc",
    "ids",
    "npy",
    "olmo",
    "datatrove",
    "arrow",
    "tfrecord",
    "mds",
]
IdType = Literal["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]


class FileKeys(Model):
    """Says what the files' names and headers do not."""

    format: FormatName | None = None
    """The files' format, where their names do not tell."""
    dtype: IdType | None = None
    """The type of a token id, for token files that do not record it."""
    separator: Annotated[StrictInt, Field(ge=-1, lt=1 << 31)] | None = None
    """The id that ends each document, for token files that have no index, or -1 for none."""
    index: Annotated[StrictStr, Field(min_length=1)] | None = None
    """A file that `grainmix index` wrote, so that a run starts without opening each data file."""
