"""Preference pairs: joining two answers into one record, and making MaxText's DPO arrays."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from grainmix.errors import GrainmixError, whole_number
from grainmix.formats.records import BadRecord, Ids, Pair, Tokens
from grainmix.text.encode import shared

PARTS = ("prompt", "chosen", "rejected")


class PairShape(NamedTuple):
    """The maximum lengths, in tokens, of a pair's prompt and of each answer."""

    prompt: int
    answer: int

    @classmethod
    def of(cls, seq_len: int, max_prompt_length: int | None) -> "PairShape":
        """Divides `seq_len` as MaxText does."""
        given = seq_len // 2 if max_prompt_length is None else max_prompt_length
        if (prompt := whole_number("max_prompt_length", given)) >= seq_len:
            raise GrainmixError(
                f"max_prompt_length is {prompt:,}, which leaves no room for an answer. Give less "
                f"than seq_len, {seq_len:,}."
            )
        return cls(prompt, seq_len - prompt)

    @property
    def row(self) -> int:
        """The length of a row that holds any pair."""
        return self.prompt + 2 * self.answer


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


def fitted(pair: Pair, shape: PairShape) -> Tokens:
    """Moves the tokens that do not fit `shape` to a fourth document, which the engine cuts off.

    As in MaxText, a long prompt keeps its end, and a long answer its start.
    """
    first, second = pair.starts
    spans = [
        range(first)[-shape.prompt :],
        range(first, second)[: shape.answer],
        range(second, len(pair))[: shape.answer],
    ]
    if (edges := np.cumsum(list(map(len, spans))).tolist())[-1] == len(pair):
        return pair
    kept = np.concatenate(spans)
    ids = np.concatenate([pair.ids[kept], np.delete(pair.ids, kept)])
    return Tokens(ids, None, tuple(edges))


def pair_arrays(shape: PairShape, pad_id: int, rows: Mapping[str, Any]) -> dict[str, Ids]:
    """MaxText's six DPO arrays, from the usual arrays of rows that each hold one pair or none.

    The prompt is padded on the left and the answers on the right. A mask is 1 at each real token.
    """
    arrays = {}
    for segment, part in enumerate(PARTS, 1):
        held = rows["inputs_segmentation"] == segment
        mask = np.arange(shape.prompt if part == "prompt" else shape.answer) < held.sum(1)[:, None]
        mask = mask[:, ::-1] if part == "prompt" else mask
        arrays[f"{part}_ids"] = np.full(mask.shape, pad_id, np.int32)
        arrays[f"{part}_ids"][mask] = rows["inputs"][held]
        arrays[f"{part}_mask"] = mask.astype(np.int32)
    if "source_ids" in rows:
        arrays["source_ids"] = rows["source_ids"][:, :1].copy()  # one for each pair
    return arrays


def pair_in(arrays: Mapping[str, Any], row: int) -> Ids:
    """The tokens in one row of `pair_arrays`, end to end."""
    return np.concatenate([arrays[f"{p}_ids"][row][arrays[f"{p}_mask"][row] > 0] for p in PARTS])
