"""The header that `numpy.save` writes."""

import io
import math
import tokenize
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from grainmix.errors import printable
from grainmix.storage.datafile import DataFile
from grainmix.storage.faults import Unreadable
from grainmix.storage.threads import ModuleLock

MAGIC = npy.MAGIC_PREFIX

_SAVE_AGAIN = "Save it again with numpy.save(path, numpy.ascontiguousarray(ids, '<i4'))."
_ONE_PARSER = ModuleLock()
"""NumPy parses a header with `ast`, which fails in Python 3.11.7 if two threads are in it."""


class Header(NamedTuple):
    """Describes an array whose items can be read in place, in order."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int


def read_header(file: DataFile) -> Header:
    head = io.BytesIO(file.head)
    try:
        is_first_version = npy.read_magic(head) == (1, 0)
        read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        with _ONE_PARSER:
            shape, by_columns, dtype = read(head)
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError) as error:
        bare = ' For bare ids, as OLMo writes, use a source of their own or set "format" to "olmo".'
        raise Unreadable(
            f"has no whole NumPy header ({printable(error)}). Copy it again."
            + bare * (not file.head.startswith(MAGIC))
        ) from None
    if dtype.hasobject:
        raise Unreadable(
            "is a NumPy array of pickled objects, which grainmix never loads. Join the documents "
            f"into one array of ids, with a separator after each. {_SAVE_AGAIN}"
        )
    if not dtype.isnative or (by_columns and len(shape) > 1) or head.tell() % dtype.alignment:
        raise Unreadable(
            f"is a big-endian, column-major or unaligned array, which is not read. {_SAVE_AGAIN}"
        )
    if (size := head.tell() + math.prod(map(abs, shape)) * dtype.itemsize) != file.size:
        cause = "is cut short: it has" if file.size < size else "has"
        raise Unreadable(
            f"{cause} {file.size:,} bytes, and its header counts {size:,}. Copy it again."
        )
    return Header(shape, dtype, head.tell())
