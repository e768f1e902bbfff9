"""NumPy's own .npy files, with token ids in one dimension, or one record in each row of two."""

from grainmix.errors import printable
from grainmix.formats.file import Format
from grainmix.formats.tokens import masks
from grainmix.formats.tokens.arrays import MAGIC, read_header
from grainmix.formats.tokens.file import Ids, TokenFile, by_rows, check_dtype, dtype_by_size
from grainmix.formats.tokens.ids import OPTIONS, open_separated
from grainmix.formats.tokens.olmo import NPY, SIDECAR, open_listed
from grainmix.storage import fs
from grainmix.storage.datafile import DataFile
from grainmix.storage.faults import Unreadable


def open_npy(
    path: str, dtype: str | None = None, separator: int | None = None, records: int | None = None
) -> TokenFile:
    file = DataFile(path)
    shape, stored, offset = read_header(file)
    if stored.kind not in "iu" or len(shape) not in (1, 2) or min(shape) < 0:
        raise Unreadable(
            f"is a NumPy array of {printable(stored)} with shape {shape}, and token ids are "
            "integers in one or two dimensions. Narrow the pattern to leave it out."
        )
    check_dtype(dtype, stored, "its header")
    ids = Ids(file, stored.name, offset)
    if len(shape) == 2 and separator is None:
        return TokenFile(ids, shape[0], by_rows(*shape), loss=masks.mask_of(ids))

    def counted(tokens: int, origin: str) -> Ids:
        dtype_by_size(file.size - offset, tokens, stored.name, origin)
        return ids

    listed = open_listed(path, counted)
    return listed or open_separated(ids, separator, records, "sidecar (.csv.gz)")


def _has_magic(path: str) -> bool:
    return fs.read_bytes(path, len(MAGIC)) == MAGIC


FORMAT = Format("npy", NPY, open_npy, OPTIONS, recognises=_has_magic, companions=SIDECAR)
