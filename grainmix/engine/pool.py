"""The pending pieces that best-fit packing chooses among."""

import operator
import sys
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable

from grainmix.engine.feed import Piece

POOL_SIZE = 64

Row = list[Piece]


class Pool:
    """Keeps 64 pieces of `draw` at hand. A piece's cost is its length, unless `cost` says.

    What it gives depends only on the pieces and their order, which is all that a checkpoint holds.
    """

    def __init__(
        self,
        pending: Iterable[Piece],
        draw: Callable[[int], Piece | None],
        cost: Callable[[Piece], int] = operator.itemgetter(0),
    ) -> None:
        self._draw = draw
        self._cost = cost
        self._by_age = {id(piece): piece for piece in pending}
        # Of pieces with one cost, the oldest stands last.
        self._by_cost = sorted(self._by_age.values(), key=cost, reverse=True)[::-1]
        self._costs = list(map(cost, self._by_cost))

    def pieces(self) -> Iterable[Piece]:
        """Oldest first."""
        return self._by_age.values()

    def fill(self, budget: int, tokens: int | None = None, count: int | None = None) -> Row:
        """The oldest piece, so that none starves, then again and again the costliest that fits.

        The row stays within a `budget` of cost, a number of `tokens` and a `count` of pieces,
        unless its first piece is over them.
        """
        costs, by_cost, by_age = self._costs, self._by_cost, self._by_age
        draw, cost_of = self._draw, self._cost
        row: Row = []
        room, tokens, count = budget, tokens or sys.maxsize, count or sys.maxsize
        while room > 0 and len(row) < count:
            while len(costs) < POOL_SIZE and (piece := draw(budget)):
                at = bisect_left(costs, cost := cost_of(piece))
                costs.insert(at, cost)
                by_cost.insert(at, piece)
                by_age[id(piece)] = piece
            if row or not costs:
                at = bisect_right(costs, room) - 1
                while at >= 0 and by_cost[at][0] > tokens:
                    at -= 1
                if at < 0:
                    break
            else:
                at = bisect_right(costs, cost_of(next(iter(by_age.values())))) - 1
            row.append(piece := by_age.pop(id(by_cost.pop(at))))
            room -= costs.pop(at)
            tokens -= piece[0]
        return row
