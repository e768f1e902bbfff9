"""What the first bytes of a text file tell about how it was saved."""

import codecs
import json
import re

_COMPRESSED = re.compile(rb"\x1f\x8b|\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18|BZh|\xfd7zXZ")
_ENCODINGS = {
    "utf-32": re.compile(rb"\xff\xfe\0\0|\0\0\xfe\xff"),
    "utf-16": re.compile(rb"\xff\xfe|\xfe\xff"),
    "utf-16-le": re.compile(rb"[^\0]\0[^\0]\0"),
    "utf-16-be": re.compile(rb"\0[^\0]\0[^\0]"),
}
_ARRAY = re.compile(r'\[[ \t]*[\n\]{\["]')
_INDENTED = re.compile(r'\{[ \t]*\n\s*"')


def is_compressed(head: bytes) -> bool:
    return bool(_COMPRESSED.match(head))


def encoding(head: bytes) -> str:
    return next((name for name, magic in _ENCODINGS.items() if magic.match(head)), "utf-8")


def layout(head: bytes) -> str:
    """How JSON records are laid out: in "lines", in one "array", or "indented" one by one."""
    text = codecs.decode(head, encoding(head), "replace").lstrip("\ufeff \t\r\n")
    text = re.sub(r"\r\n?", "\n", text)
    if _INDENTED.match(text):
        return "indented"
    if not _ARRAY.match(text):
        return "lines"
    first, _, rest = text.partition("\n")
    try:
        json.loads(first)
    except (ValueError, RecursionError):
        return "array"
    return "lines" if rest.strip() else "array"


def is_plain_jsonl(head: bytes) -> bool:
    """Whether an uncompressed file is UTF-8 with one record between each two newlines."""
    if b"\n" not in head and b"\r" in head.strip():
        return False
    return encoding(head) == "utf-8" and layout(head) == "lines"
