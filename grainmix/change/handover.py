"""Handing records from the sources that had them to the sources that have them now.

A source that is removed or redrawn leaves a former view: its order and its cursors. A new view
inherits the former views that it overlaps, and `state.ledger` tells what those delivered. Sources
that are in the mixture together inherit nothing from each other.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from grainmix.change import refusals
from grainmix.change.facts import SourceFacts
from grainmix.change.views import (
    check_change,
    differences,
    has_same_data,
    overlaps,
    view_of,
    with_known_filter,
)
from grainmix.recipe.mixture import Mixture
from grainmix.state.cursors import progress_of, return_pending
from grainmix.state.holdout import has_same_draw
from grainmix.state.ledger import with_ancestors
from grainmix.state.model import Cursor, LaneState, Run, SourceState, State, View
from grainmix.state.overlap import conditions, filter_text, holders, may_overlap
from grainmix.state.progress import Progress
from grainmix.state.selection import part_of


class AllLanes(NamedTuple):
    """What the hosts have told each other of their lanes, by source. A whole state needs none."""

    frontiers: Mapping[str, int] = {}
    progress: Mapping[str, Progress] = {}
    lowest: Mapping[str, int] = {}
    """See `pruning.lowest_positions`."""

    def renamed(self, renames: Mapping[str, str]) -> "AllLanes":
        parts: list[Mapping[str, Any]] = list(self)
        return AllLanes(*({renames.get(k, k): v for k, v in part.items()} for part in parts))

    def progress_of(self, state: State, name: str) -> Progress:
        if state.is_whole:
            return progress_of(state.lanes.values(), name)
        if name not in self.progress:
            raise refusals.NeedsAllLanes(name)
        return self.progress[name]

    def view_of(self, state: State, name: str, number: int) -> View:
        """A source as it stands now, under the id `number`."""
        progress = _without_unbegun(self.progress_of(state, name), state.run)
        return View(number, name, state.step, with_known_filter(state.run, name), progress)


class Handover(NamedTuple):
    """What a change does to the views of a run."""

    run: Run
    """With the new former views. The sources in `views` are still as they were."""
    views: Mapping[str, SourceState] = {}
    """The sources that begin a view. Their ids, seeds and orders are yet to be set."""
    starts: Mapping[str, int] = {}
    """The position at which each of those begins."""
    edits: Mapping[str, Sequence[str]] = {}
    """For each source that replaces its view or inherits records, the keys that were edited."""
    donors: Mapping[str, Sequence[View]] = {}
    """For each of those, the latest views that it inherits."""
    notes: Sequence[str] = ()

    def lane(self, lane: LaneState, number: int) -> LaneState:
        """A lane with a cursor at the start of each new view. Counts go on."""
        if not self.views:
            return lane
        if any(piece[0] in self.views for piece in lane.pending):
            lane = return_pending(lane)
        cursors = dict(lane.cursors)
        for name in self.views:
            counts = cursors.get(name, Cursor(0)).counts
            cursors[name] = Cursor(self.starts.get(name, 0) + number, counts=counts)
        return lane._replace(cursors=cursors)


def with_released_holdouts(run: Run) -> Run:
    """If a source holds out fewer records than its former views did, those hold out fewer too."""

    def released(view: View) -> View:
        now, then = run.sources.get(view.name), view.source
        if not (now and has_same_draw(now.fingerprint, then.fingerprint)):
            return view
        size, before = (part_of(source.selection, "holdout").size for source in (now, then))
        selection = then.selection.replace(f"holdout:{before}:", f"holdout:{min(size, before)}:")
        return replace(view, source=replace(then, selection=selection))

    return replace(run, formers=tuple(map(released, run.formers))) if run.formers else run


def may_have_read(state: State) -> bool:
    run = state.run
    is_imported = any(change.cause == "import" for change in run.log[:1])
    return bool(run.log) and bool(state.step or is_imported or not run.settings.is_in_step)


def hand_over(
    state: State,
    wanted: Mapping[str, SourceFacts],
    needed: Collection[str],
    mixture: Mixture,
    others: AllLanes,
) -> Handover:
    """Works out which of the `wanted` sources begin a new view, and what each inherits."""
    run = state.run
    views = {name: view_of(mixture.leaves[name], found) for name, found in wanted.items()}
    held = {
        n: s for n, s in run.sources.items() if run.is_bound(n) and not s.lineage.is_handed_over
    }
    parked = [n for n, s in held.items() if n not in needed and not s.fingerprint.is_sequential]
    edits = _edits(run, held, views, parked, mixture)
    is_moving = bool(edits) or any(held[name].share for name in parked)
    new = [name for name in views if name not in held and (is_moving or _is_new(run, name, views))]
    if not (is_moving and any(held[name].share for name in parked)) and not new:
        run, edits = _refiltered_in_place(run, views, edits, mixture)
    begun = {name: views[name] for name in (*edits, *new)}
    if not begun:
        return Handover(run)
    notes = overlaps(views, begun)
    if not may_have_read(state):
        return Handover(run, begun, {}, edits, notes=notes)

    def is_donor(name: str) -> bool:
        source = with_known_filter(run, name)
        heirs = (view for n, view in begun.items() if "restart" not in edits.get(n, ()))
        return any(may_inherit(view, source) for view in heirs)

    rough = (
        n
        for n in parked
        if any(may_overlap(v, replace(held[n], filter="")) for v in begun.values())
    )
    ending = [
        *filter(is_donor, rough),
        *(n for n in edits if not held[n].fingerprint.is_sequential),
    ]
    ended = {
        name: others.view_of(state, name, k) for k, name in enumerate(ending, run.former_count)
    }
    formers = _voided([*run.formers, *ended.values()], ended, edits, held)
    count, starts, donors, used = run.former_count + len(ended), {}, {}, set[int]()
    stayers = [
        (views[name], {*source.lineage.inherits, *([ended[name].id] if name in ended else [])})
        for name, source in held.items()
        if name in views and "restart" not in edits.get(name, ())
    ]
    for name, view in begun.items():
        old = run.sources.get(name)
        is_restarted = old and run.is_bound(name) and old.lineage.restart != view.lineage.restart
        own = None if is_restarted else ended.get(name)
        inherited = [] if is_restarted else inherited_views(name, view, own, formers, stayers)
        used.update(former.id for former in inherited)
        if inherited:
            is_capped = mixture.cap(name, 1 << 30) is not None or mixture.stop != "never_exhausted"
            view, first, donors[name] = _heir(view, own, inherited, is_capped)
            size = view.sample.size if view.sample else view.fingerprint.size
            refusals.check_cap(name, mixture.cap(name, size), size, first, view.lineage.ceiling)
            starts[name] = first * size
        settled = 0
        if old and run.is_bound(name) and not old.fingerprint.is_sequential:
            progress = ended[name].progress if name in ended else others.progress_of(state, name)
            settled = old.totals.settled + progress.settled
        if inherited or (old and run.is_bound(name)):
            offset = starts.get(name, 0) - settled
            view = replace(view, lineage=replace(view.lineage, number=count, offset=offset))
            edits.setdefault(name, ["restart"] * bool(is_restarted))
        begun[name] = view

    idle = {view.id for name, view in ended.items() if name in parked and view.id not in used}
    sources = dict(run.sources)
    for name in (name for name in parked if name in ended and ended[name].id not in idle):
        lineage = replace(held[name].lineage, inherits=(), follows=None, is_handed_over=True)
        sources[name] = replace(held[name], lineage=lineage)
    kept = tuple(view for view in formers if view.id not in idle)
    run = replace(run, sources=sources, formers=kept, former_count=count)
    return Handover(run, begun, starts, edits, donors, notes)


def _edits(
    run: Run,
    held: Mapping[str, SourceState],
    views: Mapping[str, SourceState],
    parked: Sequence[str],
    mixture: Mixture,
) -> dict[str, list[str]]:
    """The sources that have been read and cannot keep their views, with the keys that say so."""
    edits = {}
    for name in (name for name in views if name in held):
        check_change(name, held[name], mixture.leaves[name], views)
        if keys := differences(held[name], views[name]):
            edits[name] = keys
    ending = [*(held[name] for name in (*parked, *edits)), *(view.source for view in run.formers)]
    for name in (name for name in views if name in held and name not in edits):
        view, known = views[name], held[name].fingerprint.stop
        added = replace(view, fingerprint=replace(view.fingerprint, start=known), sample=None)
        if view.fingerprint.stop > known and any(may_inherit(added, other) for other in ending):
            edits[name] = ["path"]  # it adopts files that another source has read
    return edits


def _is_new(run: Run, name: str, views: Mapping[str, SourceState]) -> bool:
    """For a source that has read nothing under its present view: whether that view is another."""
    old, view = run.sources.get(name), views[name]
    if old is None or old.lineage.is_handed_over or old.fingerprint != view.fingerprint:
        return True
    return old.sample != view.sample or bool(differences(old, view))


def _refiltered_in_place(
    run: Run, views: Mapping[str, SourceState], edits: dict[str, list[str]], mixture: Mixture
) -> tuple[Run, dict[str, list[str]]]:
    """A source whose cap lies inside a pass cannot take a new order.

    If only its filter or sample was edited, and no other source takes part, it keeps its cursors.
    """
    sources, rest = dict(run.sources), {}
    for name, keys in edits.items():
        old, view = sources[name], views[name]
        is_inside = (mixture.cap(name, old.size) or 0) % old.size
        is_alone = not any(may_overlap(view, sources[n]) for n in edits if n != name)
        if {"filter", "sample"}.issuperset(keys) and is_inside and is_alone:
            filters = (with_known_filter(run, name).filter, view.filter)
            both = dict.fromkeys(a for text in filters for a in conditions(text) or ((),))
            sources[name] = replace(old, filter=filter_text(tuple(both)))
        else:
            rest[name] = keys
    return replace(run, sources=sources) if rest != edits else run, rest


def may_inherit(view: SourceState, former: SourceState) -> bool:
    """Whether both may have a record in common, and `view` has not restarted since."""
    return former.lineage.restart >= view.lineage.restart and has_same_data(view, former)


def _without_unbegun(progress: Progress, run: Run) -> Progress:
    """Counts as unread the open records of which surely no token was delivered.

    Lanes share a record only by whole rows, but `balance_steps` may deliver its end first.
    """
    history = [run.settings, *(change.settings for change in run.log)]
    is_orderly = not any((settings.balance_steps or 1) > 1 for settings in history) and not any(
        '"seq_len"' in change.mixture for change in run.log
    )
    row = min(settings.seq_len or 0 for settings in history) * is_orderly
    unread = {
        position
        for position, spans in progress.spans.items()
        if not run.settings.cuts_records
        or (spans[0][0] == 0 and spans[0][1] < row and not spans[1:])
    }
    strides = (*progress.strides, *((position, position + 1, 1) for position in sorted(unread)))
    pieces = tuple(piece for piece in progress.pieces if piece[0] not in unread)
    return replace(progress, strides=strides, pieces=pieces)


def _voided(
    formers: list[View],
    ended: Mapping[str, View],
    edits: Mapping[str, Sequence[str]],
    held: Mapping[str, SourceState],
) -> list[View]:
    """Sets aside the views of restarted sources, and those that only they had inherited."""
    restarted = [name for name in ended if "restart" in edits.get(name, ())]
    void = {k for name in restarted for k in (ended[name].id, *held[name].lineage.inherits)}
    void -= {k for name, s in held.items() if name not in restarted for k in s.lineage.inherits}
    return [replace(view, is_void=True) if view.id in void else view for view in formers]


def inherited_views(
    name: str,
    view: SourceState,
    own: View | None,
    formers: Sequence[View],
    stayers: Sequence[tuple[SourceState, set[int]]],
) -> list[View]:
    """The former views whose deliveries count for `view`, the new view of source `name`."""

    def is_taken(former: View) -> bool:
        """Whether the common records stay with the sources that had them."""
        keepers = [source for source, ids in stayers if former.id in ids and source is not view]
        cases = holders(view, [former.source, *keepers]) if keepers else {frozenset([0])}
        return frozenset([0]) not in cases

    def counts(former: View) -> bool:
        if former.name == name:
            return former.source.lineage.restart == view.lineage.restart
        return may_inherit(view, former.source) and not is_taken(former)

    if own and all(holders(view, [own.source])):
        ids = [own.id]
    else:
        ids = [former.id for former in formers if not former.is_void and counts(former)]
    return [f for f in with_ancestors(formers, ids) if may_overlap(view, f.source)]


def _heir(
    view: SourceState, own: View | None, inherited: Sequence[View], is_capped: bool
) -> tuple[SourceState, int, list[View]]:
    """`view` with its lineage, the pass that it begins with, and the latest of what it inherits."""
    older = {k for former in inherited for k in former.source.lineage.inherits}
    latest = [former for former in inherited if former.id not in older]
    lows = [former.open_passes.start for former in inherited]
    place = next((k for k, former in enumerate(inherited) if own and former.id == own.id), None)
    first = min(
        lows[place] if place in case else max((lows[k] for k in case), default=0)
        for case in holders(view, [former.source for former in inherited]) or [frozenset[int]()]
    )
    under_way = 0 if is_capped else min(former.open_passes.start for former in latest)
    tops = [max(former.open_passes.stop, former.source.lineage.ceiling) for former in inherited]
    are_independent = _are_independent(inherited)
    lineage = replace(
        view.lineage,
        inherits=tuple(former.id for former in inherited),
        follows=None if place is None else inherited[place].id,
        joined_at=under_way * (under_way > first),
        ceiling=sum(f.open_passes.stop for f in inherited) if are_independent else max(tops),
    )
    return replace(view, lineage=lineage), max(first, under_way), latest


def _are_independent(views: Sequence[View]) -> bool:
    """Whether two of the views may have read a record each by itself, so that passes add up."""
    overlapping: dict[tuple[int, int], bool] = {}
    kinds: dict[object, int] = {}
    marks = [(view.source.fingerprint, view.source) for view in views]
    kind = [
        kinds.setdefault((m.digest, m.samples, s.filter, s.sample), len(kinds)) for m, s in marks
    ]
    for at, later in enumerate(views):
        known = set(later.source.lineage.inherits)
        for k in (k for k in range(at) if views[k].id not in known):
            if (pair := (kind[k], kind[at])) not in overlapping:
                overlapping[pair] = may_overlap(views[k].source, later.source)
    return any(overlapping.values())
