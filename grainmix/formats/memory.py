"""Datasets in memory."""

from collections.abc import Sequence
from typing import Any

from grainmix.formats import example
from grainmix.formats.chunk import Chunk, Int64s
from grainmix.formats.file import Format, even_blocks


class Dataset:
    """Reads any object with `__len__` and `__getitem__` as if it were a file."""

    warning: str | None = None
    random_access = True

    def __init__(self, path: str, data: Any) -> None:
        self._data = data
        self.count = len(data)
        self.blocks = even_blocks(self.count, 1024 * self.count)  # as if a record took 1 KB

    def read(
        self,
        indices: Int64s,
        columns: Sequence[str] | None,
        release_gil: bool,
        by_blocks: bool = False,
    ) -> Chunk:
        return Chunk.of_values([self._data[index] for index in indices.tolist()])

    def where(self, index: int) -> str:
        return f"record {index:,}"


def _parse(stored: Any) -> Any:
    return example.parse(stored) if isinstance(stored, bytes) else stored


FORMAT = Format("memory", None, Dataset, ("data",), _parse, example.parse_tokens)
