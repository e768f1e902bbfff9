"""Whole records of any kind, for `mix()`: one at a time, or in lists under a budget of tokens."""

from dataclasses import dataclass

import numpy as np

from grainmix.engine.lane import Rows
from grainmix.engine.loads import Load
from grainmix.engine.overflow import is_over_budget
from grainmix.errors import GrainmixError, quote
from grainmix.formats.records import Fault, Record, Skip, Tokens
from grainmix.recipe.mixture import Mixture
from grainmix.sources.fetching import weigh
from grainmix.state.settings import Settings

PADDING = Record("", -1, None)
"""What a connected host gets at a last step for which only other hosts have records."""


@dataclass(frozen=True)
class RecordCollator:
    """Gives a `Record`, or a list of them if `settings` has a budget."""

    settings: Settings

    def check(self, mixture: Mixture) -> None:
        check_unmasked(mixture, "mix()")
        for number, entry in enumerate(mixture.schedule, 1):
            if keys := [*entry.shape, *["tokens"] * (entry.clock == "tokens")]:
                raise GrainmixError(
                    f'schedule entry {number} has "{keys[0]}", which needs the rows of a Loader. '
                    'For mix(), key entries by "step", and ramp with '
                    "batch_by_tokens(warmup_steps=)."
                )

    def measure(self, load: Load) -> None:
        """A size of -1 says that a value's tokens cannot be counted."""
        pieces, lengths = load.pieces, load.chunks[0].stops
        pieces["stop"] = pieces["length"] = np.maximum(lengths, 0)
        pieces["cost"] = np.maximum(lengths, 1)  # so that a batch of empty records still ends
        pieces["size"] = lengths
        load.nbytes = sum(map(weigh, load.values))
        for slot, value in enumerate(load.values):
            if value is None or (isinstance(value, Tokens) and not len(value)):
                pieces["skip"][slot] = Skip.DROPPED
            elif self.settings.count != "loss" or lengths[slot] < 0:
                continue
            elif isinstance(value, Tokens):
                pieces["cost"][slot] = max(1, value.loss_tokens)
            elif not isinstance(value, list | np.ndarray):
                message = (
                    f'source {quote(load.source.name)}: count="loss" counts tokens, and its '
                    "records do not say which of them carry loss. Have its transform return "
                    "Tokens(ids, loss)."
                )
                load.faults.setdefault(slot, Fault(message, skippable=False))
        if self.settings.overflow == "drop":
            pieces["skip"][is_over_budget(pieces, self.settings)] = Skip.DROPPED

    def collate(self, lanes: list[Rows], settings: Settings) -> list[Record] | Record:
        (rows,) = lanes
        pieces = rows.pieces[["feed", "index", "load", "slot"]].tolist()
        records = [
            Record(rows.feeds[f].name, i, rows.loads[k].values[at]) for f, i, k, at in pieces
        ]
        return records if settings.max_tokens else next(iter(records), PADDING)


def check_unmasked(mixture: Mixture, maker: str) -> None:
    """Refuses `mask_repeats` where records are handed on whole, with no loss to take off."""
    if any(source.mask_repeats for source in mixture.leaves.values()):
        raise GrainmixError(
            f'{maker} gives whole records, and "mask_repeats" needs the rows of a Loader. Remove '
            "that key here, and set it in the mixture that the Loader reads."
        )
