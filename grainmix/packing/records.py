"""Whole records for `mix()`: one at a time, or as many as fit in a budget of tokens."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from grainmix.errors import GrainmixError, quote
from grainmix.mixing.feed import Feed, Piece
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
        self._by_loss = budget is not None and budget.count == "loss"
        self._warned: set[Feed] = set()
        self._pool = Pool(lane.pending(), self._draw, self._cost)

    def pending(self) -> Iterable[Piece]:
        return self._pool.pieces()

    def step(self) -> list[Row]:
        if self._budget:
            row = self._fill(self._budget)
        else:
            row = [piece] if (piece := self._draw()) else []
        for size, feed, *_ in row:
            feed.settle_whole(size)
            self._lane.touched.add(feed)
        return [row]

    def _fill(self, budget: Budget) -> Row:
        """The oldest record, then again and again the costliest that fits under both caps."""
        row = []
        room, total_room = budget.max_tokens, budget.max_total_tokens or math.inf

        def fits(piece: Piece) -> bool:
            return piece[0] <= total_room

        piece = self._pool.oldest()
        while piece:
            row.append(piece)
            room -= self._cost(piece)
            total_room -= piece[0]
            piece = self._pool.best(room, fits)
        return row

    def _cost(self, piece: Piece) -> int:
        """At least 1, so that a batch of records without loss still ends."""
        value = piece[5].value
        by_loss = self._by_loss and isinstance(value, Tokens)
        return max(1, value.loss_tokens if by_loss else piece[0])

    def _draw(self) -> Piece | None:
        while piece := self._lane.draw(0):
            size, feed, _, _, _, item = piece
            filtered = not size and isinstance(item.value, Tokens) and not len(item.value)
            if not filtered and (self._budget is None or self._admits(piece, self._budget)):
                feed.barren = 0
                return piece
            feed.drop(0, size, size)
        return None

    def _admits(self, piece: Piece, budget: Budget) -> bool:
        size, feed, _, _, _, item = piece
        if item.length is None:
            raise feed.no_length()
        if self._by_loss and not isinstance(item.value, Tokens | list | np.ndarray):
            raise GrainmixError(
                f'source {quote(feed.name)}: count="loss" counts tokens, and its records do not '
                "say which of them carry loss. Have its transform return Tokens(ids, loss)."
            )
        if self._cost(piece) <= budget.max_tokens and size <= (budget.max_total_tokens or size):
            return True
        if budget.overflow == "alone" and feed not in self._warned:
            self._warned.add(feed)
            message = (
                f"source {quote(feed.name)}: record {item.index:,} has {size:,} tokens, over "
                'the budget, and makes a batch by itself. overflow="drop" would drop it'
            )
            self._lane.notes.append((logging.WARNING, message))
        return budget.overflow == "alone"
