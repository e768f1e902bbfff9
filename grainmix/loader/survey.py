"""What hosts must know of each other before a source adopts files, or begins an order or a view."""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from grainmix.change.handover import AllLanes
from grainmix.change.steering import steered
from grainmix.recipe.mixture import Mixture
from grainmix.sources.catalog.arrivals import list_was_edited, new_files
from grainmix.sources.catalog.for_run import adoption
from grainmix.sources.catalog.redrawn import earlier_mixture
from grainmix.sources.reader import Reader
from grainmix.state.cursors import progress_of
from grainmix.state.mixtures import mixture_text
from grainmix.state.model import Run, State
from grainmix.state.progress import Progress
from grainmix.state.pruning import lowest_positions
from grainmix.state.table import Tally


class Survey(NamedTuple):
    """The new files of each source that has some, and the frontiers of those that may change."""

    adopted: Mapping[str, Sequence[str]] = {}
    frontiers: Mapping[str, int] = {}
    is_relisted: bool = False
    """Whether a file that lists excluded records was edited."""
    progress: Mapping[str, Mapping[int, Progress]] = {}
    """By lane, for the sources that may hand records over."""
    lowest: Mapping[str, int] = {}
    lanes: Sequence[int] = ()
    """The lanes that `lowest` covers."""

    @classmethod
    def of_host(cls, state: State, mixture: Mixture, reader: Reader, lists: bool) -> "Survey":
        """This host's new files and frontiers. With `lists`, it checks exclusion files too."""
        names, sources = may_change(state, mixture), state.run.sources
        adopting = {name: only for name in names if (only := adoption(state.run, mixture, name))}
        found = reader.jobs.map(
            lambda n: new_files(mixture, n, sources[n].fingerprint, reader, adopting[n]), adopting
        )
        adopted = {name: files for name, files in zip(adopting, found, strict=True) if files}
        is_relisted = lists and any(
            list_was_edited(n, mixture.leaves[n], mixture.folder, sources[n].selection, reader)
            for n in with_lists(state, mixture)
            if n in sources
        )
        names += _may_be_renamed(state, mixture)
        frontiers = dict(zip(names, map(Tally(state).frontier, names), strict=True))
        if state.is_whole and state.run.settings.is_in_step:
            return cls(adopted, frontiers, is_relisted)
        progress = {
            name: {k: progress_of([lane], name) for k, lane in state.lanes.items()}
            for name in _may_hand_over(state, mixture, adopted)
        }
        lanes = list(state.lanes)
        return cls(adopted, frontiers, is_relisted, progress, lowest_positions(state), lanes)

    @classmethod
    def of_all(cls, surveys: Sequence["Survey"]) -> "Survey":
        """A file is adopted once every host sees it whole."""
        adopted, frontiers, relisted, progress, lowest, lanes = zip(*surveys, strict=True)
        common = {
            name: sorted(set(files).intersection(*(other.get(name, ()) for other in adopted)))
            for name, files in adopted[0].items()
        }
        return cls(
            {name: files for name, files in common.items() if files},
            {name: max(other.get(name, 0) for other in frontiers) for name in frontiers[0]},
            all(relisted),
            {n: {k: p for own in progress for k, p in own.get(n, {}).items()} for n in progress[0]},
            {name: min(other.get(name, 0) for other in lowest) for name in lowest[0]},
            sorted(set().union(*lanes)),
        )

    def of_lanes(self, run: Run) -> AllLanes:
        """What is known of every lane of `run`."""
        count = run.settings.lanes
        whole = {n: lanes.values() for n, lanes in self.progress.items() if len(lanes) == count}
        progress = {name: Progress.joined(lanes) for name, lanes in whole.items()}
        return AllLanes(self.frontiers, progress, self.lowest if len(self.lanes) == count else {})


def _may_be_renamed(state: State, mixture: Mixture) -> list[str]:
    """The sources that may go on under a new name, and get a new order in the same change."""
    run, needed = state.run, set(_needed(state, steered(mixture, state.run)))
    if all(map(run.is_bound, needed)):
        return []
    return [name for name in run.sources if run.is_bound(name) and name not in needed]


def _may_hand_over(state: State, mixture: Mixture, adopted: Container[str]) -> list[str]:
    """The sources whose cursors a handover or a new holdout may need. Most changes need none."""
    run, needed = state.run, _needed(state, steered(mixture, state.run))
    before, after = (
        earlier_mixture(text).leaves for text in (run.log[-1].mixture, mixture_text(mixture))
    )

    def is_edited(name: str) -> bool:
        if name not in before or name not in run.sources or name in adopted:
            return True
        source, old, new = run.sources[name], before[name].options(), after[name].options()
        keys = (old.keys() | new.keys()) - {"weight", "max_epochs", "overflow", "tokens"}
        return source.lineage.is_handed_over or any(old.get(key) != new.get(key) for key in keys)

    edited = set(filter(is_edited, needed))
    leaving = {name for name, source in run.sources.items() if source.share} - set(needed)
    if not (edited or leaving):
        return []
    holds_out = any(after[name].holdout for name in edited)
    others = set() if holds_out else set(needed) - edited
    return [name for name in run.sources if run.is_bound(name) and name not in others]


def with_lists(state: State, mixture: Mixture) -> list[str]:
    """The sources whose excluded records are in a file, which may change without the mixture."""
    lists = ((name, mixture.leaves[name].lists) for name in _needed(state, mixture))
    return [name for name, some in lists if any(isinstance(one.records, str) for one in some)]


def _needed(state: State, mixture: Mixture) -> list[str]:
    return mixture.needed(state.step, state.run.tokens(state.step))


def may_change(state: State, mixture: Mixture) -> list[str]:
    """The sources that may gain records or a new order. This is the same on every host."""

    def is_reordered(name: str) -> bool:
        in_blocks = mixture.leaves[name].shuffle == "blocks"
        saved = state.run.sources[name] if state.run.is_bound(name) else None
        return bool(saved and (saved.sample or in_blocks != saved.in_blocks))

    return [
        name
        for name in _needed(state, steered(mixture, state.run))
        if adoption(state.run, mixture, name) or is_reordered(name)
    ]
