"""Transformers' `Trainer`, fed from a mixture. One step of the loader is one optimizer step."""

import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from transformers.trainer_utils import get_last_checkpoint

from grainmix.errors import GrainmixError, printable
from grainmix.loader.evaluation import without_evaluation
from grainmix.recipe.load import MixtureLike
from grainmix.recipe.mixture import Mixture
from grainmix.torch.batch import Batch, make_batch, micro_batches
from grainmix.torch.evaluation import SourceLosses, one_pass
from grainmix.torch.loader import DataLoader, ValidationBatches

log = logging.getLogger("grainmix")

FOLDER = "grainmix"
"""The folder of the data's state, inside each of the trainer's checkpoints."""
_EVALUATING: dict[str, Any] = {"shuffle": False, "provenance": True, "lanes": None, "watch": None}


class Trainer(transformers.Trainer):
    """Transformers' `Trainer`, with a mixture in place of `train_dataset` and `data_collator`.

    A checkpoint holds the data's state, so a resume reads no batch a second time, and may have
    an edited mixture and another number of ranks.

    Args:
        model: The model to train.
        args: The `TrainingArguments`, which must set `max_steps`.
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
        _check_arguments(args, eval_mixture, options)
        self._evaluates_mixture = options.get("eval_dataset") is None
        if self._evaluates_mixture:
            options["eval_dataset"] = self._unused_dataset()
        super().__init__(model=model, args=args, train_dataset=self._unused_dataset(), **options)

        self._mixture = mixture
        self._eval_mixture = None if eval_mixture is None else one_pass(eval_mixture)
        self._loader_options = {"seq_len": seq_len} | self._placement() | dict(loader_options or {})
        self.loader = self._train_loader()
        self._validation: ValidationBatches | None = None
        self._losses: SourceLosses | None = None
        self._resume_from: str | None = None
        self._drawn_at: int | None = None
        """The trainer's step when the last batch was drawn."""

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> Any:
        if resume_from_checkpoint is True:  # if there is none, Transformers says so
            resume_from_checkpoint = get_last_checkpoint(self.args.output_dir) or True
        self._resume_from = self._data_state(resume_from_checkpoint)
        if self._evaluates_mixture and self.args.eval_strategy != "no":
            self.get_eval_dataloader()  # with nothing to evaluate on, fail before training
        return super().train(resume_from_checkpoint, *args, **options)

    def get_train_dataloader(self) -> Iterator[Batch]:
        if self._drawn_at is not None:  # training begins again, perhaps with a smaller batch
            self.loader.close()
            self.loader = self._train_loader()
            self._drawn_at = None
        if self._resume_from:
            self.loader.restore(self._resume_from)
        return self._micro_batches()

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The loader is already restored, so there are no batches to skip."""
        return dataloader

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """All ranks call this first when they save a checkpoint, so the data's state goes here."""
        if _internal_call and output_dir and self.is_in_train and not self.args.save_only_model:
            # A checkpoint on SIGTERM may be made in mid-step, of the model before that step.
            in_mid_step = self._drawn_at == self.state.global_step
            step = self.loader.step - in_mid_step
            self.loader.save(os.path.join(output_dir, FOLDER), step, write=self.args.should_save)
        super().save_model(output_dir, _internal_call)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:  # all ranks log a training step
            logs |= {f"data/{name}": value for name, value in self.loader.metrics().items()}
        super().log(logs, start_time)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        is_default = eval_dataset is None or eval_dataset is self.eval_dataset
        if not (is_default and self._evaluates_mixture):
            return super().get_eval_dataloader(eval_dataset)
        if self._validation is None:
            rows = self.args.eval_batch_size * len(set(self.loader.ranks.blocks))
            if self._eval_mixture is None:
                self._validation = self.loader.validation(global_batch_size=rows)
            else:
                options = self._train_options() | _EVALUATING | {"global_batch_size": rows}
                loader = DataLoader(self._eval_mixture, **options)
                self._validation = ValidationBatches(loader.loader, loader.pin_memory)
        return self._validation

    def evaluation_loop(
        self, dataloader: Any, *args: Any, metric_key_prefix: str = "eval", **options: Any
    ) -> Any:
        """On a mixture, the loss is the mean over all tokens, and is also given for each source."""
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

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> Any:
        if self._losses is None:
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        inputs = inputs.to(self.args.device)
        labels, targets, sources = map(inputs.pop, ("labels", "shift_labels", "source_ids"))
        with torch.no_grad(), self.compute_loss_context_manager():
            logits = model(**inputs).logits
        loss = self._losses.add(logits, targets, sources)
        return (loss, None, None) if prediction_loss_only else (loss, logits, labels)

    def _unused_dataset(self) -> Any:
        """Satisfies the base class, which asks for datasets that it will never read."""
        return ()

    def _placement(self) -> dict[str, Any]:
        """The ranks of one tensor-parallel group are neighbours, and get the same rows."""
        if self.get_cp_size() > 1 or self.get_sp_size() > 1:
            raise GrainmixError(
                "under context or sequence parallelism, Transformers lets the documents of a row "
                "attend to each other. Turn that off, or write a loop around DataLoader."
            )
        if (sharers := self.get_tp_size()) == 1:
            return {}
        shape = (self.args.world_size // sharers, sharers)
        mesh = init_device_mesh(self.args.device.type, shape, mesh_dim_names=("data", "tensor"))
        return {"group": mesh, "data_dims": "data"}

    def _train_loader(self) -> DataLoader:
        """The loader of `mixture`, less the files of `eval_mixture`."""
        options, evaluation = self._train_options(), self._eval_mixture
        if evaluation is None:
            return DataLoader(self._mixture, **options)
        own = options.get("complete") or (lambda mixture: mixture)
        remedy = 'Give eval_mixture other files, or leave it out and give the mixture a "holdout".'

        def complete(mixture: Mixture) -> Mixture:
            return without_evaluation(own(mixture), evaluation, remedy)

        first = self._mixture
        if isinstance(first, Mixture):  # which a Loader does not complete
            first = without_evaluation(first, evaluation, remedy)
        options["complete"] = complete
        return DataLoader(first, **options)

    def _train_options(self) -> dict[str, Any]:
        args, config = self.args, getattr(self.model, "config", None)
        if isinstance(config, transformers.PreTrainedConfig):
            config = config.get_text_config()
        return {
            "vocab_size": getattr(config, "vocab_size", None),
            "global_batch_size": self.get_total_train_batch_size(args),
            "seed": args.seed if args.data_seed is None else args.data_seed,
            "tokenizer": getattr(self.processing_class, "tokenizer", self.processing_class),
            "workers": args.dataloader_num_workers,
            "pin_memory": args.dataloader_pin_memory and args.device.type not in ("cpu", "mps"),
        } | self._loader_options

    def _micro_batches(self) -> Iterator[Batch]:
        count = self.args.gradient_accumulation_steps
        for arrays in self.loader.arrays:
            self._drawn_at = self.state.global_step
            if (rows := len(next(iter(arrays.values())))) < count:
                raise GrainmixError(
                    f"step {self.loader.step:,} has {rows} rows for each rank, which cannot make "
                    f"{count} micro-batches. Lower gradient_accumulation_steps, or raise "
                    "global_batch_size."
                )
            for part in micro_batches(arrays, count):
                yield make_batch(part, self.loader.pin_memory)
        log.warning(
            "grainmix: the data ended at step %s, so training stops", self.state.global_step
        )
        self.control.should_training_stop = True
        self.control.should_save = self.args.save_strategy != "no"

    def _data_state(self, checkpoint: Any) -> str | None:
        """The folder to restore the data from, when resuming from `checkpoint`."""
        if checkpoint in (None, False, True) or not os.path.isdir(checkpoint):
            return None
        if os.path.isdir(folder := os.path.join(checkpoint, FOLDER)):
            return folder
        if not self.args.ignore_data_skip:
            raise GrainmixError(
                f"{printable(folder)} is missing, so the checkpoint does not say which data was "
                "trained on. Resume from a checkpoint of grainmix's Trainer, or set "
                "ignore_data_skip=True to read the mixture from its start."
            )
        log.warning("grainmix: %s has no data state, so the mixture starts afresh", checkpoint)
        return None


def _check_arguments(args: Any, eval_mixture: Any, options: Mapping[str, Any]) -> None:
    if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
        raise GrainmixError(
            f"Transformers {transformers.__version__} would skip batches on a resume. Run this in "
            'your clone of grainmix: pip install ".[transformers]"'
        )
    if args is None or args.max_steps <= 0:
        raise GrainmixError(
            "a mixture has no length, so the learning rate's schedule needs max_steps. Set it in "
            "args. `grainmix plan` tells how many steps the data lasts."
        )
    if "train_dataset" in options:
        raise GrainmixError("the mixture takes the place of train_dataset. Leave that out.")
    if options.get("eval_dataset") is None and options.get("data_collator") is not None:
        raise GrainmixError(
            "data_collator would never be called, as a mixture's batches are already packed. "
            'Leave it out, and change records with the "transform" of a source.'
        )
    if eval_mixture is not None and options.get("eval_dataset") is not None:
        raise GrainmixError("eval_mixture and eval_dataset are both given. Give one.")
    if args.batch_eval_metrics and options.get("eval_dataset") is None:
        raise GrainmixError(
            "batch_eval_metrics needs to know the last batch in advance, which a mixture does not "
            "tell. Turn it off, and shrink the logits with preprocess_logits_for_metrics."
        )
