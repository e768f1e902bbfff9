"""What a source gives for each record read, and how full rows get."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from grainmix.change.planner import own_overflow
from grainmix.engine.kernels import kept_of_each
from grainmix.engine.packer import RULES, pack_lengths
from grainmix.errors import GrainmixError, quote
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.timeline import Timeline
from grainmix.state.settings import Settings
from grainmix.tools.sizes import Size

Floats = NDArray[np.float64]

_RECORDS, _LEAST_RECORDS, _ROUNDS = 4096, 128, 4
_PACKED_APART = 16
"""The packer is tried on so many sources. The smallest are joined into the last of them."""
_LONGEST = 8
"""The packer is tried on records of up to so many rows. The rest of a record fills whole rows."""
_MANY_SOURCES = 500
_STAIRS_AT_ONCE = 7


class Yield(NamedTuple):
    """What one source delivers, as means over all its stored records, including dropped ones."""

    records: int
    tokens: float
    """Tokens delivered per record."""
    kept: float = 1.0
    """The fraction of the records that is not dropped."""
    lengths: NDArray[np.int64] | None = None
    """The lengths of the records that reach the packer, where records were read."""
    frequencies: Floats | None = None
    """The part of the records that has each length."""


class Rates:
    """Turns the shares of a mixture into records read and tokens delivered."""

    def __init__(self, mixture: Mixture, sizes: Mapping[str, Size], shape: Settings) -> None:
        by_tokens = mixture.counts_tokens
        counted = [size for size in sizes.values() if size.records]
        mean = (
            sum(s.tokens for s in counted) / sum(s.records or 0 for s in counted) if counted else 1
        )
        yields = [
            _yield_of(name, mixture, size, shape, 1 if by_tokens else mean)
            for name, size in sizes.items()
        ]
        self.names = list(sizes)
        self.counts = {name: y.records for name, y in zip(sizes, yields, strict=True)}
        self.tokens: Floats = np.array([y.tokens for y in yields])
        self.kept: Floats = np.array([y.kept for y in yields])
        self.assumed = [n for n, s in sizes.items() if s.records is None and not by_tokens]
        """Sources whose mean length matters and is not known. They get the others' mean."""
        self._mixture = mixture
        self._kept = dict.fromkeys(mixture.leaves, 0)
        self._kept |= {n: self.counts[n] if s.kept is None else s.kept for n, s in sizes.items()}
        self._charges = self.tokens if by_tokens else self.kept
        self._shape = shape
        self._yields = yields
        self._filled: tuple[Floats, float] | None = None

    def shares(self, step: int, tokens: int = 0) -> Floats:
        """The mixture's shares, in its unit."""
        shares = self._mixture.shares(step, self._kept, tokens=tokens)
        return np.array([float(shares.get(name, 0)) for name in self.names])

    def stretch(self, step: int, timeline: Timeline) -> tuple[Floats, float]:
        """The shares from `step` on, and the step at which they or the shape of a batch change.

        Exact shares are slow to compute for very many sources. In that case several stairs of a
        ramp are taken together, with the shares of the middle stair.
        """
        shape = timeline.shape_at(step)

        def after(step: float) -> float:
            return self._mixture.next_change(int(step), shape.tokens_at(int(step)), shape.positions)

        edges = [step, after(step)]
        if len(self.names) > _MANY_SOURCES:
            ramps = (e for e in self._mixture.schedule if timeline.step_of(e) < step)
            end = max((timeline.step_of(entry, entry.ramp) for entry in ramps), default=0)
            end = min([end, *(later.step for later in timeline.shapes if later.step > step)])
            while len(edges) <= _STAIRS_AT_ONCE and edges[-1] < end:
                edges.append(after(edges[-1]))
        middle = int(edges[len(edges) // 2 - 1])
        return self.shares(middle, shape.tokens_at(middle)), edges[-1]

    def units(self, reads: Floats) -> float:
        """What `reads` come to in the unit that the weights count."""
        return float(reads @ self._charges)

    def reads(self, shares: Floats) -> Floats:
        """Records read of each source for each token that the mixture delivers."""
        reads = np.divide(shares, self._charges, out=np.zeros_like(shares), where=shares > 0)
        return reads / float(reads @ self.tokens)

    def fill(self, reads: Floats) -> float:
        """The fraction of a batch that is not padding, recomputed when the shares change."""
        shares = reads * self.tokens
        if self._filled is None or np.abs(shares - self._filled[0]).sum() > 0.02:
            self._filled = (shares, self._pack(reads, shares))
        return self._filled[1]

    def _pack(self, reads: Floats, shares: Floats) -> float:
        """Runs the packer over lengths like the sampled ones. Other sources fill their rows."""
        row = self._shape.width
        densities, parts = np.zeros((_PACKED_APART, _LONGEST * row + 1)), np.zeros(_PACKED_APART)
        full, records = 0.0, np.zeros(_PACKED_APART)
        for rank, k in enumerate(np.argsort(-shares, kind="stable").tolist()):
            *_, lengths, frequencies = self._yields[k]
            if lengths is None or frequencies is None:
                full += shares[k]
            elif reads[k]:
                cut = np.maximum(-(-lengths // row) - _LONGEST, 0) * row
                feed, whole = (
                    min(rank, _PACKED_APART - 1),
                    cut @ frequencies / (lengths @ frequencies),
                )
                np.add.at(densities[feed], lengths - cut, frequencies * reads[k])
                full += shares[k] * whole
                records[feed] += self._yields[k].records * self.kept[k] / self._shape.lanes
                parts[feed] += (
                    reads[k] * self._charges[k] * (1 - whole * self._mixture.counts_tokens)
                )
        if not parts.any():
            return 1.0
        used, by_tokens = parts > 0, self._mixture.counts_tokens
        fill = _fill_of(
            densities[used], records[used], parts[used] / parts.sum(), self._shape, by_tokens
        )
        return float(1 / (full + (1 - full) / fill))


def _yield_of(name: str, mixture: Mixture, size: Size, shape: Settings, usual: float) -> Yield:
    """`usual` is the mean length to assume of a source whose records were not counted."""
    records = size.records or max(1, round(size.tokens / usual))
    lengths, row = size.lengths, shape.width
    if lengths is None or size.opened is None or not lengths.mean():
        return Yield(records, size.tokens / records)
    rule = own_overflow(mixture, name, size.opened, shape.overflow) or str(shape.overflow)
    delivered = lengths.values
    if row:
        delivered = kept_of_each(RULES[rule], row, delivered.copy(), np.zeros_like(delivered))
    if not delivered.any():
        raise GrainmixError(
            f"source {quote(name)}: every record read is longer than a row of {row:,} and would "
            'be dropped. Use longer rows, or give it "overflow": "split".'
        )
    tokens = size.tokens / records * lengths.mean(delivered) / lengths.mean()
    kept = delivered > 0
    frequencies = lengths.counts[kept] / lengths.read
    return Yield(records, tokens, float(frequencies.sum()), delivered[kept], frequencies)


def _fill_of(
    densities: Floats, records: Floats, shares: Floats, shape: Settings, by_tokens: bool
) -> float:
    """Packs a round of typical records several times, and measures the rounds after the first.

    Args:
        densities: For each source, how many records of each length are read.
        records: And how many one lane gets in a pass, at whose end the packer has less choice.
    """
    rng, rounds = np.random.default_rng(0), []
    for density in densities:
        count = max(_LEAST_RECORDS, round(_RECORDS * density.sum() / densities.sum()))
        quantiles = (np.arange(count) + 0.5) / count * density.sum()
        rounds.append(np.searchsorted(density.cumsum(), quantiles))
    queues = [np.concatenate([rng.permutation(own) for _ in range(_ROUNDS)]) for own in rounds]
    pieces = pack_lengths(
        queues, np.ceil(records).astype(int).tolist(), shares.tolist(), shape, by_tokens
    )
    rows, tokens = pieces["row"], pieces["stop"] - pieces["first"]
    first, stop = rows[len(rows) // _ROUNDS], rows[-1] + (rows[-1] == rows[len(rows) // _ROUNDS])
    return float(tokens[(rows >= first) & (rows < stop)].sum() / ((stop - first) * shape.width))
