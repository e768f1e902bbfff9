"""Which record stands at a position. This is part of the checkpoint format: never change it.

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
from grainmix.order.sample import Sample
from grainmix.order.shuffle import derive_seed, keys_of, permute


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

    def is_in_blocks(self, position: int) -> bool:
        """Whether the pass that holds `position` is in block order."""
        return bool(self.eras and self.passes.eras(self.passes.place(position)[0])[0].window)

    def _shuffled(self, numbers: Int64s, places: Int64s, size: int) -> Int64s:
        """The full shuffle of `size` records, at places in the passes `numbers`."""
        if self.seed is None:
            return places
        indices = permute(places, keys_of(self.seed, numbers), size)
        if self.inherited:
            from grain.experimental import index_shuffle  # imports JAX, so only when needed

            for k in np.flatnonzero(numbers < self.inherited[1]):
                seed = (self.inherited[0] + int(numbers[k])) % 2**32
                indices[k] = index_shuffle(int(places[k]), max_index=size - 1, seed=seed, rounds=4)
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
def _interleave(place: int, old: int, new: int, width: int) -> tuple[bool, int]:
    """Spreads `new` places evenly among `old` ones, `width` at a time. What is left comes last."""
    rounds, new_rounds = old // width + new // width, new // width
    turn, lane = divmod(place, width)
    if turn >= rounds:
        left = place - rounds * width - old % width
        return (True, new_rounds * width + left) if left >= 0 else (False, old + left)
    # turn * new_rounds // rounds, whose product may wrap around. The remainder is still exact.
    before = int(turn * (new_rounds / rounds))
    correction, remainder = divmod(turn * new_rounds - before * rounds, rounds)
    before += correction
    if remainder + new_rounds >= rounds:
        return True, before * width + lane
    return False, (turn - before) * width + lane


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
