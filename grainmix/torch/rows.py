"""A trainer that reads a `DataLoader`: one step of the loader is one optimizer step."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from grainmix.errors import GrainmixError
from grainmix.loader.evaluation import without_evaluation
from grainmix.recipe.load import MixtureLike
from grainmix.recipe.mixture import Mixture
from grainmix.tools.forecast.plan import plan
from grainmix.torch.base import MixtureTrainer
from grainmix.torch.evaluation import SourceLosses, one_pass
from grainmix.torch.loader import DataLoader, ValidationBatches

_EVALUATING: dict[str, Any] = {"shuffle": False, "provenance": True, "lanes": None, "watch": None}


class RowTrainer(MixtureTrainer):
    """Trains on a mixture's rows, and evaluates on its holdout or on `eval_mixture`."""

    loader: DataLoader
    _validation: ValidationBatches | None

    def __init__(
        self,
        model: Any,
        args: Any,
        mixture: MixtureLike,
        seq_len: int,
        eval_mixture: MixtureLike | None,
        loader_options: Mapping[str, Any] | None,
        **options: Any,
    ) -> None:
        _check_evaluation(args, eval_mixture, options)
        self._evaluates_mixture = options.get("eval_dataset") is None
        if self._evaluates_mixture:
            options["eval_dataset"] = self._unused_dataset()
        self._eval_mixture = None if eval_mixture is None else one_pass(eval_mixture)
        self._losses: SourceLosses | None = None
        loader_options = {"seq_len": seq_len} | dict(loader_options or {})
        super().__init__(model, args, mixture, loader_options, **options)

    def get_train_dataloader(self) -> Iterator[Any]:
        batches = super().get_train_dataloader()
        if self._evaluates_mixture and self.args.eval_strategy != "no":
            self.get_eval_dataloader()  # with nothing to evaluate on, fail before training
        return batches

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        is_default = eval_dataset is None or eval_dataset is self.eval_dataset
        if not (is_default and self._evaluates_mixture):
            return super().get_eval_dataloader(eval_dataset)
        if self._validation is None:
            rows = self.args.eval_batch_size * self.loader.ranks.data_size
            if self._eval_mixture is None:
                self._validation = self.loader.validation(global_batch_size=rows)
            else:
                options = self._row_options() | _EVALUATING | {"global_batch_size": rows}
                loader = DataLoader(self._with_columns(self._eval_mixture), **options).loader
                self._validation = ValidationBatches(loader, self.loader.collate)
        return self._validation

    def evaluation_loop(
        self, dataloader: Any, *args: Any, metric_key_prefix: str = "eval", **options: Any
    ) -> Any:
        """On a mixture, `prediction_step` adds to `_losses`, whose means replace the loss."""
        self._losses = losses = (
            SourceLosses() if isinstance(dataloader, ValidationBatches) else None
        )
        try:
            output = super().evaluation_loop(
                dataloader, *args, metric_key_prefix=metric_key_prefix, **options
            )
        finally:
            self._losses = None
        if losses:
            means = losses.means(dataloader.source_ids, self.loader.ranks.agree)
            output.metrics.update({f"{metric_key_prefix}_{k}": v for k, v in means.items()})
        return output

    def _new_loader(self) -> DataLoader:
        self._validation = None
        options: dict[str, Any] = self._row_options() | {"complete": self._completed}
        return DataLoader(self._mixture, **options)

    def _micro_batches(self) -> Iterator[Any]:
        yield from self.loader

    def _planned_steps(self) -> int:
        """With a margin for the plan's error, so that the last rows get a learning rate too."""
        is_changed = len(self.loader.arrays.snapshot().state.run.log) > 1
        checkpoint = self._resume_from if is_changed else None
        return math.ceil(1.01 * int(plan(self.loader.loader, checkpoint=checkpoint)["batches"]))

    def _completed(self, mixture: Mixture) -> Mixture:
        """Leaves out the files of `eval_mixture` too."""
        mixture = super()._completed(mixture)
        remedy = 'Give eval_mixture other files, or leave it out and give the mixture a "holdout".'
        evaluation = self._eval_mixture
        return without_evaluation(mixture, evaluation, remedy) if evaluation else mixture

    def _row_options(self) -> dict[str, Any]:
        args = self.args
        own = {
            "global_batch_size": self.get_total_train_batch_size(args),
            "micro_batches": args.gradient_accumulation_steps,
            "pin_memory": args.dataloader_pin_memory and args.device.type not in ("cpu", "mps"),
        }
        return self._reading_options() | own | self._loader_options


def _check_evaluation(args: Any, eval_mixture: Any, options: Mapping[str, Any]) -> None:
    has_dataset = options.get("eval_dataset") is not None
    if not has_dataset and options.get("data_collator") is not None:
        raise GrainmixError(
            "data_collator would never be called, as a mixture's batches are already packed. "
            'Leave it out, and change records with the "transform" of a source.'
        )
    if eval_mixture is not None and has_dataset:
        raise GrainmixError("eval_mixture and eval_dataset are both given. Give one.")
    if getattr(args, "batch_eval_metrics", False) and not has_dataset:
        raise GrainmixError(
            "batch_eval_metrics needs to know the last batch in advance, which a mixture does not "
            "tell. Turn it off, and shrink the logits with preprocess_logits_for_metrics."
        )
