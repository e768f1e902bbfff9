"""Forgetting a former view once the cursors of its heirs say all that it said."""

from collections.abc import Mapping
from dataclasses import replace

from grainmix.state.cursors import progress_of
from grainmix.state.model import Run, SourceState, State, View
from grainmix.state.overlap import holders
from grainmix.state.selection import part_of


def lowest_positions(state: State) -> dict[str, int]:
    """For each source that inherits, the first position that these lanes are not done with."""
    heirs = (name for name, source in state.run.sources.items() if source.lineage.inherits)
    return {name: progress_of(state.lanes.values(), name).lowest for name in heirs}


def unfinished_heirs(state: State) -> set[str]:
    """The sources of which these lanes may still meet records that were delivered before."""
    lowest = lowest_positions(state).items()
    return {name for name, position in lowest if not _is_past(state.run.sources[name], position)}


def _is_past(source: SourceState, position: int) -> bool:
    return source.order.passes.place(position)[0] >= source.lineage.ceiling


def pruned(run: Run, lowest: Mapping[str, int]) -> Run:
    """`run` without the views whose passes are over. The batches that follow stay the same.

    Args:
        lowest: The `lowest_positions` over all lanes.
    """
    past = frozenset(
        name
        for name, source in run.sources.items()
        if name in lowest and _is_past(source, lowest[name])
    )
    if not past:
        return run
    if past not in run.prunings:
        gone = {view.id for view in run.formers if _is_over(view, run, past)}
        kept = (view for view in run.formers if view.id not in gone)
        run.prunings[past] = replace(
            run,
            sources={name: _without(source, gone) for name, source in run.sources.items()},
            formers=tuple(replace(view, source=_without(view.source, gone)) for view in kept),
        )
    return run.prunings[past]


def _is_over(view: View, run: Run, past: frozenset[str]) -> bool:
    """Whether each of the view's records has exactly one heir, which is past what it inherited."""
    heirs = {n: s for n, s in run.sources.items() if view.id in s.lineage.inherits}
    if not heirs.keys() <= past or any(source.lineage.joined_at for source in heirs.values()):
        return False
    held = part_of(view.source.selection, "holdout")
    keepers = (s for s in run.sources.values() if s.fingerprint == view.source.fingerprint)
    if held.size and not any(part_of(s.selection, "holdout") == held for s in keepers):
        return False
    return all(len(found) == 1 for found in holders(view.source, list(heirs.values())))


def _without(source: SourceState, gone: set[int]) -> SourceState:
    lineage = source.lineage
    if gone.isdisjoint(lineage.inherits):
        return source
    inherits = tuple(k for k in lineage.inherits if k not in gone)
    follows = None if lineage.follows in gone else lineage.follows
    return replace(source, lineage=replace(lineage, inherits=inherits, follows=follows))
