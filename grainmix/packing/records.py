"""Whole records for `mix()`: one at a time, or as many as fit in a budget of tokens."""

import logging
import math
from collections.abc import Iterable

import numpy as np

from grainmix.errors import GrainmixError, quote
from grainmix.mixing.feed import Feed, Piece
from grainmix.mixing.lane import Lane
from grainmix.packing.pool import Pool
from grainmix.packing.rows import Row
from grainmix.sources.records import Tokens
from grainmix.state.model import Settings


class RecordPacker:
    """Makes one lane's element of each step, as a single row of whole records."""

    def __init__(self, lane: Lane, settings: Settings) -> None:
        self._lane = lane
        self._budget = settings.max_tokens or 0
        self._total = settings.max_total_tokens or math.inf
        self._by_loss = settings.count == "loss"
        self._alone = settings.overflow == "alone"
        self._warned: set[Feed] = set()
        self._pool = Pool(lane.pending(), self._draw, self._cost)

    def pending(self) -> Iterable[Piece]:
        return self._pool.pieces()

    def step(self) -> list[Row]:
        row = self._fill() if self._budget else self._one()
        for size, feed, *_ in row:
            feed.settle_whole(size)
            self._lane.touched.add(feed)
        return [row]

    def _one(self) -> Row:
        piece = self._draw()
        return [piece] if piece else []

    def _fill(self) -> Row:
        """The oldest record, then again and again the costliest that fits under both caps."""
        row = []
        room, total_room = self._budget, self._total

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
            if not filtered and (not self._budget or self._admits(piece)):
                feed.barren = 0
                return piece
            feed.drop(0, size, size)
        return None

    def _admits(self, piece: Piece) -> bool:
        size, feed, _, _, _, item = piece
        if item.length is None:
            raise feed.no_length()
        if self._by_loss and not isinstance(item.value, Tokens | list | np.ndarray):
            raise GrainmixError(
                f'source {quote(feed.name)}: count="loss" counts tokens, and its records do not '
                "say which of them carry loss. Have its transform return Tokens(ids, loss)."
            )
        if self._cost(piece) <= self._budget and size <= self._total:
            return True
        if self._alone and feed not in self._warned:
            self._warned.add(feed)
            message = (
                f"source {quote(feed.name)}: record {item.index:,} has {size:,} tokens, over "
                'the budget, and makes a batch by itself. overflow="drop" would drop it'
            )
            self._lane.notes.append((logging.WARNING, message))
        return self._alone
