"""Refusing a schedule whose shapes this job cannot deliver, before the first of them is due."""

from grainmix.change.steering import timeline_of
from grainmix.errors import GrainmixError
from grainmix.hosts.placement import Hosts
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.timeline import Shape
from grainmix.state.model import State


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
    for shape in timeline.shapes:
        try:
            hosts.check(shape.global_batch_size, shape.seq_len)
            check_lanes_divide(settings.lanes, shape.global_batch_size)
        except GrainmixError as error:
            when = f"from step {shape.step:,}, " * (shape.step > step)
            raise GrainmixError(f"{when}{error}") from None


def check_lanes_divide(lanes: int, batch: int) -> None:
    if batch % lanes:
        raise GrainmixError(
            f"{lanes} lanes do not divide a batch of {batch}. Use a divisor as lanes=, or a "
            f"multiple of {lanes} as global_batch_size."
        )
