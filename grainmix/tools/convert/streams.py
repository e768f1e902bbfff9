"""A text file as a stream, however it was compressed and encoded."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from grainmix.errors import printable, require
from grainmix.formats import sniff
from grainmix.storage.faults import Unreadable

_HEAD_BYTES = 1 << 16
_READ_BYTES = 1 << 18
_ZSTD_BYTES = 1 << 12  # fed at a time, since nothing else bounds what they expand to


class _Chunks(io.RawIOBase):
    """A file whose bytes come from an iterator."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


@contextmanager
def open_text(file: IO[bytes], advance: Callable[[int], None]) -> Iterator[tuple[IO[str], bytes]]:
    """Gives the text, with every line end as "\\n", and its first bytes.

    Bytes that are not UTF-8 pass through as surrogates, so that they spoil only their record.
    `advance` hears how many bytes were taken from `file`.
    """

    def stored() -> Iterator[bytes]:
        while chunk := file.read(_READ_BYTES):
            advance(len(chunk))
            yield chunk

    stream, head = _peeked(_reader(stored()))
    if compression := sniff.compression(head):
        stream, head = _peeked(_reader(_expanded(stream, compression)))
    encoding = sniff.encoding(head)
    try:
        yield io.TextIOWrapper(stream, encoding, "surrogateescape"), head
    except UnicodeError as error:
        raise Unreadable(f"is not valid {encoding.upper()} ({error}). Save it as UTF-8.") from None


def _reader(chunks: Iterator[bytes]) -> IO[bytes]:
    return io.BufferedReader(_Chunks(chunks), _READ_BYTES)


def _peeked(stream: IO[bytes]) -> tuple[IO[bytes], bytes]:
    head = stream.read(_HEAD_BYTES)

    def chunks() -> Iterator[bytes]:
        yield head
        while chunk := stream.read(_READ_BYTES):
            yield chunk

    return _reader(chunks()), head


def _expanded(stream: IO[bytes], compression: str) -> Iterator[bytes]:
    openers: dict[str, Any] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
    try:
        if compression == "zstd":
            yield from _unzstd(stream)
        else:
            with openers[compression](stream) as file:
                while chunk := file.read(_READ_BYTES):
                    yield chunk
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "errno", None):
            raise
        raise Unreadable(
            f"is cut short or damaged ({compression}: {printable(error)}). Copy it again."
        ) from error


def _unzstd(stream: IO[bytes]) -> Iterator[bytes]:
    """Frame by frame, since zstandard's own reader takes a file that was cut short as whole."""
    zstandard = require("zstandard", "zstd", "A zstd file")
    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)
    frame, data = None, b""
    while data := data or stream.read(_ZSTD_BYTES):
        frame = frame or decompressor.decompressobj()
        try:
            yield frame.decompress(data)
        except zstandard.ZstdError as error:
            raise EOFError(error) from error
        frame, data = (None, frame.unused_data) if frame.eof else (frame, b"")
    if frame:
        raise EOFError("it ends inside a frame")
