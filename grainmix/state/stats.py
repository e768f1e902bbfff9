"""How far each source has come."""

from typing import Any

from grainmix.state.model import State


def source_stats(state: State) -> dict[str, dict[str, Any]]:
    """For each source, parked ones too: its `Counts` in these lanes, and where it stands."""
    held = {piece[0] for lane in state.lanes.values() for piece in lane.pending}
    return {
        name: {
            **state.counts(name)._asdict(),
            "passes": state.progress(name) / source.fingerprint.size,
            "share": source.share,
            "exhausted": name not in held and _is_read_out(state, name),
        }
        for name, source in sorted(state.run.sources.items())
    }


def _is_read_out(state: State, name: str) -> bool:
    limit = state.run.limit(state.run.sources[name])
    cursors = (lane.cursors[name] for lane in state.lanes.values())
    return limit is not None and all(
        not c.pieces and min([c.next, *(stride[0] for stride in c.strides)]) >= limit
        for c in cursors
    )
