"""Simulating a run: between two events, every source is read at a constant rate."""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from grainmix.change.steering import timeline_of, tokens_before
from grainmix.errors import GrainmixError
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.schedule import ScheduleEntry
from grainmix.recipe.timeline import Shape, Timeline
from grainmix.recipe.tree import kept_shares
from grainmix.state.model import State
from grainmix.state.settings import Settings
from grainmix.tools.forecast.rates import Floats, Rates
from grainmix.tools.sizes import Size

_SLACK = 1e-12
_VISIBLE = 0.002  # a smaller move of the shares is left out of the phases
_SHORTFALL = 0.01  # of a group's share


class Moment(NamedTuple):
    """A point of a run."""

    tokens: float
    step: float | None
    """None where the shape of a batch is not known."""

    def to_dict(self) -> dict[str, int | None]:
        step = None if self.step is None else math.ceil(self.step - 1e-6)
        return {"step": step, "tokens": round(self.tokens)}


class StageStart(NamedTuple):
    """Where each source stands when a stage begins."""

    name: str | None
    at: Moment
    read: Floats
    delivered: Floats


class Flow:
    """Follows a run from its start or from `state`, through schedule entries, caps and stop rules.

    If the shape of a batch is not known, a step is one token. `passes` tells how far each source
    of `state` has been read.
    """

    def __init__(
        self,
        mixture: Mixture,
        sizes: Mapping[str, Size],
        shape: Settings,
        state: State | None,
        passes: Mapping[str, float],
    ) -> None:
        self._mixture, self.has_steps = mixture, shape.positions is not None
        self._tokens, self._step = 0.0, float(state.step if state else 0)
        if self.has_steps:
            step = int(self._step)
            done = tokens_before(step, state.run, mixture, shape) if state else 0
            self._timeline = timeline_of(mixture, shape, step, done)
            self._timeline.check()
        else:
            self._timeline = Timeline(mixture.schedule, Shape(0, 0, 1, 1))
        self._rates_of = functools.cache(lambda n: Rates(mixture, sizes, replace(shape, seq_len=n)))
        self._own_length, self._cuts_records = shape.seq_len, shape.cuts_records

        rates = self.rates
        self.sizes = np.array(list(rates.counts.values()), float)
        self.read, self.delivered = np.zeros((2, len(self.sizes)))
        self.runs_out: dict[int, Moment] = {}
        self.repeats_from: dict[int, Moment] = {}
        self.phases: list[tuple[Moment, Floats]] = []
        caps = (mixture.cap(name, size) for name, size in rates.counts.items())
        self._limits = np.array([math.inf if cap is None else cap for cap in caps], float)
        if mixture.stop == "first_exhausted":
            self._limits = np.where(self._limits == math.inf, self.sizes, self._limits)
        if state:
            self._resume(state, passes)
        self._trail = [(self._step, self._tokens)]

        places = {name: k for k, name in enumerate(rates.names)}
        groups = {} if mixture.fixed_shares else mixture.groups
        self._groups = list(groups)
        pairs = [
            (g, places[n]) for g, names in enumerate(groups.values()) for n in names if n in places
        ]
        self._members = np.array(pairs, int).reshape(-1, 2).T
        self._asked, self._given, self._lost = np.zeros((3, len(groups)))
        self._units = 0.0
        self._asked_of, self._given_to = np.zeros((2, len(self.sizes)))

        stages = (entry for entry in mixture.schedule if entry.weights or entry.name)
        starts = sorted((self._timeline.step_of(e), e.name or "") for e in stages)
        self._coming = {step: name for step, name in starts if step > self._step}
        begun = [e for e in mixture.schedule if self._timeline.step_of(e) <= self._step]
        name = next((e.name for e in reversed(begun) if e.name or e.weights), None)
        self.stages = [StageStart(name, self.now, self.read, self.delivered.copy())]

    @property
    def now(self) -> Moment:
        return Moment(self._tokens, self._step if self.has_steps else None)

    @property
    def rates(self) -> Rates:
        """The rates for the current sequence length."""
        length = self._timeline.shape_at(self._step).seq_len
        return self._rates_of(length if self.has_steps and self._cuts_records else self._own_length)

    def until(self, tokens: float, steps: float) -> str:
        """Runs on to the budget or the end of the data, and says which came first."""
        stop, turn = self._mixture.stop, self._step
        passes = np.minimum(self.sizes, self._limits)
        while self._tokens < tokens * (1 - _SLACK) and self._step < steps * (1 - _SLACK):
            if self._step >= turn * (1 - _SLACK):
                self._step = turn
                rates, positions = self.rates, self._timeline.shape_at(turn).positions
                shares, turn = rates.stretch(int(turn), self._timeline)
            spent = self._note_spent(shares)
            live = (shares > 0) & ~spent
            unfinished = live & (self.read < passes * (1 - _SLACK))
            ended = {"first_exhausted": spent.any(), "all_exhausted": not unfinished.any()}
            if not live.any() or ended.get(stop):
                return stop
            given = self._kept(shares, live) if spent.any() else shares
            reads = rates.reads(given)
            per_step = positions * rates.fill(reads) if self.has_steps else 1
            span = min(
                tokens - self._tokens,
                (min(steps, turn) - self._step) * per_step,
                ((self._limits - self.read)[live] / reads[live]).min(),
            )
            if stop == "all_exhausted":
                span = min(span, ((passes - self.read)[unfinished] / reads[unfinished]).max())
            if span == math.inf:
                raise GrainmixError("this mixture never ends. Give --tokens or --steps.")
            self._note_groups(shares, given, span * rates.units(reads))
            self._advance(reads, reads * rates.tokens, float(span), per_step)
        self._note_spent(self.read)
        return "budget"

    def shapes(self) -> list[tuple[Moment, Shape]]:
        """The batch shapes that the run has reached."""
        first, *later = self._timeline.shapes
        reached = [first, *(shape for shape in later if shape.step < self._step)]
        return [(self._moment(shape.step), shape) for shape in reached if self.has_steps]

    def entries(self) -> list[tuple[Moment, ScheduleEntry]]:
        """The schedule entries that began during the simulation."""
        steps = ((self._timeline.step_of(entry), entry) for entry in self._mixture.schedule)
        return [(self._moment(at), e) for at, e in steps if self._trail[0][0] < at < self._step]

    def short_groups(self) -> Iterator[tuple[str, float, float]]:
        """Each group that `keep_share` would give more, with the shares asked for and given."""
        for name, *sums in zip(self._groups, self._asked, self._given, self._lost, strict=True):
            asked, given, lost = (float(part / (self._units or 1)) for part in sums)
            if min(lost, asked - given) > _SHORTFALL * asked:
                yield name, asked, given

    def short_sources(self) -> dict[str, tuple[float, float]]:
        """Each source that its cap leaves short of its weight, with the shares asked and given.

        A group with `keep_share` that gets its weight has asked for its members to stand in.
        """
        places = {name: k for k, name in enumerate(self.rates.names)}
        asked, given = (part / (self._units or 1) for part in (self._asked_of, self._given_to))
        is_short = given < asked * (1 - _SHORTFALL)
        for group in self._mixture.kept_groups:
            members = [places[name] for name in group if name in places]
            is_short[members] &= given[members].sum() < asked[members].sum() * (1 - _SHORTFALL)
        return {n: (float(asked[k]), float(given[k])) for n, k in places.items() if is_short[k]}

    def _resume(self, state: State, passes: Mapping[str, float]) -> None:
        rates, known = self.rates, state.run.sources
        for k, name in enumerate(rates.names):
            if name in known:
                self.read[k] = passes[name] * self.sizes[k]
                self.delivered[k] = state.counts(name).tokens
        if state.run.log[0].cause == "import":  # MaxText counted no tokens
            self.delivered = self.read * rates.tokens
        parked = known.keys() - rates.counts.keys()
        self._tokens = float(self.delivered.sum()) + sum(state.counts(n).tokens for n in parked)
        if not self.has_steps:
            self._step = float(round(self._tokens))

    def _moment(self, step: int) -> Moment:
        steps, counts = zip(*self._trail, strict=True)
        tokens = float(np.interp(step, steps, counts))
        return Moment(tokens, step if self.has_steps else None)

    def _kept(self, shares: Floats, live: Any) -> Floats:
        """The shares of the `live` sources, once the others have reached their caps."""
        if not (groups := self._mixture.kept_groups):
            return np.where(live, shares, 0)
        names = self.rates.names
        asked = dict(zip(names, shares.tolist(), strict=True))
        kept = kept_shares(asked, (names[k] for k in np.flatnonzero(live)), groups)
        return np.array([kept.get(name, 0) for name in names])

    def _note_groups(self, shares: Floats, kept: Floats, units: float) -> None:
        groups, sources = self._members
        asked, given = (
            units * np.bincount(groups, part[sources], len(self._groups)) / part.sum()
            for part in (shares, kept)
        )
        self._units += units
        self._asked_of += units * shares / shares.sum()
        self._given_to += units * kept / kept.sum()
        self._asked += asked
        self._given += given
        self._lost += np.maximum(asked - given, 0) * (given > 0)

    def _note_spent(self, wanted: Floats) -> Any:
        spent = (wanted > 0) & (self.read >= self._limits * (1 - _SLACK))
        for k in set(np.flatnonzero(spent).tolist()) - self.runs_out.keys():
            self.runs_out[k] = self.now
        return spent

    def _advance(self, reads: Floats, shares: Floats, tokens: float, per_step: float) -> None:
        if not self.phases or np.abs(shares - self.phases[-1][1]).sum() > _VISIBLE:
            self.phases.append((self.now, shares))
        after, edge = self.read + reads * tokens, self.sizes * (1 + 1e-9)
        for k in np.flatnonzero((self.read <= edge) & (after > edge)).tolist():
            wait = float((self.sizes[k] - self.read[k]) / reads[k])
            step = self._step + wait / per_step if self.has_steps else None
            self.repeats_from[k] = Moment(self._tokens + wait, step)
        while (
            self._coming
            and (first := next(iter(self._coming))) < self._step + tokens / per_step - 1e-6
        ):
            wait = (first - self._step) * per_step
            at = Moment(self._tokens + wait, first if self.has_steps else None)
            place = (self.read + reads * wait, self.delivered + shares * wait)
            self.stages.append(StageStart(self._coming.pop(first) or None, at, *place))
        self.read = after
        self.delivered += shares * tokens
        self._tokens += tokens
        self._step += tokens / per_step
        self._trail.append((self._step, self._tokens))
