"""Ordering a lane's rows by the cost of their attention, so that lanes' costly rows coincide.

Attention over a piece costs the square of its size, and a step lasts as long as its slowest rank.
So a lane puts its costliest row first. With `balance_steps`, a lane makes the rows of several steps
at once, and deals them to those steps by cost, in an order that is the same in every lane.
"""

from typing import Any

import numpy as np

from grainmix.compiled import kernel
from grainmix.engine.tables import Pieces
from grainmix.order.shuffle import derive_seed, keys_of
from grainmix.state.settings import Settings

_ONE_STEP = np.zeros(1, np.int64)


def order_by_cost(pieces: Pieces, rows: int, step: int, settings: Settings) -> None:
    """Gives `pieces` new rows, counted on through the steps from `step`. Empty rows come last."""
    steps = _ONE_STEP
    if settings.balance_steps:
        count = int(pieces["row"][-1]) // rows + 1
        steps = keys_of(derive_seed(settings.seed, "balance", step), np.arange(count)).argsort()
    _deal(pieces, rows, steps, np.zeros((2, len(steps) * rows), np.int64))


@kernel
def _deal(pieces: Any, rows: int, steps: Any, zeros: Any) -> None:
    """Deals the rows to `steps`, the costliest first. Equal rows keep their order."""
    costs, ranks = zeros[0], zeros[1]
    for k in range(len(pieces)):
        costs[pieces[k].row] += pieces[k].size * pieces[k].size
    for row in range(len(costs)):
        for other in range(row):
            is_behind = costs[other] >= costs[row]
            ranks[row] += is_behind
            ranks[other] += 1 - is_behind
    for k in range(len(pieces)):
        rank = ranks[pieces[k].row]
        pieces[k].row = steps[rank // rows] * rows + rank % rows
