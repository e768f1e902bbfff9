"""OLMo's and Dolma's token files: bare ids in a file named .npy, which is no NumPy file.

A sidecar with the ending .csv.gz may give each document's start and end, and then its id.
"""

import array
import csv
import re
from collections.abc import Callable, Iterator

import numpy as np

from grainmix.errors import shown
from grainmix.formats.chunk import Int64s
from grainmix.formats.file import Format
from grainmix.formats.tokens import masks
from grainmix.formats.tokens.file import COPY_BOTH, Ids, TokenFile, beside, by_ends, dtype_by_size
from grainmix.formats.tokens.ids import OPTIONS, open_bare
from grainmix.storage.datafile import DataFile
from grainmix.storage.encoding import as_text
from grainmix.storage.faults import Unreadable

NPY = re.compile(r"\.npy$")
SIDECAR = re.compile(r"\.csv\.gz$")

_COUNT = re.compile(r"[0-9]{1,18}")


def open_olmo(
    path: str, dtype: str | None = None, separator: int | None = None, records: int | None = None
) -> TokenFile:
    file = DataFile(path)

    def counted(tokens: int, origin: str) -> Ids:
        return Ids(file, dtype_by_size(file.size, tokens, dtype, origin))

    listed = open_listed(path, counted)
    return listed or open_bare(file, dtype, separator, records, "sidecar (.csv.gz)")


def open_listed(path: str, ids_of: Callable[[int, str], Ids]) -> TokenFile | None:
    """Opens a file by its sidecar, if it has one.

    `ids_of` takes the number of tokens that the sidecar counts, and what messages call the sidecar.
    """
    if not (sidecar := masks.optional(NPY.sub("", path) + ".csv.gz")):
        return None
    sidecar.is_scanned, name = True, beside(sidecar.path, "sidecar")

    def ends(first: int = 0, stop: int | None = None) -> Int64s:
        table: Int64s = sidecar.cached("ends", lambda: _ends(sidecar, name))
        return table.view(np.int64)[first:stop]

    count = len(ends())
    ids = ids_of(int(ends()[-1]) if count else 0, name)
    file = TokenFile(ids, count, by_ends(ends, ids.count), name, masks.mask_of(ids))
    file.names = lambda: _names(sidecar, name)
    return file


def _names(sidecar: DataFile, name: str) -> list[str]:
    try:
        return [row[2] for _, row in _rows(sidecar, name)]
    except IndexError:
        raise Unreadable(f'has no ids in {name}. Give them as "attributes".') from None


def _ends(sidecar: DataFile, name: str) -> Iterator[bytes]:
    ends, last = array.array("q"), 0
    for line, row in _rows(sidecar, name):
        start, end = (int(n) if _COUNT.fullmatch(n) else -1 for n in [*row, ""][:2])
        if not last == start <= end:
            raise Unreadable(
                f"does not fit {name}, whose line {line:,} has {shown(','.join(row[:2]))} in place "
                f"of the start and the end of the next document. {COPY_BOTH}"
            )
        ends.append(last := end)
        if len(ends) == 1 << 16:
            yield ends.tobytes()
            del ends[:]
    yield ends.tobytes()


def _rows(sidecar: DataFile, name: str) -> Iterator[tuple[int, list[str]]]:
    try:
        with sidecar.unpacked() as stream:
            rows = csv.reader(as_text(stream, "replace", newline=""))
            yield from ((rows.line_num, row) for row in rows if row)
    except Unreadable as error:
        raise Unreadable(f"cannot be read, since {name} {error}") from error


FORMAT = Format("olmo", NPY, open_olmo, OPTIONS, companions=SIDECAR)
