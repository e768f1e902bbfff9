"""Transformers' `Trainer`, fed from a mixture."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from grainmix.errors import GrainmixError
from grainmix.recipe.load import MixtureLike
from grainmix.torch.batch import NO_LOSS, Batch, Layout
from grainmix.torch.loader import DataLoader
from grainmix.torch.probe import layout_for
from grainmix.torch.rows import RowTrainer


class Trainer(RowTrainer):
    """Transformers' `Trainer`, with a mixture in place of `train_dataset` and `data_collator`.

    A checkpoint holds the data's state, so a resume reads no batch a second time, and may have
    an edited mixture and another number of ranks.

    Args:
        model: The model to train.
        args: The `TrainingArguments`. Without `max_steps`, the run ends with its data.
        mixture: A mixture file, or anything else that `load_mixture` takes.
        seq_len: Tokens in a row.
        eval_mixture: Read once at each evaluation. The default is `eval_dataset` if that is
            given, and otherwise the mixture's `holdout`.
        loader_options: More arguments of `DataLoader`. They win over those that follow from
            `args`, `model` and `processing_class`.
        **options: The other arguments of Transformers' `Trainer`.

    Attributes:
        loader: The `DataLoader`, on which a callback may call `update()` or `set_shares()`.

    Examples:
        >>> trainer = Trainer(model, args, mixture="mixture.json", seq_len=2048)  # doctest: +SKIP
        >>> trainer.train(resume_from_checkpoint=True)  # doctest: +SKIP
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        *,
        mixture: MixtureLike,
        seq_len: int,
        eval_mixture: MixtureLike | None = None,
        loader_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, args, mixture, seq_len, eval_mixture, loader_options, **options)

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> Any:
        if self._losses is None:
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        if self._layout is None:
            self._probe(model, ("rows",))  # this batch has that layout already
        inputs = inputs.to(self.args.device)
        labels, targets, sources = map(inputs.pop, ("labels", "shift_labels", "source_ids"))
        with torch.no_grad(), self.compute_loss_context_manager():
            losses, logits = self._token_losses(model, inputs, targets, not prediction_loss_only)
        is_scored = targets != NO_LOSS
        loss = self._losses.add(losses.to(targets.device)[is_scored], sources[is_scored])
        return (loss, None, None) if prediction_loss_only else (loss, logits, labels)

    def _token_losses(
        self, model: Any, inputs: Batch, targets: Any, needs_logits: bool
    ) -> tuple[Any, Any]:
        """The cross-entropy at each place, and the logits."""
        logits = model(**inputs).logits
        losses = [  # a row at a time, to keep the float32 copy of the logits small
            torch.nn.functional.cross_entropy(row.float(), wanted, reduction="none")
            for row, wanted in zip(logits, targets.to(logits.device), strict=True)
        ]
        return torch.stack(losses), logits

    def _track_num_input_tokens(self, inputs: Any) -> None:
        """Transformers counts "non_padding" by a mask, which a packed batch must not have."""
        if isinstance(inputs, Batch):
            tokens = torch.tensor(inputs["input_ids"].numel() - inputs.padding)
            inputs = inputs | {"attention_mask": tokens}
        super()._track_num_input_tokens(inputs)

    def _prepare(self) -> None:
        """A model that is yet to be sharded cannot run, and is probed at its first batch."""
        if getattr(getattr(self.model, "active_peft_config", None), "is_prompt_learning", False):
            raise GrainmixError(
                "PEFT's prompt learning would put its virtual tokens before only the first "
                "document of a packed row. Use another kind of adapter, such as LoRA."
            )
        self._layout: Layout | None = self._loader_options.get("layout")
        if self._layout is None and self._loader_options.get("max_segments_per_seq") == 1:
            self._layout = "apart"
        if self._layout is None and not (self.is_fsdp_enabled or self.is_deepspeed_enabled):
            # nn.DataParallel would cut the cumulative lengths, and a single row, into parts.
            packed: tuple[Layout, ...] = ("positions",) if self.args.n_gpu > 1 else ("rows", "flat")
            with self.accelerator.autocast():
                self._layout = layout_for(self.model, packed)

    def _probe(self, model: Any, packed: tuple[Layout, ...] = ("rows", "flat")) -> None:
        self._layout = layout_for(model, packed)
        self.loader.use(self._layout)

    def _new_loader(self) -> DataLoader:
        loader = super()._new_loader()
        if loader.loader.mixture.has_pairs:
            raise GrainmixError(
                "the mixture holds preference pairs, which a language model's loss cannot train "
                'on. Use grainmix.torch.DPOTrainer, or name "chosen" as the source\'s "completion".'
            )
        return loader

    def _micro_batches(self) -> Iterator[Any]:
        if self._layout is None:
            self._probe(self.model_wrapped)
        yield from self.loader

    def _row_options(self) -> dict[str, Any]:
        return super()._row_options() | {"layout": self._layout}
