"""How far the sources of a saved run have been read, counting the records that they inherit."""

from collections.abc import Mapping

import numpy as np

from grainmix.change.handover import AllLanes
from grainmix.formats.chunk import Int64s
from grainmix.sources.inheritance import Filters
from grainmix.sources.reader import Reader
from grainmix.sources.select.fields import Pools
from grainmix.sources.select.selector import KEPT, NO_INDICES
from grainmix.sources.source import OpenSource
from grainmix.state.ledger import Ledger, with_ancestors
from grainmix.state.model import State, View
from grainmix.state.passes import passes_of
from grainmix.state.pruning import unfinished_heirs
from grainmix.tools.sizes import SAMPLE, sampled_batches


def passes_behind(
    state: State, sources: Mapping[str, OpenSource], folder: str | None
) -> dict[str, float]:
    """For each source of `state`, the mean number of passes that its records have behind them."""
    passes = {name: passes_of(state, name) for name in state.run.sources}
    # A late holdout takes only unread records, so the cursors alone tell too little there too.
    late = {n for n, s in sources.items() if s.selector and s.selector.drawn}
    with Reader() as reader:
        pools = Pools(folder, reader)
        for name in sorted(late | (unfinished_heirs(state) & sources.keys())):
            source, filters = sources[name], Filters(sources[name], reader, pools)
            if len(behind := _behind(state, name, source, filters)):
                passes[name] = float(behind.mean())
    return passes


def _behind(state: State, name: str, source: OpenSource, filters: Filters) -> Int64s:
    """The passes behind each of a sample of a source's records, less those that it leaves out."""
    own = View(-1, name, state.step, state.run.sources[name], AllLanes().progress_of(state, name))
    views = [*with_ancestors(state.run.formers, own.source.lineage.inherits), own]
    indices = np.concatenate([NO_INDICES, *sampled_batches(source, SAMPLE)])
    if source.selector:
        indices = indices[source.selector.by_place(indices) == KEPT]
    account = Ledger(views, source.fingerprint, indices, filters.passes).account(own.id)
    return account.after[account.has]
