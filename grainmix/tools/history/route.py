"""Choosing the checkpoints and the logged changes that lead to a past batch."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from grainmix.errors import GrainmixError
from grainmix.state.mixtures import recipe_digest
from grainmix.state.model import Change, State
from grainmix.tools.history.checkpoints import Checkpoint


class Route(NamedTuple):
    """The checkpoint from which a replay starts, and the logged changes that it applies."""

    base: Checkpoint | None
    """None if the replay begins at the start of the run."""
    state: State | None
    changes: list[Change]
    """The change in force at the base, then the later changes."""
    next_checkpoint: State
    """The checkpoint whose log lists those changes."""
    sequel: Sequence[Change]
    """The changes since that checkpoint, which tell what became of names and paths."""


def find_route(
    checkpoints: Sequence[Checkpoint], steps: range, assume_unchanged: bool = False
) -> Route:
    """From the last checkpoint before `steps` to the first one after them."""
    step, later = steps[0], [found for found in checkpoints if found.step > steps[-1]]
    if not (later or assume_unchanged):
        raise GrainmixError(
            f"the last checkpoint is at step {checkpoints[-1].step:,}, so nothing tells whether "
            f"the run was changed before batch {steps[-1]:,}. Wait for a later checkpoint, or "
            "pass --assume-unchanged."
        )
    next_checkpoint = (later[0] if later else checkpoints[-1]).read()
    log, first = next_checkpoint.run.log, next_checkpoint.run.upgraded_at
    _check_release(next_checkpoint, step)
    sequel = _sequel(next_checkpoint, later[-1]) if len(later) > 1 else ()
    for found in reversed(checkpoints):
        if first <= found.step <= step and (at := place_in(log, state := found.read())) is not None:
            return _checked(Route(found, state, _edits(log[at:]), next_checkpoint, sequel))
    if first or log[0].cause != "start":
        raise GrainmixError(
            f"batch {step:,} cannot be replayed: the usable log of the checkpoint at step "
            f"{next_checkpoint.step:,} begins at step {max(first, log[0].step):,}, and no "
            f"checkpoint from there to step {step:,} leads up to it. Give a folder with more of "
            "the run's checkpoints."
        )
    return _checked(Route(None, None, _edits(log), next_checkpoint, sequel))


def _check_release(next_checkpoint: State, step: int) -> None:
    """Refuses a replay through steps that an earlier release made, since its rules differ."""
    release, since = next_checkpoint.run.upgraded_from, next_checkpoint.run.upgraded_at
    if release and (step < since or next_checkpoint.step == since):
        verb = "was made" if step < since else "comes after a checkpoint that was made"
        raise GrainmixError(
            f"batch {step:,} {verb} by grainmix {release}, which draws and packs records by other "
            f"rules. Run this command with grainmix {release}, in an environment of its own, on "
            f"the checkpoints up to step {since:,}."
        )


def _sequel(next_checkpoint: State, latest: Checkpoint) -> Sequence[Change]:
    """The changes after `next_checkpoint`. Empty if `latest` is damaged or on another branch."""
    with suppress(GrainmixError):
        log = latest.read().run.log
        if (at := place_in(log, next_checkpoint)) is not None:
            return log[at + 1 :]
    return ()


def _edits(log: Sequence[Change]) -> list[Change]:
    """The log without its skips, since a replay makes skipped batches like any others."""
    return [log[0], *(change for change in log[1:] if change.cause != "skip")]


def place_in(log: Sequence[Change], state: State) -> int | None:
    """The index in `log` of the last change in `state`, or None if `state` is not of this run."""

    def keys(changes: Sequence[Change]) -> list[object]:
        return [(c.step, c.cause, c.summary, c.shares, c.settings.essential) for c in changes]

    own, whole = keys(state.run.log), keys(log)
    for count in range(min(len(own), len(whole)), 0, -1):
        if own[-count:] == whole[:count]:
            texts = (log[count - 1].mixture, state.run.log[-1].mixture)
            same = len({recipe_digest(text) for text in texts}) == 1
            in_time = all(change.step >= state.step for change in _edits(log[count - 1 :])[1:])
            return count - 1 if same and in_time else None
    return None


def _checked(route: Route) -> Route:
    if any(change.settings.grain_workers > 1 for change in route.changes):
        raise GrainmixError(
            "the run mixed inside the workers of mp_prefetch, which decides the order of their "
            "records, so its steps cannot be replayed. Use mix(workers=...) in its place."
        )
    if any(c.settings.kind == "records" and c.settings.even_end for c in route.changes):
        raise GrainmixError(
            "the hosts of this mix() shared out records, so its steps cannot be replayed. "
            "`grainmix seen` still counts how often each record was delivered."
        )
    for state in filter(None, (route.state, route.next_checkpoint)):
        if len({lane.step for lane in state.lanes.values() if not lane.ended}) > 1:
            raise GrainmixError(
                "the hosts of this mix() were saved at different steps, so a step does not "
                "identify a batch. Save them at the same step."
            )
    return route
