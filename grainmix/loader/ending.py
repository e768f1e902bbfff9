"""What hosts tell each other at every step of a finite run, and what follows from it."""

import functools
import json
import logging
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from grainmix.engine.kernels import POOL_SIZE
from grainmix.engine.steps import Step
from grainmix.errors import listing
from grainmix.loader.hosts import Hosts
from grainmix.recipe.mixture import Mixture
from grainmix.state.even_end import share_pending, share_source
from grainmix.state.model import Counts, Cursor, State
from grainmix.state.stats import source_stats

log = logging.getLogger("grainmix")


class Outlook(NamedTuple):
    """How near lanes are to the end. The last two are bit masks of source ids."""

    has_more: bool
    has_idle_lane: bool
    """Whether some lane will have nothing left to draw after the coming step."""
    low: int
    """The sources that some lane will have run out of after the coming step."""
    done: int
    """The sources that every lane had delivered to the end before that step."""

    @classmethod
    def of_step(cls, step: Step) -> "Outlook":
        """The outlook of this host's lanes."""
        supplies = step.supplies.values()
        low = functools.reduce(operator.or_, (supply.low for supply in supplies), 0)
        idle = any(supply.is_idle for supply in supplies)
        return cls(step.at_end is None, idle, low, step.done)

    @classmethod
    def of_messages(cls, messages: Sequence[str]) -> "Outlook":
        """The outlook of all lanes, given each host's `message`."""
        more, idle, low, done = zip(
            *([int(n, 16) for n in m.split()] for m in messages), strict=True
        )
        masks = functools.reduce(operator.or_, low), functools.reduce(operator.and_, done)
        return cls(any(more), any(idle), *masks)

    @property
    def message(self) -> str:
        return " ".join(f"{number:x}" for number in self)

    def is_end(self, state: State) -> bool:
        """Whether the run ends before the coming step."""
        if not self.has_more or not self.done:
            return not self.has_more
        done = [self.done >> s.id & 1 for s in state.run.sources.values() if s.share]
        return any(done) if state.run.stop == "first_exhausted" else all(done)


def evened_out(state: State, step: Step, outlook: Outlook, hosts: Hosts) -> State | None:
    """The state from which to make `step` again, if lanes that run out in it can be given more.

    All hosts must call this with the same outlook. Each then comes to the same answer.
    """
    run = state.run
    names = [n for n, s in run.sources.items() if (outlook.low & ~outlook.done) >> s.id & 1]
    if not names:
        return None

    def describe() -> str:
        owned = hosts.owned(run.settings.lanes)
        return json.dumps(
            [
                [
                    k,
                    step.supplies[k],
                    [state.lanes[k].cursors[name][:5] for name in names],
                    state.lanes[k].pending if outlook.has_idle_lane else (),
                ]
                for k in owned
            ]
        )

    heard = sorted(lane for text in hosts.together(describe) for lane in json.loads(text))
    cursors = {k: dict(lane.cursors) for k, lane in state.lanes.items()}
    supplied: set[int] = set()
    streams = {name for name, s in run.sources.items() if s.fingerprint.is_sequential}
    for at, name in enumerate(names):
        if name in streams:  # only its own lane can read a stream's record
            continue
        needy = [k for k, (low, _), _, _ in heard if low >> run.sources[name].id & 1]
        changed = share_source(run, name, {k: _cursor(*c[at]) for k, _, c, _ in heard}, needy)
        supplied |= changed.keys()
        for k in changed.keys() & cursors.keys():
            cursors[k][name] = changed[k]._replace(deposit=cursors[k][name].deposit)
    idle = [k for k, (_, is_idle), _, _ in heard if is_idle and k not in supplied and not streams]
    pending = share_pending(run, {k: tuple(map(tuple, p)) for k, _, _, p in heard}, idle, POOL_SIZE)
    if not (supplied or pending):
        return None
    lanes = {
        k: lane._replace(cursors=cursors[k], pending=pending.get(k, lane.pending))
        for k, lane in state.lanes.items()
    }
    return State(run, lanes)


def note_end(state: State, mixture: Mixture) -> None:
    """Logs the end of the data, as a warning if the run leaves data or schedule unused."""
    unused = []
    live = {name: s["exhausted"] for name, s in source_stats(state).items() if s["share"]}
    if state.run.stop == "first_exhausted" and not all(live.values()):
        left = listing(name for name, exhausted in live.items() if not exhausted)
        unused.append(f' by "first_exhausted", with records left in {left}')
    now = (state.step, state.run.tokens(state.step), state.run.settings.positions)
    if (later := mixture.next_change(*now)) < math.inf:
        unused.append(f", before the schedule's step {later:,}")
    level = logging.WARNING if unused else logging.INFO
    log.log(level, "grainmix: step %s: the data ended%s", f"{state.step:,}", "".join(unused))


def _cursor(
    next: int, pieces: list[list[int]], strides: list[list[int]], credit: int, counts: list[int]
) -> Cursor:
    spans, runs = (tuple((a, b, c) for a, b, c in triples) for triples in (pieces, strides))
    return Cursor(next, spans, runs, credit, Counts(*counts))
