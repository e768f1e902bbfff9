"""Real text that every Python has, as ArrayRecord sources."""

import re
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics

from array_record.python.array_record_module import ArrayRecordWriter

from grainmix.formats.example import encode_example

_CODE = ("asyncio/*.py", "email/*.py", "json/*.py", "logging/*.py")
_TESTS = ("unittest/*.py", "doctest.py")
_LATE = ("http/*.py",)
SHARDS = 2


def paragraphs() -> dict[str, list[str]]:
    """Python's help topics, some of its library, and its testing tools."""
    texts = {"prose": topics.values(), "code": _read(_CODE), "tests": _read(_TESTS)}
    return {name: _split(group) for name, group in texts.items()}


def late_paragraphs() -> list[str]:
    """More of the library, for a shard that arrives during the run."""
    return _split(_read(_LATE))


def pattern(name: str) -> str:
    """The files of a source, or for a name such as "prose-0" one of them."""
    folder, _, number = name.partition("-")
    return f"data/{folder}/{f'part-{number}' if number else '*'}.array_record"


def shard_path(folder: Path, name: str, number: int) -> Path:
    return folder / pattern(name).replace("*", f"part-{number}")


def shards(records: list[str]) -> list[list[str]]:
    """The records of each of a source's first files."""
    return [records[number::SHARDS] for number in range(SHARDS)]


def write_sources(folder: Path, sources: dict[str, list[str]]) -> None:
    for name, records in sources.items():
        for number, texts in enumerate(shards(records)):
            write_shard(shard_path(folder, name, number), texts)


def write_shard(path: Path, texts: list[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = ArrayRecordWriter(str(path), "group_size:1")
    for text in texts:
        writer.write(encode_example({"text": text}))
    writer.close()


def _read(patterns: tuple[str, ...]) -> list[str]:
    library = Path(sysconfig.get_path("stdlib"))
    paths = (path for pattern in patterns for path in sorted(library.glob(pattern)))
    return [path.read_text(encoding="utf-8") for path in paths]


def _split(texts: Iterable[str]) -> list[str]:
    return [part for text in texts for part in re.split(r"\n\s*\n", text) if part.strip()]
