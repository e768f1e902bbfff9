"""The files to convert, and their records from first to last."""

import glob
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from grainmix.errors import GrainmixError, printable
from grainmix.formats import sniff
from grainmix.formats.array_record import ArrayRecordFile
from grainmix.formats.find import find_files
from grainmix.formats.records import Fault
from grainmix.formats.table import format_of
from grainmix.limits import MAX_RECORD_BYTES
from grainmix.storage.datafile import DataFile, path_of
from grainmix.storage.faults import Corrupt, Unreadable
from grainmix.storage.listing import is_remote
from grainmix.tools.convert.streams import open_text

FORMATS = ("jsonl", "parquet", "array_record", "text")
TEXT_UNITS = ("line", "paragraph", "file")

Stored = tuple[int, Any, int]
"""A record's place in its file, the record as a source would read it, and its size."""
Advance = Callable[[int], None]

_TEXT = re.compile(r"\.(txt|text)(\.\w+)?$", re.IGNORECASE)
_BETWEEN = re.compile(r"[\s,\ufeff]*")
_BLANK = " \t\n\v\f"
_MARGIN = 64  # a value that ends or fails this near the end of the buffer may go on


class Input(NamedTuple):
    path: str
    format: str
    size: int
    version: str

    def where(self, place: int) -> str:
        unit = {"parquet": "row", "array_record": "record"}.get(self.format, "line")
        return f"{printable(self.path)}, {unit} {place:,}"


def find_inputs(patterns: Sequence[str], format: str | None) -> list[Input]:
    """The files that `patterns` name, sorted as a source's are."""
    inputs = []
    for path in sorted({path for pattern in patterns for path in _matches(pattern)}):
        kind = format or format_of(path) or ("text" if _TEXT.search(path) else None)
        if kind is None:
            raise GrainmixError(
                f"{printable(path)}: its name does not tell its format. Narrow the pattern, or "
                f"give --format as one of: {', '.join(FORMATS)}."
            )
        try:
            file = DataFile(path)
        except OSError as error:
            raise _unreadable(path, error) from error
        inputs.append(Input(path, kind, file.size, file.version))
    return inputs


def _matches(pattern: str) -> list[str]:
    """A folder stands for its data files, or failing those for its text and JSON files."""
    if os.path.isfile(pattern):
        return [os.path.abspath(pattern)]
    try:
        return find_files([pattern], None)
    except GrainmixError:
        if is_remote(pattern) or not os.path.isdir(pattern):
            raise
        paths = glob.glob(os.path.join(glob.escape(os.path.abspath(pattern)), "[!_]*"))
        if found := [path for path in paths if _TEXT.search(path) or format_of(path)]:
            return found
        raise


def read_records(file: Input, text_unit: str, advance: Advance) -> Iterator[Stored]:
    """`advance` hears how many of the file's bytes have been read."""
    try:
        if file.format == "array_record":
            yield from _array_records(file, advance)
            return
        with path_of(file.path).open("rb") as stream:
            if file.format == "parquet":
                yield from _rows(file, stream, advance)
                return
            with open_text(stream, advance) as (text, head):
                if file.format == "text":
                    yield from _texts(text, text_unit)
                elif (layout := sniff.layout(head)) == "lines":
                    yield from _json_lines(text)
                else:
                    yield from _json_values(text, layout == "array")
    except Unreadable as error:
        raise GrainmixError(f"{printable(file.path)} {error}") from error
    except OSError as error:
        raise _unreadable(file.path, error) from error


def _unreadable(path: str, error: OSError) -> GrainmixError:
    return GrainmixError(
        f"{printable(path)} cannot be read ({printable(error.strerror or error)}). Check the file "
        "and its storage, then run this again: finished shards are kept."
    )


def _too_long(line: int) -> Unreadable:
    return Unreadable(
        f"has over {MAX_RECORD_BYTES >> 20} MB in the record at line {line:,}, which is the "
        "limit. Split it into several."
    )


def _stored(line: int, text: str) -> Stored:
    data = text.encode(errors="surrogateescape")
    return line, data, len(data)


def _lines(text: IO[str]) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_BYTES + 2), ""), 1):
        if len(line) > MAX_RECORD_BYTES + 1:
            raise _too_long(number)
        yield number, line.removeprefix("\ufeff")


def _json_lines(text: IO[str]) -> Iterator[Stored]:
    for number, line in _lines(text):
        if line := line.strip(_BLANK):
            yield _stored(number, line)


def _texts(text: IO[str], unit: str) -> Iterator[Stored]:
    def record() -> Stored:
        joined = "".join(lines)
        _, data, size = _stored(first, joined if unit == "file" else joined.removesuffix("\n"))
        return first, {"text": data}, size

    lines: list[str] = []
    first = size = 0
    for number, line in _lines(text):
        blank = unit != "file" and not line.strip(_BLANK)
        if lines and (blank or unit == "line"):
            yield record()
            lines, size = [], 0
        if not blank:
            first, size = first if lines else number, size + len(line)
            lines.append(line)
            if size > MAX_RECORD_BYTES:
                raise _too_long(first)
    if lines:
        yield record()


def _json_values(text: IO[str], in_array: bool) -> Iterator[Stored]:
    """The values of one array, or values that follow one another, without holding them all."""
    decode = json.JSONDecoder().raw_decode
    buffer = text.read(1 << 20)
    at = buffer.index("[") + 1 if in_array else 0
    line, ended, closed = 1 + buffer.count("\n", 0, at), False, False
    while True:
        start = _BETWEEN.match(buffer, at).end()  # type: ignore[union-attr]
        line, at = line + buffer.count("\n", at, start), start
        if in_array and not closed and buffer.startswith("]", at):
            at, closed = at + 1, True
            continue
        if ended and at == len(buffer):
            if in_array and not closed:
                raise _bad_json(line, "the array is not closed")
            return
        if closed and at < len(buffer):
            raise _bad_json(line, "more follows the array")
        try:
            stop = decode(buffer, at)[1]
        except json.JSONDecodeError as error:
            stop = len(buffer) if error.msg.startswith("Unterminated") else error.pos
            if ended or stop < len(buffer) - _MARGIN:
                where = line + buffer.count("\n", at, error.pos)
                raise _bad_json(where, error.msg.removesuffix(" at")) from None
        except (ValueError, RecursionError) as error:
            raise _bad_json(line, printable(error)) from None
        if ended or stop < len(buffer) - _MARGIN:
            yield _stored(line, buffer[at:stop])
            line, at = line + buffer.count("\n", at, stop), stop
        elif len(buffer) - at > MAX_RECORD_BYTES:
            raise _too_long(line)
        else:
            more = text.read(max(1 << 20, len(buffer) - at))
            buffer, at, ended = buffer[at:] + more, 0, not more


def _bad_json(line: int, cause: str) -> Unreadable:
    return Unreadable(f"is not valid JSON at line {line:,} ({cause}). Mend it, or copy it again.")


def _rows(file: Input, stream: IO[bytes], advance: Advance) -> Iterator[Stored]:
    from grainmix.formats import parquet

    opened = parquet.open_parquet(stream)
    if parquet.is_packed(opened):
        raise Unreadable("is packed, and would lose its boundaries. Use it as a source as it is.")
    first = 0
    for batch in parquet.batches_of(opened):
        columns = parquet.columns_of(batch)
        for index in range(batch.num_rows):
            try:
                row = parquet.row_of(columns, index)
                yield first + index, row, sum(map(_size, row.values()))
            except Corrupt as error:
                yield first + index, Fault(str(error), skippable=True), 0
        first += batch.num_rows
        advance(file.size * batch.num_rows // opened.metadata.num_rows)


def _size(value: Any) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    return int(value.nbytes) if hasattr(value, "nbytes") else len(repr(value))


def _array_records(file: Input, advance: Advance) -> Iterator[Stored]:
    shard = ArrayRecordFile(file.path)
    for index in range(shard.count):
        try:
            (raw,) = shard.read(np.array([index]), None, False).records()
            yield index, raw, len(raw)
        except Corrupt as error:
            yield index, Fault(str(error), skippable=True), 0
            shard = ArrayRecordFile(file.path)  # a reader stays failed
        if index % 1024 == 1023:
            advance(file.size * 1024 // shard.count)
