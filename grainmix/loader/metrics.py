"""Flat numbers for a logger, over all hosts and since they were last asked for."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from grainmix.engine.lane import Rows
from grainmix.errors import GrainmixError, listing
from grainmix.hosts.placement import Hosts
from grainmix.recipe.mixture import Mixture
from grainmix.state.model import Run, State, add_counts
from grainmix.state.passes import passes_of


class Meter:
    """Keeps what `metrics()` needs of the steps since its last call.

    Args:
        since: The state that a run was restored to. None is the start of a run.
    """

    _run: Run | None
    _steps: int
    _waited: float

    def __init__(self, since: State | None = None) -> None:
        self._start(since)

    def note(self, run: Run, seconds: float, lanes: Sequence[Rows]) -> None:
        """Counts one step that was made under `run`, and that the caller waited `seconds` for."""
        if run is not self._run:
            self._add_asked()
            self._run = run
        self._steps += 1
        self._waited += seconds
        for rows in lanes:
            if rows.masked is not None and rows.masked.max() > 0:
                lane = rows.numbers.start // len(rows.numbers)
                for feed in np.flatnonzero(rows.masked > 0):
                    self._masked[lane, int(rows.source_ids[feed])] += int(rows.masked[feed])

    def read(self, state: State, mixture: Mixture, hosts: Hosts) -> dict[str, float]:
        """See `MixtureIterator.metrics`. The next reading counts from `state`."""
        run, names = state.run, sorted(state.run.sources)
        lanes = hosts.owned(run.settings.lanes) if hosts.agree else tuple(state.lanes)
        now, then = _counts(state, lanes), _counts(self._since, lanes) if self._since else {}
        masks = Counter[int]()
        for (lane, number), count in self._masked.items():
            masks[number] += count * (lane in lanes)
        ids = (run.sources[name].id for name in names)
        rows = [[*now[k], *then.get(k, (0, 0, 0)), masks[k]] for k in ids]
        own = (state.step, self._waited, rows)
        heard = hosts.peers.gather("metrics()", lambda: own, tuple[int, float, list[list[int]]])
        steps, waits, tables = zip(*heard, strict=True)
        if len(set(steps)) > 1:
            raise GrainmixError(
                f"hosts called metrics() at steps {listing(sorted(set(steps)))}. Call it on every "
                "host at the same step."
            )
        records, tokens, settled, old_records, old_tokens, _, masked = np.sum(tables, axis=0).T
        seen = 1.0 if hosts.agree else len(lanes) / run.settings.lanes

        self._add_asked()
        sources = [run.sources[name] for name in names]
        asked = np.array([self._asked[s.id] if self._asked else s.share for s in sources])
        delivered = tokens - old_tokens if run.unit == "tokens" else records - old_records
        earlier = np.array([source.totals.tokens for source in sources])
        totals = zip(names, settled / seen, strict=True)
        passes = np.array([passes_of(state, name, int(total)) for name, total in totals])
        sizes = np.array([source.size for source in sources])
        columns = {
            "share_asked": asked / asked.sum(),
            "share_delivered": delivered / max(delivered.sum(), 1),
            "tokens": tokens + earlier * (hosts.agree is not None or 0 in lanes),
        }
        if masked.any() or any(source.mask_repeats for source in mixture.leaves.values()):
            columns["masked_repeat_tokens"] = masked
        places = {name: at for at, name in enumerate(names)}
        members = {name: [at] for name, at in places.items()}
        for group, leaves in mixture.groups.items():
            if known := [places[leaf] for leaf in leaves if leaf in places]:
                members[group] = known
        metrics = {
            f"{key}/{name}": column[at].sum().item()
            for key, column in columns.items()
            for name, at in members.items()
        }
        for name, at in members.items():
            metrics[f"passes/{name}"] = float(np.average(passes[at], weights=sizes[at]))
        if run.settings.positions:
            room = seen * (run.tokens(state.step) - self._tokens_then)
            metrics["padding"] = 1 - int((tokens - old_tokens).sum()) / room if room else 0.0
        metrics["wait_seconds"] = max(waits)
        self._start(state)
        return metrics

    def _start(self, state: State | None) -> None:
        self._since = state
        self._tokens_then = state.run.tokens(state.step) if state else 0
        self._asked: dict[int, float] = defaultdict(float)  # by source id, which a rename keeps
        self._masked = Counter[tuple[int, int]]()  # by lane and source id
        self._run = None
        self._steps, self._waited = 0, 0.0

    def _add_asked(self) -> None:
        """Adds the shares of the steps that were made under the last run, by the steps' size."""
        if self._run:
            size = self._steps * (self._run.settings.positions or 1)
            for source in self._run.sources.values():
                self._asked[source.id] += size * source.share
        self._steps = 0


def _counts(state: State, lanes: tuple[int, ...]) -> dict[int, tuple[int, int, int]]:
    """By source id: the records and tokens that `lanes` delivered, and the records settled."""
    sums = {
        source.id: add_counts(state.lanes[k].cursors[name].counts for k in lanes)
        for name, source in state.run.sources.items()
    }
    return {number: (c.records, c.tokens, c.settled) for number, c in sums.items()}
