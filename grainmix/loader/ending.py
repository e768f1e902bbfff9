"""The end of a pass or of the data: hosts agree when to stop, and lanes share what is left."""

import functools
import logging
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from grainmix.change.even_end import groups_of, share_source, sources_to_share
from grainmix.engine.lane import Supply
from grainmix.engine.steps import Step
from grainmix.errors import listing
from grainmix.hosts.messages import decode, encode
from grainmix.hosts.placement import Hosts
from grainmix.recipe.mixture import Mixture
from grainmix.state.model import Cursor, LaneState, State
from grainmix.state.stats import source_stats

log = logging.getLogger("grainmix")


class Outlook(NamedTuple):
    """How near lanes are to an end. All fields but the first are bit masks of source ids."""

    has_more: bool
    low: int
    crossed: int
    starved: int
    """These three are the `Supply` of any lane after the coming step."""
    done: int
    """The sources that every lane had delivered to the end before that step."""
    spent: int
    """The sources that every lane will have run out of after the coming step."""

    @classmethod
    def of_step(cls, step: Step) -> "Outlook":
        """The outlook of this host's lanes."""
        columns = list(zip(*step.supplies.values() or [Supply()], strict=True))
        masks = [functools.reduce(operator.or_, column) for column in columns]
        spent = functools.reduce(operator.and_, columns[0])
        return cls(step.at_end is None, *masks, step.done, spent)  # type: ignore[call-arg]

    @classmethod
    def agreed(cls, hosts: Hosts, make: Callable[[], Step]) -> tuple[Step, "Outlook"]:
        """The step that this host makes, and the outlook of all hosts' lanes."""

        if hosts.agree is None:
            return (step := make()), cls.of_step(step)

        def say(step: Step) -> list[str]:  # a mask may have more digits than JSON's readers take
            return [f"{number:x}" for number in cls.of_step(step)]

        step, heard = hosts.peers.exchange("a step", make, say, list[str])
        more, *some, done, spent = zip(*([int(n, 16) for n in m] for m in heard), strict=True)
        masks = [functools.reduce(operator.or_, each) for each in some]
        masks += [functools.reduce(operator.and_, each) for each in (done, spent)]
        return step, cls(any(more), *masks)

    @property
    def to_share(self) -> int:
        """The sources that some lane could use more of."""
        return (self.low & ~self.done) | self.crossed

    def is_end(self, state: State) -> bool:
        """Whether the run ends before the coming step."""
        if not state.run.is_finite or not self.has_more or not self.done:
            return state.run.is_finite and not (self.has_more or self.starved)
        done = [self.done >> s.id & 1 for s in state.run.sources.values() if s.share]
        return any(done) if state.run.stop == "first_exhausted" else all(done)


def evened_out(state: State, step: Step, outlook: Outlook, hosts: Hosts) -> State:
    """The state from which to make `step` again, or `state` itself if no lane of it changes.

    All hosts must call this with the same outlook. A host works out only the groups that its own
    lanes are in, so its cost does not grow with the lanes or the sources of the job.
    """
    run = state.run
    names = sources_to_share(run, state.step, outlook.to_share, outlook.spent)
    names = [n for n in names if not run.sources[n].fingerprint.is_sequential]  # read by one lane
    ids = [run.sources[name].id for name in names]

    def describe(k: int) -> str:
        low, crossed, _ = step.supplies[k]
        cursors = [state.lanes[k].cursors[name] for name in names]
        return encode(_Heard([low >> n & 1 for n in ids], [crossed >> n & 1 for n in ids], cursors))

    def describe_own() -> dict[int, str]:
        return {k: describe(k) for k in hosts.owned(run.settings.lanes)}

    messages = hosts.peers.gather("the end of a pass", describe_own, dict[int, str])
    texts, lanes = {k: text for own in messages for k, text in own.items()}, dict(state.lanes)
    for group in groups_of(run, state.step, state.lanes):
        heard = {k: decode(texts[k], _Heard) for k in group if k in texts}
        lanes |= _evened_group(state, names, heard)
    return state if all(lanes[k] is lane for k, lane in state.lanes.items()) else State(run, lanes)


class _Heard(NamedTuple):
    """One lane, as its host describes it. Each field has an item for each source being shared."""

    low: list[int]
    crossed: list[int]
    cursors: list[Cursor]


def _evened_group(
    state: State, names: Sequence[str], heard: Mapping[int, _Heard]
) -> dict[int, LaneState]:
    """Those of this host's lanes that change when the lanes `heard` share among themselves."""
    moved = defaultdict[int, dict[str, Cursor]](dict)
    for at, name in enumerate(names):
        low = [k for k, lane in heard.items() if lane.low[at]]
        if needy := low or [k for k, lane in heard.items() if lane.crossed[at]]:
            cursors = {k: lane.cursors[at] for k, lane in heard.items()}
            for k, cursor in share_source(state.run, name, cursors, needy, bool(low)).items():
                moved[k][name] = cursor
    own = {k: state.lanes[k] for k in moved.keys() & state.lanes.keys()}
    return {k: lane._replace(cursors={**lane.cursors, **moved[k]}) for k, lane in own.items()}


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
    log.log(level, "step %s: the data ended%s", f"{state.step:,}", "".join(unused))
