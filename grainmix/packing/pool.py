"""The pending pieces that best-fit packing chooses among."""

import bisect
from collections.abc import Callable, Iterable

from grainmix.mixing.feed import Piece

POOL_SIZE = 64

_AGE_BITS = 48
_AGES = (1 << _AGE_BITS) - 1


class Pool:
    """Gives the oldest piece, so that none starves, or the costliest that fits.

    It draws from `draw` to keep `size` pieces at hand. What it gives depends only on the pieces
    and their order, which is all that a checkpoint holds.
    """

    def __init__(
        self,
        pending: Iterable[Piece],
        draw: Callable[[], Piece | None],
        cost: Callable[[Piece], int],
        size: int = POOL_SIZE,
    ) -> None:
        self._draw = draw
        self._cost = cost
        self._size = size
        self._pieces: dict[int, Piece] = {}  # oldest first
        self._keys: list[int] = []  # sorted: a key is a cost, then an age
        self._age = _AGES
        for piece in pending:
            self._add(piece)

    def pieces(self) -> Iterable[Piece]:
        return self._pieces.values()

    def oldest(self) -> Piece | None:
        self._top_up()
        if not self._pieces:
            return None
        key = next(iter(self._pieces))
        del self._keys[bisect.bisect_left(self._keys, key)]
        return self._pieces.pop(key)

    def best(self, room: int, fits: Callable[[Piece], bool] | None = None) -> Piece | None:
        """The costliest piece within `room` that also `fits`; of equal ones, the oldest."""
        self._top_up()
        at = bisect.bisect_right(self._keys, room << _AGE_BITS | _AGES) - 1
        while fits and at >= 0 and not fits(self._pieces[self._keys[at]]):
            at -= 1
        return self._pieces.pop(self._keys.pop(at)) if at >= 0 else None

    def _top_up(self) -> None:
        while len(self._keys) < self._size and (piece := self._draw()):
            self._add(piece)

    def _add(self, piece: Piece) -> None:
        self._age -= 1
        key = self._cost(piece) << _AGE_BITS | self._age
        self._pieces[key] = piece
        bisect.insort(self._keys, key)
