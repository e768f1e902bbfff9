"""What hosts must know of each other before a source adopts files or changes its order."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from grainmix.change.steering import steered
from grainmix.recipe.mixture import Mixture
from grainmix.sources.catalog.arrivals import list_was_edited, new_files
from grainmix.sources.catalog.for_run import adoption
from grainmix.sources.reader import Reader
from grainmix.state.model import State
from grainmix.state.table import Tally


class Survey(NamedTuple):
    """The new files of each source that has some, and the frontiers of those that may change."""

    adopted: Mapping[str, Sequence[str]] = {}
    frontiers: Mapping[str, int] = {}
    is_relisted: bool = False
    """Whether a file that lists excluded records was edited."""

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
        return cls(
            adopted, dict(zip(names, map(Tally(state).frontier, names), strict=True)), is_relisted
        )

    @classmethod
    def of_all(cls, surveys: Sequence["Survey"]) -> "Survey":
        """A file is adopted once every host sees it whole."""
        adopted, frontiers, relisted = zip(*surveys, strict=True)
        common = {
            name: sorted(set(files).intersection(*(other.get(name, ()) for other in adopted)))
            for name, files in adopted[0].items()
        }
        return cls(
            {name: files for name, files in common.items() if files},
            {name: max(other.get(name, 0) for other in frontiers) for name in frontiers[0]},
            all(relisted),
        )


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
