"""New lanes, for a new run or for the workers of `mp_prefetch`."""

from dataclasses import replace

from grainmix.order.shuffle import derive_seed
from grainmix.state.model import Cursor, LaneState, Run, State


def new_lane(run: Run, lane: int, step: int = 0) -> LaneState:
    """A lane that has read nothing.

    Grain's mixer begins by visiting every source in turn, whatever its weight, so each lane
    starts at its own index far from 0.
    """
    start = derive_seed(run.settings.seed, "lane", lane, step) % 2**30 + 2**30
    return LaneState(step, (start,), (), {name: Cursor(lane) for name in run.sources})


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
