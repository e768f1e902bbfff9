"""TRL's `DPOTrainer`, fed from a mixture of preference pairs."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import datasets
import torch
import trl

from grainmix.errors import GrainmixError
from grainmix.recipe.load import MixtureLike
from grainmix.recipe.mixture import Mixture
from grainmix.text.pairs import PARTS
from grainmix.torch.for_trl import Record, quiet_preparation, row_length, truncating, with_columns
from grainmix.torch.rows import RowTrainer

_NO_PAIR = {"prompt_ids": [0, 0], "chosen_ids": [], "rejected_ids": []}
"""Has no gradient. It fills a micro-batch at the end of the data, since every rank must step."""


class DPOTrainer(RowTrainer, trl.DPOTrainer):
    """TRL's `DPOTrainer`, with a mixture in place of `train_dataset` and `data_collator`.

    Each pair has its own lengths: it fits if its prompt and each answer fit `seq_len` together.

    Args:
        model: The model to train, or its name on the Hugging Face hub.
        args: The `DPOConfig`.
        mixture: A mixture of pairs. A source that names no field has TRL's columns.
        seq_len: A longer pair is refused, unless its source has an `overflow`. The default is the
            config's `max_length`, to which longer pairs are then truncated, as in TRL.
        eval_mixture: As for `Trainer`.
        loader_options: As for `Trainer`.
        **options: The other arguments of TRL's `DPOTrainer`, such as `ref_model`.

    Examples:
        >>> votes = {"path": "votes.jsonl", "prompt": "prompt", "chosen": "a", "rejected": "b"}
        >>> DPOTrainer(model, trl.DPOConfig(), mixture={"votes": votes}).train()  # doctest: +SKIP
    """

    def __init__(
        self,
        model: Any,
        args: Any = None,
        *,
        mixture: MixtureLike,
        seq_len: int | None = None,
        eval_mixture: MixtureLike | None = None,
        loader_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        args = args or trl.DPOConfig()
        if args.precompute_ref_log_probs:
            raise GrainmixError("precompute_ref_log_probs needs a fixed dataset. Turn it off.")
        given = truncating(args, loader_options) if seq_len is None else loader_options or {}
        length, given = row_length(seq_len, args), {"pair_layout": "joined", **given}
        with quiet_preparation(options):
            super().__init__(model, args, mixture, length, eval_mixture, given, **options)
        self._collator = type(self.data_collator)(
            self.data_collator.pad_token_id, pad_to_multiple_of=self.args.pad_to_multiple_of
        )

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> Any:
        if self._losses is None:
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        count, batch = int((inputs["source_ids"] >= 0).sum()), self._for_trl(inputs)
        loss, *others = super().prediction_step(model, batch, prediction_loss_only, ignore_keys)
        self._losses.add(loss.expand(count), torch.full((count,), -1))  # TRL gives only a mean
        return loss, *others

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        """Weights each micro-batch by its pairs, since the data's last steps are not full."""
        samples, count = super().get_batch_samples(epoch_iterator, num_batches, device)
        own = torch.tensor([sample.pop("pairs") for sample in samples], device=device)
        totals = self.accelerator.reduce(own.clone()) if samples else own
        weights = own * len(own) * self.accelerator.num_processes / totals.sum().clamp(min=1)
        for sample, weight, total in zip(samples, weights, totals, strict=True):
            sample["weight"], sample["is_empty"] = weight, bool(total == 0)
        return samples, count

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        if "weight" not in inputs:
            return super().compute_loss(model, inputs, *args, **options)
        weight, metrics = inputs.pop("weight"), self._metrics
        if inputs.pop("is_empty"):  # keeps a filler out of the logs
            self._metrics: Any = copy.deepcopy(metrics)
        loss = super().compute_loss(model, inputs, *args, **options)
        self._metrics = metrics
        return loss * weight

    def _micro_batches(self) -> Iterator[Any]:
        for batch in self.loader:
            pairs = torch.cat([batch[f"{part}_mask"] for part in PARTS], 1).any(1).sum()
            yield self._for_trl(batch) | {"pairs": int(pairs)}

    def _with_columns(self, mixture: Mixture) -> Mixture:
        return with_columns(mixture, _columns, self._loader_options)

    def _for_trl(self, batch: Mapping[str, Any]) -> Any:
        rows = [
            {
                f"{p}_ids": batch[f"{p}_ids"][row][batch[f"{p}_mask"][row] > 0].tolist()
                for p in PARTS
            }
            for row in range(len(batch["prompt_ids"]))
        ]
        return self._collator([pair for pair in rows if any(pair.values())] or [_NO_PAIR])

    def _unused_dataset(self) -> Any:
        return datasets.Dataset.from_list([dict.fromkeys(PARTS, " a")])


def _columns(record: Record) -> Record:
    is_pair = "chosen" in record and "rejected" in record
    return {part: part for part in PARTS if is_pair and part in record}
