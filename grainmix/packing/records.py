"""Whole records for `mix()`: one at a time, or as many as fit in a budget of tokens."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass

from grainmix.errors import quote
from grainmix.mixing.feed import Piece
from grainmix.mixing.lane import Lane
from grainmix.packing.pool import Pool
from grainmix.packing.rows import Row
from grainmix.sources.records import Tokens
from grainmix.state.model import Settings


@dataclass(frozen=True)
class Budget:
    """See `MixedStream.batch_by_tokens`."""

    max_tokens: int
    count: str
    max_total_tokens: int | None
    overflow: str

    def __str__(self) -> str:
        total = f" of {self.max_total_tokens:,} in all" if self.max_total_tokens else ""
        return f"{self.max_tokens:,}{' loss' * (self.count == 'loss')} tokens{total}"


class RecordPacker:
    """Makes one lane's element of each step, as a single row of whole records."""

    def __init__(self, lane: Lane, settings: Settings, budget: Budget | None = None) -> None:
        self._lane = lane
        self._budget = budget
        self._warned = False
        self._pool = Pool(lane.pending(), self._draw, self._cost)

    def pending(self) -> Iterable[Piece]:
        return self._pool.pieces()

    def step(self) -> list[Row]:
        if self._budget:
            row = self._fill(self._budget)
        else:
            row = [piece] if (piece := self._lane.draw(0)) else []
        for size, feed, *_ in row:
            feed.settle_whole(size)
            self._lane.touched.add(feed)
        return [row]

    def _fill(self, budget: Budget) -> Row:
        row = []
        room, total_room = budget.max_tokens, budget.max_total_tokens or float("inf")
        piece = self._pool.oldest()
        while piece:
            row.append(piece)
            room -= self._cost(piece)
            total_room -= piece[0]
            piece = self._pool.best(room, lambda p, left=total_room: p[0] <= left)  # type: ignore[misc]
        return row

    def _cost(self, piece: Piece) -> int:
        """At least 1, so that a batch of records without loss still ends."""
        value = piece[5].value
        by_loss = self._budget and self._budget.count == "loss" and isinstance(value, Tokens)
        return max(1, value.loss_tokens if by_loss else piece[0])

    def _draw(self) -> Piece | None:
        budget = self._budget
        while budget and (piece := self._lane.draw(0)):
            size, feed, _, _, _, item = piece
            if item.length is None:
                raise feed.no_length()
            if self._cost(piece) <= budget.max_tokens and size <= (budget.max_total_tokens or size):
                return piece
            if budget.overflow == "drop":
                feed.drop(0, size, size)
                continue
            if not self._warned:
                self._warned = True
                message = (
                    f"source {quote(feed.name)}: record {item.index:,} has {size:,} tokens, over "
                    'the budget, and makes a batch by itself. overflow="drop" would drop it'
                )
                self._lane.notes.append((logging.WARNING, message))
            return piece
        return None
