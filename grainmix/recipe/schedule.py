"""The entries of a schedule, and the weights as a pure function of the step and the token count."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import StrictBool, StrictStr, model_validator

from grainmix.recipe.validation import Invalid, Model
from grainmix.recipe.values import BY_NAME, Count, Name, Size, Weight, exact

MAX_STAIRS = 100

SHAPE = ("global_batch_size", "seq_len")

Clock = Literal["step", "tokens"]
"""What the start and the ramp of an entry count."""


class ScheduleEntry(Model):
    """A stage: new weights or a new shape of batch, from a step or a token count on."""

    step: Count | None = None
    """The number of batches delivered before the change begins."""
    tokens: Count | None = None
    """In place of `step`: the sum of global_batch_size × seq_len over those batches."""
    name: StrictStr | None = None
    """A label for plans, plots and reports."""
    weights: Annotated[dict[Name, Weight], BY_NAME] = {}  # noqa: RUF012
    """Sources and groups that are not named keep their weights, unless `replace` is set."""
    replace: StrictBool = False
    """True gives weight 0 to the sources that `weights` does not name."""
    ramp: Count = 0
    """Reach the weights in a straight line over this many steps or tokens, in up to 100 stairs."""
    global_batch_size: Size | None = None
    """Rows in a batch, over all hosts."""
    seq_len: Size | None = None
    """Tokens in a row."""
    other_hosts: StrictBool = False
    """True if the shape is meant for a later job, so that the present hosts need not fit it."""
    skip: Size | None = None
    """How many batches to drop, from `step` on."""

    @cached_property
    def clock(self) -> Clock:
        return "tokens" if self.step is None else "step"

    @cached_property
    def start(self) -> int:
        """The entry's `step` or `tokens`."""
        return self.step or self.tokens or 0

    @cached_property
    def goals(self) -> dict[str, Fraction]:
        return {name: exact(weight) for name, weight in self.weights.items()}

    @cached_property
    def shape(self) -> dict[str, int]:
        """The arguments of `Loader` that the entry overrides."""
        return {key: value for key in SHAPE if (value := getattr(self, key))}

    @property
    def subjects(self) -> list[str]:
        """What the entry sets. Entries with a subject in common must come in order."""
        has_weights = self.weights or not (self.shape or self.skip or self.name)
        return ["weights"] * bool(has_weights) + list(self.shape)

    @property
    def when(self) -> str:
        """The entry's start, as messages show it."""
        return f"{self.start:,} tokens" if self.step is None else f"step {self.start:,}"

    def elapsed(self, step: int, tokens: int) -> int:
        """The steps or tokens since the entry began. Negative if it is still to come."""
        return (tokens if self.step is None else step) - self.start

    def stairs(self) -> list[int]:
        """The steps or token counts at which this entry moves the weights."""
        count = min(self.ramp, MAX_STAIRS)
        stairs = [self.start - (-k * self.ramp // count) for k in range(1, count + 1)]
        return stairs or [self.start]

    def progress(self, elapsed: int) -> Fraction:
        """How far the weights have moved at a point inside the ramp, from 0 to 1."""
        count = min(self.ramp, MAX_STAIRS)
        return Fraction(elapsed * count // self.ramp, count)

    def to_dict(self) -> dict[str, Any]:
        weights = {"weights": dict(self.weights)} if "weights" in self.subjects else {}
        return self.options() | weights

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.step is None and self.tokens is None:
            raise Invalid('this key is missing. Add it, or "tokens".', "step")
        if self.step is not None and self.tokens is not None:
            raise Invalid('has both "step" and "tokens". Keep one.')
        if not (self.shape or self.skip or self.name or "weights" in self.model_fields_set):
            raise Invalid(
                'changes nothing. Add "weights", "global_batch_size", "seq_len" or "skip".'
            )
        if self.replace and not self.weights:
            raise Invalid('needs "weights". Name the sources that the stage has.', "replace")
        if self.other_hosts and not self.shape:
            raise Invalid('needs a "global_batch_size" or a "seq_len". Add one.', "other_hosts")
        if self.skip and self.step is None:
            raise Invalid('drops batches by their steps. Give "step" in place of "tokens".', "skip")
        if self.ramp and "weights" not in self.subjects:
            cause = "moves only weights. To raise a size by stages, write an entry for each stage."
            raise Invalid(cause, "ramp")
        return self


def weights_at(
    step: int, tokens: int, start: Mapping[str, Fraction], schedule: Sequence[ScheduleEntry]
) -> dict[str, Fraction]:
    """The weights of the batch that follows `step` batches with `tokens` tokens."""
    weights = dict(start)
    for entry in schedule:
        elapsed = entry.elapsed(step, tokens)
        if elapsed >= entry.ramp:
            weights |= entry.goals
        elif elapsed > 0 and (progress := entry.progress(elapsed)):
            for name, goal in entry.goals.items():
                weights[name] += (goal - weights[name]) * progress
    return weights


def shape_at(step: int, tokens: int, schedule: Sequence[ScheduleEntry]) -> dict[str, int]:
    """The arguments of `Loader` that the schedule has overridden by then."""
    begun = (entry for entry in schedule if entry.shape and entry.elapsed(step, tokens) >= 0)
    return {key: value for entry in begun for key, value in entry.shape.items()}


def check_order(schedule: Sequence[ScheduleEntry]) -> None:
    """Checks the order within each clock. Order across clocks depends on the shape of a batch."""
    free: dict[tuple[Clock, str], int] = {}
    for index, entry in enumerate(schedule):
        for subject in entry.subjects:
            if entry.start < (least := free.get((entry.clock, subject), 0)):
                fault = _misplaced(entry, schedule[:index], subject, least)
                raise Invalid(fault, "schedule", index, entry.clock)
            ramp = entry.ramp if subject == "weights" else 0
            free[entry.clock, subject] = entry.start + max(ramp, 1)


def _misplaced(
    entry: ScheduleEntry, above: Sequence[ScheduleEntry], subject: str, least: int
) -> str:
    """The cause and the remedy for an entry that starts before `least`."""
    for number, other in enumerate(above, 1):
        if other.clock == entry.clock and subject in other.subjects and other.start > entry.start:
            return f"{entry.when} is out of order. Move it before entry {number} ({other.when})."
    use = f"{least:,} tokens" if entry.step is None else f"step {least:,}"
    return f"{entry.when} is the start of an earlier entry, or inside its ramp. Use {use} or later."
