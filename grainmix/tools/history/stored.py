"""The stored fields of traced records, such as an id or a URL, which a batch does not hold."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from grainmix.errors import GrainmixError, quote
from grainmix.formats import memory
from grainmix.formats.find import format_of_all
from grainmix.formats.records import BadRecord
from grainmix.formats.table import Opener
from grainmix.recipe.source import Source
from grainmix.sources.select.predicate import parser_of, plain_field
from grainmix.sources.select.selector import key_text
from grainmix.storage.files import FileRef, Files

Piece = Mapping[str, Any]


class StoredFields:
    """Reads the record of a piece again, for the fields `show` or for a key."""

    def __init__(self, show: Sequence[str]) -> None:
        self._show, self._files = show, Files()
        self._format_of = lru_cache(maxsize=None)(lambda path: format_of_all([path]))
        self._found: set[str] = set()
        self._missing: dict[str, str] = {}

    def shown(self, source: Source, piece: Piece) -> dict[str, Any]:
        """The fields as JSON data. Those that the record lacks are left out."""
        record, fields = self._record(source, piece) if self._show else None, {}
        for field in self._show:
            try:
                fields[field] = plain_field(record, field, "--show")
            except BadRecord as error:
                self._missing.setdefault(field, f"{_where(piece)}: {error}")
        self._found.update(fields)
        return dict(json.loads(json.dumps(fields, default=_plain)))

    def key(self, source: Source, piece: Piece, field: str) -> str:
        try:
            if text := key_text(self._record(source, piece), field):
                return text
        except BadRecord as error:
            raise GrainmixError(f"{_where(piece)}: {error}") from None
        raise GrainmixError(f"{_where(piece)}: its key {quote(field)} is empty. Use another --key.")

    def check_all_were_found(self) -> None:
        """Sources differ in their fields, so only a field that no record has is a mistake."""
        for field, message in self._missing.items():
            if field not in self._found:
                raise GrainmixError(message)

    def close(self) -> None:
        self._files.close()

    def _record(self, source: Source, piece: Piece) -> Any:
        path, index = piece["file"], np.array([piece["index_in_file"]])
        format = source.format or self._format_of(path) if path else memory.FORMAT.name
        file = FileRef(piece["source"], path, Opener.of(format, source))
        (stored,) = self._files.use(file, lambda opened: opened.read(index, None)).records()
        try:
            return parser_of(format)(stored)
        except BadRecord:
            return stored  # mix() takes any bytes


def _where(piece: Piece) -> str:
    return f"{FileRef(piece['source'], piece['file'])}, record {piece['index_in_file']:,}"


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
