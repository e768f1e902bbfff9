"""How one host runs a `Loader` or `mix()`: their arguments, once checked."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from grainmix.change.handover import AllLanes
from grainmix.change.planner import plan
from grainmix.change.report import Report
from grainmix.change.steering import steered
from grainmix.engine.loads import Collator
from grainmix.errors import GrainmixError, one_of, printable, quote, whole_number
from grainmix.hosts.messages import Peers
from grainmix.hosts.placement import Hosts
from grainmix.loader.owed import check_can_be_owed
from grainmix.loader.shapes import check_schedule
from grainmix.loader.survey import Survey
from grainmix.recipe.mixture import Mixture
from grainmix.sources.catalog.checks import costly_shuffles
from grainmix.sources.catalog.for_run import emptied, open_for_run
from grainmix.sources.catalog.opening import Catalog
from grainmix.sources.inheritance import Inheritance
from grainmix.sources.reader import Reader
from grainmix.sources.select.lifted import check_exclusions
from grainmix.sources.source import OpenSource
from grainmix.state.model import Cause, Run, State
from grainmix.state.pruning import unfinished_heirs
from grainmix.state.settings import Settings
from grainmix.text.reading import Reading


def tokenizer_settings(reading: Reading) -> dict[str, Any]:
    """The fields of `Settings` that say how text became tokens."""
    if reading.tokenizer is None:
        return {}
    return {
        "tokenizer": reading.tokenizer.identity,
        "tokenizer_name": reading.tokenizer.name,
        "add_bos": bool(reading.add_bos),
        "add_eos": bool(reading.add_eos),
    }


class Proposal(NamedTuple):
    """What a request asks for, before any source is opened."""

    cause: Cause
    saved: State | None
    """The state to go on from, or None for a new run."""
    mixture: Mixture
    given: Mixture
    """See `Outcome.given`."""
    refusal: GrainmixError | None = None
    """The error to raise if the run would not go on exactly as `saved`."""
    is_look: bool = False
    """Whether nothing is to be done unless the survey finds new files or an edited list."""


class Outcome(NamedTuple):
    """A start or a change that is worked out in full, and can be adopted."""

    mixture: Mixture
    given: Mixture
    """The loader's own mixture, as last read. After an `update()`, `mixture` differs from it."""
    sources: Mapping[str, OpenSource]
    state: State
    report: Report


@dataclass
class Followed:
    """The run whose sources, ids and holdouts `validation()` takes."""

    outcome: Outcome | None = None
    owner: int | None = None
    """The id of the `Delivery` that adopted `outcome`, or None once its iterator is closed."""

    def note(self, outcome: Outcome, owner: int) -> None:
        """Follows `outcome`, unless it only starts a second iterator while the first is open."""
        if outcome.report.cause is not Cause.START or self.owner is None:
            self.outcome, self.owner = outcome, owner

    def release(self, owner: int) -> None:
        if self.owner == owner:
            self.owner = None


@dataclass(frozen=True)
class Job:
    """The arguments that one host was given. See `Loader` for their meaning."""

    mixture: Mixture
    settings: Settings
    """Its `lanes` are those of a new run."""
    hosts: Hosts
    reading: Reading
    collator: Collator
    threads: int | None
    workers: int
    on_bad_record: str
    max_bad_records: int
    fixed_lanes: bool = True
    prefetch: int = 0
    watch: int | None = None
    complete: Callable[[Mixture], Mixture] | None = None
    acknowledges: bool = False
    is_placed: bool = True
    """Whether host arguments were given, or JAX reports several processes."""
    is_replay: bool = False
    """Whether the job repeats logged changes, which may lift an exclusion in any way."""
    process: int = field(default_factory=os.getpid)
    reread: dict[str, Mixture] = field(default_factory=dict)
    """The mixture file as last read, by its digest. Lets a new iterator resume after `update()`."""
    followed: Followed = field(default_factory=Followed)

    def __post_init__(self) -> None:
        one_of("on_change", self.settings.on_change, ("allow", "add_only", "strict"))
        one_of("on_bad_record", self.on_bad_record, ("raise", "skip"))
        whole_number("max_bad_records", self.max_bad_records)
        for name in ("threads", "workers", "prefetch"):
            whole_number(name, getattr(self, name) or 0, least=0)

    def completed(self, mixture: Mixture) -> Mixture:
        return self.complete(mixture) if self.complete else mixture

    def lane_count(self, saved: Run | None) -> int:
        if saved is None or self.fixed_lanes:
            return self.settings.lanes
        return self.hosts.default_lanes(saved.settings.lanes)

    def lanes_to_restore(self, saved: Run) -> Iterable[int]:
        """This host's own lanes, or all of them if they are to be dealt anew."""
        count = saved.settings.lanes
        return self.hosts.lanes(count) if self.lane_count(saved) == count else range(count)

    def prepare(
        self,
        proposal: Proposal,
        reader: Reader,
        reusable: Mapping[str, OpenSource] | None,
        survey: Survey,
        peers: Peers,
    ) -> Outcome:
        """Opens the sources that the proposal needs from the saved step on, and plans the change.

        The `peers` share the counting of records.
        """
        cause, saved, mixture, given = proposal[:4]
        if saved and not self.settings.is_in_step:  # another host's lanes may be at another step
            saved = saved.only(self.lanes_to_restore(saved.run))
        self.collator.check(mixture)
        others = survey.of_lanes(saved.run) if saved else AllLanes()
        step, known = (saved.step, saved.run.sources) if saved else (0, {})
        if saved and not cause.keeps_mixture:
            mixture = steered(mixture, saved.run)
        names = mixture.needed(step, saved.run.tokens(step) if saved else 0)
        if not self.settings.is_in_step:  # a host that is behind may need more, and must agree
            needed = set(names)
            names = [name for name in mixture.needed() if name in needed or name not in known]
        old = reusable or {}
        catalog = Catalog(mixture, self.reading, reader, {}, survey.adopted, old, peers=peers)
        # set_shares() reopens no source, so it does not apply an edited list of exclusions.
        sources = open_for_run(catalog, names, saved, old if cause.keeps_mixture else {}, others)
        if self.acknowledges:
            check_can_be_owed(sources)
        empty = emptied(mixture, names, sources, step, saved.run.tokens(step) if saved else 0)
        settings = replace(self.settings, lanes=self.lane_count(saved.run if saved else None))
        lanes = self.hosts.lanes(settings.lanes)
        state, report = plan(saved, mixture, settings, sources, cause, lanes, given, others)
        if saved and proposal.refusal and state.run.digest != saved.run.digest:
            raise proposal.refusal
        mixture = steered(mixture, state.run)
        if not cause.keeps_mixture:
            check_schedule(state, mixture, self.hosts)
            for name in unfinished_heirs(state).intersection(sources):
                Inheritance(state.run, sources[name], reader, catalog.pools).check()
            if saved and not self.is_replay:
                check_exclusions(saved.run, state.run, report, sources, reader.files)
        opened = {n: s for n, s in sources.items() if n not in old or s.files is not old[n].files}
        costly = costly_shuffles(
            {n: s for n, s in opened.items() if cause.opens_run or n not in known}
        )
        warnings = [*(text for s in opened.values() for text in s.warnings), *costly]
        warnings += [
            f"source {quote(name)} leaves the mixture, since all of its records are excluded."
            for name in empty
            if not cause.keeps_mixture and (not old or (name in known and known[name].share))
        ]
        notes = tuple(
            f"{printable(name)}: {source.selector.note}"
            for name, source in sources.items()
            if source.selector and source.selector.note and source is not old.get(name)
        )
        report = replace(
            report, warnings=(*warnings, *report.warnings), notes=(*notes, *report.notes)
        )
        return Outcome(mixture, given, sources, state, report)
