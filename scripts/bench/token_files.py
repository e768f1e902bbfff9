"""Writers of token files."""

import gzip
import importlib.util
import os
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from grainmix.formats.records import Ids

HAS_MEGATRON = importlib.util.find_spec("megatron") is not None
SEPARATOR = 50_256
_HEADER_BYTES = 34


def write_megatron(prefix: Path, documents: Sequence[Ids]) -> None:
    """PREFIX.bin and PREFIX.idx, of uint16 ids. megatron-core writes them, if it is installed."""
    prefix.parent.mkdir(parents=True, exist_ok=True)
    lengths = np.array(list(map(len, documents)))
    if HAS_MEGATRON:
        from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

        builder = IndexedDatasetBuilder(f"{prefix}.bin", np.uint16)
        for ids in documents:
            builder.add_document(ids, [len(ids)])
        builder.finalize(f"{prefix}.idx")
        return
    np.concatenate(documents).astype("<u2").tofile(f"{prefix}.bin")
    tables = (
        lengths.astype("<i4"),
        2 * (lengths.cumsum() - lengths).astype("<i8"),
        np.arange(len(lengths) + 1, dtype="<i8"),
    )
    Path(f"{prefix}.idx").write_bytes(_header(len(lengths)) + b"".join(map(bytes, tables)))


def write_sparse_megatron(prefix: Path, count: int, length: int, filled: Iterable[int]) -> None:
    """Sparse files of `count` documents. The index has entries only around those in `filled`."""
    prefix.parent.mkdir(parents=True, exist_ok=True)
    starts_at, documents_at = _HEADER_BYTES + 4 * count, _HEADER_BYTES + 12 * count
    with open(f"{prefix}.idx", "wb", buffering=0) as index:
        index.write(_header(count))
        beside = {k + step for k in {0, count - 1, *filled} for step in range(-2, 3)}
        for k in filter(range(count).__contains__, beside):
            starts = [2 * length * n for n in (k, k + 1) if n < count]
            os.pwrite(index.fileno(), struct.pack("<i", length), _HEADER_BYTES + 4 * k)
            os.pwrite(index.fileno(), np.array(starts, "<i8").tobytes(), starts_at + 8 * k)
            os.pwrite(index.fileno(), struct.pack("<2q", k, k + 1), documents_at + 8 * k)
    with open(f"{prefix}.bin", "wb") as ids:
        ids.truncate(2 * length * count)


def write_olmo(stem: Path, documents: Sequence[Ids]) -> None:
    """STEM.npy, of bare uint16 ids, and the sidecar STEM.csv.gz with each document's place."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    np.concatenate(documents).astype("<u2").tofile(f"{stem}.npy")
    edges = np.cumsum([0, *map(len, documents)])
    rows = (f"{edges[k]},{edges[k + 1]},{k},{stem.name},{k + 1}\r\n" for k in range(len(documents)))
    Path(f"{stem}.csv.gz").write_bytes(gzip.compress("".join(rows).encode(), mtime=0))


def write_datatrove(stem: Path, documents: Sequence[Ids]) -> None:
    np.concatenate(documents).astype("<u2").tofile(f"{stem}.ds")
    np.cumsum(list(map(len, documents)), dtype="<u8").tofile(f"{stem}.ds.index")


def write_bare(stem: Path, documents: Sequence[Ids]) -> None:
    _separated(documents).tofile(f"{stem}.bin")


def write_npy(stem: Path, documents: Sequence[Ids]) -> None:
    np.save(f"{stem}.npy", _separated(documents))


def write_llmc(stem: Path, documents: Sequence[Ids]) -> None:
    ids = _separated(documents)
    header = struct.pack("<3i", 20240520, 1, len(ids)).ljust(1024, b"\0")
    Path(f"{stem}.bin").write_bytes(header + ids.tobytes())


def _separated(documents: Sequence[Ids]) -> Ids:
    return np.concatenate([part for ids in documents for part in (ids, [SEPARATOR])]).astype("<u2")


def _header(documents: int) -> bytes:
    return struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, documents, documents + 1)
