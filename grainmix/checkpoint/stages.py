"""Saving and restoring a Grain iterator that has one of ours inside it.

We keep the shell beside our state, with a hole where ours stood, or one hole for each worker of
`mp_prefetch`.
"""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from grainmix.change import refusals
from grainmix.change.backlog import split_unread
from grainmix.change.planner import plan
from grainmix.change.report import Report
from grainmix.errors import GrainmixError
from grainmix.loader.saved import Saved, read_checkpoint
from grainmix.loader.shell import (
    HOLE,
    WORKERS,
    holds_or_divides,
    refusal_of_change,
    replaced,
    stages_of,
    take_apart,
)
from grainmix.order.blocks import decode_blocks
from grainmix.order.eras import Int64s
from grainmix.state import codec
from grainmix.state.fingerprint import Fingerprint
from grainmix.state.mixtures import in_force, outline
from grainmix.state.model import Cause, Run, SourceState, State


class _Parts(NamedTuple):
    """A Grain iterator's state, taken apart."""

    shell: Any
    state: State
    """This host's state. With workers, it has the lanes of all of them."""

    @property
    def has_workers(self) -> bool:
        return any(WORKERS in stage for stage in stages_of(self.shell))


class _Opened(NamedTuple):
    """What the planner asks of an open source, as a state tells it."""

    fingerprint: Fingerprint
    keeps_records_whole: bool
    random_access: bool
    blocks: Int64s
    selection: str
    is_opaque: bool = False
    is_token_file: bool = False

    @classmethod
    def of(cls, source: SourceState) -> "_Opened":
        blocks = decode_blocks(source.blocks) if source.blocks else np.zeros(0, np.int64)
        is_whole = source.overflow is not None
        return cls(source.fingerprint, is_whole, not source.in_blocks, blocks, source.selection)

    def exact_cap(self, order: object, cap: object) -> None:
        """Only the iterator, which has the fields, can work this out."""


def snapshot(iterator: Any) -> Saved:
    shell, state = _split(iterator.get_state())
    stages = dict.fromkeys(state.lanes, {"lanes": list(state.lanes), "shell": shell})  # noqa: RUF024
    return Saved.of_host(state, state.lanes, not state.is_whole, None if shell == HOLE else stages)


def restore(iterator: Any, directory: str | os.PathLike[str]) -> None:
    """Restores Grain's stages and our iterator, whose mixture is read from its present state."""
    try:
        present = iterator.get_state()
    except GrainmixError:
        # A new run cannot begin, perhaps because files that the saved run has finished are gone.
        saved = read_checkpoint(directory)
        if any(holds_or_divides(stage["shell"]) for stage in saved.stages.values()):
            raise
        shell = next((stage["shell"] for stage in saved.stages.values()), HOLE)
        iterator.set_state(_filled(shell, [saved.state]))
        return
    now = _split(present)
    wanted = now.state.run

    def lanes(run: Run) -> Iterable[int]:
        same = run.settings.lanes == wanted.settings.lanes
        return now.state.lanes if same else range(run.settings.lanes)

    saved = read_checkpoint(directory, lanes)
    state = saved.state
    refusals.check_settings(state.run.settings, wanted.settings)
    stages = [saved.stages.get(k) or {"lanes": [], "shell": HOLE} for k in state.lanes]
    unchanged = stages[0]["lanes"] == list(now.state.lanes)
    planned = report = None
    if now.has_workers or any(holds_or_divides(stage["shell"]) for stage in stages):
        planned, report = _plan(state, now.state)
        unchanged &= planned.run.digest == state.run.digest
    if not unchanged:
        for stage in stages:
            _check_holds_nothing(stage["shell"])
    shell = stages[0]["shell"]
    if _form(shell) != _form(now.shell):
        _check_holds_nothing(shell)
        shell = now.shell
    states = [state]
    if now.has_workers:
        # A worker reports the state that it was given until it delivers, so the change is made
        # here: states from before and after it could not be saved together.
        if planned and report and not unchanged:
            state = planned
            report.log()
        states = (
            [state] if wanted.settings.is_in_step else [state.only([k]) for k in now.state.lanes]
        )
    iterator.set_state(_filled(shell, states))


def _filled(shell: Any, states: Iterable[State]) -> Any:
    dumped = map(codec.dump, states)
    return replaced(shell, lambda part: next(dumped) if part == HOLE else part)


def _plan(saved: State, now: State) -> tuple[State, Report]:
    """The resume that the iterator will make, as far as its present state `now` can tell.

    The iterator itself goes on to check the files, in a worker if it has any.
    """
    given = outline(now.run.log[-1].mixture, now.run.log[-1].file)
    mixture, found = in_force(saved.run, given, outline), dict(now.run.sources)
    for name, source in saved.run.sources.items():
        has_grown = name in found and len(found[name].fingerprint.files) > len(
            source.fingerprint.files
        )
        if has_grown or mixture is not given:
            found[name] = source
    settings = replace(now.run.arguments, even_end=saved.run.settings.even_end)
    opened = {name: _Opened.of(source) for name, source in found.items()}
    return plan(saved, mixture, settings, opened, Cause.RESUME, now.lanes, given)


def _split(whole: Any) -> _Parts:
    shell, found = take_apart(whole)
    workers = max((len(stage.get(WORKERS, ())) for stage in stages_of(shell)), default=0)
    if len(found) != max(workers, 1):
        raise GrainmixError(
            f"the iterator has {len(found)} grainmix iterators inside it. Give one that is made "
            "from one Loader or mix(), and save any other as an item of its own."
        )
    states = [codec.load(data) for data in found]
    if len(states) > 1:
        states = [split_unread(state, workers) for state in states]
        states = [s.only([sorted(s.lanes)[w % len(s.lanes)]]) for w, s in enumerate(states)]
    run = max(states, key=lambda state: state.step).run
    if any(state.run.digest != run.digest for state in states):
        raise GrainmixError("the iterator interleaves different mixtures. Make them one mixture.")
    for stage in stages_of(shell):
        if WORKERS in stage:  # a change may give an exhausted worker more; if not, it ends again
            stage["exhausted"] = [0] * workers
    return _Parts(shell, State(run, {k: v for state in states for k, v in state.lanes.items()}))


def _check_holds_nothing(shell: Any) -> None:
    if refusal := refusal_of_change(shell):
        raise refusal


def _form(shell: Any) -> list[Any]:
    """Equal for shells of the same stages and number of workers."""
    return [(sorted(stage), len(stage.get(WORKERS, ()))) for stage in stages_of(shell)]
