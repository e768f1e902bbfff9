"""The one way in which a run changes: a pure function from a state and a target to a state.

Resuming, `update()`, a watched file and the schedule all come through `operate`.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from grainmix.state import refusals
from grainmix.state.backlog import new_lane, redeal, return_pending
from grainmix.state.model import (
    BUDGET,
    CUTTING,
    Change,
    Cursor,
    Fingerprint,
    LaneState,
    Run,
    Settings,
    SourceState,
    State,
)
from grainmix.state.order import derive_seed
from grainmix.state.report import Report, compare
from grainmix.state.target import Target, outline

T = TypeVar("T")

MAX_LOG_ENTRIES = 1000
MAX_LOG_BYTES = 8 << 20


def begin(target: Target, lanes: tuple[int, ...]) -> tuple[State, Report]:
    """The state of a new run: surgery on one that has no sources."""
    empty = Run(target.settings, target.unit, target.stop, {}, "", "", ())
    return operate(State(empty, {k: new_lane(empty, k) for k in lanes}), target, lanes, "start")


def operate(
    state: State, target: Target, lanes: tuple[int, ...], cause: str
) -> tuple[State, Report]:
    """Carries `state` over to `target`, for a host that runs `lanes`.

    Every token that was owed stays owed. With nothing changed, the state comes back equal.

    Raises:
        GrainmixError: The change cannot be honoured.
    """
    old = state.run
    refusals.check_settings(old.settings, target.settings)
    refusals.check_target(target)
    dealt = old.settings.lanes != target.settings.lanes
    refusals.check_lanes(state, range(old.settings.lanes) if dealt else lanes)

    renames = _renames(old, target)
    state = _renamed(state, renames)
    run = Run(
        settings=_settings(old.settings, target.settings),
        unit=target.unit,
        stop=target.stop,
        sources=_sources(state.run, target),
        recipe=target.recipe.digest,
        file_digest=target.file_digest,
        log=old.log,
    )
    edited = run.recipe != old.recipe or any(
        source.fingerprint != run.sources[name].fingerprint
        for name, source in state.run.sources.items()
    )
    report = compare(state, run, target, cause, renames, edited)
    if edited and cause != "start":
        refusals.check_policy(old, target, report)

    after = State(run, {k: _fit(lane, k, state.run, run) for k, lane in state.lanes.items()})
    if dealt:
        after = redeal(after, target.settings.lanes)
    run = after.run
    entry = Change(
        state.step,
        cause,
        report.describe(with_places=False),
        target.recipe.text,
        target.recipe.file,
        run.settings,
        renames,
    )
    if edited or run.settings.essential != old.settings.essential:
        run = logged(run, entry)
    else:  # paths are no change, but tools that read the log need the current ones
        last = replace(run.log[-1], mixture=entry.mixture, file=entry.file)
        run = replace(run, log=(*run.log[:-1], last))
    return State(run, after.lanes).only(lanes), report


def logged(run: Run, change: Change) -> Run:
    """`run` with one more entry in its log, less the oldest ones if the log is full."""
    # Sized by names, not by the entries' text: paths may differ between hosts, logs may not.
    entry_bytes = 500 + sum(200 + len(name) for name in run.sources)
    entry_bytes += 100 * change.mixture.count('"weights":')
    keep = max(1, min(MAX_LOG_ENTRIES, MAX_LOG_BYTES // entry_bytes))
    return replace(run, log=(*run.log, change)[-keep:])


def source_seed(seed: int | None, name: str, fingerprint: Fingerprint) -> int | None:
    """The seed that a new source gets in a run with `seed`, or None if it is not shuffled."""
    shuffled = fingerprint.reading.get("shuffle") != "false"
    return derive_seed(seed, "source", name) if shuffled else None


def _settings(saved: Settings, wanted: Settings) -> Settings:
    """A run keeps its tokenizer on record even while no source needs one."""
    if wanted.tokenizer is None:
        keys = ("tokenizer", "tokenizer_name", "add_bos", "add_eos")
        return replace(wanted, **{key: getattr(saved, key) for key in keys})
    return wanted


def _renames(run: Run, target: Target) -> dict[str, str]:
    """From old name to new, where the old name is gone and the fingerprint is equal."""
    gone: dict[str, list[str]] = defaultdict(list)
    for name, source in run.sources.items():
        if name not in target.sources and run.is_bound(name):
            gone[source.fingerprint.digest].append(name)
    new: dict[str, list[str]] = defaultdict(list)
    for name, wanted in target.sources.items():
        if not run.is_bound(name) and wanted.fingerprint.digest in gone:
            new[wanted.fingerprint.digest].append(name)
    renames = {}
    for digest, names in new.items():
        former = [name for name in gone[digest] if run.sources[name].share] or gone[digest]
        if (
            set(names) <= run.sources.keys()
            and set(former) <= outline(target.recipe.text).leaves.keys()
        ):
            continue  # both were in the file already, and its weights move from one to the other
        refusals.check_rename(former, names)
        renames[former[0]] = names[0]
    return renames


def _renamed(state: State, renames: Mapping[str, str]) -> State:
    if not renames:
        return state

    def under_new_names(values: Mapping[str, T]) -> dict[str, T]:
        """A source that waited under the new name had read nothing, and gives way."""
        return {renames.get(k, k): v for k, v in values.items() if k not in renames.values()}

    sources = under_new_names(state.run.sources)
    lanes = {
        k: lane._replace(
            pending=tuple((renames.get(p[0], p[0]), p[1], p[2], p[3]) for p in lane.pending),
            cursors=under_new_names(lane.cursors),
        )
        for k, lane in state.lanes.items()
    }
    return State(replace(state.run, sources=sources), lanes)


def _sources(run: Run, target: Target) -> dict[str, SourceState]:
    """The target's sources, and every other that the run ever had, parked."""
    sources = {name: replace(source, share=0.0) for name, source in run.sources.items()}
    ids = itertools.count(1 + max((source.id for source in sources.values()), default=-1))
    for name, wanted in target.sources.items():
        source = sources.get(name)
        if source and run.is_bound(name):
            refusals.check_fingerprint(name, source.fingerprint, wanted.fingerprint)
        else:
            seed = source_seed(target.settings.seed, name, wanted.fingerprint)
            source = SourceState(source.id if source else next(ids), seed, wanted.fingerprint)
        sources[name] = replace(
            source, started=source.started or wanted.share > 0, **wanted._asdict()
        )
    return sources


def _fit(lane: LaneState, number: int, old: Run, new: Run) -> LaneState:
    """One lane, brought in line with the new run."""
    recut = any(getattr(old.settings, k) != getattr(new.settings, k) for k in CUTTING + BUDGET)
    returning = {
        name
        for name, source in old.sources.items()
        if recut or not new.sources[name].share or new.sources[name].overflow != source.overflow
    }
    lane = return_pending(lane, returning)
    cursors = {name: lane.cursors.get(name) or Cursor(number) for name in new.sources}
    for name, cursor in cursors.items():
        if cursor.credit and (old.unit != new.unit or not new.sources[name].share):
            cursors[name] = cursor._replace(credit=0)
    return lane._replace(cursors=cursors)
