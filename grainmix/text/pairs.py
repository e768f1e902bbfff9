"""Preference pairs: joining two answers into one record."""

import numpy as np

from grainmix.formats.records import BadRecord, Pair, Tokens
from grainmix.text.encode import shared

PARTS = ("prompt", "chosen", "rejected")


def pair_of(chosen: Tokens, rejected: Tokens, has_prompt: bool) -> Pair:
    """Joins two records that each hold the prompt and one answer.

    Args:
        has_prompt: Whether the records' loss masks tell where the prompt ends. If they do not,
            the prompt is all that the records have in common.
    """
    masks = [np.ones(len(r), bool) if r.loss is None else r.loss for r in (chosen, rejected)]
    if not all(mask.any() for mask in masks):
        raise BadRecord("one of its answers has no tokens. Mend or remove the record.")
    places = [np.flatnonzero(mask) for mask in masks]
    start = min(shared(chosen.ids, rejected.ids), *(at[0 if has_prompt else -1] for at in places))
    if not start:
        raise BadRecord(
            "no token comes before its answers. Give it a prompt, or use a tokenizer with a BOS."
        )
    spans = [slice(start, at[-1] + 1) for at in places]
    ids = np.concatenate([chosen.ids[: spans[0].stop], rejected.ids[spans[1]]])
    loss = np.concatenate([np.zeros(start, bool), masks[0][spans[0]], masks[1][spans[1]]])
    return Pair(ids, loss, (int(start), int(spans[0].stop)))
