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
        check_has_no_shapes(mixture)
        return
    timeline = timeline_of(mixture, settings, step, state.run.tokens(step))
    timeline.check_order()
    if settings.max_prompt_length is not None and any(e.seq_len for e in mixture.schedule):
        raise GrainmixError(
            'the schedule sets "seq_len", which preference pairs cannot follow. Resume with '
            "another seq_len instead."
        )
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


def check_has_no_shapes(mixture: Mixture) -> None:
    """For `mix()`, whose steps have no fixed number of tokens."""
    for number, entry in enumerate(mixture.schedule, 1):
        if keys := [*entry.shape, *["tokens"] * (entry.clock == "tokens")]:
            raise GrainmixError(
                f'schedule entry {number} has "{keys[0]}", which needs the rows of a Loader. For '
                'mix(), key entries by "step", and ramp with batch_by_tokens(warmup_steps=).'
            )
