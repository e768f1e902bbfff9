"""The fields of traced records, such as an id or a URL, which a batch does not hold."""

import json
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from grainmix.errors import GrainmixError, quote
from grainmix.formats import memory
from grainmix.formats.find import format_of_all
from grainmix.formats.records import BadRecord
from grainmix.formats.table import Opener
from grainmix.sources.reader import Reader
from grainmix.sources.select.fields import Pools
from grainmix.sources.select.predicate import parser_of, plain_field
from grainmix.sources.select.selector import key_text
from grainmix.sources.source import OpenSource
from grainmix.storage.files import FileRef, Files

Piece = Mapping[str, Any]


class StoredFields:
    """Reads a piece's record or its attributes again, for the fields `show` or for a key.

    A `folder` is that of the mixture, from which the paths of attributes start.
    """

    def __init__(self, show: Sequence[str]) -> None:
        self._show, self._files, self._reader = show, Files(), Reader()
        self._pools = cache(lambda folder: Pools(folder, self._reader))
        self._format_of = lru_cache(maxsize=None)(lambda path: format_of_all([path]))
        self._found: set[str] = set()
        self._missing: dict[str, str] = {}

    def shown(self, source: OpenSource, folder: str | None, piece: Piece) -> dict[str, Any]:
        """The fields as JSON data. Those that the record lacks are left out."""
        record, fields = cache(lambda: self._record(source, piece)), {}
        for field in self._show:
            try:
                known = self._unstored(source, folder, piece, field)
                fields[field] = plain_field(known or record(), field, "--show")
            except BadRecord as error:
                self._missing.setdefault(field, f"{_where(piece)}: {error}")
        self._found.update(fields)
        return dict(json.loads(json.dumps(fields, default=_plain)))

    def key(self, source: OpenSource, folder: str | None, piece: Piece, field: str) -> str:
        try:
            known = self._unstored(source, folder, piece, field)
            if text := key_text(known or self._record(source, piece), field, "--key"):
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
        self._reader.close()

    def _unstored(
        self, source: OpenSource, folder: str | None, piece: Piece, field: str
    ) -> dict[str, Any]:
        try:
            column = self._pools(folder).unstored(source, field)
        except GrainmixError as error:
            raise BadRecord(str(error)) from None
        return {field: column.at(np.array([piece["index"]]))[0]} if column else {}

    def _record(self, opened: OpenSource, piece: Piece) -> Any:
        source = opened.decoder.source
        path, index = piece["file"], np.array([piece["index_in_file"]])
        format = source.format or self._format_of(path) if path else memory.FORMAT.name
        file = FileRef(piece["source"], path, Opener.of(format, source))
        (stored,) = self._files.use(file, lambda own: own.read(index, None)).records()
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
