"""Datasets in memory."""

from collections.abc import Sequence
from typing import Any

from grainmix.formats import example
from grainmix.formats.blocks import Blocks
from grainmix.formats.chunk import Chunk, Int64s
from grainmix.formats.file import Format, RecordKind
from grainmix.formats.sequential import check_resumes, first_record
from grainmix.recipe.source import is_stream
from grainmix.state.fingerprint import STREAM_SIZE


class Dataset:
    """Reads any object with `__len__` and `__getitem__` as if it were a file."""

    warning: str | None = None
    random_access = True

    def __init__(self, path: str, data: Any) -> None:
        self._data = data
        self.count = STREAM_SIZE if is_stream(data) else len(data)

    @property
    def blocks(self) -> Blocks:
        """As if a record took 1 KB, up to a number of blocks that is quick to list."""
        return Blocks.even(self.count, min(1024 * self.count, 1 << 34))

    def read(
        self, indices: Int64s, columns: Sequence[str] | None, by_blocks: bool = False
    ) -> Chunk:
        if is_stream(self._data):  # for its fingerprint. Lanes read it through `StreamWindow`.
            if indices[0] == 0:
                check_resumes(self._data)
            return Chunk.of_values([first_record(self._data)] * len(indices))
        return Chunk.of_values([self._data[index] for index in indices.tolist()])

    def where(self, index: int) -> str:
        return f"record {index:,}"


def _parse(stored: Any) -> Any:
    return example.parse(stored) if isinstance(stored, bytes) else stored


FORMAT = Format(
    "memory", None, Dataset, ("data",), _parse, example.parse_tokens, record_kind=RecordKind.OBJECTS
)
