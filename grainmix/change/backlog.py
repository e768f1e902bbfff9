"""New lanes, and giving undelivered pieces back to their sources."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace

from grainmix.order.shuffle import derive_seed
from grainmix.state.model import Cursor, LaneState, Run, Span, State


def new_lane(run: Run, lane: int, step: int = 0) -> LaneState:
    """A lane that has read nothing.

    Grain's mixer begins by visiting every source in turn, whatever its weight, so each lane
    starts at its own index far from 0.
    """
    start = derive_seed(run.settings.seed, "lane", lane, step) % 2**30 + 2**30
    return LaneState(step, (start,), (), {name: Cursor(lane) for name in run.sources})


def return_pending(lane: LaneState, names: Collection[str]) -> LaneState:
    """Moves the pending pieces of `names` to the front of their backlogs."""
    returned: dict[str, list[Span]] = defaultdict(list)
    for name, position, first, stop in lane.pending:
        if name in names:
            returned[name].append((position, first, stop))
    if not returned:
        return lane
    cursors = dict(lane.cursors)
    for name, spans in returned.items():
        cursors[name] = cursors[name]._replace(pieces=_joined([*spans, *cursors[name].pieces]))
    pending = tuple(piece for piece in lane.pending if piece[0] not in names)
    return lane._replace(pending=pending, cursors=cursors)


def _joined(spans: Iterable[Span]) -> tuple[Span, ...]:
    """Joins neighbouring pieces of a record, so that they can be cut anew."""
    by_position: dict[int, list[Span]] = defaultdict(list)
    for span in spans:
        by_position[span[0]].append(span)
    joined: list[Span] = []
    for parts in by_position.values():
        for position, first, stop in sorted(parts):
            if joined and joined[-1][0] == position and joined[-1][2] == first:
                first = joined.pop()[1]
            joined.append((position, first, stop))
    return tuple(joined)


def split_unread(state: State, workers: int) -> State:
    """Divides the state of a `mix()` that has read nothing among Grain's workers.

    For a worker that has not yet delivered, `mp_prefetch` reports the state of a `mix()` that was
    not divided among workers. Any other state is returned as it is.
    """
    old = state.run
    unread = state.step == 0 and len(old.log) == 1 and old.settings.grain_workers == 1
    if not unread or workers == 1:
        return state
    settings = replace(old.settings, lanes=old.settings.lanes * workers, grain_workers=workers)
    sources = {
        name: replace(s, eras=tuple(era._replace(lanes=settings.lanes) for era in s.eras))
        for name, s in old.sources.items()
    }
    run = replace(
        old, settings=settings, sources=sources, log=(replace(old.log[0], settings=settings),)
    )
    numbers = (k * workers + worker for k in state.lanes for worker in range(workers))
    return State(run, {k: new_lane(run, k) for k in numbers})
