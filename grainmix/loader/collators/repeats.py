"""`mask_repeats`: taking the loss off pieces in which a few tokens repeat over and over."""

from typing import Any

from grainmix.compiled import helper, kernel

_LONGEST_PERIOD, _TIMES = 13, 32


@kernel
def mask_repeats(pieces: Any, inputs: Any, scored: Any, masked: Any) -> None:
    """Clears `scored` for each repetitive piece in one lane's rows, and counts its tokens.

    Args:
        masked: For each feed, the count so far, or -1 if its source is not to be masked.
    """
    row, end = -1, 0
    for piece in pieces:
        first = end if piece.row == row else 0
        row, stop, end = piece.row, first + piece.size, first + piece.cost
        if masked[piece.feed] >= 0 and _repeats(inputs[row, first:stop]):
            scored[row, first:stop] = 0
            masked[piece.feed] += piece.size


@helper
def _repeats(ids: Any) -> bool:
    """Such a stretch has `needed` ids in a row that equal the id a period later, so one look in
    every `needed` places finds it."""
    for period in range(1, _LONGEST_PERIOD + 1):
        needed, end = (_TIMES - 1) * period, len(ids) - period
        for at in range(needed - 1, end, needed):
            if ids[at] == ids[at + period]:
                first, stop = at, at + 1
                while first > 0 and ids[first - 1] == ids[first - 1 + period]:
                    first -= 1
                while stop < min(end, first + needed) and ids[stop] == ids[stop + period]:
                    stop += 1
                if stop - first >= needed:
                    return True
    return False
