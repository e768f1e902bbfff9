"""What is known of the records that were asked about, apart from any cursor."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from grainmix.errors import GrainmixError
from grainmix.order.eras import Int64s
from grainmix.state.ledger import Debt
from grainmix.state.model import ENDLESS, View
from grainmix.state.overlap import translated
from grainmix.state.progress import Progress
from grainmix.state.selection import part_of
from grainmix.tools.seen.lookup import Shelf
from grainmix.tools.seen.sightings import Sighting, shared_with
from grainmix.tools.seen.spells import Fate, Fates, Spell


class Records:
    """The records `indices` of a shelf, which ascend. A row is a place among those."""

    def __init__(self, shelf: Shelf, indices: Int64s) -> None:
        self._shelf, self._indices, self._past = shelf, indices, shelf.spell.past
        self._log = self._past.state.run.log
        self._fates: dict[Spell, Fates] = {}
        self._passing: dict[str, NDArray[np.int8]] = {}
        self._holdouts: dict[object, Int64s] = {}
        self._own: dict[object, Int64s] = {}

    def passes(self, view: View, indices: Int64s) -> NDArray[np.bool_]:
        """Which records pass a view's filter. Each is read once for each filter."""
        rows, unknown = (
            self._indices.searchsorted(indices),
            np.full(len(self._indices), -1, np.int8),
        )
        known = self._passing.setdefault(view.source.filter, unknown)
        if len(new := rows[known[rows] < 0]):
            known[new] = self._shelf.filters.passes(view, self._indices[new])
        return known[rows] > 0

    def fates_between(self, first: int, stop: int, rows: Int64s) -> Fates:
        """All the fates that each record had in these steps, in any source."""
        fates = np.zeros(len(rows), np.int8)
        spells, periods = self._past.spells, defaultdict(list)
        for spell in spells:
            begin = spell.period.change.step
            if max(begin, first) < min(spell.stop, stop) or (begin <= first == stop):
                periods[id(spell.period)].append(spell)
        # If the checkpoint no longer holds a holder's view, any record may be in that holdout.
        is_ever_held = self._held(spells)[rows] | any(
            not spell.source and part_of(spell.selection, "holdout").size for spell in spells
        )
        for together in periods.values():
            is_held, is_reached = self._held(together)[rows], self._may_be_reached(together[0])
            for spell in together:
                own = self._fates_in(spell, rows) * is_reached[rows]
                has = own > 0
                if part_of(spell.selection, "elsewhere").size or not spell.source:
                    own[has & is_ever_held] |= Fate.PASSED_OVER  # its holder may have left
                    own[has & is_held] = Fate.PASSED_OVER
                if spell.source and part_of(spell.selection, "holdout").size:
                    own[self._held([spell])[rows]] = Fate.PASSED_OVER
                fates |= own
        if first < self._log[0].step or (not first and self._log[0].cause == "import"):
            fates |= np.int8(Fate.WHOLE)  # MaxText left nothing out, and a full log may have
        return fates

    def _may_be_reached(self, spell: Spell) -> NDArray[np.bool_]:
        """A holdout that was drawn later has only records that no lane had come to by then."""
        return ~self._held([s for s in self._late_holders if s.period.change.step >= spell.stop])

    @cached_property
    def _late_holders(self) -> list[Spell]:
        if any(s.source and s.source.lineage.restart for s in self._past.spells):
            return []
        return [s for s in self._past.spells if part_of(s.selection, "holdout").digest]

    def _fates_in(self, spell: Spell, rows: Int64s) -> Fates:
        """0 for a record that the source does not have."""
        if not spell.source:
            return np.full(len(rows), Fate.WHOLE if spell.keeps_all else Fate.UNKNOWN, np.int8)
        source, own = spell.source, self._indices_in(spell)
        if not (has := own[rows] >= 0).any() or (
            spell.keeps_all and not source.filter and not source.sample
        ):
            return has * np.int8(Fate.WHOLE)
        known = self._fates.setdefault(spell, np.full(len(own), -1, np.int8))
        new = rows[known[rows] < 0]
        known[new], new = 0, new[own[new] >= 0]
        if source.sample:
            new = new[source.sample.ranks(own[new] - source.fingerprint.start) >= 0]
        if source.filter:
            new = new[self.passes(View(0, spell.name, 0, source, Progress(())), self._indices[new])]
        if len(new):
            known[new] = spell.fates(own[new])
        return known[rows]

    def _held(self, spells: Sequence[Spell]) -> NDArray[np.bool_]:
        """Whether any of the sources holds out each record."""
        is_held = np.zeros(len(self._indices), bool)
        holders = {
            (spell.source.fingerprint.digest, part): spell
            for spell in spells
            if spell.source and (part := part_of(spell.selection, "holdout")).size
        }
        for key, spell in holders.items():
            if key not in self._holdouts:
                own = self._indices_in(spell)
                self._holdouts[key] = np.flatnonzero(np.isin(own, spell.held_out()))
            is_held[self._holdouts[key]] = True
        return is_held

    def _indices_in(self, spell: Spell) -> Int64s:
        """The source's own index of each record, or -1."""
        assert spell.source
        own = spell.source.fingerprint
        if (key := (own.digest, own.samples)) not in self._own:
            shared = shared_with(self._shelf.fingerprint, own)
            nowhere = np.broadcast_to(-1, len(self._indices))
            self._own[key] = translated(shared, self._indices) if shared else nowhere
        return self._own[key]

    def may_be_begun(self, spans: tuple[tuple[int, int], ...]) -> bool:
        """Lanes share a record by whole rows, so its end may be delivered before its start."""
        (first, stop), run = spans[0], self._past.state.run
        if first or spans[1:] or not run.settings.cuts_records:
            return bool(first or spans[1:])
        return any(stop % length == 0 for length in self._cuts)

    @cached_property
    def _cuts(self) -> set[int]:
        """The lengths at whose multiples a record's end may have been cut off and delivered."""
        if any(change.settings.balance_steps for change in self._log):
            return {1}
        if not (self._past.state.run.upgraded_from or any(c.settings.even_end for c in self._log)):
            return set()
        return {shape.seq_len for period in self._past.data.periods for shape in period.shapes()}

    def begun(self, row: int, debts: Sequence[Debt], is_alone: bool) -> list[Sighting] | None:
        """What came of a record in its open passes. None if that needs a file that is lost.

        If these parts are counted alone, a delivered end may be left out where it adds nothing.
        """
        parts = []
        for spans in (debt[-1].spans for debt in debts):
            length: int | None = spans[-1][1]
            is_enough = is_alone and not debts[1:] and (spans[0][0] or spans[1:])
            if not is_enough and any(spans[-1][1] % cut == 0 for cut in self._cuts):
                length = self._length(row)
            if length is None:
                return None
            edges = [0, *itertools.chain(*spans), ENDLESS]
            gaps = zip(edges[::2], edges[1::2], strict=True)
            parts += [Sighting(0, first, stop) for first, stop in gaps if first < min(stop, length)]
        return parts

    def _length(self, row: int) -> int | None:
        for spell in reversed(self._past.spells):
            if spell.source and (own := self._indices_in(spell)[row : row + 1]) >= 0:
                with suppress(GrainmixError):
                    if not (piece := spell.measured(own)[0])["skip"]:
                        return int(piece["length"])
        return None
