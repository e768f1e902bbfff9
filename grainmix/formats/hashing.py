"""A hash of records that is the same in every process."""

import dataclasses
import hashlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

_IDS_AT_ONCE = 1 << 14


def content_hash(records: list[Any]) -> str:
    digest = hashlib.sha256()
    for part in _stable_bytes(records):
        digest.update(part)
    return digest.hexdigest()[:16]


def _stable_bytes(value: Any) -> Iterator[bytes]:
    """A value as bytes that are the same in every process, so no `repr` with an address."""
    if isinstance(value, bytes):
        yield from (b"%d:" % len(value), value)
    elif _is_ids(value):  # as the branches below would, in a tenth of the time and little memory
        for at in range(0, len(value), _IDS_AT_ONCE):
            part = value[at : at + _IDS_AT_ONCE]
            texts = map(str, part if isinstance(part, list) else part.tolist())
            yield "".join([f"{len(text)}:{text}" for text in texts]).encode()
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
    if _is_ids(value):
        return len(value) > 0
    if dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif isinstance(value, Mapping):
        value = list(value.values())
    elif hasattr(value, "__array__"):
        value = np.asarray(value).tolist()
    if isinstance(value, list | tuple):
        return any(map(has_content, value))
    return isinstance(value, bytes | str | int | float)


def _is_ids(value: Any) -> bool:
    if type(value) is list:
        return set(map(type, value)) == {int}
    return type(value) in (np.ndarray, np.memmap) and value.ndim == 1 and value.dtype.kind in "iub"
