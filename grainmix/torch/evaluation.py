"""The loss of each source over one pass of evaluation batches, on all ranks."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from grainmix.errors import GrainmixError
from grainmix.hosts.processes import Agree
from grainmix.recipe.load import MixtureLike, load_mixture
from grainmix.recipe.mixture import Mixture


def one_pass(mixture: MixtureLike) -> Mixture:
    """`mixture`, ending when every source has been read once, unless it sets its own end."""
    parsed = load_mixture(mixture)
    return Mixture.parse({"max_epochs": 1} | parsed.to_dict(), parsed.file, split=parsed.split)


class SourceLosses:
    """Accumulates each source's cross-entropy and tokens, to give means by token, not by batch."""

    def __init__(self) -> None:
        self._sums: dict[int, float] = {}
        self._tokens: Counter[int] = Counter()

    def add(self, losses: Any, source_ids: Any) -> Any:
        """Counts some tokens, and returns their mean loss. A source of -1 is not known."""
        sources = source_ids.cpu().numpy()
        sums = np.bincount(sources + 1, losses.float().cpu().numpy())
        for source, count in Counter(sources.tolist()).items():
            self._sums[source] = self._sums.get(source, 0.0) + float(sums[source + 1])
            self._tokens[source] += count
        return losses.sum() / max(len(sources), 1)

    def means(self, source_ids: Mapping[str, int], agree: Agree) -> dict[str, float]:
        """`loss` over all tokens, and `<source>_loss` for each source. All ranks must call this."""
        own = [(self._sums.get(k, 0.0), self._tokens[k]) for k in (*source_ids.values(), -1)]
        totals = np.sum([json.loads(text) for text in agree(json.dumps(own))], axis=0)
        if not totals[:, 1].any():
            raise GrainmixError(
                "no token of the evaluation data carries a loss. Check its sources."
            )
        means = {
            f"{name}_loss": float(loss / tokens)
            for name, (loss, tokens) in zip(source_ids, totals, strict=False)
            if tokens
        }
        return {"loss": float(totals[:, 0].sum() / totals[:, 1].sum())} | means
