"""Refusing a schedule whose shapes this job cannot deliver, before the first of them is due."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from grainmix.change.steering import timeline_of
from grainmix.engine.steps import Step
from grainmix.errors import GrainmixError
from grainmix.hosts.placement import Hosts
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.timeline import Shape
from grainmix.state.model import State

_IF_MEANT = 'If that shape is for a later job, add "other_hosts": true to its schedule entry.'


def coming_shapes(state: State, mixture: Mixture) -> list[Shape]:
    """The shape of the next batch, and every later one."""
    if not state.run.settings.positions:
        raise GrainmixError("mix() gives records, which have no shape. Use a Loader.")
    step = state.step
    return timeline_of(mixture, state.run.settings, step, state.run.tokens(step)).shapes


def check_schedule(state: State, mixture: Mixture, hosts: Hosts) -> None:
    """Checks the rest of a planned run. Shapes that are past need not fit its hosts."""
    settings, step = state.run.settings, state.step
    if not settings.positions:
        return
    timeline = timeline_of(mixture, settings, step, state.run.tokens(step))
    timeline.check()
    for shape in timeline.jobs()[0]:
        try:
            _check_fits(shape.global_batch_size, shape.seq_len, settings.lanes, hosts)
        except GrainmixError as error:
            if shape.step == step:
                raise
            raise GrainmixError(f"from step {shape.step:,}, {error} {_IF_MEANT}") from None


def while_they_fit(steps: Iterator[Step], state: State, hosts: Hosts) -> Iterator[Step]:
    """The `steps` after `state`, up to a shape that is for other hosts and does not fit these."""
    checked = None
    while True:
        if (settings := state.run.settings) is not checked and settings.positions:
            try:
                _check_fits(settings.global_batch_size or 0, settings.width, settings.lanes, hosts)
            except GrainmixError as error:
                raise GrainmixError(
                    f"step {state.step:,} begins a stage that is for other hosts. Save the "
                    f"iterator now, and resume on those hosts. Here, {error}"
                ) from None
        checked, step = settings, next(steps)
        state = step.state
        yield step


def placed(jobs: list[list[Shape]], place: Callable[[Shape], Hosts]) -> tuple[Hosts, list[Shape]]:
    """The hosts, and the shapes of the last of the `jobs` that they fit.

    A resumed run need not fit shapes that are past, but it reaches the last shape of its job.
    """
    for shapes in jobs[:0:-1]:
        with suppress(GrainmixError):
            return place(shapes[-1]), shapes
    try:
        return place(jobs[0][-1]), jobs[0]
    except GrainmixError as error:
        is_later = len(jobs[0]) > 1 and "divide" in str(error)
        raise GrainmixError(f"{error} {_IF_MEANT}") if is_later else error from None


def _check_fits(batch: int, seq_len: int, lanes: int, hosts: Hosts) -> None:
    hosts.check(batch, seq_len)
    check_lanes_divide(lanes, batch)


def check_lanes_divide(lanes: int, batch: int) -> None:
    if batch % lanes:
        raise GrainmixError(
            f"{lanes} lanes do not divide a batch of {batch}. Use a divisor as lanes=, or a "
            f"multiple of {lanes} as global_batch_size."
        )
