"""Where a run will stand at its end: each source's and group's tokens, and what to warn of."""

import itertools
import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from grainmix.change.late_starts import check_new_schedule
from grainmix.change.planner import plan
from grainmix.change.steering import steered, with_unit_of
from grainmix.errors import GrainmixError, listing, quote
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.schedule import SHAPE, ScheduleEntry, shape_at
from grainmix.recipe.timeline import Shape
from grainmix.sources.reader import Reader
from grainmix.sources.select.lifted import check_exclusions
from grainmix.state.mixtures import in_force
from grainmix.state.model import Cause, State
from grainmix.state.passes import passes_of
from grainmix.state.settings import Settings
from grainmix.text.reading import Reading
from grainmix.tools.forecast.flow import Flow, Moment, StageStart
from grainmix.tools.forecast.heirs import passes_behind
from grainmix.tools.forecast.rates import Floats
from grainmix.tools.sizes import refined, sizes_for_planning

_MANY_EPOCHS = 4


@dataclass
class SourceForecast:
    """The forecast for one source at the end of the run."""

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
    excluded_records: int = 0
    filtered_records: int = 0
    """Both counts are for one pass. `size` and `tokens` leave these records out."""


@dataclass
class Stage:
    """The part of a run from one schedule entry up to the next."""

    name: str | None
    start: Moment
    end: Moment
    sources: dict[str, dict[str, float]]
    """For each source that gives any: its share, tokens and epochs within the stage."""

    def to_dict(self) -> dict[str, Any]:
        ends = {"from": self.start.to_dict(), "to": self.end.to_dict()}
        return {"name": self.name, **ends, "sources": self.sources}


@dataclass
class Forecast:
    """A planned run. Its tokens are those delivered, without padding."""

    start: Moment
    end: Moment
    ends_by: str
    """ "budget", or the stop rule that ends the data."""
    sources: dict[str, SourceForecast]
    phases: list[tuple[Moment, Floats]]
    """Each phase's start and token shares, in the order of `sources`. Parked sources have none."""
    mixture: Mixture
    shapes: list[tuple[Moment, Shape]]
    """Each batch shape that the run reaches. Empty if the shape is not known."""
    entries: list[tuple[Moment, ScheduleEntry]]
    """Each schedule entry that begins during the run."""
    in_tokens: bool
    """Whether the plan's budget, or else its schedule, counts tokens."""
    stages: list[Stage]
    warnings: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        def describe(source: SourceForecast) -> dict[str, Any]:
            moments = {"runs_out": source.runs_out, "repeats_from": source.repeats_from}
            return {
                "share": source.tokens / (self.end.tokens or 1),
                **vars(source),
                "size": round(source.size),
                "tokens": round(source.tokens),
                **{key: moment and moment.to_dict() for key, moment in moments.items()},
            }

        def total(members: list[str]) -> dict[str, Any]:
            parts = [self.sources[name] for name in members]
            size, tokens = sum(p.size for p in parts), sum(p.tokens for p in parts)
            return {
                "share": tokens / (self.end.tokens or 1),
                "size": round(size),
                "tokens": round(tokens),
                "epochs": sum(p.epochs * p.size for p in parts) / (size or 1),
                "estimated": any(p.estimated for p in parts),
                "sources": members,
            }

        groups = {
            g: [n for n in names if n in self.sources] for g, names in self.mixture.groups.items()
        }
        end = self.end.to_dict()
        return {
            "tokens": end["tokens"],
            "steps": end["step"],
            "batches": end["step"] and end["step"] - _skipped(self.mixture, end["step"]),
            "from": self.start.to_dict(),
            "ends_by": self.ends_by,
            "sources": {name: describe(source) for name, source in sorted(self.sources.items())},
            "groups": {name: total(members) for name, members in groups.items() if members},
            "shapes": [shape._asdict() | moment.to_dict() for moment, shape in self.shapes],
            "stages": [stage.to_dict() for stage in self.stages],
            "in_tokens": self.in_tokens,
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
    if state and state.run.settings.kind != "rows":
        raise GrainmixError("the checkpoint is of mix(), and plan is for a Loader. Omit --from.")
    step = state.step if state else 0
    mixture = steered(in_force(state.run, mixture), state.run) if state else mixture
    shape = _starting_shape(mixture, shape, steps is not None)
    done = state.run.tokens(step) if state else 0
    names = mixture.needed(step, done)
    sizes, warnings = sizes_for_planning(mixture, names, reading, sample, state)
    opened = {name: size.opened for name, size in sizes.items() if size.opened}
    if state:
        settings = replace(state.run.arguments, on_change="allow")
        if shape.positions:
            settings = replace(settings, **{key: getattr(shape, key) for key in SHAPE})
        planned, report = plan(state, mixture, settings, opened, Cause.RESUME)
        with Reader() as reader:
            check_exclusions(state.run, planned.run, report, opened, reader.files)
        warnings += report.warnings
        state, mixture = planned, steered(mixture, planned.run)
    else:
        check_new_schedule(mixture, opened)
    mixture = with_unit_of(mixture, opened)
    passes = passes_behind(state, opened, mixture.folder) if state else {}
    run = Flow(mixture, sizes, shape, state, passes)
    start = run.now
    if start.tokens > (tokens or math.inf) or step > (steps or math.inf):
        raise GrainmixError(
            f"the checkpoint is at step {step:,} with {start.tokens:,.0f} tokens, past the end "
            "given. --tokens and --steps count from the start of the run."
        )
    ends_by = run.until(tokens or math.inf, steps or math.inf)
    if ends_by != "budget" and sample is None:  # the length of the run rests on the sizes
        parts = run.delivered / max(run.delivered.sum(), 1)
        if ends_by != "never_exhausted":  # a source of any size may be the one that decides
            parts = np.maximum(parts, np.abs(np.log(run.read / run.sizes + 1e-9)) < 0.2)
        sizes = refined(sizes, dict(zip(sizes, parts.tolist(), strict=True)))
        run = Flow(mixture, sizes, shape, state, passes)
        ends_by = run.until(tokens or math.inf, steps or math.inf)

    sources = {
        name: SourceForecast(
            size.tokens,
            float(run.delivered[k]),
            float(run.read[k] / run.sizes[k]),
            size.is_estimate,
            size.error * size.is_estimate,
            mixture.entries[name].max_epochs,
            run.runs_out.get(k),
            run.repeats_from.get(k),
            **size.left_out,
        )
        for k, (name, size) in enumerate(sizes.items())
    }
    if state:
        sources |= {name: _parked(state, name) for name in state.run.sources if name not in sizes}
    has_token_entries = any(entry.clock == "tokens" for entry in mixture.schedule)
    in_tokens = bool(tokens) or not run.has_steps or (has_token_entries and not steps)
    history = (run.phases, mixture, run.shapes(), run.entries(), in_tokens, _stages(run))
    result = Forecast(start, run.now, ends_by, sources, *history)
    longest = max((reached.seq_len for _, reached in result.shapes), default=shape.seq_len)
    for size in sizes.values():
        try:
            size.check_fits(replace(shape, seq_len=longest))
        except GrainmixError as error:
            warnings.append(f"the run will be refused at {error}")
    result.warnings = warnings + _warnings(result, run, bool(tokens or steps))
    return result


def _starting_shape(mixture: Mixture, shape: Settings, by_steps: bool) -> Settings:
    """Fills in what an entry at the very start sets. Weights by tokens need no shape at all."""
    first = shape_at(0, 0, mixture.schedule)
    shape = replace(shape, **{k: v for k, v in first.items() if not getattr(shape, k)})  # type: ignore[arg-type]
    needs_shape = any(
        entry.step or (entry.clock == "step" and entry.ramp) or entry.shape
        for entry in mixture.schedule
    )
    if shape.positions is None and (by_steps or needs_shape):
        cause = "--steps counts" if by_steps else "the mixture's schedule goes by"
        raise GrainmixError(f"{cause} batches. Give their shape with --batch-size and --seq-len.")
    return shape


def _stages(run: Flow) -> list[Stage]:
    stages = []
    for start, end in itertools.pairwise(
        [*run.stages, StageStart(None, run.now, run.read, run.delivered)]
    ):
        tokens, epochs = end.delivered - start.delivered, (end.read - start.read) / run.sizes
        sources = {
            name: {
                "share": float(own / tokens.sum()),
                "tokens": round(own),
                "epochs": float(passes),
            }
            for name, own, passes in zip(run.rates.names, tokens, epochs, strict=True)
            if own >= 0.5
        }
        stages.append(Stage(start.name, start.at, end.at, sources))
    return stages


def _skipped(mixture: Mixture, steps: int) -> int:
    """How many of the first `steps` the schedule drops."""
    count = reached = 0
    for start, skip in sorted((e.start, e.skip) for e in mixture.schedule if e.skip):
        start, reached = max(start, reached), max(reached, min(start + skip, steps))
        count += max(0, reached - start)
    return count


def _parked(state: State, name: str) -> SourceForecast:
    tokens = state.counts(name).tokens
    epochs = passes_of(state, name)
    return SourceForecast(tokens / (epochs or 1), tokens, epochs, estimated=True)


def _warnings(result: Forecast, run: Flow, has_budget: bool) -> list[str]:
    warnings, rates = [], run.rates
    if rates.assumed and len(rates.names) > 1 and not result.mixture.is_union:
        warnings.append(
            f"the weights count records, and no files tell how long the records of "
            f"{listing(rates.assumed, 3)} are, so the average length is assumed. If the "
            'weights are shares of tokens, write "unit": "tokens", or the run will differ.'
        )
    if has_budget and result.ends_by != "budget":
        why = "every source is at its cap"
        why = why if result.ends_by == "never_exhausted" else f'stop is "{result.ends_by}"'
        warnings.append(f"the data ends early, after {result.end.tokens:,.0f} tokens: {why}.")
    if not result.mixture.is_union:
        if short := run.short_sources():
            words = (f"{n} ({given:.1%} for {asked:.1%})" for n, (asked, given) in short.items())
            warnings.append(
                f"caps leave sources short of their weights: {listing(words, 5)}. Lower those "
                'weights, or raise "max_epochs".'
            )
        warnings += [
            f"group {quote(name)} is weighted {asked:.1%} and gets {given:.1%} of the "
            f'{result.mixture.unit}, since members reach their caps. Set "keep_share": true on '
            "the group to give their share to its other members."
            for name, asked, given in run.short_groups()
        ]
    ranked = sorted(result.sources.items(), key=lambda item: -item[1].epochs)
    worn = [
        f"{name} ({source.epochs:,.1f})"
        for name, source in ranked
        if source.epochs > _MANY_EPOCHS * 1.001 and source.max_epochs is None
    ]
    if worn:
        warnings.append(
            f'over {_MANY_EPOCHS} epochs are read of {listing(worn, 5)}. Set "max_epochs" to '
            "limit the repeats, or to confirm them."
        )
    return warnings
