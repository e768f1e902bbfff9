"""The tables of one lane, set up for its way of packing."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from grainmix.engine import kernels
from grainmix.engine.tables import BLOCK, FEED, LANE, PIECE, SAVED, Pieces
from grainmix.order.eras import Int64s
from grainmix.state.model import ENDLESS
from grainmix.state.settings import Settings

RULES = {"split": kernels.SPLIT, "truncate": kernels.TRUNCATE, "drop": kernels.DROP}

_NO_FEED = dict.fromkeys(FEED.names or (), 0)

_MOST_OPEN = 256
"""The most records that one source keeps open in one lane. The kernels give a place 8 bits."""

OPEN_TOKENS = 1 << 18
"""The mean length of a source's open records, above which the source opens no more."""

_ROUNDS = 64
"""How often a `Loader` goes through one block of Grain's turns."""


def most_open(settings: Settings, share: float, takes_turns: bool) -> int:
    """How many records a source keeps open. A power of two, so that few new shares change it.

    Long records take turns among three times as many as the source has rows in a step.
    """
    rows = (settings.global_batch_size or 0) // settings.lanes
    for_rows = max(3 * rows, 16) if takes_turns and settings.cuts_records else 0
    wanted = share * max(for_rows, kernels.CHOICES * _chooses(settings))
    return min(1 << math.ceil(math.log2(max(wanted, 1))), _MOST_OPEN)


def _chooses(settings: Settings) -> bool:
    return bool(settings.packing == "best_fit" or settings.max_tokens)


class Snapshot(NamedTuple):
    """Where some feeds stand. See `kernels.take_snapshot`."""

    rows: Int64s
    spans: Int64s


class Packer:
    """Holds the arguments of `kernels.fill_rows`. The caller fills the feeds, queue and turns."""

    def __init__(
        self, settings: Settings, by_tokens: bool, feeds: int, queue: int, pool: int
    ) -> None:
        self._lanes = np.zeros(1, LANE)
        self.lane = self._lanes[0]
        self.feeds = np.zeros(feeds, FEED)
        self.queue = np.zeros(queue, PIECE)
        self.pool = np.zeros(pool, PIECE)
        self.turns = np.full(BLOCK, kernels.NEED_TURNS)
        self._offering, self._out = np.zeros(feeds, np.int64), np.zeros(16, PIECE)
        self._bytes = self._out.view(np.uint8)
        self._lines = np.zeros(pool * kernels.LINE_COLUMNS, np.int64)
        self._spans = np.zeros((pool, 5), np.int64)
        is_single = not _chooses(settings) and settings.packing != "concat"
        values = {
            "seq_len": settings.width,
            "budget": min(settings.width or settings.max_tokens or ENDLESS, 1 << 34),
            "max_tokens": settings.max_total_tokens or ENDLESS,
            "max_pieces": 1 if is_single else settings.max_segments_per_seq or ENDLESS,
            "max_segments": settings.segment_limit,
            "multiple": settings.pad_documents_to or 1,
            "chooses": _chooses(settings),
            "cuts_to_fit": settings.packing == "concat",
            "cuts_records": settings.cuts_records,
            "by_tokens": by_tokens,
            "looks_ahead": settings.cuts_records and not is_single,
            "grant": max(1, settings.width // 8 if settings.width else 256)
            if by_tokens
            else kernels.WHOLE,
            "last_turn": BLOCK * (_ROUNDS if settings.width else 1),
            "current": -1,
            "drained": -1,
        }
        for column, value in values.items():
            self.lane[column] = min(value, ENDLESS // 4)

    def set_feeds(self, feeds: list[dict[str, int]]) -> None:
        """Takes the columns of each feed that are not 0."""
        self.feeds[:] = [tuple(map((_NO_FEED | feed).get, _NO_FEED)) for feed in feeds]
        self.feeds["line"] = self._lines.ctypes.data + 8 * kernels.LINE_COLUMNS * self.feeds["base"]

    def fill(self) -> Pieces | int:
        """The pieces of the lane's next rows, in order, or an event that must be served first."""
        while True:
            tables = (self.feeds, self.queue, self.pool, self._offering, self.turns, self._out)
            result = kernels.fill_rows(self._lanes, *tables)
            if result >= 0:
                # NumPy's own copy() goes column by column, which is ten times slower.
                return self._bytes[: result * PIECE.itemsize].copy().view(PIECE)
            if result != kernels.NEED_ROOM:
                return result
            self._out = np.resize(self._out, 2 * len(self._out))
            self._bytes = self._out.view(np.uint8)

    def deliver(self, pieces: Pieces) -> Snapshot:
        """Adds pieces that are delivered to their feeds' counts, and takes a snapshot."""
        saved = np.empty((len(self.feeds), len(SAVED)), np.int64)
        count = kernels.deliver(self._lanes, self.feeds, self.pool, pieces, saved, self._spans)
        return Snapshot(saved, self._spans[:count].copy())

    def snapshot_of(self, feed: int) -> Snapshot:
        saved = np.empty((1, len(SAVED)), np.int64)
        count = kernels.take_snapshot(self.feeds[feed : feed + 1], self.pool, saved, self._spans)
        return Snapshot(saved, self._spans[:count].copy())


def pack_lengths(
    lengths: Sequence[Int64s],
    sizes: Sequence[int],
    shares: Sequence[float],
    settings: Settings,
    by_tokens: bool,
) -> Pieces:
    """The rows that one lane makes of sources with records of these lengths, until one ends.

    Args:
        sizes: The records that each source gives the lane in one pass.
    """
    counts = [most_open(settings, share, True) for share in shares]
    queue = np.concatenate(lengths)
    packer = Packer(settings, by_tokens, len(shares), len(queue), sum(counts))
    packer.queue["stop"] = packer.queue["length"] = packer.queue["size"] = queue
    packer.queue["feed"] = np.repeat(np.arange(len(shares)), list(map(len, lengths)))
    passes = [np.arange(len(own)) // size for own, size in zip(lengths, sizes, strict=True)]
    packer.queue["pass_number"] = np.concatenate(passes)
    heads, bases = np.cumsum([0, *map(len, lengths)]), np.cumsum([0, *counts])
    alike = {
        "most_open_tokens": ENDLESS,
        "place": -1,
        "takes_turns": 1,
        "threshold": kernels.WHOLE // 2,
    }
    packer.set_feeds(
        [
            {"head": heads[k], "tail": heads[k + 1], "base": bases[k], "most_open": count}
            | {"weight": 1 + int(share * (1 << 40)), "is_lent_to": count > 1 and _chooses(settings)}
            | alike
            for k, (share, count) in enumerate(zip(shares, counts, strict=True))
        ]
    )
    due = np.arange(0.5, BLOCK) / np.array(shares)[:, None]
    packer.turns[:] = np.argsort(due, None, kind="stable")[:BLOCK] // BLOCK
    packer.lane["rows"], packer.lane["live"] = ENDLESS // 4, len(shares)
    while packer.fill() in (kernels.NEED_TURNS, kernels.DRAINED):
        packer.lane["turn"] %= BLOCK
        packer.lane["drained"] = -1
    return packer._out[: packer.lane["placed"]]
