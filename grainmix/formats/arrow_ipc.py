"""Letting PyArrow find and decode the batches of an Arrow file, without fetching all of it.

PyArrow reads a message's body along with its header. To find batches, it is therefore shown the
real headers, and zeros in place of the bodies.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from grainmix.storage.datafile import DataFile

Read = Callable[[int, int], Any]
"""Takes a start and a size, and gives those bytes."""

_FILE_MAGIC = b"ARROW1"
_MARKER = b"\xff\xff\xff\xff"
_HEADER_GUESS = 4096


class Message(NamedTuple):
    """The place of a batch of rows, or of a schema or dictionary, which has `rows` of -1."""

    start: int
    stop: int
    rows: int


class Ipc:
    """An Arrow file in either layout: a stream, or the one with a footer."""

    def __init__(self, file: DataFile) -> None:
        self._file = file
        self._held = functools.cache(lambda start, size: file.read([(start, size)])[0])
        """Reads what all batches depend on: the schema, dictionaries and the footer."""
        self._has_footer = file.head.startswith(_FILE_MAGIC)
        if self._has_footer:
            footer = int.from_bytes(self._held(max(0, file.size - 10), 10)[:4], "little")
            file.bounds = (max(0, file.size - 10 - footer), file.size)
        as_written = pa.ipc.IpcReadOptions(ensure_native_endian=False)
        schema = self._open(self._held, as_written).schema
        self.schema = pa.schema(list(schema))
        self.is_native = self.schema.equals(schema)
        """Whether the file has this machine's byte order."""

    def messages(self) -> Iterator[Message]:
        """All messages of a stream, or the batches that a footer lists."""
        if self._has_footer:
            yield from self._listed()
            return
        at = 0
        while at < self._file.size and (message := self._message(at)[0]):
            yield message
            at = message.stop

    def _listed(self) -> list[Message]:
        """PyArrow does not tell where a batch is, so this notes where it reads for each one."""
        batches: list[Message] = []
        last = Message(-1, self._file.size + 1, -1)  # while opening, all that is read is real
        content: Read = self._held

        def read(start: int, size: int) -> Any:
            nonlocal last, content
            if not last.start < start < last.stop:  # a message begins here
                message, blank = self._message(start)
                last = message or Message(start, start, -1)
                content = blank if last.rows >= 0 else self._held
                batches.extend([last] * (last.rows >= 0))
            return content(start, size)

        reader = self._open(read)
        last = Message(0, 0, -1)
        for number in range(reader.num_record_batches):
            try:
                reader.get_batch(number)
            except (pa.ArrowException, OSError):  # zeros cannot be decompressed
                if len(batches) != number + 1:
                    raise
        return batches

    def without_body(self, message: Message) -> Any:
        """A batch's message with zeros for a body. It decodes unless the batch is compressed."""
        return self._message(message.start)[1](message.start, message.stop - message.start)

    def decode(self, messages: Any, number: int, data: Any) -> Any:
        """The batch in `data`, which is the bytes of `messages[number]`."""
        at, before = int(messages[number, 0]), b""
        if not self._has_footer:
            leading = messages[:number][messages[:number, 2] < 0].tolist()
            before = b"".join(self._held(start, stop - start) for start, stop, _ in leading)
            at = len(before)

        def read(start: int, size: int) -> Any:
            if start >= at and (before or start < at + len(data)):
                return data[start - at : start - at + size]
            return before[start : start + size] if before else self._held(start, size)

        reader = self._open(read, pa.ipc.IpcReadOptions(use_threads=False))
        return reader.get_batch(number) if self._has_footer else reader.read_next_batch()

    def _open(self, read: Read, options: Any = None) -> Any:
        open = pa.ipc.open_file if self._has_footer else pa.ipc.open_stream
        return open(_Source(read, self._file.size).for_pyarrow(), options=options)

    def _message(self, at: int) -> tuple[Message | None, Read]:
        """The message at a byte, or None at a stream's end, and a `Read` that blanks its body."""
        (header,) = self._file.read([(at, _HEADER_GUESS)])
        prefix = 8 if header.startswith(_MARKER) else 4  # Arrow before 0.15 wrote no marker
        length = prefix + int.from_bytes(header[prefix - 4 : prefix], "little")
        if length > len(header) and at + length <= self._file.size:
            (header,) = self._file.read([(at, length)])

        def read(start: int, size: int) -> Any:
            data, known = np.zeros(size, np.uint8), header[:length][start - at :][:size]
            data[: len(known)] = np.frombuffer(known, np.uint8)
            return data

        if length == prefix:
            return None, read
        source = _Source(read, self._file.size, at)
        message = pa.ipc.read_message(source.for_pyarrow())
        is_batch = message.type == "record batch"
        if at and not is_batch and message.type != "dictionary":
            raise pa.ArrowInvalid(f"the message at byte {at:,} is not a batch")
        rows = pa.ipc.read_record_batch(message, pa.schema([])).num_rows if is_batch else -1
        return Message(at, source.tell(), rows), read


class _Source:
    """A file object whose reads come from a function, with no copy."""

    closed = False

    def __init__(self, read: Read, size: int, at: int = 0) -> None:
        self._read, self._size, self._at = read, size, at

    def for_pyarrow(self) -> Any:
        return pa.PythonFile(self, "r")

    def read(self, size: int) -> Any:
        data = self._read(self._at, max(0, min(size, self._size - self._at)))
        self._at += len(data)
        return data

    def seek(self, offset: int, whence: int = 0) -> None:
        self._at = offset + (0, self._at, self._size)[whence]

    def tell(self) -> int:
        return self._at

    def close(self) -> None:
        pass
