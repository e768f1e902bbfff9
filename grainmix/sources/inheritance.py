"""Reading a source that inherits: what earlier views delivered is left out, and the rest owed."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from grainmix.errors import GrainmixError, quote
from grainmix.formats.chunk import Chunk, Int64s
from grainmix.formats.records import Fault, Skip
from grainmix.sources.reader import Reader
from grainmix.sources.select.fields import Pools
from grainmix.sources.select.known import filter_only
from grainmix.sources.select.scan import judge, own_batches, plain_selector
from grainmix.sources.select.selector import KEPT, Selector, with_stand_ins
from grainmix.sources.source import Loaded, OpenSource
from grainmix.state.ledger import Debt, Ledger, Mask, with_ancestors
from grainmix.state.model import Run, View
from grainmix.state.overlap import Stretch, conditions, stretches
from grainmix.text.decode import Decoder
from grainmix.text.transform import Transform

Owed = dict[int, tuple[tuple[int, int], ...]]
"""For the position of each partly delivered record, the spans that are left of it."""

Read = Callable[[OpenSource, Int64s, Int64s], Loaded]
"""Loads a source's records, given their indices and their passes."""

_TRIED = 32


class Inheritance:
    """Applies the former views that the source `name` of `run` inherits to that source's loads."""

    def __init__(self, run: Run, source: OpenSource, reader: Reader, pools: Pools) -> None:
        self.lineage = run.sources[source.name].lineage
        self._views = {v.id: v for v in with_ancestors(run.formers, self.lineage.inherits)}
        self._source, self._reader = source, reader
        self._filters = Filters(source, reader, pools)
        self._shared: dict[int, list[Stretch]] = {}
        self._decoders: dict[int, Decoder] = {}

    def __eq__(self, other: object) -> bool:
        """Within one run, the lineage decides the views."""
        return isinstance(other, Inheritance) and other.lineage == self.lineage

    def check(self) -> None:
        """Refuses if a former view's filter or transform cannot be applied to these records."""
        for view in self._views.values():
            shared = stretches(self._source.fingerprint, view.source.fingerprint)
            for start, stop, _ in shared[:1] if view.source.filter else ():
                self._filters.check(view, np.arange(start, min(stop, start + _TRIED)))
            if shared and view.progress.pieces:
                self._decoder(view)

    def load(
        self, positions: Int64s, indices: Int64s, passes: Int64s, read: Read
    ) -> tuple[Loaded, Owed]:
        """The records at some positions, with a stand-in for each that was delivered before."""
        source, began = self._source, time.perf_counter()
        if passes.min() >= self.lineage.ceiling:
            return read(source, indices, passes), {}
        views = self._views.values()
        ledger = Ledger(views, source.fingerprint, indices, self._passes_filter, self._shared)
        behind, debts = ledger.inherited(self.lineage)
        turns = passes - np.maximum(behind, self.lineage.joined_at)
        due = {row: own[turns[row]] for row, own in debts.items() if 0 <= turns[row] < len(own)}
        is_plain, parts = turns >= 0, []
        for rows, loaded in self._as_begun(due, indices, read):
            is_plain[rows] = False
            parts.append((rows, loaded))
        if len(rows := np.flatnonzero(is_plain)):
            parts.insert(0, (rows, read(source, indices[rows], passes[rows])))

        chunks, slots = list[Chunk](), np.full(len(indices), -1)
        for rows, loaded in parts:
            slots[rows] = loaded.slots + _count(chunks)
            chunks += loaded.chunks
        if (turns < 0).any():
            reasons = np.append(np.zeros(_count(chunks), np.int8), np.int8(Skip.FILTERED))
            chunks, numbers = with_stand_ins(chunks, reasons, source.decoder.reading.whole)
            slots = numbers[slots]
        owed = {int(positions[row]): debt[-1].spans for row, debt in due.items()}
        return Loaded(chunks, slots, time.perf_counter() - began), owed

    def _as_begun(
        self, due: dict[int, Debt], indices: Int64s, read: Read
    ) -> Iterator[tuple[Int64s, Loaded]]:
        """Loads partly delivered records with the transform and the `rng` that they began with.

        A view that opened a record and delivered none of it has no say. If no view has, the record
        is taken out of `due`.
        """
        own = self._source.decoder
        waiting = {
            row: debt
            for row, debt in due.items()
            if own.takes_rng or any(self._decoder(self._views[o.view]) is not own for o in debt)
        }
        while waiting:
            groups = defaultdict[tuple[int, int], list[int]](list)
            for row, (opening, *_) in waiting.items():
                groups[opening.view, opening.index - int(indices[row])].append(row)
            for (number, shift), rows in groups.items():
                view, openings = self._views[number], [waiting[row][0] for row in rows]
                seeded_as = (view.source.fingerprint.ends, shift)
                former = replace(self._source, decoder=self._decoder(view), seeded_as=seeded_as)
                loaded = read(former, indices[rows], np.array([o.pass_number for o in openings]))
                lengths = np.concatenate([chunk.stops - chunk.starts for chunk in loaded.chunks])
                pairs = zip(openings, lengths[loaded.slots].tolist(), strict=True)
                is_begun = np.array([o.spans != ((0, length),) for o, length in pairs])
                for row, is_settled in zip(rows, is_begun, strict=True):
                    if (later := waiting.pop(row)[1:]) and not is_settled:
                        waiting[row] = later
                    elif not is_settled:
                        del due[row]
                yield np.array(rows)[is_begun], loaded._replace(slots=loaded.slots[is_begun])

    def _decoder(self, view: View) -> Decoder:
        """What turns this source's records into the tokens that a former view had of them."""
        if view.id not in self._decoders:
            self._decoders[view.id] = _decoder_of(view, self._source, self._reader)
        return self._decoders[view.id]

    def _passes_filter(self, view: View, indices: Int64s) -> Mask:
        if conditions(view.source.filter) == self._source.decoder.source.filter:
            return np.ones(len(indices), bool)  # the source itself leaves out those that fail
        return self._filters.passes(view, indices)


class Filters:
    """Tries the filters of other views on the records of `source`."""

    def __init__(self, source: OpenSource, reader: Reader, pools: Pools) -> None:
        self._source, self._reader, self._pools = source, reader, pools
        self._selectors: dict[str, Selector] = {}

    def passes(self, view: View, indices: Int64s) -> Mask:
        """Which records pass a view's filter. Those that cannot be read or judged are taken to."""
        wanted, slots = np.unique(indices, return_inverse=True)
        passed: Mask = (
            judge(self._source, self._selector(view), wanted, self._reader)[0] != Skip.FILTERED
        )
        return passed[slots]

    def check(self, view: View, indices: Int64s) -> None:
        """Refuses if the filter can judge none of these records."""
        try:
            kept = judge(self._source, self._selector(view), indices, self._reader)[1]
            if len(kept.faults) == len(indices):
                raise GrainmixError(kept.faults[0].message)
        except GrainmixError as error:
            raise GrainmixError(
                f"source {quote(self._source.name)} has records of {quote(view.name)}, whose "
                f"filter tells which of them were delivered, and cannot be applied: {error} Keep "
                'the fields that it names, or change "restart" to start afresh.'
            ) from None

    def _selector(self, view: View) -> Selector:
        if (text := view.source.filter) not in self._selectors:
            saved = [view.source.selection]
            self._selectors[text] = filter_only(self._source, conditions(text), self._pools, saved)
        return self._selectors[text]


def _decoder_of(view: View, source: OpenSource, reader: Reader) -> Decoder:
    own, reading = source.decoder, view.source.fingerprint.reading

    def is_former(decoder: Decoder) -> bool:
        return {**decoder.describe(), "shuffle": ""} == {**reading, "shuffle": ""}

    if is_former(own):
        return own
    known, name = own.reading.transforms, reading.get("transform")
    given: list[Any] = [*known, *known.values()] if name else [None]
    for one in (g for g in given if not g or Transform.of(g, known, source.name).identity == name):
        for field in dict.fromkeys([own.source.field, reading.get("field")]):
            entry = own.source.model_copy(update={"transform": one, "field": field})
            decoder = Decoder.of(
                entry, own.format, own.reading, _first(source, reader), source.name
            )
            if is_former(decoder):
                return decoder
    remedy = "Read the records as before"
    if name and name != own.describe().get("transform"):
        key = quote(name.partition("(")[0])
        remedy = f"Keep its transform in transforms={{{key}: function}} for this pass"
    raise GrainmixError(
        f"source {quote(source.name)} must finish the records that {quote(view.name)} had begun at "
        f'step {view.step:,}, with the same tokens. {remedy}, or change "restart" to start afresh.'
    )


def _first(source: OpenSource, reader: Reader) -> object:
    """A stored record from which a decoder can tell what to read."""
    selector = plain_selector(source)
    for indices in own_batches(source, None):
        if len(usable := indices[selector.by_place(indices) == KEPT]):
            record = reader.stored(source, usable[:1], None)[0].records()[0]
            if not isinstance(record, Fault):
                return record
    return None


def _count(chunks: Sequence[Chunk]) -> int:
    return sum(len(chunk.starts) for chunk in chunks)
