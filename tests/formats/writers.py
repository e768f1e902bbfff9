"""Writes small files of each format from its layout, with none of grainmix's code."""

import gzip
import json
import struct
import zlib
from pathlib import Path

import cramjam
import numpy as np
import pyarrow as pa

import grainmix
from grainmix.formats.example import encode_example
from tests.support import lengths

EOS = 50256
MEGATRON_CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}


def documents(count=40, first=100, mean=12, seed=0):
    """Lists of ids that occur nowhere else, each ending with `EOS`."""
    sizes = lengths(count, mean, seed)
    ids = np.split(np.arange(first, first + sum(sizes)), np.cumsum(sizes)[:-1])
    return [[*part.tolist(), EOS] for part in ids]


def flat(docs, dtype):
    return np.array([id for doc in docs for id in doc], dtype)


def put(path, data):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data)
    return str(path)


def ends_of(docs):
    return np.cumsum([len(doc) for doc in docs], dtype=np.int64)


def megatron(stem, docs, dtype="uint16", sentence=None, modes=False):
    """With `sentence`, documents are stored as sequences of that many tokens."""
    parts = [
        [
            doc[at : at + (sentence or len(doc))]
            for at in range(0, len(doc), sentence or len(doc) or 1)
        ]
        for doc in docs
    ]
    sizes = np.array([len(sequence) for part in parts for sequence in part], np.int32)
    starts = (sizes.cumsum(dtype=np.int64) - sizes) * np.dtype(dtype).itemsize
    firsts = np.append(0, ends_of(parts))
    header = struct.pack("<QBQQ", 1, MEGATRON_CODES[dtype], len(sizes), len(firsts))
    tables = sizes.tobytes() + starts.tobytes() + firsts.tobytes() + bytes(len(sizes) * modes)
    put(f"{stem}.idx", b"MMIDIDX\0\0" + header + tables)
    return put(f"{stem}.bin", flat(docs, dtype).tobytes())


def sidecar(stem, docs):
    rows = [
        f'{end - len(doc)},{end},"doc,\n{k}",in.jsonl,{k + 1}\r\n'
        for k, (doc, end) in enumerate(zip(docs, ends_of(docs), strict=True))
    ]
    return put(f"{stem}.csv.gz", gzip.compress("".join(rows).encode()))


def olmo(stem, docs, dtype="uint16", listed=True):
    if listed:
        sidecar(stem, docs)
    return put(f"{stem}.npy", flat(docs, dtype).tobytes())


def npy(stem, docs, dtype="int32"):
    Path(stem).parent.mkdir(parents=True, exist_ok=True)
    np.save(f"{stem}.npy", flat(docs, dtype))
    return f"{stem}.npy"


def datatrove(stem, docs, dtype="uint16", beside=("index", "metadata"), loss=None):
    ids = flat(docs, dtype)
    files = {
        "index": ends_of(docs).tobytes(),
        "metadata": f"a|b|{ids.itemsize}\n{len(ids)}\n{len(ids)} T".encode(),
    }
    for ending in beside:
        put(f"{stem}.ds.{ending}", files[ending])
    if loss:
        put(f"{stem}.ds.loss", loss(ids).astype(np.uint8).tobytes())
    return put(f"{stem}.ds", ids.tobytes())


def llmc(stem, docs, dtype="uint16"):
    ids = flat(docs, dtype)
    magic, version = {"uint16": (20240520, 1), "uint32": (20240801, 7)}[dtype]
    header = struct.pack("<3i", magic, version, len(ids)).ljust(1024, b"\0")
    return put(f"{stem}.bin", header + ids.tobytes())


def bare(stem, docs, dtype="uint16"):
    return put(f"{stem}.bin", flat(docs, dtype).tobytes())


def arrow(stem, columns, rows=7, as_file=False, compression=None):
    """`columns` is a table, a dict of columns, or documents for the one column "ids"."""
    table = pa.table({"ids": columns} if isinstance(columns, list) else columns)
    sink, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(compression=compression)
    new = pa.ipc.new_file if as_file else pa.ipc.new_stream
    with new(sink, table.schema, options=options) as writer:
        writer.write_table(table, rows)
    return put(f"{stem}.arrow", sink.getvalue().to_pybytes())


def save_to_disk(folder, *shards):
    names = [f"data-{k:05}-of-{len(shards):05}" for k in range(len(shards))]
    for name, shard in zip(names, shards, strict=True):
        arrow(folder / name, shard)
    state = {"_data_files": [{"filename": f"{name}.arrow"} for name in names]}
    put(folder / "state.json", json.dumps(state, indent=2).encode())
    put(folder / "dataset_info.json", b'{\n  "citation": ""\n}')
    return str(folder)


def masked_crc(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def tfrecord(stem, records, compress=bytes):
    """`records` are dicts of features, or documents for the one feature "ids"."""
    data = b""
    for record in records:
        payload = encode_example(record if isinstance(record, dict) else {"ids": record})
        size = struct.pack("<Q", len(payload))
        data += size + masked_crc(size) + payload + masked_crc(payload)
    return put(f"{stem}.tfrecord", compress(data))


COMPRESSIONS = {
    "zstd": cramjam.zstd.compress,
    "gz": gzip.compress,
    "bz2": cramjam.bzip2.compress,
    "br": cramjam.brotli.compress,
    "snappy": cramjam.snappy.compress_raw,
}


def mds_shard(stem, columns, samples, compression=None):
    """`columns` maps a name to its encoding and size. A sample is a list of bytes for each."""
    sizes = [size for _, size in columns.values()]
    settings = {
        "column_names": list(columns),
        "column_encodings": [encoding for encoding, _ in columns.values()],
        "column_sizes": sizes,
    }
    bodies = [
        b"".join(struct.pack("<I", len(v)) for v, size in zip(s, sizes, strict=True) if not size)
        + b"".join(s)
        for s in samples
    ]
    text = json.dumps(settings).encode()
    offsets = np.append(0, ends_of(bodies)) + 8 + 4 * len(bodies) + len(text)
    data = (
        struct.pack("<I", len(bodies)) + offsets.astype("<u4").tobytes() + text + b"".join(bodies)
    )
    if compression:
        return put(f"{stem}.mds.{compression}", bytes(COMPRESSIONS[compression](data)))
    return put(f"{stem}.mds", data)


def mds(stem, docs, compression=None):
    samples = [[struct.pack("<BI", 4 + 2, len(doc)) + flat([doc], "u4").tobytes()] for doc in docs]
    return mds_shard(stem, {"ids": ("ndarray:uint32", None)}, samples, compression)


def mds_index(folder, names, compression=None):
    shards = [
        {
            "format": "mds",
            "raw_data": {"basename": name},
            "zip_data": compression and {"basename": f"{name}.{compression}"},
        }
        for name in names
    ]
    return put(folder / "index.json", json.dumps({"version": 2, "shards": shards}).encode())


def _with(writer, **options):
    return lambda stem, docs: writer(stem, docs, **options)


BARE = {"dtype": "uint16", "separator": EOS}
KINDS = {
    "megatron": (megatron, {}),
    "megatron sentences": (_with(megatron, dtype="int32", sentence=4, modes=True), {}),
    "olmo": (_with(olmo, dtype="uint32"), {}),
    "olmo alone": (_with(olmo, listed=False), BARE),
    "npy": (_with(npy, dtype="int64"), {"separator": EOS}),
    "datatrove": (datatrove, {}),
    "datatrove index": (_with(datatrove, dtype="uint32", beside=["index"]), {}),
    "datatrove metadata": (_with(datatrove, beside=["metadata"]), {"separator": EOS}),
    "ids": (bare, BARE),
    "arrow": (arrow, {}),
    "arrow file": (_with(arrow, as_file=True, compression="zstd"), {}),
    "tfrecord": (tfrecord, {}),
    "tfrecord gzip": (_with(tfrecord, compress=gzip.compress), {}),
    "tfrecord zlib": (_with(tfrecord, compress=zlib.compress), {}),
    "mds": (mds, {}),
    "mds zstd": (_with(mds, compression="zstd"), {}),
}
"""Each way to store documents that end with `EOS`: its writer, and the keys that it needs."""


def values(path, tokenizer=None, **keys):
    """Every record of a source, in stored order."""
    source = {"path": path, "max_epochs": 1, **keys}
    return [r.value for r in grainmix.mix({"a": source}, shuffle=False, tokenizer=tokenizer)]


def read(path, **keys):
    """Every document of a source, as a list of ids."""
    return [record.ids.tolist() for record in values(path, "bytes", **keys)]
