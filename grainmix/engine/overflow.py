"""Records that do not fit a row: which may be cut, and the refusal of those that may not."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grainmix.engine.loads import Collator, Load
from grainmix.errors import GrainmixError
from grainmix.formats.records import Skip
from grainmix.sources.reader import Reader
from grainmix.sources.source import OpenSource
from grainmix.state.model import ENDLESS
from grainmix.state.settings import Settings

_SAMPLE = 256
"""How many records of a source are measured before its first batch."""


def first_loss(loss: NDArray[np.bool_] | None) -> int:
    """The first token after a record's start that carries loss. With no mask, it is 0."""
    if loss is None:
        return 0
    return 1 + int(loss[1:].argmax()) if loss[1:].any() else ENDLESS


def unbroken(loss: NDArray[np.bool_] | None, starts: Iterable[int]) -> int:
    """The length of a record's longest document that has masked tokens, or 0 if none has any.

    A cut in such a document could leave an answer without its prompt.
    """
    if loss is None or loss[1:].all():
        return 0
    spans = itertools.pairwise([0, *starts, len(loss)])
    return max((b - a for a, b in spans if not loss[a + 1 : b].all()), default=0)


def is_over_budget(pieces: Any, settings: Settings) -> Any:
    """Which records do not fit a batch of `batch_by_tokens`, even alone."""
    most = min(settings.max_total_tokens or ENDLESS, ENDLESS)
    return (pieces["cost"] > settings.max_tokens) | (pieces["length"] > most)


def too_long(where: str, length: int, settings: Settings) -> GrainmixError:
    """The refusal of a record whose `unbroken` part has `length` tokens."""
    if settings.has_pairs:
        seq_len, prompt = settings.seq_len or 0, settings.max_prompt_length
        room, keys = f"{seq_len:,} tokens of prompt and answer together", "seq_len"
        if prompt:
            room = f"{prompt:,} tokens of prompt and {seq_len - prompt:,} of each answer"
            keys = "seq_len or max_prompt_length"
        return GrainmixError(
            f"{where}: the pair does not fit {room}, and nothing is cut unless you ask. Change "
            f'{keys}, or add "overflow": "drop" or "overflow": "truncate" to the source.'
        )
    return GrainmixError(
        f"{where}: its prompt and answer have {length:,} tokens and a row has {settings.width:,}, "
        'and nothing is cut unless you ask. Use a larger seq_len, or add "overflow": "drop", '
        '"overflow": "truncate" or "overflow": "split" to the source.'
    )


def check_sample(
    source: OpenSource, reader: Reader, collator: Collator, settings: Settings, is_guarded: bool
) -> None:
    """Refuses a source at once if a sample has a record that is too long, or only bad records."""
    is_cheap = source.random_access and not source.is_remote  # else the first records are read
    count = _SAMPLE if is_guarded else _SAMPLE // 8
    stride = max(1, source.size // count) if is_cheap else 1
    ranks = np.arange(0, min(source.size, count * stride), stride)
    indices = source.fingerprint.start + (source.sample.indices(ranks) if source.sample else ranks)
    load = Load(source, reader.load(source, indices, not is_cheap), indices, collator)
    pieces = load.pieces
    for piece in pieces[(pieces["unbroken"] > settings.width) & (pieces["skip"] == 0)]:
        if is_guarded:
            raise too_long(load.where(piece), piece["unbroken"], settings)
    if (is_cheap or count >= source.size) and (pieces["skip"] == Skip.FAULTY).all():
        raise GrainmixError(
            f"{load.faults[0].message} All {len(pieces):,} records that were sampled from this "
            "source are bad, so skipping bad records would leave nothing."
        )
