"""What a run's sources did with a record that they came to: deliver it, cut it or pass it over.

A cursor only tells that a position is done. The log tells the rest: exclusions by place, holdouts
and samples need no data, and for anything else the records are read.
"""

import enum
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grainmix.engine.kernels import kept_of_each
from grainmix.engine.loads import Load
from grainmix.engine.packer import RULES
from grainmix.engine.tables import Pieces
from grainmix.errors import GrainmixError
from grainmix.loader.job import Job
from grainmix.order.eras import Int64s
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.source import Source
from grainmix.sources.catalog.named_files import NamedFiles
from grainmix.sources.catalog.opening import Catalog, raise_all
from grainmix.sources.catalog.paths import excluded
from grainmix.sources.reader import Reader
from grainmix.sources.select.exclusions import RecordList
from grainmix.sources.select.scan import batches
from grainmix.sources.source import OpenSource
from grainmix.state.fingerprint import digest_of
from grainmix.state.holdout import holdout_of
from grainmix.state.model import SourceState, State
from grainmix.state.overlap import conditions
from grainmix.state.selection import lists_of, part_of, sample_of
from grainmix.tools.history.log import Period
from grainmix.tools.history.past_data import PastData
from grainmix.tools.history.rebuild import rebuilt_job
from grainmix.tools.history.route import Route


class Fate(enum.IntFlag):
    """What becomes of a record. Several bits say that it depends on the step or the source."""

    WHOLE = 1
    CUT = 2
    PASSED_OVER = 4
    UNKNOWN = 8


Fates = NDArray[np.int8]


class Past:
    """The sources that a run has had, and what opens them. `arguments` are the `Loader`'s."""

    def __init__(self, state: State, given: Mixture | None, arguments: dict[str, Any]) -> None:
        self.state, self.arguments, self.reader = state, arguments, Reader()
        self.data = PastData(Route(None, None, [], state, ()), given)

    @cached_property
    def spells(self) -> list["Spell"]:
        """In the order in which they began."""
        spells: list[Spell] = []
        latest: dict[str, Spell] = {}
        selections: dict[str, str] = {}
        changed = {p.names.get(name) for p in self.data.periods for name in p.change.selected}
        for period in self.data.periods:
            change, run = period.change, self.state.run
            selections |= {period.names.get(n, n): text for n, text in change.selected.items()}
            if not (latest and change.cause == "set_shares" and not change.selected):
                self.data.move_to(change)
                latest = {}
                for name, final in period.names.items():
                    if run.is_bound(final):
                        kept = "" if final in changed else run.sources[final].selection
                        source, selection = self.data.source(name), selections.get(final, kept)
                        latest[name] = Spell(self, period, name, source, selection, period.stop)
                spells += latest.values()
            for spell in latest.values():
                spell.stop = period.stop
        return spells

    def close(self) -> None:
        self.reader.close()
        self.data.close()


@dataclass(eq=False)
class Spell:
    """One source, from a change of the run up to the step `stop`."""

    past: Past
    period: Period
    name: str
    source: SourceState | None
    """None for a view that the checkpoint no longer holds."""
    selection: str
    stop: float

    def held_out(self) -> Int64s:
        """The records of the source's own holdout."""
        assert self.source
        return holdout_of(self.source.fingerprint, *part_of(self.selection, "holdout"))

    @property
    def keeps_all(self) -> bool:
        """Whether only the filter of its view and holdouts kept any token out of the batches."""
        parts = (part_of(self.selection, k) for k in ("files", "sample"))
        is_selective = lists_of(self.selection) or any(part.size for part in parts)
        is_other_filter = self.source and conditions(self.source.filter) != self.entry.filter
        return not (is_selective or is_other_filter or self._has_losses)

    def fates(self, indices: Int64s) -> Fates:
        """The fate of some of the source's records, but for holdouts."""
        assert self.source
        mark, fates = self.source.fingerprint, np.full(len(indices), Fate.UNKNOWN, np.int8)
        with suppress(GrainmixError):
            is_out, is_settled = self._listed(indices)
            if sample := sample_of(mark.size, self.selection):
                is_out |= sample.ranks(indices - mark.start) < 0
            fates[is_out] = Fate.PASSED_OVER
            is_own_filter = conditions(self.source.filter) == self.entry.filter
            if is_settled and is_own_filter and not self._has_losses:
                fates[~is_out] = Fate.WHOLE
            elif not is_out.all():
                fates[~is_out] = self._by_content(indices[~is_out])
        return fates

    def measured(self, indices: Int64s) -> Pieces:
        """The records as a lane would be given them."""
        job, source = self._opened
        wanted, slots = np.unique(indices, return_inverse=True)
        loads = (
            Load(source, self.past.reader.load(source, some), some, job.collator)
            for some in batches(source, wanted)
        )
        return np.concatenate([load.pieces for load in loads])[slots]

    def open(self, **keys: Any) -> tuple[Job, OpenSource]:
        """The source as it was then, without its holdout and sample, and with other `keys`."""
        past, change = self.past, self.period.change
        past.data.move_to(change)
        keys = {"holdout": 0, "sample": None} | keys
        mixture = past.data.mixture_of(self.name, self.selection, keys)
        arguments = dict(past.arguments)
        if change.settings.tokenizer is None:
            arguments.pop("tokenizer", None)
        job = rebuilt_job(mixture, past.state.run, change.settings, **arguments)
        saved = {self.name: self.source.fingerprint} if self.source else {}
        sources, errors = Catalog(mixture, job.reading, past.reader, saved).open([self.name])
        raise_all(errors)
        return job, sources[self.name]

    @cached_property
    def _opened(self) -> tuple[Job, OpenSource]:
        return self.open()

    @property
    def entry(self) -> Source:
        return self.period.mixture.leaves[self.name]

    @cached_property
    def _has_losses(self) -> bool:
        counts = self.past.state.counts(self.period.names[self.name])
        return bool(counts.bad_records or counts.dropped_records or counts.truncated_records)

    def _listed(self, indices: Int64s) -> tuple[NDArray[np.bool_], bool]:
        """Which records are excluded by their file's name, and whether no others can be."""
        assert self.source
        mark, is_out = self.source.fingerprint, np.zeros(len(indices), bool)
        part = part_of(self.selection, "files")
        if not (part.size or lists_of(self.selection)):
            return is_out, True
        firsts = np.cumsum([0, *mark.counts])
        numbers = firsts.searchsorted(indices, "right") - 1
        names = excluded(self.entry, self.period.folder, mark.files)
        is_out |= np.array([name in names for name in mark.files])[numbers]
        is_settled = not part.size or part.digest == digest_of(sorted(names))
        named = NamedFiles(dict.fromkeys(mark.files, ""), None)
        first_of = dict(zip(mark.files, zip(firsts, mark.counts, strict=False), strict=True))
        listed = [indices[:0]]
        for records in self._lists():
            is_settled &= not records.key
            for file in () if records.key else records.files:
                is_settled &= (name := named.exactly(file)) is not None
                if name is not None:
                    (first, count), own = first_of[name], records.indices_in(file)
                    listed.append(first + own[own < count])
        return is_out | np.isin(indices, np.concatenate(listed)), is_settled

    def _lists(self) -> Iterator[RecordList]:
        self.past.data.move_to(self.period.change)
        logged = RecordList.of(self.entry, self.period.folder)
        lists = [e for e in self.past.data.excludes(self.name, self.selection) if "records" in e]
        for records, one in zip(logged, lists, strict=True):
            where = one["records"] if isinstance(records.where, str) else records.where
            yield replace(records, where=where).read(self.name, self.past.reader.files)

    def _by_content(self, indices: Int64s) -> Fates:
        job, source = self._opened
        pieces, settings = self.measured(indices), job.settings
        rule = self.entry.overflow or settings.overflow
        if source.keeps_records_whole and not self.entry.overflow:
            rule = "drop" if rule == "drop" else "truncate"
        lengths, fates = pieces["length"].copy(), np.zeros(len(indices), np.int8)
        widths = {shape.seq_len for shape in self.period.shapes()} or {settings.width}
        for width in widths:
            if settings.cuts_records:
                kept = kept_of_each(RULES[str(rule)], width, lengths, pieces["first_loss"].copy())
                is_out = kept == 0
            else:
                kept = np.maximum(pieces["size"], 0)
                is_out = (kept < lengths) & ((kept == 0) | (rule == "drop"))
            fate = np.where(kept < lengths, Fate.CUT, Fate.WHOLE)
            fates |= np.where(is_out | (pieces["skip"] > 0), Fate.PASSED_OVER, fate).astype(np.int8)
        return fates
