"""Whole records for `mix()`: one at a time, or as many as fit in a budget of tokens."""

import logging
import sys
from collections.abc import Iterable

import numpy as np

from grainmix.engine.feed import Feed, Piece
from grainmix.engine.lane import Lane
from grainmix.engine.pool import Pool, Row
from grainmix.errors import GrainmixError, quote
from grainmix.formats.records import Tokens
from grainmix.state.model import Settings


class RecordPacker:
    """Makes one lane's element of each step, as a single row of whole records."""

    def __init__(self, lane: Lane, settings: Settings) -> None:
        self._lane = lane
        self._budget = settings.max_tokens or 0
        self._total = settings.max_total_tokens or sys.maxsize
        self._by_loss = settings.count == "loss"
        self._alone = settings.overflow == "alone"
        self._warned: set[Feed] = set()
        self._pool = Pool(lane.pending(), self._draw, self._cost)

    def pending(self) -> Iterable[Piece]:
        return self._pool.pieces()

    def step(self) -> list[Row]:
        if self._budget:
            row = self._pool.fill(self._budget, self._total)
        else:
            row = [piece] if (piece := self._draw(0)) else []
        for size, feed, *_ in row:
            feed.tokens += size
            feed.records += 1
            self._lane.touched.add(feed)
        return [row]

    def _cost(self, piece: Piece) -> int:
        """At least 1, so that a batch of records without loss still ends."""
        value = piece[5].value
        by_loss = self._by_loss and isinstance(value, Tokens)
        return max(1, value.loss_tokens if by_loss else piece[0])

    def _draw(self, room: int) -> Piece | None:
        while piece := self._lane.draw(room):
            size, feed, _, _, _, item = piece
            if not item.is_filtered_out and (not self._budget or self._admits(piece)):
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
