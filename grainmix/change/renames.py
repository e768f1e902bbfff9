"""A source that has only a new name keeps its view, and so its id, its order and its batches."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from grainmix.change import refusals
from grainmix.change.facts import SourceFacts
from grainmix.recipe.mixture import Mixture
from grainmix.state.model import Run, SourceState, State
from grainmix.state.selection import part_of
from grainmix.state.table import Tally

T = TypeVar("T")


def find_renames(run: Run, wanted: Mapping[str, SourceFacts], mixture: Mixture) -> dict[str, str]:
    """From old name to new, where the old name is gone and the fingerprint and filter are equal."""

    def identity(source: SourceFacts | SourceState) -> str:
        return source.fingerprint.digest + part_of(source.selection, "filter").digest

    gone: dict[str, list[str]] = defaultdict(list)
    for name, source in run.sources.items():
        if name not in wanted and run.is_bound(name) and not source.lineage.is_handed_over:
            gone[identity(source)].append(name)
    new: dict[str, list[str]] = defaultdict(list)
    for name, found in wanted.items():
        fingerprint = found.fingerprint
        earlier = [run.sources[old].fingerprint for old in gone.get(identity(found), ())]
        if not (run.is_bound(name) or found.is_opaque) and any(
            map(fingerprint.has_content_of, earlier)
        ):
            new[identity(found)].append(name)
    renames = {}
    for digest, names in new.items():
        former = [name for name in gone[digest] if run.sources[name].share] or gone[digest]
        if set(names) <= run.sources.keys() and set(former) <= mixture.leaves.keys():
            continue  # both were in the file already, and its weights move from one to the other
        refusals.check_rename(former, names)
        if len(former) == len(names) == 1:  # a split or a merge is a handover
            renames[former[0]] = names[0]
    return renames


def renamed(state: State, renames: Mapping[str, str]) -> State:
    if not renames:
        return state

    def under_new_names(values: Mapping[str, T]) -> dict[str, T]:
        """Drops an unstarted source that already has the new name."""
        return {renames.get(k, k): v for k, v in values.items() if k not in renames.values()}

    sources = under_new_names(state.run.sources)
    tables = Tally(state).tables
    rows = under_new_names(tables[0].rows)
    lanes = {
        k: lane._replace(
            pending=tuple((renames.get(p[0], p[0]), p[1], p[2], p[3]) for p in lane.pending),
            cursors=replace(table, rows=rows),
        )
        for (k, lane), table in zip(sorted(state.lanes.items()), tables, strict=True)
    }
    formers = tuple(replace(v, name=renames.get(v.name, v.name)) for v in state.run.formers)
    return State(replace(state.run, sources=sources, formers=formers), lanes)
