"""NumPy's own .npy files, with token ids in one dimension, or one record in each row of two."""

import io
import math
import tokenize
from typing import Any

import numpy as np
from numpy.lib import format as npy

from grainmix.errors import printable
from grainmix.formats.file import Format
from grainmix.formats.tokens.file import Ids, TokenFile, by_rows, check_dtype, dtype_by_size
from grainmix.formats.tokens.ids import OPTIONS, open_separated
from grainmix.formats.tokens.olmo import NPY, SIDECAR, open_listed
from grainmix.storage import fs
from grainmix.storage.datafile import DataFile
from grainmix.storage.faults import Unreadable

_SAVE_AGAIN = "Save it again with numpy.save(path, numpy.ascontiguousarray(ids, '<i4'))."


def open_npy(path: str, dtype: str | None = None, separator: int | None = None) -> TokenFile:
    file = DataFile(path)
    shape, stored, offset = _header(file)
    check_dtype(dtype, stored, "its header")
    if (size := offset + math.prod(shape) * stored.itemsize) != file.size:
        cause = "is cut short: it has" if file.size < size else "has"
        raise Unreadable(
            f"{cause} {file.size:,} bytes, and its header counts {size:,}. Copy it again."
        )
    ids = Ids(file, stored.name, offset)
    if len(shape) == 2 and separator is None:
        return TokenFile(ids, shape[0], by_rows(*shape))

    def counted(tokens: int, origin: str) -> Ids:
        dtype_by_size(file.size - offset, tokens, stored.name, origin)
        return ids

    return open_listed(path, counted) or open_separated(ids, separator, "sidecar (.csv.gz)")


def _header(file: DataFile) -> tuple[tuple[int, ...], np.dtype[Any], int]:
    """The array's shape, its type, and where its items begin."""
    head = io.BytesIO(file.head)
    try:
        is_first_version = npy.read_magic(head) == (1, 0)
        read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, by_columns, dtype = read(head)
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError) as error:
        raise Unreadable(
            f"has no whole NumPy header ({printable(error)}). Copy it again. For bare ids, as "
            'OLMo writes, use a source of their own or set "format" to "olmo".'
        ) from None
    if dtype.hasobject:
        raise Unreadable(
            "is a NumPy array of pickled objects, which grainmix never loads. Join the documents "
            f"into one array of ids, with a separator after each. {_SAVE_AGAIN}"
        )
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or min(shape) < 0:
        raise Unreadable(
            f"is a NumPy array of {printable(dtype)} with shape {shape}, and token ids are "
            "integers in one or two dimensions. Narrow the pattern to leave it out."
        )
    if not dtype.isnative or (by_columns and len(shape) == 2) or head.tell() % dtype.itemsize:
        raise Unreadable(
            f"is a big-endian, column-major or unaligned array, which is not read. {_SAVE_AGAIN}"
        )
    return shape, dtype, head.tell()


def _has_magic(path: str) -> bool:
    return fs.read_bytes(path, len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX


FORMAT = Format("npy", NPY, open_npy, OPTIONS, recognises=_has_magic, companions=SIDECAR)
