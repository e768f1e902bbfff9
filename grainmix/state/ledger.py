"""How often records were delivered, across handovers. This is part of the checkpoint format.

No list of records is stored. A record has one position in each pass of a view, and the view's
cursors say whether that position is done. A record that was delivered k times is left out of the
first k passes of a view that inherits it. If a part of it is still owed, the next pass gives that.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from grainmix.order.eras import Int64s
from grainmix.state.cursors import progress_of
from grainmix.state.fingerprint import Fingerprint
from grainmix.state.model import ENDLESS, Lineage, SourceState, State, View
from grainmix.state.overlap import Stretch, stretches, translated
from grainmix.state.progress import DONE, OPEN

Mask = NDArray[np.bool_]

_SUMS_KEPT = 32


class Opening(NamedTuple):
    """A record that was open when a view ended."""

    view: int
    pass_number: int
    index: int  # type: ignore[assignment]
    spans: tuple[tuple[int, int], ...]
    """The tokens that were left."""


Debt = tuple[Opening, ...]
"""A partly delivered record, in each view that it has passed through since it was opened."""

Debts = dict[int, list[Debt]]
"""By the number of a record among those that were asked about."""


class Account(NamedTuple):
    """What one view did with each of some records."""

    has: Mask
    """Whether the record is in the view's slice and sample, and passes its filter."""
    before: Int64s
    after: Int64s
    """The passes that the record had behind it when the view began, and when the view ended."""
    times: Int64s
    """How often the view delivered the record to its end, or passed it over as excluded."""
    owed: Debts
    """What was owed when the view ended."""
    paid: set[Debt]
    """The inherited debts that the view delivered, or replaced with its own."""


class _Sum(NamedTuple):
    """What the views `ids` did together."""

    ids: frozenset[int]
    passes: Int64s
    owed: Debts
    paid: set[Debt]

    def plus(self, accounts: Mapping[int, Account]) -> "_Sum":
        passes = sum((a.after - a.before for a in accounts.values()), self.passes)
        paid, owed = self.paid.union(*(a.paid for a in accounts.values())), Debts()
        for found in (self.owed, *(a.owed for a in accounts.values())):
            for row, debts in found.items():
                if new := [d for d in debts if d not in paid and d not in owed.get(row, ())]:
                    owed[row] = owed.get(row, []) + new
        return _Sum(self.ids.union(accounts), passes, owed, paid)


def views_of(state: State) -> list[View]:
    """The former views of a whole state, then its present ones, which get negative ids."""
    run = state.run
    return [
        *run.formers,
        *(
            View(-1 - source.id, name, state.step, source, progress_of(state.lanes.values(), name))
            for name, source in run.sources.items()
            if run.is_bound(name) and not source.lineage.is_handed_over
        ),
    ]


class Ledger:
    """The history of the records `indices` of the files in `fingerprint`.

    Args:
        views: In the order in which they ended.
        passes_filter: Tells which of some of `indices` pass the filter of a view that has one.
        shared: Keeps the overlap with each view, by id, for later ledgers of the same files.
    """

    def __init__(
        self,
        views: Iterable[View],
        fingerprint: Fingerprint,
        indices: Int64s,
        passes_filter: Callable[[View, Int64s], Mask],
        shared: dict[int, list[Stretch]] | None = None,
    ) -> None:
        self._indices, self._passes_filter = indices, passes_filter
        self._accounts: dict[int, Account] = {}
        self._verdicts: dict[str, NDArray[np.int8]] = {}
        self._sums = [_Sum(frozenset(), np.zeros_like(indices), {}, set())]
        shared = {} if shared is None else shared
        for view in views:
            if view.id not in shared:
                shared[view.id] = stretches(fingerprint, view.source.fingerprint)
            self._accounts[view.id] = self._account(view, translated(shared[view.id], indices))

    def account(self, view: int) -> Account:
        return self._accounts[view]

    def total(self) -> tuple[Int64s, Debts]:
        """How often all views together delivered each record whole, and what they left of it."""
        times = sum((a.times for a in self._accounts.values()), np.zeros_like(self._indices))
        return times, self._sum(self._accounts).owed

    def inherited(self, lineage: Lineage) -> tuple[Int64s, Debts]:
        """The passes that each record has behind it for a view of `lineage`, and its debts."""
        _, passes, debts, _ = self._sum(lineage.inherits)
        if lineage.follows not in self._accounts:
            return passes, debts
        own = self._accounts[lineage.follows]
        debts = {row: found for row, found in debts.items() if not own.has[row]}
        return np.where(own.has, own.after, passes), debts | own.owed

    def _sum(self, views: Iterable[int]) -> _Sum:
        """Builds on the largest earlier sum, so that a long chain of views costs little more."""
        ids = frozenset(self._accounts.keys() & views)
        known = max((one for one in self._sums if one.ids <= ids), key=lambda one: len(one.ids))
        if known.ids != ids:
            known = known.plus({k: self._accounts[k] for k in sorted(ids - known.ids)})
            self._sums = [self._sums[0], *self._sums[1:][-_SUMS_KEPT:], known]
        return known

    def _account(self, view: View, indices: Int64s) -> Account:
        source, progress = view.source, view.progress
        since = _first_passes(source, indices)
        has = self._kept(view, since < ENDLESS)
        before, debts = self.inherited(source.lineage)
        rows = np.flatnonzero(has)
        first, since = np.maximum(before[rows], source.lineage.joined_at), since[rows]

        passes = view.open_passes
        after, times = before.copy(), np.zeros_like(before)
        after[rows] = np.maximum(first, passes.start)
        times[rows] = np.maximum(passes.start - np.maximum(first, since), 0)
        statuses, owed = {}, Debts()
        for number in passes:
            positions = source.order.positions(indices[rows], number)
            status = statuses[number] = np.where(positions < 0, DONE, progress.status(positions))
            is_done = (status == DONE) & (first <= number)
            after[rows] += is_done
            times[rows] += is_done & (since <= number)
            for k in np.flatnonzero((status == OPEN) & (first <= number)).tolist():
                row, spans = int(rows[k]), progress.spans[int(positions[k])]
                earlier = next(iter(debts.get(row, [])[number - first[k] :]), ())
                opening = Opening(view.id, number, int(indices[row]), spans)
                owed.setdefault(row, []).append((*earlier, opening))

        paid = set()
        for row in filter(has.__getitem__, debts):
            k = int(rows.searchsorted(row))
            for number, debt in enumerate(debts[row], int(first[k])):
                if number < passes.start or (number in passes and statuses[number][k]):
                    paid.add(debt)
                else:
                    owed.setdefault(row, []).append(debt)
        return Account(has, before, after, times, owed, paid)

    def _kept(self, view: View, has: Mask) -> Mask:
        """Those records of `has` that pass a view's filter. Each filter is tried once on each."""
        if not view.source.filter:
            return has
        known = self._verdicts.setdefault(view.source.filter, np.full(len(has), -1, np.int8))
        if (unsure := has & (known < 0)).any():
            known[unsure] = self._passes_filter(view, self._indices[unsure])
        return has & (known > 0)


def _first_passes(source: SourceState, indices: Int64s) -> Int64s:
    """The first pass that has each record, or `ENDLESS` if none has. An index may be -1."""
    if not source.sample and len(source.eras) < 2:
        return np.where(indices < 0, ENDLESS, 0)
    since, passes = np.full(len(indices), ENDLESS), source.order.passes
    for number in sorted({passes.place(max(era.start - 1, 0))[0] for era in source.eras}):
        rows = np.flatnonzero((indices >= 0) & (since == ENDLESS))
        since[rows[source.order.positions(indices[rows], number) >= 0]] = number
    return since


def with_ancestors(formers: Iterable[View], ids: Iterable[int]) -> list[View]:
    """The views `ids`, and all that their accounts depend on, in the order in which they ended."""
    by_id: Mapping[int, View] = {view.id: view for view in formers}
    wanted = set(ids)
    for view in reversed(list(by_id.values())):
        wanted.update(view.source.lineage.inherits if view.id in wanted else ())
    return [view for view in by_id.values() if view.id in wanted]
