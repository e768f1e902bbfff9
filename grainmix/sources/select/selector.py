"""Which of a source's records are left out: by their place, by their key, or by the filter.

Such records keep their positions in the order. A load gives a `Fault` in their stead, which lanes
skip and count.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grainmix.errors import quote, shown
from grainmix.formats.chunk import Chunk, Int64s
from grainmix.formats.records import BadRecord, Fault
from grainmix.recipe.conditions import Condition
from grainmix.sources.select.exclusions import Hashes, RecordList, hash_of, hash_of_file
from grainmix.sources.select.predicate import Predicate, plain_field
from grainmix.state.fingerprint import Fingerprint, digest_of
from grainmix.state.holdout import before_adoption, held_out
from grainmix.state.selection import Part, selection_text

Reasons = NDArray[np.int8]
"""For each of some records: `KEPT`, or why the record is left out."""

KEPT, EXCLUDED, FILTERED = range(3)
_STAND_INS = [Fault(f"it is {why}.", False, omitted=why) for why in ("excluded", "filtered")]


@dataclass(frozen=True, eq=False)
class Selector:
    """The exclusions, the filter and the holdout of one source."""

    fingerprint: Fingerprint
    parse: Callable[[Any], Any]
    """From a stored record to its fields."""
    files: frozenset[int]
    """The numbers of the excluded files."""
    records: RecordList | None
    filter: tuple[tuple[Condition, ...], ...]
    holdout: int = 0

    @cached_property
    def digest(self) -> str:
        """See `SourceState.selection`."""
        names = sorted(self.fingerprint.files[number] for number in self.files)
        parts = {
            "files": Part(len(names), digest_of(names)),
            "records": self.records.part if self.records else Part(),
            "filter": Part(sum(map(len, self.filter)), digest_of(self.filter)),
            "holdout": Part(self.holdout),
            "absent": Part(self.absent),
        }
        return selection_text(parts)

    @cached_property
    def absent(self) -> int:
        """How many records of the source's slice `by_place` leaves out."""
        fingerprint, starts = self.fingerprint, self._firsts[:-1]
        low, high = (
            np.clip(at - starts, 0, fingerprint.counts)
            for at in (fingerprint.start, fingerprint.stop)
        )
        excluded = np.where(self._is_excluded_file, high - low, self.listed(low, high)).sum()
        return int(excluded + (~self._is_excluded(self._held)).sum())

    def listed(self, low: Int64s, high: Int64s) -> Int64s:
        """For each file, how many of its records from `low` up to `high` a list of places has."""
        if self.records is None or self.key:
            return np.zeros_like(low)
        hashes = self.records.hashes
        below, above = (self._file_hashes + at.astype(np.uint64) for at in (low, high))
        return hashes.searchsorted(above) - hashes.searchsorted(below)

    @property
    def key(self) -> str | None:
        return self.records.listing.key if self.records else None

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """The stored fields that `by_content` needs. With none, `by_place` tells all."""
        fields = [*filter(None, [self.key]), *self._predicate.fields]
        return tuple(dict.fromkeys(n for field in fields for n in (field.split(".")[0], field)))

    def by_place(self, indices: Int64s) -> Reasons:
        """What is known of the records at `indices` without reading them."""
        excluded = self._is_excluded(indices)
        if len(held := self._held):
            excluded |= held.take(held.searchsorted(indices), mode="clip") == indices
        return excluded * np.int8(EXCLUDED)

    def by_content(self, chunks: list[Chunk]) -> tuple[list[Chunk], Reasons]:
        """The stored records that are kept, and a reason for each of those that were given.

        A record that cannot be judged is kept, as a `Fault`.
        """
        stored = [record for chunk in chunks for record in chunk.records()]
        reasons, keys = np.zeros(len(stored), np.int8), dict[int, int]()
        for at, record in enumerate(stored):
            if record is None or type(record) is Fault:
                continue
            try:
                fields = self.parse(record)
                if self.key and (key := key_text(fields, self.key)):
                    keys[at] = hash_of(key)
                if self.filter and not self._predicate(fields):
                    reasons[at] = FILTERED
            except BadRecord as error:
                stored[at] = Fault(str(error), skippable=True)
        if self.records and keys:
            listed = self.records.has(np.array(list(keys.values()), np.uint64))
            reasons[np.array(list(keys))[listed]] = EXCLUDED
        kept = [stored[at] for at in np.flatnonzero(reasons == KEPT).tolist()]
        return [Chunk.of_values(kept)], reasons

    def _is_excluded(self, indices: Int64s) -> NDArray[np.bool_]:
        numbers = self._firsts.searchsorted(indices, "right") - 1
        excluded = self._is_excluded_file[numbers]
        if self.records and not self.key:
            in_file = (indices - self._firsts[numbers]).astype(np.uint64)
            excluded |= self.records.has(self._file_hashes[numbers] + in_file)
        return excluded

    @property
    def _held(self) -> Int64s:
        """Not kept on the selector, which is sent to worker processes."""
        return held_out(self._first_records, self.holdout)

    @cached_property
    def _first_records(self) -> range:
        return range(self.fingerprint.start, before_adoption(self.fingerprint).stop)

    @cached_property
    def _file_hashes(self) -> Hashes:
        """For each file, the hash of the place of its first record."""
        return np.array(list(map(hash_of_file, self.fingerprint.files)), np.uint64)

    @cached_property
    def _predicate(self) -> Predicate:
        return Predicate(self.filter)

    @cached_property
    def _firsts(self) -> Int64s:
        return np.cumsum([0, *self.fingerprint.counts])

    @cached_property
    def _is_excluded_file(self) -> NDArray[np.bool_]:
        return np.isin(np.arange(len(self.fingerprint.files)), list(self.files))


def key_text(record: Any, key: str) -> str:
    """The entry that names a record in a list of keys. It is empty if the key is null."""
    value = plain_field(record, key, 'the "key" of "exclude"')
    if isinstance(value, float) and value.is_integer():  # pandas has no integer columns with nulls
        value = int(value)
    if isinstance(value, dict | list | np.ndarray):
        raise BadRecord(f"its key {quote(key)} holds {shown(value)}. Name a field with one value.")
    return "" if value is None else str(value).strip()


def with_stand_ins(
    chunks: Sequence[Chunk], reasons: Reasons, whole: bool
) -> tuple[list[Chunk], Int64s]:
    """Adds one `Fault` for each reason to the decoded `chunks` of the records that were kept.

    Returns the chunks, and each record's number in them. `mix()` takes `whole` values in one chunk.
    """
    is_kept = reasons == KEPT
    slots = np.where(is_kept, is_kept.cumsum(), is_kept.sum() + reasons.astype(np.int64)) - 1
    if not whole:
        return [*chunks, Chunk.of_tokens(_STAND_INS)], slots
    (chunk,) = chunks or [Chunk.of_values([])]
    lengths = [*chunk.stops.tolist(), *[0] * len(_STAND_INS)]
    return [Chunk.of_values([*chunk.records(), *_STAND_INS], lengths)], slots
