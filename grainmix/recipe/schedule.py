"""Weights as a pure function of the step."""

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from typing import Annotated

from grainmix.recipe.validation import Model
from grainmix.recipe.values import BY_NAME, Count, Name, Weight, exact

MAX_STAIRS = 100


class ScheduleEntry(Model):
    """New weights from a step on."""

    step: Count
    """The number of batches delivered before the change begins."""
    weights: Annotated[dict[Name, Weight], BY_NAME]
    """Sources and groups that are not named keep their weights."""
    ramp: Count = 0
    """Reach the weights in a straight line over this many steps, in at most 100 stairs."""

    @cached_property
    def goals(self) -> dict[str, Fraction]:
        return {name: exact(weight) for name, weight in self.weights.items()}

    def stairs(self) -> list[int]:
        """The steps at which this entry moves the weights."""
        count = min(self.ramp, MAX_STAIRS)
        return [self.step - (-k * self.ramp // count) for k in range(1, count + 1)] or [self.step]

    def progress(self, step: int) -> Fraction:
        """How far the weights have moved at a `step` inside the ramp, from 0 to 1."""
        count = min(self.ramp, MAX_STAIRS)
        return Fraction((step - self.step) * count // self.ramp, count)


def weights_at(
    step: int, start: Mapping[str, Fraction], schedule: Sequence[ScheduleEntry]
) -> dict[str, Fraction]:
    """The weights that batch number `step`, counted from 0, is made with."""
    weights = dict(start)
    for entry in schedule:
        if step < entry.step:
            break
        if step >= entry.step + entry.ramp:
            weights |= entry.goals
        elif progress := entry.progress(step):
            for name, goal in entry.goals.items():
                weights[name] += (goal - weights[name]) * progress
    return weights


def turning_points(schedule: Sequence[ScheduleEntry]) -> Iterator[int]:
    """The only steps at which a weight can leave or reach 0: each entry's first and last stair."""
    for entry in schedule:
        stairs = entry.stairs()
        yield from sorted({stairs[0], stairs[-1]})
