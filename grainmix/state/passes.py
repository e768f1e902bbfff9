"""How often a source's records have been read, with the deliveries that the source inherits.

An heir's cursor begins at the start of a pass, and counts an inherited record only on passing over
it. So the inherited records that are still ahead of the cursor are estimated and added.
"""

import math
from collections.abc import Sequence

from grainmix.state.cursors import progress_of
from grainmix.state.fingerprint import STREAM_SIZE
from grainmix.state.model import SourceState, State, View
from grainmix.state.overlap import holders, stretches
from grainmix.state.selection import part_of

_Parts = list[tuple[float, View]]
"""Former views, each with the fraction of an heir's records that it had."""


def passes_of(state: State, name: str, settled: int | None = None) -> float:
    """The mean number of passes behind a source's records.

    Args:
        settled: The records settled in all lanes. By default it is scaled up from those of `state`.
    """
    run, source, lanes = state.run, state.run.sources[name], state.lanes.values()
    if source.fingerprint.is_sequential:  # only whole passes can be told
        return progress_of(lanes, name).lowest // STREAM_SIZE
    if source.lineage.is_handed_over:
        for view in (view for view in reversed(run.formers) if view.name == name):
            return passes_of_view(view, run.formers)
    if settled is None:
        own = sum(lane.cursors[name].counts.settled for lane in lanes)
        settled = own * run.settings.lanes // len(lanes)
    return passes_at(source, _position(source, settled), run.formers)


def passes_of_view(view: View, formers: Sequence[View]) -> float:
    """`passes_of` for a former view, at its end."""
    if "passes" not in view.estimates:
        # Oldest first, so that a long chain of views needs no deep recursion.
        earlier = (f for f in formers if f.id in view.source.lineage.inherits)
        for one in (one for one in (*earlier, view) if "passes" not in one.estimates):
            position = _position(one.source, one.progress.settled)
            one.estimates["passes"] = passes_at(one.source, position, formers)
    return float(view.estimates["passes"])


def passes_at(source: SourceState, position: int, formers: Sequence[View]) -> float:
    """`passes_of` for a source that is done with its first `position` positions."""
    own = source.order.passes.completed(position)
    if own >= source.lineage.ceiling:
        return own
    parts = _parts(source, formers)
    return own + sum(part * _ahead(own, passes_of_view(view, formers)) for part, view in parts)


def _position(source: SourceState, settled: int) -> int:
    return max(0, source.totals.settled + source.lineage.offset + settled)


def _ahead(own: float, inherited: float) -> float:
    """How many of the `inherited` passes a cursor at `own` passes has yet to pass over."""
    if math.floor(own) == math.floor(inherited):
        return inherited % 1 * (1 - own % 1)
    return max(0.0, inherited - own)


def _parts(source: SourceState, formers: Sequence[View]) -> _Parts:
    """The latest views that `source` inherits. The result is kept, as it compares all files."""
    lineage = source.lineage
    inherited = [view for view in formers if view.id in lineage.inherits]
    if not inherited:
        return []
    key, known = (source.fingerprint.digest, source.filter, lineage), inherited[-1].estimates
    if key not in known:
        older = {k for view in inherited for k in view.source.lineage.inherits}
        latest = [view for view in inherited if view.id not in older]
        is_covered = all(holders(source, [view.source for view in inherited]))
        parts = [(_fraction(source, view.source, is_covered), view) for view in latest]
        total = sum(part for part, _ in parts)
        scale = 1 / total if total > 1 or (is_covered and total) else 1
        known[key] = [(part * scale, view) for part, view in parts]
    return list(known[key])


def _fraction(heir: SourceState, donor: SourceState, is_covered: bool) -> float:
    """The fraction of the heir's records that `donor` had.

    A state need not tell what part a filter passes. If the donors had all of the heir's records,
    their fractions are scaled to add up. If not, a donor with another filter is left out.
    """
    mark, own = heir.fingerprint, donor.fingerprint
    common = sum(stop - start for start, stop, _ in stretches(mark, own)) / max(mark.size, 1)
    if donor.sample and donor.sample != heir.sample:
        common *= donor.size / own.size
    if donor.filter in ("", heir.filter):
        return common
    return common * is_covered * max(0, 1 - part_of(donor.selection, "absent").size / own.size)
