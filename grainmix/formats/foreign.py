"""Explains why a reader failed on a healthy file of another kind, so that it is not called damaged.

Bare ids are the one format that any bytes would pass for, so their reader asks before it reads.
"""

import re
from typing import NamedTuple

from grainmix.storage.faults import Unreadable

HEAD_BYTES = 512
"""How much of a file tells its kind."""


class _Kind(NamedTuple):
    """A kind of file, known by its first bytes or else by the end of its name."""

    name: str
    advice: str
    """Follows the name in the message."""
    magic: bytes | None = None
    """A regular expression. It must be strict enough that no file of bare ids begins that way."""
    ending: str | None = None
    format: str | None = None
    """The format that reads such a file, if there is one."""


def _ours(name: str, format: str, magic: bytes) -> _Kind:
    advice = f'. Set the source\'s "format" to "{format}", or narrow the pattern to leave it out.'
    return _Kind(name, advice, magic, format=format)


_NOT_READ = ", which grainmix does not read. "
_EXPORT = _NOT_READ + "Export its records as JSONL or Parquet, or narrow the pattern."
_CONVERT = ", which is not read in place. Convert it with `grainmix convert`."
_UNPACK = _NOT_READ + "Unpack it, and name the files that it holds."
_PICKLE = (
    ", which grainmix never loads, since loading can run code. If you trust the file, load it "
    "yourself and save the ids with numpy.save, or the records as JSONL."
)
_KINDS = (
    _Kind(
        "a Git LFS pointer",
        ", not the data. Fetch the data with `git lfs pull`.",
        rb"version https://git-lfs\.",
    ),
    _Kind("a git-annex pointer", ", not the data. Run `git annex get`.", rb"/annex/objects/"),
    _Kind(
        "a web page",
        ", as a failed download leaves. Download the file again.",
        rb"(?i)\s*<(!doctype html|html[ >])",
    ),
    _Kind("XML", _EXPORT, rb"<\?xml "),
    _Kind(
        "a fairseq index (TNTIDX)",
        _NOT_READ + "Preprocess the data again with `--dataset-impl mmap`.",
        rb"TNTIDX\0\0",
    ),
    _Kind("a packed file of LitGPT or TinyLlama", _EXPORT, rb"LITPKDS\x01\0"),
    _Kind("a PyTorch file", _PICKLE, rb"PK\x03\x04.{26}[^\0]*data\.pkl|\x80\x02\x8a\nl\xfc\x9cF"),
    _Kind(
        "a Python pickle",
        _PICKLE,
        rb"\x80[\x04\x05]\x95.{4}\0{4}|\x80[\x02-\x05]([}\]](q\0|\x94)|c[a-z_][\w.]+\n)",
        r"pkl|pickle",
    ),
    _Kind("a NumPy .npz archive", _UNPACK, rb"PK\x03\x04.{26}[^\0]*\.npy"),
    _Kind("a zip archive", _UNPACK, rb"PK\x03\x04.\0"),
    _Kind("a tar archive (such as a WebDataset shard)", _UNPACK, rb".{257}ustar *\0", "tar|tgz"),
    _Kind("a 7z archive", _UNPACK, rb"7z\xbc\xaf'\x1c"),
    _Kind("a safetensors file", _EXPORT, rb'.{4}\0{4}\{\s*"[^\0]{8}'),
    _Kind("an HDF5 file", _EXPORT, rb"\x89HDF\r\n\x1a\n"),
    _Kind("an SQLite database", _EXPORT, rb"SQLite format 3\0"),
    _Kind("an Avro file", _EXPORT, rb"Obj\x01.{1,4}avro\."),
    _Kind("a GGUF model", _EXPORT, rb"GGUF.\0\0\0"),
    _Kind("a PDF file", _EXPORT, rb"%PDF-\d"),
    _Kind("an ORC file", _EXPORT, ending="orc"),
    _Kind("a CSV file", _EXPORT, ending="[ct]sv"),
    _Kind("plain text", _CONVERT, ending="txt|text|md"),
    _ours("a Parquet file", "parquet", rb"PAR1"),
    _ours("an ArrayRecord file", "array_record", rb"\x83\xafp\xd1\r\x88J\?"),
    _ours("JSON", "jsonl", rb'(\xef\xbb\xbf)?\{ ?"[ -!#-~]{1,64}" ?:'),
    _ours("an Arrow file", "arrow", rb"ARROW1\0\0|\xff{4}..\0\0[\x04-\x14]\0\0\0"),
    _ours("a TFRecord file", "tfrecord", rb".{4}\0{4}.{4}\n[\x80-\xff]{0,3}.\n[\x80-\xff]{0,3}.\n"),
    _ours("a NumPy array", "npy", rb"\x93NUMPY"),
    _ours("an llm.c token file", "llmc", rb"\x88\xd8\x34\x01.\0\0\0|\xa1\xd9\x34\x01.\0\0\0"),
    _Kind("an llm.c file of another kind", _EXPORT, rb"..[\x34\x35]\x01.\0\0\0.{32}\0{256}"),
    _Kind(
        "a Megatron index",
        ". Name the .bin of the same prefix, which holds the ids.",
        rb"MMIDIDX\0\0",
        format="megatron",
    ),
)
_COMPRESSED = re.compile(
    rb"\x1f\x8b\x08[\0-\x1f]|\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18|BZh\d(1AY&SY|\x17rE8P)"
    rb"|\xfd7zXZ\0"
)
_UNPACKING = ("jsonl", "tfrecord", "mds")
"""The formats that read compressed files."""

COMPRESSION = r"(\.(gz|gzip|zst|zstd|bz2|xz|zlib|zz|br|snappy))?"
"""What compression may add to a file's name, as a regular expression."""


def is_compressed(head: bytes) -> bool:
    return bool(_COMPRESSED.match(head))


def _kind_of(path: str, head: bytes) -> _Kind | None:
    by_magic = (k for k in _KINDS if k.magic and re.match(k.magic, head[:HEAD_BYTES], re.DOTALL))
    endings = ((k, rf"(?i)\.({k.ending}){COMPRESSION}$") for k in _KINDS if k.ending)
    return next(by_magic, None) or next((k for k, end in endings if re.search(end, path)), None)


def refuse_unread(path: str, head: bytes) -> None:
    """Raises `Unreadable` if the file that begins with `head` is known to be of no format."""
    if (kind := _kind_of(path, head)) and kind.format is None:
        raise Unreadable(f"is {kind.name}{kind.advice}")


def refuse(path: str, head: bytes, format: str) -> None:
    """Raises `Unreadable` if the file that begins with `head` is known to be not of `format`.

    With "" as the `path`, only the content counts.
    """
    if (kind := _kind_of(path, head)) and kind.format != format:
        raise Unreadable(f"is {kind.name}{kind.advice}")
    if format not in _UNPACKING and is_compressed(head):
        raise Unreadable(
            f'is compressed, and format "{format}" reads only plain files. Decompress the file, or '
            'set the source\'s "format" to the format of its content.'
        )
