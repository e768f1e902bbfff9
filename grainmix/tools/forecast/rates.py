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
from grainmix.tools.sizes import Lengths, Size

Floats = NDArray[np.float64]

_PIECES = 2048
_MANY_SOURCES = 500
_STAIRS_AT_ONCE = 7


class Yield(NamedTuple):
    """What one source delivers, as means over all its stored records, including dropped ones."""

    records: int
    tokens: float
    """Tokens delivered per record."""
    kept: float = 1.0
    """The fraction of the records that is not dropped."""
    pieces: NDArray[np.int64] | None = None
    """The lengths of the pieces that reach the packer, where records were read."""
    frequencies: Floats | None = None
    """The number of pieces of each length per record."""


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
        density, unknown = np.zeros(row + 1), 0.0
        for source, rate, share in zip(self._yields, reads, shares, strict=True):
            if source.pieces is None or source.frequencies is None:
                unknown += share
            elif rate:
                density[source.pieces] += source.frequencies * rate
        if not density.any():
            return 1.0
        quantiles = (np.arange(_PIECES) + 0.5) / _PIECES * density.sum()
        lengths = np.random.default_rng(0).permutation(np.searchsorted(density.cumsum(), quantiles))
        return 1 / (unknown + (1 - unknown) / _fill_of(lengths, self._shape))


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
    pieces = _pieces(lengths, delivered, row) if row else (None, None)
    return Yield(records, tokens, lengths.mean(np.sign(delivered)), *pieces)


def _pieces(
    lengths: Lengths, delivered: NDArray[np.int64], row: int
) -> tuple[NDArray[np.int64], Floats]:
    whole, rest = np.divmod(delivered, row)
    values, places = np.unique(np.append(rest, row), return_inverse=True)
    counts = np.bincount(places, np.append(lengths.counts, whole @ lengths.counts))
    return values[values > 0], counts[values > 0] / lengths.read


def _fill_of(lengths: NDArray[np.int64], shape: Settings) -> float:
    """Packs `lengths` three times and measures the second round, to get the steady-state fill."""
    pieces = pack_lengths(np.tile(lengths, 3), shape)
    rows = pieces["row"]
    first, stop = rows[len(rows) // 3], rows[2 * len(rows) // 3] + 1
    tokens = pieces["size"][(rows >= first) & (rows < stop)].sum()
    return float(tokens / ((stop - first) * shape.width))
