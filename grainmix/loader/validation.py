"""The records that a run holds out, delivered once as a run of their own."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import grain
import numpy as np

from grainmix.change.backlog import new_lane
from grainmix.change.planner import plan
from grainmix.errors import GrainmixError
from grainmix.hosts.messages import Peers
from grainmix.loader.iterator import MixtureIterator
from grainmix.loader.job import Followed, Job, Outcome, Proposal
from grainmix.loader.requests import Start
from grainmix.loader.survey import Survey
from grainmix.order.eras import Int64s
from grainmix.recipe.mixture import Mixture
from grainmix.sources.catalog.opening import Catalog, raise_all
from grainmix.sources.catalog.source_files import AllExcluded
from grainmix.sources.reader import Reader
from grainmix.sources.source import OpenSource
from grainmix.state import holdout
from grainmix.state.model import Run, SourceState, State
from grainmix.state.selection import kept_size, part_of
from grainmix.state.settings import Settings


class Validation(grain.IterDataset):
    """What `validation()` returns. Each `iter()` gives every held-out record once.

    Args:
        training: The job whose run holds the records out.
        changes: The fields in which validation's own job differs.
    """

    def __init__(self, training: Job, settings: Settings, **changes: Any) -> None:
        super().__init__()
        latest = training.followed.outcome
        _names(latest.mixture if latest else training.mixture)
        own = {field.name: getattr(training, field.name) for field in fields(Job)} | changes
        own |= {"settings": replace(settings, seed=0, on_change="allow"), "watch": None}
        own |= {"fixed_lanes": True, "reread": {}, "followed": Followed()}
        self._job = _ValidationJob(**own, training=training)

    def __iter__(self) -> MixtureIterator:
        return MixtureIterator(self._job)

    def set_slice(self, sl: slice, sequential_slice: bool = False) -> None:
        """Grain's `mp_prefetch` calls this in each of several workers."""
        raise GrainmixError(
            "validation() cannot be divided among the workers of mp_prefetch. Give the loader "
            "workers= instead."
        )

    def __str__(self) -> str:
        return "Validation"


@dataclass(frozen=True, kw_only=True)
class _ValidationJob(Job):
    """Reads each source in the order that chose its holdout, and stops after the holdout."""

    training: Job

    def prepare(
        self,
        proposal: Proposal,
        reader: Reader,
        reusable: Mapping[str, OpenSource] | None,
        survey: Survey,
        peers: Peers,
    ) -> Outcome:
        cause, saved, _, given = proposal[:4]
        if not cause.opens_run:
            raise GrainmixError(
                f"validation follows the training run. Call {cause}() on that run's iterator."
            )
        followed = self.training.followed
        if followed.outcome is None:
            start = Start().propose(self.training, None)
            followed.outcome = self.training.prepare(start, reader, None, survey, Peers())
        run, mixture = followed.outcome.state.run, followed.outcome.mixture
        names = [name for name in _names(mixture) if name in run.sources]
        opened = dict(followed.outcome.sources)
        if past := [name for name in names if name not in opened]:  # ended, or all excluded
            fingerprints = {name: run.sources[name].fingerprint for name in past}
            found, errors = Catalog(mixture, self.training.reading, reader, fingerprints).open(past)
            raise_all({n: e for n, e in errors.items() if not isinstance(e, AllExcluded)})
            opened |= found
        ranks = {
            name: holdout.ranks_of(
                mixture.leaves[name].holdout, part_of(run.sources[name].selection, "holdout").digest
            )
            for name in names
        }
        unheld = {name: _unheld(opened[name], ranks[name]) for name in names if name in opened}
        sources = {n: s for n, s in unheld.items() if kept_size(s.fingerprint.size, s.selection)}
        if not sources:
            raise GrainmixError(
                'every record of the sources that have a "holdout" is excluded, so there is '
                "nothing to validate on. Exclude fewer."
            )
        own, lanes = _mixture_of(mixture, sources, ranks), self.hosts.lanes(self.settings.lanes)
        saved = saved or _first_state(run, self.settings, sources, lanes)
        state, report = plan(saved, own, self.settings, sources, cause, lanes, keeps_views=True)
        return Outcome(own, given, sources, state, report)


def _names(mixture: Mixture) -> list[str]:
    """The sources that have a holdout, and a share at some point of the schedule."""
    names = sorted(name for name in mixture.needed() if mixture.leaves[name].holdout)
    if not names:
        raise GrainmixError(
            'no source has a "holdout", so there is nothing to validate on. Add, say, '
            '"holdout": 1000 to a source or to the top of the mixture.'
        )
    return names


def _unheld(source: OpenSource, ranks: Int64s) -> OpenSource:
    """The source without holdout, sample or masking. Its other exclusions and its filter stay.

    The records that a late holdout passed over, between its `ranks`, are left out.
    """
    assert source.selector
    passed = np.setdiff1d(np.arange(ranks[-1]), ranks)
    trained = np.sort(holdout.order_of(source.fingerprint).indices(passed))
    entry = source.decoder.source.model_copy(update={"mask_repeats": False})
    decoder = replace(source.decoder, source=entry, reading=replace(source.decoder.reading, seed=0))
    return replace(
        source,
        fingerprint=holdout.before_adoption(source.fingerprint),
        selector=replace(
            source.selector, holdout=0, sample=None, held_elsewhere=trained, passing=1.0
        ),
        decoder=decoder,
    )


def _mixture_of(
    training: Mixture, sources: Mapping[str, OpenSource], ranks: Mapping[str, Int64s]
) -> Mixture:
    """Each source is capped at its holdout. The weights make all sources end together."""
    entries = {}
    for name, source in sources.items():
        leaf = training.leaves[name]
        entries[name] = leaf.options() | {
            "holdout": 0,
            "mask_repeats": False,
            "weight": leaf.holdout,
            "max_epochs": (int(ranks[name][-1]) + 1.5) / source.fingerprint.size,
            "shuffle": bool(leaf.shuffle),
        }
    return Mixture.parse({"sources": entries}, training.file, split=training.split)


def _first_state(
    training: Run, settings: Settings, sources: Mapping[str, OpenSource], lanes: tuple[int, ...]
) -> State:
    """A state that has read nothing, and knows every source by its id and files in training."""
    known = {
        name: SourceState(
            source.id,
            holdout.SEED,
            holdout.before_adoption(source.fingerprint),
            started=name in sources,
        )
        for name, source in training.sources.items()
    }
    run = Run(settings, "records", "never_exhausted", known, "", "", ())
    return State(run, {k: new_lane(run, k) for k in lanes})
