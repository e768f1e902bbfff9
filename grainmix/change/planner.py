"""The one way in which a run starts or changes: a pure function from a state to a state.

A start, a resume, `update()`, `watch`, `set_shares()` and the schedule all come through `plan`.
"""

import functools
import itertools
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from grainmix.change import edits, refusals, steering
from grainmix.change.backlog import new_lane
from grainmix.change.dealing import redeal
from grainmix.change.facts import SourceFacts
from grainmix.change.handover import (
    AllLanes,
    Handover,
    hand_over,
    may_have_read,
    with_released_holdouts,
)
from grainmix.change.late_starts import check_late_starts
from grainmix.change.renames import find_renames, renamed
from grainmix.change.reorder import position_of_cap, reordered, resampled
from grainmix.change.report import Report, compare
from grainmix.change.views import source_seed, view_of
from grainmix.order.blocks import decode_blocks, encode_blocks
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.schedule import SHAPE
from grainmix.recipe.source import Source
from grainmix.state.cursors import picks_after, return_pending
from grainmix.state.holdout import has_same_draw
from grainmix.state.log import logged
from grainmix.state.mixtures import file_digest, mixture_text, recipe_digest
from grainmix.state.model import Cause, Change, Cursor, LaneState, Run, SourceState, State
from grainmix.state.pruning import lowest_positions, pruned
from grainmix.state.selection import kept_size, part_of, rules_of
from grainmix.state.settings import BUDGET, CUTTING, Settings
from grainmix.state.table import Tally

_LEAST_SHARE = 1e-30  # Grain turns the ratio of the largest weight to the smallest into an int


def plan(
    saved: State | None,
    mixture: Mixture,
    settings: Settings,
    found: Mapping[str, SourceFacts],
    cause: Cause,
    lanes: Iterable[int] | None = None,
    given: Mixture | None = None,
    others: AllLanes = AllLanes(),  # noqa: B008
    keeps_views: bool = False,
) -> tuple[State, Report]:
    """The state from which a run goes on with `mixture` and `settings`, and what that changes.

    No token is skipped or repeated, including those in packing buffers. With nothing changed, the
    state comes back equal.

    Args:
        saved: None for a new run.
        mixture: Its `fixed_shares` apply only if the cause is `SET_SHARES`.
        settings: As the loader was given them. The schedule may override the shape of a batch.
        found: The sources that `mixture` needs from the saved step on.
        lanes: The lanes that this host runs. The default is those of `saved`, or else all.
        given: The loader's own mixture, if `mixture` came from an `update()`.
        keeps_views: Whether every source keeps its order and cursors, whatever is edited.

    Raises:
        GrainmixError: The change cannot be honoured.
    """
    lanes = tuple(lanes or (saved.lanes if saved else range(settings.lanes)))
    empty = Run(settings, "records", mixture.stop, {}, "", "", ())
    state = saved or State(empty, {k: new_lane(empty, k) for k in lanes})
    old, step = state.run, state.step
    had_ended = old.settings.is_in_step and all(lane.ended for lane in state.lanes.values())
    arguments, tokens = settings, steering.tokens_before(step, old, mixture, settings)
    settings = steering.shaped(arguments, mixture, step, tokens)
    refusals.check_settings(old.settings, settings)
    is_redealt = old.settings.lanes != settings.lanes
    if is_redealt:
        refusals.check_redeal(old, settings.lanes)
    refusals.check_lanes(state, range(old.settings.lanes) if is_redealt else lanes)

    # Settle which sources are wanted, under which names, and what the weights count.
    given = given or mixture
    mixture = mixture if cause.keeps_mixture else steering.steered(mixture, old)
    # Under mix(), hosts are at different steps, and must still have the same sources.
    needed = mixture.needed(step if settings.is_in_step else 0, tokens)
    wanted = {name: found[name] for name in needed if name in found}
    if renames := find_renames(old, wanted, mixture):
        state, others = renamed(state, renames), others.renamed(renames)
        old, mixture = state.run, steering.steered(mixture, state.run)
    mixture = steering.with_unit_of(mixture, wanted)

    # Work out the new run.
    handover = Handover(old)
    if not (cause.keeps_mixture or keeps_views):
        lowest = lowest_positions(state) if state.is_whole else others.lowest
        state = State(pruned(old, lowest), state.lanes)
        emptied = set(mixture.needed(step, tokens)) - found.keys()  # all their files are excluded
        handover = hand_over(state, wanted, set(needed) - emptied, mixture, others)
    sources = _sources(state, handover, wanted, mixture, settings, tokens, others.frontiers, cause)
    run = replace(
        handover.run,
        settings=_settings(old, settings),
        unit="tokens" if mixture.counts_tokens else "records",
        stop=mixture.stop,
        sources=sources,
        token_offset=tokens - step * (settings.positions or 0),
        shares=steering.encode_shares(mixture.fixed_shares, sources),
    )
    run = run if cause.keeps_mixture else with_released_holdouts(run)
    refusals.check_sizes(run, wanted)
    if not (cause is Cause.SCHEDULE or keeps_views):
        check_late_starts(state, run, mixture, wanted, cause)
    text = old.log[-1].mixture if cause.keeps_mixture else mixture_text(mixture)
    if not cause.keeps_mixture:
        own = file_digest(text if given is mixture else mixture_text(given))
        run = replace(run, recipe=recipe_digest(text), file_digest=own)

    # Describe the change, and refuse it if it is a mistake or is not allowed.
    adopted, selected = _adopted(old, run, handover.edits), _selected(old, run)
    is_edit = bool(handover.edits) or _is_reselected(old, selected, adopted)
    is_edit = is_edit or _is_edit(old, run, text, adopted)
    report = compare(state, run, mixture, text, cause, renames, is_edit, handover)
    if not cause.keeps_mixture:
        warnings = edits.review(old, run, mixture, arguments, step, is_edit)
        report = replace(report, warnings=(*warnings, *edits.kept_unit(given, run, wanted)))
    if is_edit and saved:
        edits.check_policy(saved.run, mixture, settings.on_change, report)

    # Bring the lanes in line with the new run, and log the change.
    state = State(old, {k: handover.lane(lane, k) for k, lane in state.lanes.items()})
    if is_redealt:
        owed = {n for n, source in run.sources.items() if source.share and run.unit == old.unit}
        changed = _replanned(old, run)
        ready = {k: _without_pending(lane, changed) for k, lane in state.lanes.items()}
        run, fitted = redeal(State(run, ready), settings.lanes, lanes, owed)
    else:
        fitted = {k: _fit(state.lanes[k], k, old, run) for k in lanes}
    if is_edit or adopted or _alters_batches(old, run, cause):
        as_given = replace(run.settings, **{key: getattr(arguments, key) for key in SHAPE})
        entry = Change(step, cause, report.summary, text, mixture.file, as_given, renames)
        at_tokens = tokens * any(e.clock == "tokens" for e in mixture.schedule)
        redrawn = {n: tuple(v.name for v in handover.donors.get(n, ())) for n in handover.edits}
        entry = replace(entry, adopted=adopted, selected=selected, redrawn=redrawn)
        run = logged(run, replace(entry, at_tokens=at_tokens, after_end=had_ended))
        fitted = {k: lane._replace(ended=False) for k, lane in fitted.items()}
    elif not cause.keeps_mixture:
        # New paths get no log entry, but tools that read the log need the current ones.
        last = replace(run.log[-1], mixture=text, file=mixture.file)
        run = replace(run, log=(*run.log[:-1], last))
    return State(run, fitted), report


def _pairs(old: Run, new: Run) -> Iterator[tuple[str, SourceState, SourceState]]:
    """Each source of the old run, before and after the change."""
    return ((name, source, new.sources[name]) for name, source in old.sources.items())


def _adopted(old: Run, new: Run, redrawn: Container[str]) -> dict[str, int]:
    """How many files each source has gained after its own."""
    return {
        name: len(after.fingerprint.files) - len(before.fingerprint.files)
        for name, before, after in _pairs(old, new)
        if after.fingerprint != before.fingerprint
        and name not in redrawn
        and (old.is_bound(name) or after.fingerprint.adopted > before.fingerprint.adopted)
    }


def _selected(old: Run, new: Run) -> dict[str, str]:
    """The new `selection` of each source whose exclusions, filter or holdout have changed."""
    before = {name: source.selection for name, source in old.sources.items()}
    return {n: s.selection for n, s in new.sources.items() if s.selection != before.get(n, "")}


def _is_reselected(old: Run, selected: Mapping[str, str], adopted: Container[str]) -> bool:
    """Whether a selection has changed, other than in the sizes that adopted files add to."""
    return any(
        name not in adopted or rules_of(selection) != rules_of(old.sources[name].selection)
        for name, selection in selected.items()
    )


def _is_edit(old: Run, new: Run, text: str, adopted: Container[str]) -> bool:
    """Whether the user has changed the mixture, the files of a source, or its kind of order."""
    return new.recipe != old.recipe or any(
        before.fingerprint != after.fingerprint
        # The recipe's digest does not show a "shuffle" that is spelled out.
        or (before.started and before.in_blocks != after.in_blocks and text != old.log[-1].mixture)
        for name, before, after in _pairs(old, new)
        if name not in adopted
    )


def _alters_batches(old: Run, new: Run, cause: Cause) -> bool:
    """Whether settings, shares or orders have changed in a way that the mixture does not tell."""
    is_reset = cause is not Cause.SCHEDULE and new.settings.essential != old.settings.essential
    is_reordered = any(a.started and a.eras != b.eras for _, a, b in _pairs(old, new))
    # A stored run can have had other shares than this release works out from the same mixture.
    is_reweighed = cause is Cause.RESUME and new.settings.is_in_step
    is_reweighed &= any(a.share != b.share for _, a, b in _pairs(old, new))
    return is_reset or is_reordered or is_reweighed or new.shares != old.shares


def own_overflow(
    mixture: Mixture, name: str, found: SourceFacts, default: str | None
) -> str | None:
    """A source's overflow rule, or None for `default`. See `is_guarded` too."""
    if (own := mixture.leaves[name].overflow) or not found.keeps_records_whole:
        return own
    return "drop" if default == "drop" else "truncate"


def is_guarded(source: Source, settings: Settings) -> bool:
    """Whether no `overflow` says what to do with a long answer. A pair cannot be split."""
    if source.overflow and settings.cuts_records:
        return False
    return (source.overflow or settings.overflow) == "split"


def wants_blocks(source: Source, found: SourceFacts) -> bool:
    """Whether a shuffled source is to be in block order, the default without random access."""
    is_default = "shuffle" not in source.model_fields_set
    wanted = source.shuffle == "blocks" or (is_default and not found.random_access)
    return wanted and not found.fingerprint.is_sequential


def _settings(run: Run, wanted: Settings) -> Settings:
    """The settings to save: `even_end` only where it can matter, and the run's last tokenizer."""
    saved, wanted = run.settings, replace(wanted, even_end=wanted.even_end and wanted.lanes > 1)
    if wanted.tokenizer is None:
        keys = ("tokenizer", "tokenizer_name", "add_bos", "add_eos")
        return replace(wanted, **{key: getattr(saved, key) for key in keys})
    return wanted


def _sources(
    state: State,
    handover: Handover,
    wanted: Mapping[str, SourceFacts],
    mixture: Mixture,
    settings: Settings,
    tokens: int,
    frontiers: Mapping[str, int],
    cause: Cause,
) -> dict[str, SourceState]:
    """The wanted sources with their shares at this step, and the run's other sources, parked."""
    run, sizes = handover.run, {name: found.fingerprint.size for name, found in wanted.items()}
    kept = {name: kept_size(size, wanted[name].selection) for name, size in sizes.items()}
    # A source that could not be opened, since all of its files are excluded, has no records.
    shares = mixture.shares(state.step, dict.fromkeys(mixture.leaves, 0) | kept, tokens=tokens)
    live = shares.keys() if settings.is_in_step else sizes.keys()
    records, tally = sum(sizes[name] for name in live), Tally(state)
    ids = itertools.count(1 + max((source.id for source in run.sources.values()), default=-1))

    def ordered(name: str, source: SourceState, found: SourceFacts | None) -> SourceState:
        def start() -> int:
            if name in handover.views or not run.is_bound(name):
                return 0
            if state.is_whole:
                return tally.frontier(name)
            if name not in frontiers:
                raise refusals.NeedsAllLanes(name)
            return frontiers[name]

        # Each source's window gets half of an equal part, and half of a part by size.
        part = (1 / max(len(live), 1) + sizes.get(name, 0) / max(records, 1)) / 2
        if found is None:
            return reordered(
                source, source.fingerprint, None, source.in_blocks, settings, part, start
            )
        is_begun = name in live or run.is_bound(name)
        in_blocks = (
            is_begun and source.seed is not None and wants_blocks(mixture.leaves[name], found)
        )
        firsts = found.blocks if in_blocks or source.blocks else None
        return reordered(source, found.fingerprint, firsts, in_blocks, settings, part, start)

    sources = {
        name: source if name in wanted else replace(ordered(name, source, None), share=0.0)
        for name, source in run.sources.items()
    }
    for name, found in wanted.items():
        source, fingerprint = sources.get(name), found.fingerprint
        share = max(float(shares[name]), _LEAST_SHARE) if name in shares else 0.0
        if cause.keeps_mixture and source and source.share:  # the last plan settled the rest
            sources[name] = replace(source, share=share)
            continue
        selection = _with_saved_draw(source, found)
        if source and source.lineage.is_handed_over and name not in handover.views:
            raise refusals.handed_over(name)
        view = handover.views.get(name)
        if may_have_read(state) and (run.is_bound(name) or (view and view.lineage.inherits)):
            is_same = source and has_same_draw(source.fingerprint, fingerprint)
            held = part_of(source.selection, "holdout").size if source and is_same else 0
            if is_same or (view and view.lineage.inherits):
                refusals.check_holdout(name, held, selection)
        if view or not (source and run.is_bound(name)):
            old = source or SourceState(next(ids), None, fingerprint)
            if view is None:  # it has read nothing, and keeps what it is to inherit
                view = view_of(mixture.leaves[name], found)
                view = replace(view, lineage=old.lineage) if source else view
            seed = source_seed(settings.seed, name, fingerprint, view.lineage)
            source = replace(view, id=old.id, seed=seed, started=old.started, totals=old.totals)
            source = _with_saved_blocks(source, old, found)
        elif not fingerprint.extends(source.fingerprint):
            refusals.check_fingerprint(name, source.fingerprint, fingerprint)
        source = ordered(name, resampled(source, fingerprint.size, selection), found)
        overflow = own_overflow(mixture, name, found, settings.overflow)
        sources[name] = replace(
            source,
            share=share,
            started=source.started or name in shares,
            cap=found.exact_cap(source.order, functools.partial(mixture.cap, name))
            or position_of_cap(source, mixture.cap(name, source.size)),
            overflow=overflow if settings.kind == "rows" else None,
            is_guarded=is_guarded(mixture.leaves[name], settings),
            selection=selection,
        )
    return sources


def _with_saved_blocks(source: SourceState, old: SourceState, found: SourceFacts) -> SourceState:
    """A new view of the old files takes their blocks, since a resume does not open those files."""
    saved, mark = old.fingerprint, found.fingerprint
    pairs = [list(zip(m.files, m.counts, strict=True))[: len(saved.files)] for m in (saved, mark)]
    is_same = pairs[0] == pairs[1] and old.lineage.restart == source.lineage.restart
    if not (old.blocks and old.started and is_same):
        return source
    added = found.blocks[found.blocks >= sum(saved.counts)]
    return replace(source, blocks=encode_blocks(np.append(decode_blocks(old.blocks), added)))


def _with_saved_draw(saved: SourceState | None, found: SourceFacts) -> str:
    """The selection of `found`. If it was opened apart from the run, it gets the run's holdout."""
    size, drawn = part_of(found.selection, "holdout")
    before = part_of(saved.selection if saved else "", "holdout")
    if drawn or not (saved and size <= before.size):
        return found.selection
    kept = before.digest * has_same_draw(saved.fingerprint, found.fingerprint)
    return found.selection.replace(f"holdout:{size}:", f"holdout:{size}:{kept}")


def _fit(lane: LaneState, number: int, old: Run, new: Run) -> LaneState:
    """One lane, brought in line with the new run. A source keeps the credit that it is owed."""
    changed = _replanned(old, new)
    lane = _without_pending(lane, changed)
    cursors = {name: lane.cursors.get(name) or Cursor(number) for name in new.sources}
    for name in changed:
        is_owed = old.unit == new.unit and new.sources[name].share > 0
        cursors[name] = cursors[name]._replace(credit=cursors[name].credit * is_owed, needs=0)
    shares = [{n: s.share for n, s in run.sources.items() if s.share} for run in (old, new)]
    if shares[0] != shares[1]:
        lane = lane._replace(picks=picks_after(lane.picks, lane.turn), turn=0)
    return lane._replace(cursors=cursors)


def _replanned(old: Run, new: Run) -> set[str]:
    """The sources whose records may now give other pieces."""
    shape = ("global_batch_size", *CUTTING, *BUDGET)
    is_recut = old.unit != new.unit or any(
        getattr(old.settings, key) != getattr(new.settings, key) for key in shape
    )
    return {n for n, a, b in _pairs(old, new) if is_recut or _as_planned(a) != _as_planned(b)}


def _without_pending(lane: LaneState, names: Container[str]) -> LaneState:
    return return_pending(lane) if any(piece[0] in names for piece in lane.pending) else lane


def _as_planned(source: SourceState) -> tuple[object, ...]:
    """What decides the pieces that a source's records give."""
    return source.share > 0, source.overflow, source.is_guarded, source.selection
