"""The token files of llm.c and modded-nanogpt: a header of 1,024 bytes, then the ids.

A separator comes before each document. Files are cut at a fixed size, so the first record of a file
is usually the rest of the previous file's last document.
"""

import struct

from grainmix.formats.file import Format
from grainmix.formats.tokens.file import Ids, TokenFile, check_dtype
from grainmix.formats.tokens.ids import BIN, OPTIONS, open_separated
from grainmix.storage import fs
from grainmix.storage.datafile import DataFile
from grainmix.storage.faults import Unreadable

_HEADER_BYTES = 1024
_KINDS = {
    struct.pack("<i", 20240520): (1, "uint16", 50256),
    struct.pack("<i", 20240801): (7, "uint32", 128000),
}
"""For each magic number: the version, the type of an id, and the usual separator."""


def open_llmc(
    path: str, dtype: str | None = None, separator: int | None = None, records: int | None = None
) -> TokenFile:
    file = DataFile(path)
    if file.head[:4] not in _KINDS:
        raise Unreadable(
            "does not begin with llm.c's header. Narrow the pattern to leave it out, or set the "
            'source\'s "format".'
        )
    version, stored, usual = _KINDS[file.head[:4]]
    if file.size < _HEADER_BYTES:
        raise Unreadable("is cut short inside its llm.c header. Copy it again.")
    found, tokens = struct.unpack_from("<2i", file.head, 4)
    if found != version:
        raise Unreadable(
            f"has version {found} of llm.c's header, and grainmix reads version {version}. Write "
            "it again with llm.c's write_datafile."
        )
    ids = Ids(file, stored, _HEADER_BYTES)
    if ids.count != tokens:
        cause = "is cut short: it has" if ids.count < tokens else "has"
        raise Unreadable(
            f"{cause} {ids.count:,} tokens, and its header counts {tokens:,}. Copy it again."
        )
    check_dtype(dtype, ids.dtype, "its header")
    separator = usual if separator is None else separator
    return open_separated(ids, separator, records, "index", leading=True)


def _has_magic(path: str) -> bool:
    return fs.read_bytes(path, 4) in _KINDS


FORMAT = Format("llmc", BIN, open_llmc, OPTIONS, recognises=_has_magic, counts_by_scan=True)
