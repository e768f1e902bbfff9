"""The end of a finite run: hosts agree when to stop, and lanes share the remaining records."""

import functools
import logging
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from grainmix.change.even_end import groups_of, share_pending, share_source, sources_to_share
from grainmix.engine.kernels import POOL_SIZE
from grainmix.engine.steps import Step
from grainmix.errors import listing
from grainmix.hosts.messages import decode, encode
from grainmix.hosts.placement import Hosts
from grainmix.recipe.mixture import Mixture
from grainmix.state.model import Cursor, LaneState, Pending, State
from grainmix.state.stats import source_stats

log = logging.getLogger("grainmix")


class Outlook(NamedTuple):
    """How near lanes are to the end. The last three are bit masks of source ids."""

    has_more: bool
    has_idle_lane: bool
    """Whether some lane will have nothing left to draw after the coming step."""
    low: int
    """The sources that some lane will have run out of after the coming step."""
    done: int
    """The sources that every lane had delivered to the end before that step."""
    spent: int
    """The sources that every lane will have run out of after the coming step."""

    @classmethod
    def of_step(cls, step: Step) -> "Outlook":
        """The outlook of this host's lanes."""
        supplies = step.supplies.values()
        low = functools.reduce(operator.or_, (supply.low for supply in supplies), 0)
        idle = any(supply.is_idle for supply in supplies)
        spent = functools.reduce(operator.and_, (supply.low for supply in supplies), low)
        return cls(step.at_end is None, idle, low, step.done, spent)

    @classmethod
    def agreed(cls, hosts: Hosts, make: Callable[[], Step]) -> tuple[Step, "Outlook"]:
        """The step that this host makes, and the outlook of all hosts' lanes."""

        def say(step: Step) -> list[str]:  # a mask may have more digits than JSON's readers take
            return [f"{number:x}" for number in cls.of_step(step)]

        step, heard = hosts.peers.exchange("a step", make, say, list[str])
        more, idle, low, done, spent = zip(*([int(n, 16) for n in m] for m in heard), strict=True)
        masks = (functools.reduce(operator.and_, each) for each in (done, spent))
        return step, cls(any(more), any(idle), functools.reduce(operator.or_, low), *masks)

    def is_end(self, state: State) -> bool:
        """Whether the run ends before the coming step."""
        if not self.has_more or not self.done:
            return not self.has_more
        done = [self.done >> s.id & 1 for s in state.run.sources.values() if s.share]
        return any(done) if state.run.stop == "first_exhausted" else all(done)


def evened_out(state: State, step: Step, outlook: Outlook, hosts: Hosts) -> State:
    """The state from which to make `step` again, or `state` itself if no lane of it changes.

    All hosts must call this with the same outlook. A host works out only the groups that its own
    lanes are in, so its cost does not grow with the lanes or the sources of the job.
    """
    run, ending = state.run, outlook.low & ~outlook.done
    names = sources_to_share(run, state.step, ending, outlook.spent)

    def describe(k: int) -> str:
        lane, (low, is_idle) = state.lanes[k], step.supplies[k]
        needs = [low >> run.sources[name].id & 1 for name in names]
        cursors = [lane.cursors[name]._replace(stream="") for name in names]
        pending = lane.pending if outlook.has_idle_lane else ()
        return encode(_Heard(is_idle, needs, cursors, pending))

    def describe_own() -> dict[int, str]:
        return {k: describe(k) for k in hosts.owned(run.settings.lanes)}

    messages = hosts.peers.gather("the end of the data", describe_own, dict[int, str])
    texts, lanes = {k: text for own in messages for k, text in own.items()}, dict(state.lanes)
    for group in groups_of(run, state.step, state.lanes):
        heard = {k: decode(texts[k], _Heard) for k in group if k in texts}
        lanes |= _evened_group(state, names, heard)
    return state if all(lanes[k] is lane for k, lane in state.lanes.items()) else State(run, lanes)


class _Heard(NamedTuple):
    """One lane, as its host describes it. `needs` and `cursors` go by the sources being shared."""

    is_idle: bool
    needs: list[int]
    cursors: list[Cursor]
    pending: tuple[Pending, ...]


def _evened_group(
    state: State, names: Sequence[str], heard: Mapping[int, _Heard]
) -> dict[int, LaneState]:
    """Those of this host's lanes that change when the lanes `heard` share among themselves."""
    run, moved = state.run, defaultdict[int, dict[str, Cursor]](dict)
    streams = {name for name, s in run.sources.items() if s.fingerprint.is_sequential}
    for at, name in enumerate(names):
        needy = [k for k, lane in heard.items() if lane.needs[at]]
        if needy and name not in streams:  # only its own lane can read a stream's record
            cursors = {k: lane.cursors[at] for k, lane in heard.items()}
            for k, cursor in share_source(run, name, cursors, needy).items():
                moved[k][name] = cursor
    idle = [k for k, lane in heard.items() if lane.is_idle and k not in moved and not streams]
    pools = {k: lane.pending for k, lane in heard.items()}
    pending, changed = share_pending(run, pools, idle, POOL_SIZE), {}
    for k in (moved.keys() | pending.keys()) & state.lanes.keys():
        lane = state.lanes[k]
        changed[k] = lane._replace(
            cursors={**lane.cursors, **moved[k]}, pending=pending.get(k, lane.pending)
        )
    return changed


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
