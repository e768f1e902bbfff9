"""Converting between steps and tokens, under a schedule that changes the shape of a batch."""

import bisect
import itertools
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from grainmix.errors import GrainmixError
from grainmix.recipe.schedule import MAX_STAIRS, ScheduleEntry, shape_at


class Shape(NamedTuple):
    """The shape of every batch from one step on, until the next `Shape`."""

    step: int
    tokens: int
    """The sum of `global_batch_size * seq_len` over the steps before."""
    global_batch_size: int
    seq_len: int

    @property
    def positions(self) -> int:
        """The places in one batch, padding included."""
        return self.global_batch_size * self.seq_len

    def tokens_at(self, step: int) -> int:
        return self.tokens + (step - self.step) * self.positions

    def step_at(self, tokens: int) -> int:
        """The first step at which the token count has reached `tokens`."""
        return self.step - (self.tokens - tokens) // self.positions


class Timeline:
    """The rest of a run, from `start` on. The sizes of `start` are the loader's arguments."""

    def __init__(self, schedule: Sequence[ScheduleEntry], start: Shape) -> None:
        self._schedule = schedule
        shape = start._replace(**shape_at(start.step, start.tokens, schedule))
        self.shapes = [shape]
        coming = [(n, e) for n, e in enumerate(schedule) if e.shape and e.elapsed(*start[:2]) < 0]
        coming.sort(key=lambda item: item[1].start)
        queues = [deque(item for item in coming if item[1].clock == c) for c in ("step", "tokens")]
        while any(queues):
            step = min(self.step_of(queue[0][1]) for queue in queues if queue)
            tokens = shape.tokens_at(step)
            begun: dict[int, ScheduleEntry] = {}
            for queue in queues:
                while queue and queue[0][1].elapsed(step, tokens) >= 0:
                    begun.update([queue.popleft()])
            sizes = shape_at(step, tokens, [begun[number] for number in sorted(begun)])
            if shape._replace(**sizes) != shape:
                shape = shape._replace(step=step, tokens=tokens, **sizes)
                self.shapes.append(shape)

    def shape_at(self, step: float) -> Shape:
        return self.shapes[bisect.bisect_right(self.shapes, step, 1, key=lambda s: s.step) - 1]

    def tokens_at(self, step: int) -> int:
        return self.shape_at(step).tokens_at(step)

    def step_at(self, tokens: int) -> int:
        """The first step at which the token count has reached `tokens`."""
        at = bisect.bisect_right(self.shapes, tokens, 1, key=lambda s: s.tokens)
        return self.shapes[at - 1].step_at(tokens)

    def step_of(self, entry: ScheduleEntry, elapsed: int = 0) -> int:
        """The step at which an entry begins, or has run for `elapsed` of its steps or tokens."""
        point = entry.start + elapsed
        return point if entry.clock == "step" else self.step_at(point)

    def jobs(self) -> list[list[Shape]]:
        """`shapes`, divided where a coming entry says that its shape is for other hosts."""
        moves = {self.step_of(entry) for entry in self._schedule if entry.other_hosts}
        jobs = [self.shapes[:1]]
        for earlier, shape in itertools.pairwise(self.shapes):
            jobs += [[]] * any(earlier.step < move <= shape.step for move in moves)
            jobs[-1].append(shape)
        return jobs

    def check(self) -> None:
        """Refuses the mistakes in a schedule that show only once the batches' shape is known."""
        self._check_order()
        for number, entry in enumerate(self._schedule, 1):
            step = self.step_of(entry)
            positions, is_coming = self.shape_at(step).positions, step >= self.shapes[0].step
            if is_coming and entry.clock == "tokens" and MAX_STAIRS <= entry.ramp <= positions / 10:
                raise GrainmixError(
                    f'schedule entry {number} has "ramp": {entry.ramp:,}, which counts tokens like '
                    f'its start, and is less than one batch. For so many steps, write "ramp": '
                    f"{entry.ramp * positions}."
                )

    def _check_order(self) -> None:
        """Refuses an entry that begins before an earlier entry on the other clock is complete."""
        now = self.shapes[0].step
        last: dict[str, tuple[int, ScheduleEntry]] = {}
        for number, entry in enumerate(self._schedule, 1):
            for subject in entry.subjects:
                other, earlier = last.get(subject, (number, entry))
                last[subject] = number, entry
                if earlier.clock == entry.clock:
                    continue
                end = self.step_of(earlier, earlier.ramp * (subject == "weights"))
                if max(self.step_of(entry), now) < end:
                    raise GrainmixError(
                        f"schedule entry {number} ({entry.when}) sets {subject} before entry "
                        f"{other} ({earlier.when}) is complete, at step {end:,}. Put the entries "
                        "in the order in which they begin, or key both by tokens."
                    )
