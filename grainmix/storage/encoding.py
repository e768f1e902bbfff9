"""The one place where the bytes of a file become text."""

import io
import json
from typing import IO


def as_text(
    data: bytes | IO[bytes], errors: str = "strict", newline: str | None = None
) -> io.TextIOWrapper:
    """A file's content as a stream of text, without its byte-order mark.

    The first bytes tell UTF-8, UTF-16 and UTF-32 apart. `errors` and `newline` are those of
    `open`, so by default every line end reads as "\\n", and a bad byte raises `UnicodeError`.
    """
    raw = io.BytesIO(data) if isinstance(data, bytes) else data
    buffered = io.BufferedReader(raw, 1 << 16)  # type: ignore[type-var]
    return io.TextIOWrapper(buffered, json.detect_encoding(buffered.peek(4)[:4]), errors, newline)
