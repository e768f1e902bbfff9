"""Where a run will stand at its end, from one change of the mix to the next."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from grainmix.errors import GrainmixError, listing
from grainmix.recipe.mixture import Mixture
from grainmix.state.mixtures import in_force
from grainmix.state.model import Settings, State
from grainmix.state.planner import plan
from grainmix.text.decode import Reading
from grainmix.tools.forecast.rates import Floats, Rates
from grainmix.tools.sizes import sizes_for_planning

_SLACK = 1e-12
_VISIBLE = 0.002  # a smaller move of the shares is left out of the phases
_MANY_EPOCHS = 4


class Moment(NamedTuple):
    tokens: float
    step: float | None
    """None where the shape of a batch is not known."""

    def to_dict(self) -> dict[str, int | None]:
        step = None if self.step is None else math.ceil(self.step - 1e-6)
        return {"step": step, "tokens": round(self.tokens)}


@dataclass
class Outlook:
    """One source by the end of the run."""

    size: float
    tokens: float
    epochs: float
    estimated: bool = False
    error: float = 0.0
    max_epochs: float | None = None
    runs_out: Moment | None = None
    """When it reaches its cap."""
    repeats_from: Moment | None = None
    """When its second pass begins."""


@dataclass
class Forecast:
    start: Moment
    end: Moment
    ends_by: str
    """ "budget", or the stop rule that ends the data."""
    sources: dict[str, Outlook]
    phases: list[tuple[Moment, Floats]]
    """From when on the first of `sources` have which shares of the tokens."""
    mixture: Mixture
    warnings: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        def describe(source: Outlook) -> dict[str, Any]:
            moments = {"runs_out": source.runs_out, "repeats_from": source.repeats_from}
            return {
                "share": source.tokens / (self.end.tokens or 1),
                **vars(source),
                "size": round(source.size),
                "tokens": round(source.tokens),
                **{key: moment and moment.to_dict() for key, moment in moments.items()},
            }

        end = self.end.to_dict()
        return {
            "tokens": end["tokens"],
            "steps": end["step"],
            "from": self.start.to_dict(),
            "ends_by": self.ends_by,
            "sources": {name: describe(source) for name, source in sorted(self.sources.items())},
            "warnings": self.warnings,
        }


def forecast(
    mixture: Mixture,
    reading: Reading,
    shape: Settings,
    *,
    tokens: int | None = None,
    steps: int | None = None,
    state: State | None = None,
    sample: int | None = None,
) -> Forecast:
    """Plans a run up to `tokens` or `steps` in all, or to the end of its data.

    With `state`, it plans what is left after a resume from there.
    """
    if shape.positions is None and (steps is not None or mixture.schedule):
        cause = "--steps counts" if steps is not None else "the mixture's schedule goes by"
        raise GrainmixError(f"{cause} batches. Give their shape with --batch-size and --seq-len.")
    if state and state.run.settings.kind != "rows":
        raise GrainmixError("the checkpoint is of mix(), and a plan is of rows. Leave out --from.")
    step = state.step if state else 0
    saved = {n: s.fingerprint for n, s in state.run.sources.items() if s.started} if state else {}
    mixture = in_force(state.run, mixture) if state else mixture
    sizes, warnings = sizes_for_planning(mixture, mixture.needed(step), reading, sample, saved)
    if state:
        opened = {name: size.opened for name, size in sizes.items() if size.opened}
        settings = replace(state.run.settings, on_change="allow")
        state, _ = plan(state, mixture, settings, opened, "resume")  # it renames, or refuses
    rates = Rates(mixture, sizes, shape)
    run = _Run(mixture, rates, shape, state)
    start = run.now
    if start.tokens > (tokens or math.inf) or step > (steps or math.inf):
        raise GrainmixError(
            f"the checkpoint is at step {step:,} with {start.tokens:,.0f} tokens, past the end "
            "given. --tokens and --steps count from the start of the run."
        )
    ends_by = run.until(tokens or math.inf, steps or math.inf)

    sources = {
        name: Outlook(
            size.tokens,
            float(run.delivered[k]),
            float(run.read[k] / run.sizes[k]),
            size.is_estimate,
            size.error * size.is_estimate,
            mixture.entries[name].max_epochs,
            run.runs_out.get(k),
            run.repeats_from.get(k),
        )
        for k, (name, size) in enumerate(sizes.items())
    }
    if state:
        sources |= {name: _parked(state, name) for name in state.run.sources if name not in sizes}
    result = Forecast(start, run.now, ends_by, sources, run.phases, mixture)
    result.warnings = warnings + _warnings(result, rates, bool(tokens or steps))
    return result


def _parked(state: State, name: str) -> Outlook:
    tokens = state.counts(name).tokens
    epochs = state.progress(name) / state.run.sources[name].fingerprint.size
    return Outlook(tokens / (epochs or 1), tokens, epochs, estimated=True)


class _Run:
    """A run as a flow. Between two events, every source is read at a steady rate."""

    def __init__(
        self, mixture: Mixture, rates: Rates, shape: Settings, state: State | None
    ) -> None:
        self.sizes = np.array(list(rates.counts.values()), float)
        self.read, self.delivered = np.zeros((2, len(self.sizes)))
        self.runs_out: dict[int, Moment] = {}
        self.repeats_from: dict[int, Moment] = {}
        self.phases: list[tuple[Moment, Floats]] = []
        self._mixture, self._rates, self._positions = mixture, rates, shape.positions
        self._tokens, self._step = 0.0, 0.0
        caps = (mixture.cap(name, size) for name, size in rates.counts.items())
        self._limits = np.array([math.inf if cap is None else cap for cap in caps], float)
        if mixture.stop == "first_exhausted":
            self._limits = np.where(self._limits == math.inf, self.sizes, self._limits)
        if state:
            known = state.run.sources
            self._step = state.step
            for k, name in enumerate(rates.names):
                if name in known:
                    epochs = state.progress(name) / known[name].fingerprint.size
                    self.read[k] = epochs * self.sizes[k]
                    self.delivered[k] = state.counts(name).tokens
            if state.run.log[0].cause == "import":  # MaxText counted no tokens
                self.delivered = self.read * rates.tokens
            parked = known.keys() - rates.counts.keys()
            self._tokens = float(self.delivered.sum()) + sum(state.counts(n).tokens for n in parked)

    @property
    def now(self) -> Moment:
        return Moment(self._tokens, self._step if self._positions else None)

    def until(self, tokens: float, steps: float) -> str:
        """Runs on to the budget or the end of the data, and says which came first."""
        stop, turn = self._mixture.stop, self._step
        passes = np.minimum(self.sizes, self._limits)
        while self._tokens < tokens * (1 - _SLACK) and self._step < steps * (1 - _SLACK):
            if self._step >= turn * (1 - _SLACK):
                self._step = turn
                shares, turn = self._rates.stretch(int(turn))
            spent = self._note_spent(shares)
            live = (shares > 0) & ~spent
            unfinished = live & (self.read < passes * (1 - _SLACK))
            ended = {"first_exhausted": spent.any(), "all_exhausted": not unfinished.any()}
            if not live.any() or ended.get(stop):
                return stop
            reads = self._rates.reads(shares * live)
            per_step = self._positions * self._rates.fill(reads) if self._positions else math.inf
            span = min(
                tokens - self._tokens,
                (min(steps, turn) - self._step) * per_step,
                ((self._limits - self.read)[live] / reads[live]).min(),
            )
            if stop == "all_exhausted":
                span = min(span, ((passes - self.read)[unfinished] / reads[unfinished]).max())
            if span == math.inf:
                raise GrainmixError("this mixture never ends. Give --tokens or --steps.")
            self._advance(reads, float(span), per_step)
        self._note_spent(self.read)
        return "budget"

    def _note_spent(self, wanted: Floats) -> Any:
        spent = (wanted > 0) & (self.read >= self._limits * (1 - _SLACK))
        for k in set(np.flatnonzero(spent).tolist()) - self.runs_out.keys():
            self.runs_out[k] = self.now
        return spent

    def _advance(self, reads: Floats, tokens: float, per_step: float) -> None:
        shares = reads * self._rates.tokens
        if not self.phases or np.abs(shares - self.phases[-1][1]).sum() > _VISIBLE:
            self.phases.append((self.now, shares))
        after, edge = self.read + reads * tokens, self.sizes * (1 + 1e-9)
        for k in np.flatnonzero((self.read <= edge) & (after > edge)).tolist():
            wait = float((self.sizes[k] - self.read[k]) / reads[k])
            step = self._step + wait / per_step if self._positions else None
            self.repeats_from[k] = Moment(self._tokens + wait, step)
        self.read = after
        self.delivered += shares * tokens
        self._tokens += tokens
        self._step += tokens / per_step


def _warnings(result: Forecast, rates: Rates, has_budget: bool) -> list[str]:
    warnings = []
    if rates.assumed and len(rates.names) > 1 and not result.mixture.is_union:
        warnings.append(
            f"the weights count records, and no files tell how long those of "
            f"{listing(rates.assumed, 3)} are, so they are taken to be of average length. If the "
            'weights are shares of tokens, write "unit": "tokens", or the run will differ.'
        )
    if has_budget and result.ends_by != "budget":
        why = "every source is at its cap"
        why = why if result.ends_by == "never_exhausted" else f'stop is "{result.ends_by}"'
        warnings.append(f"the data ends early, after {result.end.tokens:,.0f} tokens: {why}.")
    ranked = sorted(result.sources.items(), key=lambda item: -item[1].epochs)
    worn = [
        f"{name} ({source.epochs:,.1f})"
        for name, source in ranked
        if source.epochs > _MANY_EPOCHS * 1.001 and source.max_epochs is None
    ]
    if worn:
        warnings.append(
            f'over {_MANY_EPOCHS} epochs are read of {listing(worn, 5)}. Set "max_epochs" to '
            "limit that, or to say that it is meant."
        )
    return warnings
