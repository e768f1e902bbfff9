"""The tables of one lane, set up for its way of packing."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from grainmix.engine import kernels
from grainmix.engine.tables import FEED, LANE, PIECE
from grainmix.order.eras import Int64s
from grainmix.state.model import ENDLESS
from grainmix.state.settings import Settings

RULES = {"split": kernels.SPLIT, "truncate": kernels.TRUNCATE, "drop": kernels.DROP}

Pieces = NDArray[Any]
"""An array of `tables.PIECE`."""


def token_grant(seq_len: int) -> int:
    """The credit of one turn under `unit: tokens`. Shares are true to within a few of these."""
    return max(256, seq_len // 2)


class Packer:
    """Holds the arguments of `kernels.fill_rows`. The caller fills the feeds, queue and turns."""

    def __init__(self, settings: Settings, by_tokens: bool, feeds: int, queue: int) -> None:
        self._lanes = np.zeros(1, LANE)
        self.lane = self._lanes[0]
        self.feeds = np.zeros(feeds, FEED)
        self.queue = np.zeros(queue, PIECE)
        self.turns = np.zeros(0, np.int64)
        self.pool = np.zeros(kernels.POOL_SIZE, PIECE)
        self._out = np.zeros(16, PIECE)
        chooses = settings.packing == "best_fit" or settings.max_tokens
        is_single = not chooses and settings.packing != "concat"
        values = {
            "rows": (settings.global_batch_size or settings.lanes) // settings.lanes,
            "seq_len": settings.width,
            "budget": settings.width or settings.max_tokens or ENDLESS,
            "max_tokens": settings.max_total_tokens or ENDLESS,
            "max_pieces": 1 if is_single else settings.max_segments_per_seq or ENDLESS,
            "max_segments": settings.segment_limit,
            "pool_size": kernels.POOL_SIZE if chooses else 1,
            "cuts_to_fit": settings.packing == "concat",
            "grant": token_grant(settings.width) if by_tokens else 1,
            "by_tokens": by_tokens,
            "cuts_records": settings.cuts_records,
            "current": -1,
            "drained": -1,
        }
        for column, value in values.items():
            self.lane[column] = min(value, ENDLESS)

    @property
    def pending(self) -> Pieces:
        """The pieces in the pool, oldest first."""
        return self.pool[: self.lane["pooled"]]

    def fill(self) -> Pieces | int:
        """The pieces of the next step's rows, in order, or an event that must be served first."""
        while True:
            tables = (self.feeds, self.queue, self.turns, self.pool, self._out)
            result = kernels.fill_rows(self._lanes, *tables)
            if result >= 0:  # NumPy's own copy() goes column by column, which is ten times slower
                return np.frombuffer(bytearray(self._out[:result].tobytes()), PIECE)
            if result != kernels.NEED_ROOM:
                return result
            self._out = np.resize(self._out, 2 * len(self._out))


def pack_lengths(lengths: Int64s, settings: Settings) -> Pieces:
    """The rows that one lane makes of records of these lengths, each at most a row long."""
    packer = Packer(settings, False, 1, len(lengths))
    packer.queue["stop"] = packer.queue["length"] = packer.queue["size"] = lengths
    packer.feeds["tail"] = packer.feeds["credit"] = packer.lane["rows"] = len(lengths)
    packer.lane["current"] = 0
    while isinstance(pieces := packer.fill(), int):  # the one event is the end of the records
        packer.lane["drained"], packer.lane["ended"] = -1, True
    return pieces
