"""The loss of each source over one pass of evaluation batches, on all ranks."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from grainmix.errors import GrainmixError
from grainmix.extras import Extra
from grainmix.hosts.processes import Agree
from grainmix.recipe.load import MixtureLike, load_mixture
from grainmix.recipe.mixture import Mixture
from grainmix.torch.batch import NO_LOSS

torch = Extra("torch", "torch", "grainmix.torch")


def one_pass(mixture: MixtureLike) -> Mixture:
    """`mixture`, ending when every source has been read once, unless it sets its own end."""
    parsed = load_mixture(mixture)
    return Mixture.parse({"max_epochs": 1} | parsed.to_dict(), parsed.file, split=parsed.split)


class SourceLosses:
    """Accumulates each source's cross-entropy and tokens, to give means by token, not by batch."""

    def __init__(self) -> None:
        self._sums: dict[int, float] = {}
        self._tokens: Counter[int] = Counter()

    def add(self, logits: Any, targets: Any, source_ids: Any) -> Any:
        """Counts one batch, and returns its mean loss."""
        losses = torch.stack(  # a row at a time, to keep the float32 copy of the logits small
            [
                torch.nn.functional.cross_entropy(row.float(), wanted, reduction="none")
                for row, wanted in zip(logits, targets.to(logits.device), strict=True)
            ]
        )
        scored = (targets != NO_LOSS).cpu().numpy()
        sources = source_ids.cpu().numpy()[scored]
        sums = np.bincount(sources, losses.cpu().numpy()[scored])
        for source, count in Counter(sources.tolist()).items():
            self._sums[source] = self._sums.get(source, 0.0) + float(sums[source])
            self._tokens[source] += count
        return losses.sum() / max(len(sources), 1)

    def means(self, source_ids: Mapping[str, int], agree: Agree) -> dict[str, float]:
        """`loss` over all tokens, and `<source>_loss` for each source. All ranks must call this."""
        own = [(self._sums.get(id_, 0.0), self._tokens[id_]) for id_ in source_ids.values()]
        totals = np.sum([json.loads(text) for text in agree(json.dumps(own))], axis=0).reshape(
            -1, 2
        )
        if not totals[:, 1].any():
            raise GrainmixError(
                "no token of the evaluation data carries a loss. Check its sources."
            )
        means = {
            f"{name}_loss": float(loss / tokens)
            for name, (loss, tokens) in zip(source_ids, totals, strict=True)
            if tokens
        }
        return {"loss": float(totals[:, 0].sum() / totals[:, 1].sum())} | means
