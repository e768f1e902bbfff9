"""The ways to ask a loader for a change. Each says what state and mixture to go on with."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from grainmix.change.backlog import split_unread
from grainmix.change.refusals import check_lanes, check_settings
from grainmix.errors import GrainmixError
from grainmix.loader.job import Job, Outcome, Proposal
from grainmix.loader.shares import checked_shares
from grainmix.recipe.load import MixtureLike, load_mixture
from grainmix.state.mixtures import in_force
from grainmix.state.model import Cause, State


class Request(Protocol):
    """What `Delivery.apply` takes."""

    @property
    def cause(self) -> Cause: ...

    def propose(self, job: Job, now: Outcome | None) -> Proposal:
        """This host's proposal, given where it stands `now`, if its run has begun."""


class Start:
    """A new run."""

    cause: ClassVar = Cause.START

    def propose(self, job: Job, now: Outcome | None) -> Proposal:
        return Proposal(self.cause, None, job.mixture, job.mixture)


@dataclass(frozen=True)
class Restore:
    """A saved run, which goes on with the loader's own mixture."""

    read: Callable[[], State]
    refusal: GrainmixError | None = None
    """The error to raise if the run would not go on exactly as it was saved."""
    cause: ClassVar = Cause.RESUME

    def propose(self, job: Job, now: Outcome | None) -> Proposal:
        state = self.read()
        check_settings(state.run.settings, job.settings)  # before any file is opened
        state = split_unread(state, job.settings.grain_workers)
        check_lanes(state, tuple(job.lanes_to_restore(state.run)))
        given = now.given if now else job.reread.get(state.run.file_digest, job.mixture)
        return Proposal(self.cause, state, in_force(state.run, given), given, self.refusal)


@dataclass(frozen=True)
class Update:
    """Another mixture, from `update()` or `watch`."""

    mixture: MixtureLike | None
    """None keeps the mixture in force, and looks only for new files and edited exclusion lists."""
    is_own_file: bool
    """Whether `mixture` is what the loader's own file says, and so is complete already."""
    cause: Cause = Cause.UPDATE

    def propose(self, job: Job, now: Outcome | None) -> Proposal:
        assert now is not None
        if self.mixture is None:
            return Proposal(self.cause, now.state, now.mixture, now.given, is_look=True)
        mixture, file = load_mixture(self.mixture), now.given.file
        if self.is_own_file:
            return Proposal(self.cause, now.state, mixture, mixture)
        is_own = isinstance(self.mixture, str | os.PathLike) and file and mixture.file == file
        # Relative paths start from the loader's own file, for `complete` too.
        mixture = job.completed(mixture if mixture.file else mixture.beside(file))
        return Proposal(self.cause, now.state, mixture, mixture if is_own else now.given)


@dataclass(frozen=True)
class SetShares:
    """Fixed shares for the sources, or with None the mixture's weights again."""

    shares: Any
    cause: ClassVar = Cause.SET_SHARES

    def propose(self, job: Job, now: Outcome | None) -> Proposal:
        assert now is not None
        step = now.state.step
        fixed = checked_shares(self.shares, now.mixture, step, now.state.run.tokens(step))
        return Proposal(self.cause, now.state, now.mixture.with_fixed_shares(fixed), now.given)
