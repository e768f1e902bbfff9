"""What the trainers of Transformers and TRL share when a mixture feeds them."""

import logging
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import transformers
from torch.distributed.device_mesh import init_device_mesh
from transformers.trainer_utils import get_last_checkpoint

from grainmix.errors import GrainmixError, printable
from grainmix.loader.saved import read_checkpoint
from grainmix.recipe.load import MixtureLike
from grainmix.recipe.mixture import Mixture
from grainmix.torch.epochs import AfterStep, progress_of, with_epochs
from grainmix.torch.run import RankedRun

log = logging.getLogger("grainmix")

FOLDER = "grainmix"
"""The folder of the data's state, inside each of the trainer's checkpoints."""


class MixtureTrainer(transformers.Trainer):
    """Saves and restores a loader with the model, and lets the loader's data say when epochs end.

    A subclass makes the loader, plans its steps, and draws its micro-batches.
    """

    control: Any

    def __init__(
        self,
        model: Any,
        args: Any,
        mixture: MixtureLike,
        loader_options: Mapping[str, Any] | None,
        **options: Any,
    ) -> None:
        _check_arguments(args, options)
        super().__init__(model=model, args=args, train_dataset=self._unused_dataset(), **options)
        self._mixture = mixture
        self._loader_options = self._placement() | dict(loader_options or {})
        self._resume_from: str | None = None
        self._drawn_at: int | None = None
        """The trainer's step when the last batch was drawn."""
        self._epoch = 0.0
        self._adds_bos = "tokenizer" in self._loader_options or _adds_bos(self._text_tokenizer)
        self._prepare()
        self.loader = self._new_loader()
        self.callback_handler.callbacks.insert(0, AfterStep(self._after_step))

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> Any:
        if resume_from_checkpoint is True:  # if there is none, Transformers says so
            resume_from_checkpoint = get_last_checkpoint(self.args.output_dir) or True
        self._resume_from = self._data_state(resume_from_checkpoint)
        return super().train(resume_from_checkpoint, *args, **options)

    def get_train_dataloader(self) -> Iterator[Any]:
        adds_bos = self._adds_bos
        if self._resume_from:  # a run keeps the tokens that it began with
            saved = read_checkpoint(self._resume_from, lambda _: [0]).state.run.settings
            self._adds_bos = saved.add_bos if saved.tokenizer else adds_bos
        if self._drawn_at is not None or adds_bos != self._adds_bos:
            self.loader.close()  # training may begin again with a smaller batch
            self.loader, self._drawn_at = self._new_loader(), None
        if self._resume_from:
            self.loader.restore(self._resume_from)
        self._epoch = progress_of(self.loader)[0]
        return self._micro_batches()

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The loader is already restored, so there are no batches to skip."""
        return dataloader

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        """To Transformers the whole run is one epoch. See `_after_step`."""
        steps = args.max_steps if args.max_steps > 0 else self._planned_steps()
        size, endless = self.get_total_train_batch_size(args), sys.maxsize
        micro_batches = endless * args.gradient_accumulation_steps
        return 1, endless, size * steps, size * steps, size, micro_batches, steps

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        samples, count = super().get_batch_samples(epoch_iterator, num_batches, device)
        self._drawn_at = self.state.global_step if samples else -1
        if not samples:
            self._end_here()
            state, control = self.state, self.control
            control.should_training_stop = True
            control.should_save = self.args.save_strategy != "no"
            if self.args.eval_strategy == "steps":  # as Transformers does at a known last step
                control.should_evaluate = state.global_step % state.eval_steps != 0
        return samples, count

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """All ranks call this first when they save a checkpoint, so the data's state goes here."""
        if _internal_call and output_dir and self.is_in_train and not self.args.save_only_model:
            folder = os.path.join(output_dir, FOLDER)
            self.loader.save(folder, self._step_to_save(), write=self.args.should_save)
        super().save_model(output_dir, _internal_call)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:  # all ranks log a training step
            logs |= {f"data/{name}": value for name, value in self.loader.metrics().items()}
        super().log(logs, start_time)

    def _prepare(self) -> None:
        """Runs once the model is set up, before the first loader is made."""

    def _new_loader(self) -> RankedRun:
        raise NotImplementedError

    def _planned_steps(self) -> int:
        """The optimizer steps that the data lasts, for the schedule of the learning rate."""
        raise NotImplementedError

    def _micro_batches(self) -> Iterator[Any]:
        raise NotImplementedError

    def _unused_dataset(self) -> Any:
        """Satisfies the base class, which asks for datasets that it will never read."""
        return ()

    def _step_to_save(self) -> int:
        """A checkpoint on SIGTERM may be made in mid-step, of the model before that step."""
        return int(self.loader.step - (self._drawn_at == self.state.global_step))

    def _after_step(self) -> None:
        """Ends an epoch when the data does, and the run too, whatever steps were planned."""
        state, before = self.state, self._epoch
        self._epoch, is_exhausted = progress_of(self.loader)
        state.epoch = self._epoch
        if is_exhausted and self._step_to_save() == self.loader.step:
            self._end_here()
        elif self.args.max_steps <= 0:
            state.max_steps = max(state.max_steps, state.global_step + 1)
        if int(self._epoch) > int(before) and state.global_step < state.max_steps:
            self.control = self.callback_handler.on_epoch_end(self.args, state, self.control)
            self.control = self.callback_handler.on_epoch_begin(self.args, state, self.control)

    def _end_here(self) -> None:
        if self.state.global_step < self.args.max_steps:
            log.warning("the data ended at step %s, so training stops", self.state.global_step)
        self.state.max_steps = self.state.global_step

    def _completed(self, mixture: Mixture) -> Mixture:
        """A mixture with the trainer's own defaults."""
        if own := self._loader_options.get("complete"):
            mixture = own(mixture)
        mixture, has_steps = self._with_columns(mixture), self.args.max_steps > 0
        return mixture if has_steps else with_epochs(mixture, self.args.num_train_epochs)

    def _with_columns(self, mixture: Mixture) -> Mixture:
        """Names the fields that the trainer reads by default."""
        return mixture

    @property
    def _text_tokenizer(self) -> Any:
        return getattr(self.processing_class, "tokenizer", self.processing_class)

    def _reading_options(self) -> dict[str, Any]:
        """The arguments of the loader that follow from the trainer's."""
        args, config = self.args, getattr(self.model, "config", None)
        if isinstance(config, transformers.PreTrainedConfig):
            config = config.get_text_config()
        return {
            "vocab_size": getattr(config, "vocab_size", None),
            "seed": args.seed if args.data_seed is None else args.data_seed,
            "tokenizer": self._text_tokenizer,
            "add_bos": self._adds_bos,
            "workers": args.dataloader_num_workers,
        }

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
        log.warning("%s has no data state, so the mixture starts afresh", checkpoint)
        return None


def _adds_bos(tokenizer: Any) -> bool:
    """Whether text gets a BOS at inference. Many tokenizers name one and never add it."""
    if getattr(tokenizer, "bos_token_id", None) is None:
        return True  # there is none to add
    return bool(tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id)


def _check_arguments(args: Any, options: Mapping[str, Any]) -> None:
    if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
        raise GrainmixError(
            f"Transformers {transformers.__version__} would skip batches on a resume. Run this in "
            'your clone of grainmix: pip install ".[transformers]"'
        )
    if "train_dataset" in options:
        raise GrainmixError("the mixture takes the place of train_dataset. Leave that out.")
