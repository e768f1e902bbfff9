"""How far each source has come."""

from typing import Any

from grainmix.state.cursors import is_exhausted
from grainmix.state.model import State
from grainmix.state.passes import passes_of


def source_stats(state: State) -> dict[str, dict[str, Any]]:
    """For each source, parked ones too: its `Counts` in these lanes, and where it stands."""
    held = {piece[0] for lane in state.lanes.values() for piece in lane.pending}
    return {
        name: {
            **state.counts(name)._asdict(),
            "passes": passes_of(state, name),
            "share": source.share,
            "exhausted": name not in held and _is_read_out(state, name),
        }
        for name, source in sorted(state.run.sources.items())
    }


def _is_read_out(state: State, name: str) -> bool:
    limit = state.run.limit(state.run.sources[name])
    return all(is_exhausted(lane.cursors[name], limit) for lane in state.lanes.values())
