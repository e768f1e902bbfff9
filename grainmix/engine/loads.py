"""From records that were read to the integers that the packer plans with."""

import itertools
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grainmix.engine import kernels
from grainmix.engine.arrays import id_type
from grainmix.engine.tables import PIECE
from grainmix.errors import quote
from grainmix.formats.chunk import Chunk, Int64s
from grainmix.formats.records import Fault, Tokens
from grainmix.sources.source import Loaded
from grainmix.state.model import ENDLESS
from grainmix.state.settings import Settings

_SKIPS = {"": kernels.FAULTY, "excluded": kernels.EXCLUDED, "filtered": kernels.FILTERED}
_NUMBERS = itertools.count()


class Load:
    """Records of one source in memory, and a piece for each that covers the whole record."""

    def __init__(self, name: str, loaded: Loaded, indices: Int64s, settings: Settings) -> None:
        self.number = next(_NUMBERS)
        self._chunks = chunks = loaded.chunks  # the pieces point into these
        counts = [len(chunk.starts) for chunk in chunks]
        self.faults = {
            first + k: fault
            for first, chunk in zip(itertools.accumulate([0, *counts]), chunks, strict=False)
            for k, fault in chunk.faults.items()
        }
        """By slot, as are `values`."""
        self.values = chunks[0].values or ()
        pieces = np.zeros(sum(counts), PIECE)
        if settings.kind == "rows":
            self.nbytes = _describe_tokens(pieces, chunks, counts)
            if settings.max_prompt_length:
                pieces["surplus"] = [_surplus(r) for chunk in chunks for r in chunk.records()]
        else:
            self.nbytes = sum(map(_weigh, self.values))
            self._describe_values(name, pieces, settings)
        pieces["skip"][list(self.faults)] = [_SKIPS[f.omitted] for f in self.faults.values()]
        self.pieces = pieces.take(loaded.slots)
        self.pieces["slot"], self.pieces["index"] = loaded.slots, indices
        self.pieces["load"] = self.number

    def _describe_values(self, name: str, pieces: Any, settings: Settings) -> None:
        """For `mix()`. A length of -1 says that a value's tokens cannot be counted."""
        lengths, who = self._chunks[0].stops, f"source {quote(name)}"
        pieces["stop"] = pieces["length"] = np.maximum(lengths, 0)
        pieces["cost"] = np.maximum(lengths, 1)  # so that a batch of empty records still ends
        pieces["size"] = lengths
        for slot, value in enumerate(self.values):
            if value is None or (isinstance(value, Tokens) and not len(value)):
                pieces["skip"][slot] = kernels.DROPPED
            elif settings.count != "loss" or lengths[slot] < 0:
                continue
            elif isinstance(value, Tokens):
                pieces["cost"][slot] = max(1, value.loss_tokens)
            elif not isinstance(value, list | np.ndarray):
                message = (
                    f'{who}: count="loss" counts tokens, and its records do not say which of '
                    "them carry loss. Have its transform return Tokens(ids, loss)."
                )
                self.faults.setdefault(slot, Fault(message, skippable=False))
        if settings.overflow == "drop":
            pieces["skip"][is_over_budget(pieces, settings)] = kernels.DROPPED


def is_over_budget(pieces: Any, settings: Settings) -> Any:
    """Which records do not fit a batch of `batch_by_tokens`, even alone."""
    most = min(settings.max_total_tokens or ENDLESS, ENDLESS)
    return (pieces["cost"] > settings.max_tokens) | (pieces["length"] > most)


def first_loss(loss: NDArray[np.bool_] | None) -> int:
    """The first token after a record's start that carries loss. With no mask, it is 0."""
    if loss is None:
        return 0
    return 1 + int(loss[1:].argmax()) if loss[1:].any() else ENDLESS


def _surplus(pair: Any) -> int:
    """See `text.pairs.fitted`."""
    starts: tuple[int, ...] = getattr(pair, "starts", ())
    return len(pair) - starts[2] if len(starts) > 2 else 0


def _describe_tokens(pieces: Any, chunks: list[Chunk], counts: list[int]) -> int:
    """Points the pieces at their tokens, and returns the bytes that those take."""
    starts = np.concatenate([chunk.starts for chunk in chunks], dtype=np.int64)
    stops = np.concatenate([chunk.stops for chunk in chunks], dtype=np.int64)
    ends, kinds, ids, loss, documents = np.repeat(list(map(_addresses, chunks)), counts, 0).T
    assert ((starts >= 0) & (starts <= stops) & (stops <= ends)).all()
    pieces["stop"] = pieces["length"] = lengths = stops - starts
    pieces["id_type"], pieces["ids"] = kinds, ids + starts * abs(kinds)
    if loss.any() or documents.any():
        pieces["loss"] = np.where(loss, loss + starts, 0)
        pieces["documents"] = np.where(documents, documents + starts, 0)
        pieces["first_loss"] = [
            first_loss(None if chunk.loss is None else chunk.loss[start:stop])
            for chunk in chunks
            for start, stop in zip(chunk.starts, chunk.stops, strict=True)
        ]
    return int(lengths @ abs(kinds))


def _addresses(chunk: Chunk) -> list[int]:
    ids, flags = chunk.ids, (chunk.loss, chunk.documents)
    assert ids.flags.c_contiguous
    assert ids.dtype.isnative
    assert all(f is None or (f.flags.c_contiguous and f.nbytes == len(ids)) for f in flags)
    places = [0 if array is None else array.ctypes.data for array in (ids, *flags)]
    return [len(ids), id_type(ids.dtype), *places]


def _weigh(value: Any) -> int:
    """About how many bytes a Python value holds."""
    if isinstance(value, Mapping):
        return sum(map(_weigh, value.values()))
    if isinstance(value, list | tuple):
        return len(value) * _weigh(value[0]) if value else 0
    return getattr(value, "nbytes", None) or sys.getsizeof(value)
