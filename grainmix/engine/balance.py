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


def order_by_cost(pieces: Pieces, rows: int, step: int, settings: Settings) -> None:
    """Gives `pieces` new rows, counted on through the steps from `step`. Empty rows come last."""
    steps = int(pieces["row"][-1]) // rows + 1
    savings = np.zeros(steps * rows, np.int64)
    _subtract_costs(pieces, savings)
    places = np.arange(steps * rows)
    if steps > 1:
        keys = keys_of(derive_seed(settings.seed, "balance", step), np.arange(steps))
        places = places.reshape(steps, rows)[keys.argsort()].ravel()
    _move_rows(pieces, savings.argsort(kind="stable"), places)


@kernel
def _subtract_costs(pieces: Any, savings: Any) -> None:
    for k in range(len(pieces)):
        savings[pieces[k].row] -= pieces[k].size * pieces[k].size


@kernel
def _move_rows(pieces: Any, by_cost: Any, places: Any) -> None:
    moved = places.copy()
    for rank in range(len(by_cost)):
        moved[by_cost[rank]] = places[rank]
    for k in range(len(pieces)):
        pieces[k].row = moved[pieces[k].row]
