"""Refusing a split or a merge that the schedule or `set_shares` would make.

Only an edit hands records over, since only then do hosts tell each other how far they have read.
A source that starts in another way would repeat what the source before it has delivered.
"""

import itertools
from collections.abc import Collection, Mapping

from grainmix.change.edits import check_entries
from grainmix.change.facts import SourceFacts
from grainmix.change.handover import inherited_views, may_have_read, may_inherit
from grainmix.change.views import view_of
from grainmix.errors import GrainmixError, printable, quote
from grainmix.recipe.mixture import Mixture
from grainmix.state.model import Cause, Run, SourceState, State


def check_late_starts(
    before: State, run: Run, mixture: Mixture, wanted: Collection[str], cause: Cause
) -> None:
    """Checks the sources that get their first share in `run`, and those that get it later."""
    sources, step = run.sources, before.step
    begun = {n for n, s in before.run.sources.items() if s.started and may_have_read(before)}
    live = {name for name, source in sources.items() if source.share}
    stopped = {name for name in begun - live if not sources[name].lineage.is_handed_over}
    if cause is Cause.SET_SHARES:
        _check("set_shares()", sources, live - begun, stopped)
        stayers = [(sources[n], set(sources[n].lineage.inherits)) for n in live & begun]
        for name in sorted(live - begun):
            for view in inherited_views(name, sources[name], None, run.formers, stayers):
                if view.id not in sources[name].lineage.inherits:
                    raise _refusal("set_shares()", name, view.name, view.source)
    else:
        stopped.intersection_update(wanted)  # the edit has handed over the others
        _check(printable(mixture.file or "the mixture"), sources, live - begun, stopped)
    if not mixture.fixed_shares:
        needed = {name: sources[name] for name in wanted}
        _check_schedule(mixture, needed, begun, step, run.tokens(step))


def check_new_schedule(mixture: Mixture, found: Mapping[str, SourceFacts]) -> None:
    """For commands that start no run: refuses the entries that a start would refuse."""
    check_entries(mixture)
    views = {name: view_of(mixture.leaves[name], source) for name, source in found.items()}
    _check_schedule(mixture, views, (), 0, 0)


def _check_schedule(
    mixture: Mixture,
    sources: Mapping[str, SourceState],
    begun: Collection[str],
    step: int,
    tokens: int,
) -> None:
    """Checks the coming entries of the schedule. A ramp counts as one move, from start to end."""
    if not mixture.schedule:
        return
    live = mixture.shares(step, tokens=tokens).keys() & sources.keys()
    begun = live | (sources.keys() & begun)
    for number, switches in itertools.groupby(mixture.switches(step, tokens), lambda s: s.number):
        starting = set[str]()
        for switch in switches:
            gaining = {name for name, has in switch.present.items() if has and name in sources}
            live, starting = live.difference(switch.present) | gaining, starting | (gaining - begun)
        entry = f"{printable(mixture.file or 'mixture')}: schedule entry {number + 1}"
        _check(entry, sources, starting, begun - live)
        begun |= starting


def _check(
    what: str,
    sources: Mapping[str, SourceState],
    starting: Collection[str],
    stopped: Collection[str],
) -> None:
    """Refuses if an edit would let one of the `starting` sources inherit from a `stopped` one."""
    if not (starting and stopped):
        return
    files = {
        name: {stamp.key if stamp.digest else None for stamp in sources[name].fingerprint.stamps}
        for name in (*starting, *stopped)
    }
    for name, other in itertools.product(sorted(starting), sorted(stopped)):
        may_share = None in files[name] or None in files[other] or files[name] & files[other]
        if may_share and may_inherit(sources[name], sources[other]):
            raise _refusal(what, name, other, sources[other])


def _refusal(what: str, name: str, other: str, donor: SourceState) -> GrainmixError:
    return GrainmixError(
        f"{what} starts source {quote(name)} in place of {quote(other)}, which has some of the "
        f"same records, so those that {quote(other)} has delivered would come again. If that is "
        f'meant, give {quote(name)} "restart": {donor.lineage.restart + 1}. To read only the rest, '
        f"make the change by an edit when it is due: remove {quote(other)}, give {quote(name)} a "
        "weight, and resume or call update()."
    )
