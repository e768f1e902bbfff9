"""A hash of records that is the same in every process."""

import dataclasses
import hashlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np


def content_hash(records: list[Any]) -> str:
    return hashlib.sha256(b"".join(_stable_bytes(records))).hexdigest()[:16]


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


def has_content(value: Any) -> bool:
    """Whether `content_hash` sees more of a value than the names of its types and fields."""
    if dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif isinstance(value, Mapping):
        value = list(value.values())
    elif hasattr(value, "__array__"):
        value = np.asarray(value).tolist()
    if isinstance(value, list | tuple):
        return any(map(has_content, value))
    return isinstance(value, bytes | str | int | float)
