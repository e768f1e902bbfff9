"""From records that were read to the integers that the packer plans with."""

import itertools
from typing import Any, Protocol

import numpy as np

from grainmix.engine.tables import PIECE
from grainmix.formats.chunk import Int64s
from grainmix.recipe.mixture import Mixture
from grainmix.sources.inheritance import Owed
from grainmix.sources.source import Loaded, OpenSource
from grainmix.state.settings import Settings

_NUMBERS = itertools.count()


class Collator(Protocol):
    """What makes one kind of batch. The engine itself only places pieces in rows."""

    def check(self, mixture: Mixture) -> None:
        """Refuses a mixture that this kind of batch cannot be made of."""

    def measure(self, load: "Load") -> None:
        """Fills in the size of each of the load's `pieces`, and the load's `nbytes`."""

    def collate(self, lanes: list[Any], settings: Settings) -> Any:
        """This host's element, from the `Rows` of each of its lanes and the settings in force."""


class Load:
    """Records of one source in memory, and a piece for each that covers the whole record."""

    def __init__(
        self, source: OpenSource, loaded: Loaded, indices: Int64s, collator: Collator
    ) -> None:
        self.number, self.source, self.nbytes = next(_NUMBERS), source, 0
        self.chunks = chunks = loaded.chunks  # the pieces point into these
        counts = [len(chunk.starts) for chunk in chunks]
        self.faults = {
            first + k: fault
            for first, chunk in zip(itertools.accumulate([0, *counts]), chunks, strict=False)
            for k, fault in chunk.faults.items()
        }
        """By slot, as are `values`."""
        self.owed: Owed = {}
        self.values = chunks[0].values or ()
        self.pieces = np.zeros(sum(counts), PIECE)
        collator.measure(self)
        self.pieces["skip"][list(self.faults)] = [fault.skip for fault in self.faults.values()]
        self.pieces = self.pieces.take(loaded.slots)
        self.pieces["slot"], self.pieces["index"] = loaded.slots, indices
        self.pieces["load"] = self.number

    def where(self, piece: np.void) -> str:
        """The source, file and record of a piece, for an error."""
        file, index = self.source.locate(piece["index"])
        return f"{self.source.file(file)}, record {index:,}"
