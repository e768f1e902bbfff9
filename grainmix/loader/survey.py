"""What hosts must know of each other before a source adopts files or changes its order."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from grainmix.engine.arrivals import new_files
from grainmix.engine.reader import Reader
from grainmix.recipe.mixture import Mixture
from grainmix.state.model import State
from grainmix.state.reorder import frontier


class Survey(NamedTuple):
    """The new files of each source that has some, and the frontiers of those that may change."""

    adopted: Mapping[str, Sequence[str]] = {}
    frontiers: Mapping[str, int] | None = None

    @classmethod
    def of_host(cls, state: State, mixture: Mixture, reader: Reader) -> "Survey":
        """What this host sees, in its storage and in its lanes."""
        names, sources = may_change(state, mixture), state.run.sources
        adopting = [name for name in names if mixture.leaves[name].new_files == "adopt"]
        found = reader.jobs.map(
            lambda name: new_files(mixture, name, sources[name].fingerprint, reader), adopting
        )
        adopted = {name: files for name, files in zip(adopting, found, strict=True) if files}
        return cls(adopted, {name: frontier(state, name) for name in names})

    @classmethod
    def of_messages(cls, messages: Sequence[str]) -> "Survey":
        """A file is adopted once every host sees it whole."""
        adopted, frontiers = zip(*map(json.loads, messages), strict=True)
        common = {
            name: sorted(set(files).intersection(*(other.get(name, ()) for other in adopted)))
            for name, files in adopted[0].items()
        }
        return cls(
            {name: files for name, files in common.items() if files},
            {name: max(other.get(name, 0) for other in frontiers) for name in frontiers[0]},
        )

    @property
    def message(self) -> str:
        return json.dumps(self)


def may_change(state: State, mixture: Mixture) -> list[str]:
    """The sources that were begun and may need a new era. This is the same on every host."""
    return [
        name
        for name in mixture.needed(state.step)
        if state.run.is_bound(name)
        if mixture.leaves[name].new_files == "adopt"
        or (mixture.leaves[name].shuffle == "blocks") != state.run.sources[name].in_blocks
    ]
