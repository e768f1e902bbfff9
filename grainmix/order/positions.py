"""The record at a position, and the reverse. This is part of the checkpoint format: keep it.

Each pass has its own order: a permutation of all records, or block order. If files are adopted
during a pass, their records are spread evenly over the rest of that pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from grainmix.compiled import kernel
from grainmix.order.blocks import BlockOrder, decode_blocks
from grainmix.order.eras import Era, Int64s, Passes
from grainmix.order.inherited import inherited_indices, inherited_places
from grainmix.order.sample import Sample
from grainmix.order.shuffle import derive_seed, keys_of, permute, unpermute


@dataclass(frozen=True)
class Order:
    """The order in which one source gives its records."""

    records: range
    seed: int | None
    """None keeps the stored order."""
    inherited: tuple[int, int] | None = None
    """For a run begun in MaxText: its seed, and how many passes keep its order."""
    eras: tuple[Era, ...] = ()
    """Empty for a source that has always had one size and a full shuffle."""
    blocks: str = ""
    """See `blocks.encode_blocks`."""
    sample: Sample | None = None
    """If given, a pass runs over the sample's ranks and not over all records, and has `eras`."""
    _in_blocks: dict[int, BlockOrder] = field(default_factory=dict, compare=False)

    @cached_property
    def passes(self) -> Passes:
        return Passes(self.eras or [Era(0, len(self.records))])

    def indices(self, positions: Sequence[int] | Int64s) -> Int64s:
        """The index of the record at each of `positions`."""
        positions = np.asarray(positions, np.int64)
        if not self.eras:
            numbers, places = np.divmod(positions, len(self.records))
            return self.records.start + self._shuffled(numbers, places, len(self.records))
        numbers, places = self.passes.places(positions)
        for number in np.unique(numbers).tolist():
            places[numbers == number] = self._in_pass(number, places[numbers == number])
        return self.records.start + (self.sample.indices(places) if self.sample else places)

    def positions(self, indices: Sequence[int] | Int64s, number: int) -> Int64s:
        """The position of each of the records `indices` in the pass `number`.

        It is -1 for a record that the pass does not have: one outside `records` or the sample,
        or one that was adopted after the pass.
        """
        own = np.asarray(indices, np.int64) - self.records.start
        own, eras = self.sample.ranks(own) if self.sample else own, self.passes.eras(number)
        positions, has = np.full(len(own), -1), (own >= 0) & (own < eras[-1].size)
        positions[has] = self.passes.start(number) + self._places(own[has], number, eras)
        return positions

    def is_in_blocks(self, position: int) -> bool:
        """Whether the pass that holds `position` is in block order."""
        return bool(self.eras and self.passes.eras(self.passes.place(position)[0])[0].window)

    def _shuffled(self, numbers: Int64s, places: Int64s, size: int) -> Int64s:
        """The full shuffle of `size` records, at places in the passes `numbers`."""
        if self.seed is None:
            return places
        indices = permute(places, keys_of(self.seed, numbers), size)
        if self.inherited:
            kept = numbers < self.inherited[1]
            indices[kept] = inherited_indices(places[kept], self.inherited[0] + numbers[kept], size)
        return indices

    def _in_pass(self, number: int, places: Int64s) -> Int64s:
        if self.seed is None:
            return places  # adopted files follow the others
        eras = self.passes.eras(number)
        table = np.array(eras)
        owners = _trace_back(places, table)
        if eras[0].window:
            return self._block_order(number, eras).indices(places, owners)
        first = owners == 0
        places[first] = self._shuffled(np.full(first.sum(), number), places[first], eras[0].size)
        starts, stops = table[owners[~first] - 1, 1], table[owners[~first], 1]
        keys = keys_of(derive_seed(self.seed, "adopted", number), starts)
        places[~first] = starts + permute(places[~first], keys, stops - starts)
        return places

    def _places(self, own: Int64s, number: int, eras: Sequence[Era]) -> Int64s:
        """The inverse of `_in_pass`."""
        if self.seed is None:
            return own
        table = np.array(eras)
        owners = table[:, 1].searchsorted(own, "right")
        if eras[0].window:
            own = self._block_order(number, eras).places(own, owners)
            return _trace_on(own, owners, table)
        first, size = owners == 0, eras[0].size
        if self.inherited and number < self.inherited[1]:
            own[first] = inherited_places(own[first], self.inherited[0] + number, size)
        else:
            key = keys_of(self.seed, np.array([number]))
            own[first] = unpermute(own[first], key.repeat(first.sum()), size)
        starts, stops = table[owners[~first] - 1, 1], table[owners[~first], 1]
        keys = keys_of(derive_seed(self.seed, "adopted", number), starts)
        own[~first] = unpermute(own[~first] - starts, keys, stops - starts)
        return _trace_on(own, owners, table)

    def _block_order(self, number: int, eras: Sequence[Era]) -> BlockOrder:
        """The orders of the last few passes are kept."""
        if number not in self._in_blocks:
            if len(self._in_blocks) > 2:
                del self._in_blocks[min(self._in_blocks)]
            self._in_blocks[number] = BlockOrder(self._firsts, self.seed or 0, number, eras)
        return self._in_blocks[number]

    @cached_property
    def _firsts(self) -> Int64s:
        firsts = decode_blocks(self.blocks) - self.records.start
        return self.sample.firsts(firsts) if self.sample else firsts


@kernel
def _trace_back(places: Any, eras: Any) -> Any:
    """Finds the era that brought the record at each place of a pass, and returns those eras.

    Each place becomes a place in the order of its era's own records. Under block order, new and old
    records alternate in rounds of one for each lane, so that a lane stays in its streams.
    """
    owners, in_blocks = np.zeros_like(places), eras[0, 3] > 0
    for k in range(len(places)):
        for era in range(len(eras) - 1, 0, -1):
            start, size, lanes, _ = eras[era]
            if places[k] < start:
                continue
            old_size, old_lanes = eras[era - 1, 1], eras[era - 1, 2]
            rest, width = old_size - start, lanes if in_blocks else 1
            is_new, place = _interleave(places[k] - start, rest, size - old_size, width)
            if is_new:
                owners[k], places[k] = era, place
                break
            if in_blocks and lanes != old_lanes:
                place = _restream(place, rest, lanes, old_lanes)
            places[k] = start + place
    return owners


@kernel
def _trace_on(places: Int64s, owners: Int64s, eras: Any) -> Int64s:
    """The inverse of `_trace_back`: each place in its own era's order becomes one in the pass."""
    in_blocks = eras[0, 3] > 0
    for k in range(len(places)):
        for era in range(max(owners[k], 1), len(eras)):
            start, size, lanes, _ = eras[era]
            is_new = era == owners[k]
            place = places[k] if is_new else places[k] - start
            if place < 0:
                continue
            old_size, old_lanes = eras[era - 1, 1], eras[era - 1, 2]
            rest, width = old_size - start, lanes if in_blocks else 1
            if in_blocks and lanes != old_lanes and not is_new:
                place = _restream(place, rest, old_lanes, lanes)
            places[k] = start + _interleaved(is_new, place, rest, size - old_size, width)
    return places


@kernel
def _interleave(place: int, old: int, new: int, width: int) -> tuple[bool, int]:
    """Spreads `new` places evenly among `old` ones, `width` at a time. What is left comes last."""
    rounds, new_rounds = old // width + new // width, new // width
    turn, lane = divmod(place, width)
    if turn >= rounds:
        left = place - rounds * width - old % width
        return (True, new_rounds * width + left) if left >= 0 else (False, old + left)
    before, remainder = _scaled(turn, new_rounds, rounds)
    if remainder + new_rounds >= rounds:
        return True, before * width + lane
    return False, (turn - before) * width + lane


@kernel
def _interleaved(is_new: bool, place: int, old: int, new: int, width: int) -> int:
    """The inverse of `_interleave`."""
    rounds, own_rounds = old // width + new // width, (new if is_new else old) // width
    turn, lane = divmod(place, width)
    if turn >= own_rounds:
        return rounds * width + lane + (old % width if is_new else 0)
    turn, remainder = _scaled(turn + is_new, rounds, own_rounds)
    return (turn - (is_new and remainder == 0)) * width + lane


@kernel
def _scaled(count: int, times: int, over: int) -> tuple[int, int]:
    """`divmod(count * times, over)`. The product may wrap around: the remainder is still exact."""
    estimate = int(count * (times / over))
    correction, remainder = divmod(count * times - estimate * over, over)
    return estimate + correction, remainder


@kernel
def _restream(place: int, size: int, lanes: int, old_lanes: int) -> int:
    """Lays what is left of the old lanes' streams end to end, and cuts that into new streams."""
    turn, lane = divmod(place, lanes)
    rank = lane * (size // lanes) + min(lane, size % lanes) + turn
    length, longer = divmod(size, old_lanes)
    if rank < longer * (length + 1):
        lane, turn = divmod(rank, length + 1)
    else:
        lane, turn = divmod(rank - longer, length)
    return turn * old_lanes + lane
