"""Text and JSON files read from first record to last, however they are compressed and encoded."""

import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import IO

from grainmix.errors import printable
from grainmix.limits import MAX_RECORD_BYTES
from grainmix.storage.datafile import SAMPLE_BYTES, DataFile
from grainmix.storage.encoding import as_text
from grainmix.storage.faults import Unreadable

Records = Iterator[tuple[int, bytes]]
"""The line on which each record begins, and the record in UTF-8."""

_BETWEEN = re.compile(r"[\s,\ufeff]*")
_BLANK = " \t\n\v\f"
_MARGIN = 64  # a value that ends or fails this near the end of the buffer may go on
_ARRAY = re.compile(r'\[[ \t]*[\n\]{\["]')
"""The start of an array of records. An array of numbers is one record of token ids."""


def json_values(file: DataFile, advance: Callable[[int], None] = lambda size: None) -> Records:
    """The values of JSONL, of one JSON array, or of indented JSON."""
    with _open(file, advance) as text:
        opening, has_lines = _opening(text)
        values = _lines(text, opening) if has_lines else _values(text, "".join(opening))
        for line, value in values:
            if value := value.strip(_BLANK):
                yield line, value.encode(errors="surrogateescape")


def is_plain_jsonl(file: DataFile) -> bool:
    """Whether an uncompressed file is UTF-8 with one record between each two newlines."""
    if b"\n" not in file.head and b"\r" in file.head.strip():
        return False
    buffer = SAMPLE_BYTES if b"\n" in file.head else None  # the head needs no second request
    with as_text(file.open(buffer=buffer), "surrogateescape") as text:
        return text.encoding.startswith("utf-8") and _opening(text)[1]


def _opening(text: IO[str]) -> tuple[list[str], bool]:
    """Reads a file's first lines. Returns them, and whether each line of the file is a record."""
    lines: list[str] = []

    def next_line() -> str:
        while line := text.readline(MAX_RECORD_BYTES + 2):
            lines.append(line)
            if line := line.lstrip("\ufeff" + _BLANK):
                break
        return line

    first = next_line()
    if first.rstrip() == "{":
        return lines, not next_line().startswith('"')
    if not _ARRAY.match(first):
        return lines, True
    return lines, bool(first.endswith("\n") and next_line()) and _is_json(first)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def texts(file: DataFile, unit: str, advance: Callable[[int], None]) -> Records:
    """Each "line" or "paragraph" of plain text, or the whole "file"."""

    def record() -> tuple[int, bytes]:
        joined = "".join(lines).encode(errors="surrogateescape")
        return first, joined if unit == "file" else joined.removesuffix(b"\n")

    lines: list[str] = []
    first = size = 0
    with _open(file, advance) as text:
        for number, line in _lines(text):
            blank = unit != "file" and not line.strip(_BLANK)
            if lines and (blank or unit == "line"):
                yield record()
                lines, size = [], 0
            if not blank:
                first, size = first if lines else number, size + len(line)
                lines.append(line)
                if size > MAX_RECORD_BYTES:
                    raise too_long(first)
    if lines:
        yield record()


@contextmanager
def _open(file: DataFile, advance: Callable[[int], None]) -> Iterator[io.TextIOWrapper]:
    """Bytes that are not UTF-8 pass through as surrogates, so that they spoil only their record."""
    with file.unpacked(advance) as stream:
        text = as_text(stream, "surrogateescape")
        try:
            yield text
        except UnicodeError as error:
            cause = f"is not valid {text.encoding.upper()} ({error})"
            raise Unreadable(f"{cause}. Save it as UTF-8.") from None


def too_long(line: int) -> Unreadable:
    return Unreadable(
        f"has over {MAX_RECORD_BYTES >> 20} MB in line {line:,}, the limit for a record. Split it "
        "into several."
    )


def _lines(text: IO[str], opening: Iterable[str] = ()) -> Iterator[tuple[int, str]]:
    rest = iter(lambda: text.readline(MAX_RECORD_BYTES + 2), "")
    for number, line in enumerate(itertools.chain(opening, rest), 1):
        if len(line) > MAX_RECORD_BYTES + 1:
            raise too_long(number)
        yield number, line.removeprefix("\ufeff")


def _values(text: IO[str], buffer: str) -> Iterator[tuple[int, str]]:
    """The values of one array, or values that follow one another, without holding them all.

    `buffer` is the start of the file, which was already read from `text`.
    """
    decode = json.JSONDecoder().raw_decode
    in_array = buffer.lstrip("\ufeff" + _BLANK).startswith("[")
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
            yield line, buffer[at:stop]
            line, at = line + buffer.count("\n", at, stop), stop
        elif len(buffer) - at > MAX_RECORD_BYTES:
            raise too_long(line)
        else:
            more = text.read(max(1 << 20, len(buffer) - at))
            buffer, at, ended = buffer[at:] + more, 0, not more


def _bad_json(line: int, cause: str) -> Unreadable:
    return Unreadable(f"is not valid JSON at line {line:,} ({cause}). Mend it, or copy it again.")
