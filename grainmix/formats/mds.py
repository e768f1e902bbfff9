"""Mosaic's MDS shards: a count, the samples' offsets, the columns' settings, then the samples.

A sample is the size of each column that has no fixed size, then every column's bytes. A compressed
shard is unpacked into the cache when it is first read.
"""

import io
import json
import os
import re
import struct
from collections.abc import Iterator, Sequence, Set
from contextlib import AbstractContextManager
from functools import cached_property
from typing import IO, Any

import cramjam
import numpy as np

from grainmix.errors import GrainmixError, listing, printable, quote
from grainmix.formats.blocks import Blocks
from grainmix.formats.chunk import Chunk, Int64s
from grainmix.formats.file import COPY_AGAIN, Format, RecordKind
from grainmix.formats.records import Fault
from grainmix.limits import MAX_RECIPE_BYTES
from grainmix.storage.datafile import DataFile
from grainmix.storage.faults import Unreadable

_COMPRESSED = re.compile(r"\.mds\.(\w+)$")
_WHOLE_ONLY: dict[str, Any] = {
    "br": cramjam.brotli.decompress,
    "snappy": cramjam.snappy.decompress_raw,
}
"""The compressions that are not read as a stream."""
_NUMBER = re.compile(r"u?int(8|16|32|64)|float(16|32|64)")
_NO_PICKLES = "which grainmix never loads, since loading can run code"


class MdsFile:
    """An open MDS shard, whose stored records are its samples as dicts."""

    def __init__(self, path: str, dtype: str | None = None) -> None:
        self._file, self._dtype = DataFile(path), dtype
        ending = _COMPRESSED.search(path)
        self._compression = ending and ending[1]
        self.random_access = not self._compression
        with self._open() as stream:
            self._offsets, self._columns = _header(stream)
        self.count = len(self._offsets) - 1
        self._file.bounds = (0, int(self._offsets[0]) if self.random_access else 0)
        if self.random_access:
            self._check_size(self._file.size)
        self._pickled = [name for name, encoding, _ in self._columns if "pkl" in encoding]
        as_bytes = [name for name, encoding, _ in self._columns if encoding == "bytes"]
        self._untyped = [] if dtype else [n for n in as_bytes if n.endswith(("tokens", "ids"))]
        self.warning = None
        if self._pickled:
            names = listing(map(quote, self._pickled))
            self.warning = f"has pickles in {names}, {_NO_PICKLES}. They read as null."

    @cached_property
    def blocks(self) -> Blocks:
        return Blocks.even(self.count, self._file.size if self.random_access else 0)

    def read(
        self, indices: Int64s, columns: Sequence[str] | None, by_blocks: bool = False
    ) -> Chunk:
        used = columns or [name for name, _, _ in self._columns]
        refused = [name for name in used if name in self._pickled]
        if refused and (columns or len(refused) == len(used)):
            raise Unreadable(
                f"has pickles in {listing(map(quote, refused))}, {_NO_PICKLES}. Write the shards "
                'again with the encoding "ndarray", "str" or "json", or name another field.'
            )
        if columns and columns[0] in self._untyped:
            raise Unreadable(
                f"has bytes in {quote(columns[0])}, and MDS does not record the type of such ids. "
                'Set the source\'s "dtype", such as int64 or uint16.'
            )
        starts, stops = self._offsets[indices], self._offsets[indices + 1]
        if self.random_access:
            edges = self._offsets[np.append(self.blocks.firsts, self.count)] if by_blocks else None
            data, starts, stops = self._file.take(starts, stops, edges=edges)
        else:
            data = self._file.cached("unpacked", self._unpack)
        spans = zip(starts.tolist(), stops.tolist(), strict=True)
        return Chunk.of_values([self._sample(data.data[a:b], used) for a, b in spans])

    def where(self, index: int) -> str:
        return f"sample {index:,}"

    def _open(self) -> AbstractContextManager[IO[bytes]]:
        """The shard as a stream, unpacked. A small buffer keeps a read of the header small."""
        if not self._compression:
            return self._file.open(buffer=1 << 16)
        if self._compression not in _WHOLE_ONLY:
            return self._file.unpacked()
        try:
            (packed,) = self._file.read([(0, self._file.size)])
            return io.BytesIO(_WHOLE_ONLY[self._compression](packed))
        except cramjam.DecompressionError as error:
            raise Unreadable(
                f"is cut short or damaged ({printable(error)}). {COPY_AGAIN}"
            ) from None

    def _unpack(self) -> Iterator[bytes]:
        size = 0
        with self._open() as stream:
            while size <= self._offsets[-1] and (part := stream.read(1 << 20)):
                size += len(part)
                yield part
        self._check_size(size)

    def _check_size(self, size: int) -> None:
        if size != self._offsets[-1]:
            cause = "is cut short: it has" if size < self._offsets[-1] else "has"
            raise Unreadable(
                f"{cause} {size:,} bytes, and its header counts {self._offsets[-1]:,}. {COPY_AGAIN}"
            )

    def _sample(self, data: memoryview, used: Sequence[str]) -> dict[str, Any] | Fault:
        sample, free = {}, sum(size is None for _, _, size in self._columns)
        try:
            sizes, at = iter(struct.unpack_from(f"<{free}I", data)), 4 * free
            for name, encoding, size in self._columns:
                start, at = at, at + (next(sizes) if size is None else size)
                if name in used:
                    sample[name] = _value(bytes(data[start:at]), encoding, self._dtype)
            if at != len(data):
                raise ValueError("its columns do not add up to its size")
        except (struct.error, ValueError, TypeError, IndexError, RecursionError) as error:
            return Fault(f"it cannot be decoded ({printable(error)}). Mend the record.", True)
        return sample


def _header(stream: IO[bytes]) -> tuple[Int64s, list[tuple[str, str, int | None]]]:
    """The samples' offsets followed by the shard's size, and each column's name, encoding, size."""
    try:
        count, first = struct.unpack("<2I", stream.read(8))
        if not 0 < first - 8 - 4 * count <= MAX_RECIPE_BYTES:
            raise ValueError
        offsets = np.append(first, np.frombuffer(stream.read(4 * count), "<u4", count))
        settings = json.loads(stream.read(first - 8 - 4 * count))
        keys = ("column_names", "column_encodings", "column_sizes")
        listed = zip(*(settings[key] for key in keys), strict=True)
        columns = [(str(name), str(code), size and int(size)) for name, code, size in listed]
        if (np.diff(offsets) < 0).any():
            raise ValueError
    except (struct.error, ValueError, LookupError, TypeError, RecursionError):
        raise Unreadable(f"is cut short, damaged or not an MDS shard. {COPY_AGAIN}") from None
    return offsets.astype(np.int64), columns


def _value(data: bytes, encoding: str, dtype: str | None) -> Any:
    """An encoding that is not known here, such as that of an image, gives its bytes."""
    kind, *details = encoding.split(":")
    if "pkl" in encoding:
        return None
    if kind == "bytes" and dtype and len(data) % np.dtype(dtype).itemsize == 0:
        return np.frombuffer(data, dtype).copy()
    if kind == "ndarray":
        return _array(data, *details)
    if kind == "int" or _NUMBER.fullmatch(kind):
        return np.frombuffer(data, "int64" if kind == "int" else kind).item()
    parse = {"str": str, "json": json.loads, "str_int": int, "str_float": float, "str_decimal": str}
    return parse[kind](data.decode()) if kind in parse else data  # type: ignore[operator]


def _array(data: bytes, dtype: str | None = None, shape: str | None = None) -> Any:
    """What the encoding leaves open is stored before the values."""
    at = 0
    if dtype is None:
        dtype, at = ("uint", "int", "float")[data[0] & 3] + str(data[0] & ~3), 1
    if not _NUMBER.fullmatch(dtype):
        raise ValueError(f"{dtype} is no type of number")
    if shape is None:
        rank, width = data[at] >> 2, 1 << (data[at] & 3)
        sizes, at = np.frombuffer(data, f"<u{width}", rank, at + 1).tolist(), at + 1 + rank * width
    else:
        sizes = list(map(int, shape.split(",")))
    return np.frombuffer(data[at:], dtype).reshape(sizes).copy()


def _members(path: str, fields: Any, present: Set[str]) -> list[str]:
    """The shards that an index.json lists: each unpacked if it is here, else compressed."""
    members = []
    for shard in fields["shards"]:
        if shard["format"] != "mds":
            raise GrainmixError(
                f"{printable(path)} lists Mosaic shards of format {quote(shard['format'])}, and "
                'grainmix reads only "mds". Name the shards with a pattern if they are JSONL.'
            )
        listed = (shard["raw_data"], shard.get("zip_data") or shard["raw_data"])
        raw, packed = (os.path.join(os.path.dirname(path), part["basename"]) for part in listed)
        members.append(raw if raw in present else packed)
    return members


FORMAT = Format(
    "mds",
    re.compile(r"\.mds(\.(zstd|gz|bz2|br|snappy))?$"),
    MdsFile,
    ("dtype",),
    companions=re.compile(r"/index\.json$"),
    manifests=("index.json",),
    members=_members,
    record_kind=RecordKind.SAMPLES,
)
