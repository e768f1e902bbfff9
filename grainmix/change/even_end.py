"""Sharing out the end of the data, or of a pass, so that all lanes reach it together.

A lane that is about to run out of a source takes over half of the difference from the lane that
has most of it left. Lengths of unread records are not known, so amounts are estimates in tokens.
A large job shares within groups of lanes, and some sources at a time. Each step draws both anew.
"""

import heapq
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from grainmix.order.shuffle import derive_seed, keys_of, permute
from grainmix.state.cursors import end_of_pass, lowest_unread
from grainmix.state.model import ENDLESS, Cursor, Run, Span

GROUP_LANES = 64
SOURCES_A_STEP = 64

_LEFT_BEHIND = 0.02
"""A lane may begin a new pass while this part of the last pass is unread in other lanes."""


def groups_of(run: Run, step: int, lanes: Iterable[int]) -> list[list[int]]:
    """The groups that `lanes` are in at a step. Each lane of the run is in one group."""
    count = run.settings.lanes
    keys = np.full(count, derive_seed(run.settings.seed, "groups", step), np.uint64)
    groups = permute(np.arange(count), keys, count) % -(-count // GROUP_LANES)
    return [np.flatnonzero(groups == group).tolist() for group in np.unique(groups[list(lanes)])]


def sources_to_share(run: Run, step: int, ending: int, spent: int) -> list[str]:
    """The sources whose bits are set in `ending`, or a draw of those by weight if they are many.

    The `spent` ones come last in that draw, as no lane has much of them to give.
    """
    found = [(name, source) for name, source in run.sources.items() if ending >> source.id & 1]
    ids = np.array([source.id for _, source in found])
    noise = keys_of(derive_seed(run.settings.seed, "shared", step), ids).tolist()
    ranks = [
        (spent >> s.id & 1, n / s.share, name) for (name, s), n in zip(found, noise, strict=True)
    ]
    return [name for _, _, name in sorted(ranks)[:SOURCES_A_STEP]]


def share_source(
    run: Run, name: str, cursors: Mapping[int, Cursor], needy: Sequence[int], is_ending: bool
) -> dict[int, Cursor]:
    """The cursors of one source that change, given all lanes' cursors and the lanes in need.

    Args:
        is_ending: Whether those lanes run out of the source. If not, they would begin a new pass.
    """
    source, row, lanes = run.sources[name], run.settings.width or 1, run.settings.lanes
    passes = source.order.passes
    goal, begun_goal = run.limit(source), ENDLESS  # a record that was begun is always finished
    if not is_ending:
        goal = begun_goal = min(goal, max(end_of_pass(cursors[k], lanes, passes) for k in needy))
    elif run.stop == "all_exhausted":
        goal = begun_goal = min(goal, passes.start(1))
    may_cut = (
        run.overflow_of(source) == "split"
        and source.overflow != "truncate"
        and run.settings.cuts_records
    )
    longest = row if run.settings.width and not may_cut else ENDLESS
    counts = [source.totals, *(cursor.counts for cursor in cursors.values())]
    mean = max(1, sum(c.tokens for c in counts) // (sum(c.settled for c in counts) + 1))
    step = int(source.share * (run.settings.positions or 0) / lanes)
    changed: dict[int, Cursor] = {}

    def tokens(span: Span) -> int:
        position, first, stop = span
        return 0 if position >= begun_goal else min(max(stop - first, 1), longest)

    def left(lane: int) -> int:
        cursor = changed.get(lane, cursors[lane])
        runs = (*cursor.strides, (cursor.next, goal, run.settings.lanes))
        unread = sum(len(range(start, min(stop, goal), step)) for start, stop, step in runs)
        return mean * unread + sum(map(tokens, cursor.pieces))

    def move(giver: int, taker: int, amount: int) -> None:
        old, new = (changed.get(lane, cursors[lane]) for lane in (giver, taker))
        old, strides = _give_records(old, round(amount / mean), goal, run.settings.lanes)
        amount -= mean * sum(map(len, strides))
        kept, given = [], []
        for span in reversed(old.pieces):
            position, first, stop = span
            cut = first + max(0, round((tokens(span) - amount) / row)) * row
            if amount > 0 and tokens(span) and (cut == first or (may_cut and cut < stop - 1)):
                kept += [(position, first, cut)] * (cut > first)
                given.append((position, cut, stop))
                amount -= tokens(given[-1])
            else:
                kept.append(span)
        if strides or given:
            taken = (*new.strides, *((r.start, r[-1] + 1, r.step) for r in strides))
            changed[giver] = old._replace(pieces=tuple(reversed(kept)), needs=0)
            changed[taker] = new._replace(
                pieces=(*new.pieces, *reversed(given)), strides=taken, needs=0
            )

    givers = [(-left(lane), lane) for lane in cursors if lane not in needy]
    least = row // 2
    if not is_ending:
        lowest = min(min([lowest_unread(c), *(s[0] for s in c.pieces)]) for c in cursors.values())
        is_lapped = passes.place(lowest)[0] < passes.place(goal - 1)[0]
        whole = mean * source.size * len(cursors) / lanes
        if not is_lapped and -sum(amount for amount, _ in givers) < _LEFT_BEHIND * whole:
            return {}
        least = 0 if is_lapped else row
    heapq.heapify(givers)
    for taker in needy if givers else ():
        most, giver = givers[0]
        # Whatever a needy lane seems to have, such as records that are filtered out, lasts a step.
        if (amount := (-most - min(left(taker), step)) // 2) >= max(least, 1):
            move(giver, taker, amount)
            heapq.heapreplace(givers, (-left(giver), giver))
    return changed


def _give_records(cursor: Cursor, count: int, goal: int, lanes: int) -> tuple[Cursor, list[range]]:
    """A cursor without the last `count` of its unread records below `goal`, and those records."""
    fresh = range(cursor.next, goal, lanes)
    runs = [*(range(*stride) for stride in cursor.strides), fresh]
    given: list[range] = []
    kept: list[range] = []
    for run in reversed(runs):
        below = len(range(run.start, min(run.stop, goal), run.step))
        cut = max(0, below - count)
        count -= below - cut
        given.insert(0, run[cut:below])
        kept[:0] = [run[:cut], run[below:]] if cut < below else [run]
    if not any(given):
        return cursor, []
    strides = tuple((r.start, r[-1] + 1, r.step) for r in kept if r)
    cursor = cursor._replace(next=cursor.next + len(fresh) * lanes, strides=strides)
    return cursor, [run for run in given if run]
