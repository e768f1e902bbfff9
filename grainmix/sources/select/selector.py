"""Which of a source's records are left out: by their place, by their key, or by the filter.

Such records keep their positions in the order. A load gives a `Fault` in their stead, which lanes
skip and count.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grainmix.errors import quote, shown
from grainmix.formats.chunk import Chunk, Int64s
from grainmix.formats.partitions import Partition
from grainmix.formats.records import BadRecord, Fault, Skip
from grainmix.order.sample import Sample
from grainmix.recipe.conditions import Condition
from grainmix.sources.catalog.named_files import Miss
from grainmix.sources.select.exclusions import (
    Hashes,
    RecordList,
    hash_of,
    hash_of_file,
    is_among,
    spellings,
)
from grainmix.sources.select.predicate import Predicate, plain_field
from grainmix.sources.select.sieve import Sieve
from grainmix.state.fingerprint import Fingerprint, digest_of
from grainmix.state.holdout import holdout_of
from grainmix.state.selection import Part, list_kind, selection_text

Reasons = NDArray[np.int8]
"""For each of some records: `KEPT`, `Skip.EXCLUDED` or `Skip.FILTERED`."""

KEPT = Skip.NONE
NO_INDICES = np.zeros(0, np.int64)
_STAND_INS = [Fault("it is left out.", False, skip=why) for why in (Skip.EXCLUDED, Skip.FILTERED)]
_SPARSE = 0.5
"""A filter that keeps less than this is worth a `Sieve`."""


@dataclass(frozen=True, eq=False)
class Selector:
    """The exclusions, the filter, the sample and the holdout of one source."""

    fingerprint: Fingerprint
    parse: Callable[[Any], Any]
    """From a stored record to its fields."""
    files: frozenset[int]
    """The numbers of the excluded files."""
    partitions: Sequence[Partition] = ()
    filter: tuple[tuple[Condition, ...], ...] = ()
    known: frozenset[str] = frozenset()
    """The fields of the filter and the lists whose values were known without reading records."""
    meeting: tuple[Int64s | None, ...] = ()
    """For each alternative of the filter, the records that meet its conditions on `known` fields,
    in ascending order, or None if it has none."""
    attributes: Mapping[str, Part] = field(default_factory=dict)
    """A digest of each column of attributes that is in use."""
    holdout: int = 0
    drawn: str = ""
    """See `holdout_of`."""
    sample: Sample | None = None
    """Of the records of the slice, counted from its start."""
    sample_digest: str = ""
    lists: tuple[RecordList, ...] = ()
    places: RecordList | None = None
    """The one of the `lists` of places that is looked up by hash."""
    by_path: Int64s = field(default_factory=NO_INDICES.copy)
    """The other records that `lists` has places or `known` keys for, in ascending order."""
    held_elsewhere: Int64s = field(default_factory=NO_INDICES.copy)
    """The records that only other sources hold out, in ascending order."""
    by_size: bool = False
    """Whether the source has no weight, so that its share goes by the records that it keeps."""
    passing: float = 1.0
    """The part of the other records that the keys and the filter keep. 0 is exact, and any other
    value is measured only if `by_size`."""
    tokens: int = 0
    """The tokens in the records that are kept, if the source's share goes by those."""
    note: str = ""
    """What the `lists` match, for the report."""
    misses: frozenset[Miss] = frozenset()

    @cached_property
    def digest(self) -> str:
        """See `SourceState.selection`."""
        names = sorted(self.fingerprint.files[number] for number in self.files)
        kept = math.ceil((self.size - self.absent) * self.passing - 1e-6)
        if self.by_size and self.kept is not None:
            kept = len(self.kept)
        parts = {
            "files": Part(len(names), digest_of(names)),
            **{list_kind(k): records.part for k, records in enumerate(self.lists)},
            "filter": Part(sum(map(len, self.filter)), digest_of(self.filter)),
            "holdout": Part(self.holdout, self.drawn),
            "elsewhere": Part(len(self.held_elsewhere)),
            "absent": Part(self.fingerprint.size - kept),
            "sample": Part(self.size, self.sample_digest) if self.sample else Part(),
            "tokens": Part(self.tokens),
            **self.attributes,
        }
        return selection_text(parts)

    @property
    def size(self) -> int:
        """The records of the source's sample, or else of its slice."""
        return self.sample.size if self.sample else self.fingerprint.size

    @cached_property
    def kept(self) -> Int64s | None:
        """All records that the source keeps, if `known` fields tell. Otherwise None."""
        return self.all_kept() if self.known and not self.columns else None

    @cached_property
    def left_out(self) -> dict[str, int]:
        """How many records are "excluded" and "filtered" without being read."""
        kept = self.all_kept() if self.kept is None else self.kept
        return {"excluded": self.absent, "filtered": self.size - self.absent - len(kept)}

    def all_kept(self) -> Int64s:
        """The records that `by_place` keeps, in ascending order."""
        start, stop = self.fingerprint.start, self.fingerprint.stop
        own = np.arange(start, stop) if self._passing is None else self._passing
        own = own[own.searchsorted(start) : own.searchsorted(stop)]
        is_kept = self.by_place(own) == KEPT
        return own if is_kept.all() else own[is_kept]

    @cached_property
    def sieve(self) -> Sieve | None:
        """For a filter that is known to reject most records."""
        passing, total = self._passing, self._firsts[-1]
        return Sieve(passing) if passing is not None and len(passing) < _SPARSE * total else None

    @cached_property
    def absent(self) -> int:
        """How many of those records are excluded or held out by their place."""
        fingerprint, starts = self.fingerprint, self._firsts[:-1]
        low, high = (
            np.clip(at - starts, 0, fingerprint.counts)
            for at in (fingerprint.start, fingerprint.stop)
        )
        counts, sample = high - low, self.sample
        if sample:
            counts = np.diff(sample.below(self._firsts - fingerprint.start))
        listed = np.where(self._is_excluded_file, counts, self.listed(low, high)).sum()
        others = np.unique(np.concatenate(self._unlisted))
        others = others[(others >= fingerprint.start) & (others < fingerprint.stop)]
        return int(listed + (~self.is_listed(others) & self._is_sampled(others)).sum())

    def listed(self, low: Int64s, high: Int64s) -> Int64s:
        """For each file, how many of its records from `low` up to `high` a list of places has."""
        if self.places is None:
            return np.zeros_like(low)
        hashes = self.places.hashes
        below, above = (self._file_hashes + at.astype(np.uint64) for at in (low, high))
        return hashes.searchsorted(above) - hashes.searchsorted(below)

    @cached_property
    def keys(self) -> list[str]:
        """The fields whose values some list has, and that must be read from the records."""
        keys = (records.key for records in self.lists if records.key)
        return list(dict.fromkeys(key for key in keys if key not in self.known))

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """The stored fields that `by_content` needs. With none, `by_place` tells all."""
        fields = [*self.keys, *self._predicate.fields * self._tests_records]
        fields.sort(key=lambda name: bool(self.partitions) and name in self.partitions[0])
        return tuple(dict.fromkeys(n for name in fields for n in (name.split(".")[0], name)))

    def by_place(self, indices: Int64s) -> Reasons:
        """What is known of the records at `indices` without reading them."""
        reasons = self._is_filtered_file[self._numbers(indices)] * np.int8(Skip.FILTERED)
        if self._passing is not None:
            reasons[~is_among(indices, self._passing)] = Skip.FILTERED
        reasons[self.is_listed(indices)] = Skip.EXCLUDED
        for others in filter(len, self._unlisted):
            reasons[is_among(indices, others)] = Skip.EXCLUDED
        if self.sample:
            reasons[~self._is_sampled(indices)] = Skip.EXCLUDED
        return reasons

    def by_content(self, chunks: list[Chunk], indices: Int64s) -> tuple[list[Chunk], Reasons]:
        """The stored records that are kept, and a reason for each of those that were given.

        A record that cannot be judged is kept, as a `Fault`.
        """
        stored = [record for chunk in chunks for record in chunk.records()]
        reasons = np.zeros(len(stored), np.int8)
        values = {key: list[tuple[int, int]]() for key in self.keys}
        among = np.ones((len(stored), len(self.meeting)), bool)
        for k, meeting in enumerate(self.meeting):
            among[:, k] = meeting is None or is_among(indices, meeting)
        for at, record in enumerate(stored):
            if record is None or type(record) is Fault:
                continue
            try:
                fields = self.parse(record)
                for key, found in values.items():
                    if value := key_text(fields, key):
                        found += [(at, hash_of(text)) for text in spellings(value)]
                if self._tests_records and not self._predicate(fields, among[at]):
                    reasons[at] = Skip.FILTERED
            except BadRecord as error:
                stored[at] = Fault(str(error), skippable=True)
        for records in self.lists:
            if records.key and values.get(records.key):
                places, hashes = np.array(values[records.key], np.uint64).T
                reasons[places[records.has(hashes)]] = Skip.EXCLUDED
        kept = [stored[at] for at in np.flatnonzero(reasons == KEPT).tolist()]
        return [Chunk.of_values(kept)], reasons

    def is_listed(self, indices: Int64s) -> NDArray[np.bool_]:
        """Whether each record's file is excluded, or its place is listed under that file's name."""
        numbers = self._numbers(indices)
        excluded = self._is_excluded_file[numbers]
        if self.places:
            in_file = (indices - self._firsts[numbers]).astype(np.uint64)
            excluded |= self.places.has(self._file_hashes[numbers] + in_file)
        return excluded

    def _is_sampled(self, indices: Int64s) -> NDArray[np.bool_]:
        if self.sample is None:
            return np.ones(len(indices), bool)
        return self.sample.ranks(indices - self.fingerprint.start) >= 0

    def _numbers(self, indices: Int64s) -> Int64s:
        return self._firsts.searchsorted(indices, "right") - 1

    @cached_property
    def _unlisted(self) -> list[Int64s]:
        return [
            holdout_of(self.fingerprint, self.holdout, self.drawn),
            self.held_elsewhere,
            self.by_path,
        ]

    @cached_property
    def _verdicts(self) -> list[bool | None]:
        """For each file, whether its records pass the filter, or None if they must be read."""
        if self.meeting:
            return [None if self._predicate.fields else True] * len(self.fingerprint.files)
        if not self.partitions:
            return [None if self.filter else True] * len(self.fingerprint.files)
        return list(map(self._predicate.verdict, self.partitions))

    @cached_property
    def _tests_records(self) -> bool:
        return None in self._verdicts

    @cached_property
    def _is_filtered_file(self) -> NDArray[np.bool_]:
        return np.array([verdict is False for verdict in self._verdicts])

    @cached_property
    def _file_hashes(self) -> Hashes:
        """For each file, the hash of the place of its first record."""
        return np.array(list(map(hash_of_file, self.fingerprint.files)), np.uint64)

    @cached_property
    def _predicate(self) -> Predicate:
        """The conditions that `meeting` has not settled."""
        return Predicate([[c for c in some if c[0] not in self.known] for some in self.filter])

    @cached_property
    def _passing(self) -> Int64s | None:
        """The only records that may pass the filter, or None if any may."""
        known = [meeting for meeting in self.meeting if meeting is not None]
        if not known or len(known) < len(self.meeting):
            return None
        return np.unique(np.concatenate(known)) if known[1:] else known[0]

    @cached_property
    def _firsts(self) -> Int64s:
        return np.cumsum([0, *self.fingerprint.counts])

    @cached_property
    def _is_excluded_file(self) -> NDArray[np.bool_]:
        return np.isin(np.arange(len(self.fingerprint.files)), list(self.files))


def key_text(record: Any, key: str, user: str = 'the "key" of "exclude"') -> str:
    """The entry that names a record in a list of keys. It is empty if the key is null."""
    value = plain_field(record, key, user)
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
    slots = np.where(is_kept, is_kept.cumsum() - 1, is_kept.sum() + (reasons == Skip.FILTERED))
    if not whole:
        return [*chunks, Chunk.of_tokens(_STAND_INS)], slots
    (chunk,) = chunks or [Chunk.of_values([])]
    lengths = [*chunk.stops.tolist(), *[0] * len(_STAND_INS)]
    return [Chunk.of_values([*chunk.records(), *_STAND_INS], lengths)], slots
