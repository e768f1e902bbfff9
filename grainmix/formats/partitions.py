"""Partition columns, which Spark and Hive keep in folder names such as `lang=en/year=2024`."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from grainmix.formats.chunk import Chunk
from grainmix.formats.doubts import shared_folder
from grainmix.formats.lakes import partition_parsers, table_folder

Partition = Mapping[str, Any]
"""The value of each partition column for one file."""

_NULL = "__HIVE_DEFAULT_PARTITION__"
_FORMATS = ("parquet", "arrow", "jsonl")
_SEGMENT = re.compile(r"([^=]+)=(.*)")
_INTEGER = re.compile(r"-?[0-9]{1,20}")


def fields_of(paths: Sequence[str], format: str) -> dict[str, Partition]:
    """Each file's partition, or nothing if no file lies in a `key=value` folder.

    As in PyArrow, a column holds integers if all its values fit int32, and text otherwise. It is
    null for a file whose folders do not name it. A Delta table declares its columns' types.
    """
    if format not in _FORMATS or not any("=" in path for path in paths):
        return {}
    folders = dict.fromkeys(map(os.path.dirname, paths))
    root = table_folder(shared_folder(paths)[:-1])
    texts = {folder: _texts(folder.removeprefix(root)) for folder in folders}
    if not (names := dict.fromkeys(name for named in texts.values() for name in named)):
        return {}
    declared = partition_parsers(paths) if format == "parquet" else {}
    typed: dict[str, dict[str, Any]] = {folder: {} for folder in folders}
    for name in names:
        column = {folder: named.get(name) for folder, named in texts.items()}
        parse = declared.get(name) or (int if all(map(_fits_int32, column.values())) else str)
        for folder, text in column.items():
            is_null = text is None or (not text and name in declared)
            typed[folder][name] = None if is_null else parse(str(text))
    return {path: typed[os.path.dirname(path)] for path in paths}


def with_fields(chunk: Chunk, partition: Partition, columns: Sequence[str] | None) -> Chunk:
    """A file's stored rows or JSON lines, with those of `columns` that its partition gives.

    A field that a record stores itself is kept.
    """
    fields = {name: v for name, v in partition.items() if columns is None or name in columns}
    if chunk.values is None or not fields:
        return chunk
    opening = json.dumps(fields, default=str).encode()[:-1]

    def extended(record: Any) -> Any:
        if isinstance(record, dict):
            record.update({name: v for name, v in fields.items() if name not in record})
        elif isinstance(record, bytes) and record.lstrip().startswith(b"{"):
            rest = record.lstrip()[1:].lstrip()  # of two equal keys in JSON, the later one counts
            return opening + b"," * (not rest.startswith(b"}")) + rest
        return record

    return chunk._replace(values=list(map(extended, chunk.values)))


def _texts(folder: str) -> dict[str, str | None]:
    segments = filter(None, map(_SEGMENT.fullmatch, folder.split("/")))
    return {unquote(s[1]): None if s[2] == _NULL else unquote(s[2]) for s in segments}


def _fits_int32(text: str | None) -> bool:
    return text is None or (bool(_INTEGER.fullmatch(text)) and -(1 << 31) <= int(text) < 1 << 31)
