"""Real text that every Python has, as ArrayRecord sources."""

import re
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

from array_record.python.array_record_module import ArrayRecordWriter

from grainmix.formats.example import encode_example

_CODE = ("asyncio/*.py", "email/*.py", "json/*.py", "logging/*.py")
_TESTS = ("unittest/*.py", "doctest.py")
_FILES = 2


def paragraphs() -> dict[str, list[str]]:
    """Python's help topics, some of its library, and its testing tools."""
    library = Path(sysconfig.get_path("stdlib"))

    def read(patterns: tuple[str, ...]) -> list[str]:
        paths = (path for pattern in patterns for path in sorted(library.glob(pattern)))
        return [path.read_text(encoding="utf-8") for path in paths]

    texts = {"prose": list(topics.values()), "code": read(_CODE), "tests": read(_TESTS)}
    return {
        name: [part for text in group for part in re.split(r"\n\s*\n", text) if part.strip()]
        for name, group in texts.items()
    }


def pattern(name: str) -> str:
    return f"data/{name}/*.array_record"


def write_sources(folder: Path, sources: dict[str, list[str]]) -> None:
    for name, records in sources.items():
        for number in range(_FILES):
            path = folder / pattern(name).replace("*", f"part-{number}")
            path.parent.mkdir(parents=True, exist_ok=True)
            writer = ArrayRecordWriter(str(path), "group_size:1")
            for text in records[number::_FILES]:
                writer.write(encode_example({"text": text}))
            writer.close()
