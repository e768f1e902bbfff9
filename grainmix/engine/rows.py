"""The three ways to fill a row with pieces."""

import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING

from grainmix.engine.feed import Piece
from grainmix.engine.pool import Pool, Row
from grainmix.state.model import Settings

if TYPE_CHECKING:  # planning packs rows too, and should not wait for Grain to import JAX
    from grainmix.engine.lane import Lane

PACKINGS = ("best_fit", "concat", "none")
OVERFLOWS = ("split", "truncate", "drop")


class RowPacker:
    """Makes one lane's rows of each batch. Once the lane has run out, they are empty."""

    def __init__(self, lane: "Lane", settings: Settings) -> None:
        assert settings.seq_len is not None
        assert settings.global_batch_size is not None
        self._lane = lane
        self._length = settings.seq_len
        self._rows = settings.global_batch_size // settings.lanes
        self._segments = settings.max_segments_per_seq or settings.seq_len
        self._packing = settings.packing
        self._pool = Pool(lane.pending(), lane.draw)

    def pending(self) -> Iterable[Piece]:
        return self._pool.pieces()

    def step(self) -> list[Row]:
        fill = {"best_fit": self._best_fit, "concat": self._concat}.get(
            str(self._packing), self._one
        )
        rows = [fill() for _ in range(self._rows)]
        self._lane.settle(itertools.chain.from_iterable(rows))
        return rows

    def _best_fit(self) -> Row:
        return self._pool.fill(self._length, count=self._segments)

    def _concat(self) -> Row:
        """Pieces in the order drawn, the last one cut to fit."""
        row: Row = []
        room = self._length
        while room and len(row) < self._segments:
            piece = self._lane.draw(room)
            if not piece or not piece[0]:
                break
            row.append(piece)
            room -= piece[0]
        return row

    def _one(self) -> Row:
        piece = self._lane.draw(self._length)
        return [piece] if piece else []
