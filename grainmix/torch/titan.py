"""A data loader that a config of torchtitan can name."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any

import tyro
from torchtitan.components.dataloader import BaseDataLoader

from grainmix.errors import GrainmixError
from grainmix.torch.callers import callers
from grainmix.torch.evaluation import one_pass
from grainmix.torch.loader import DataLoader, check_fixed_shape


class TitanLoader(BaseDataLoader):
    """Feeds torchtitan's trainer, or its validator, from a mixture.

    One step of the loader is one optimizer step. A checkpoint resumes with an edited mixture and
    any parallelism.

    Args:
        config: Its `dataset_path` is the mixture file. For the validator, leave that out to
            validate on the training mixture's `holdout`. Its `options` go to `DataLoader`.
        dp_world_size: From torchtitan, as are the arguments that follow.
        dp_rank: This rank's part of the batch.
        tokenizer: Its files are used for text.
        seq_len: Tokens in a row.
        local_batch_size: Rows in one micro-batch.
        **_: Not used.

    Attributes:
        loader: The `DataLoader`.

    Examples:
        >>> config.dataloader = TitanLoader.Config(dataset_path="mixture.json")  # doctest: +SKIP
    """

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        options: Annotated[dict[str, Any], tyro.conf.Suppress] = field(default_factory=dict)
        infinite: bool = True
        """Not used, since the mixture says where it ends. torchtitan's validator sets it."""

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        tokenizer: Any,
        seq_len: int,
        local_batch_size: int,
        **_: Any,
    ) -> None:
        # torchtitan tells a loader neither how many batches make a step, nor what it is for.
        found = list(callers("torchtitan"))
        trainer = next((c for c in found if hasattr(c, "gradient_accumulation_steps")), None)
        is_validating = any(hasattr(caller, "dl_config") for caller in found)
        rows, count = local_batch_size * dp_world_size, 1
        if trainer and not is_validating:
            count = trainer.gradient_accumulation_steps * trainer.num_pipeline_parallel_microbatches
        self._batches: Any
        if not config.dataset_path:
            training = getattr(trainer, "dataloader", None)
            if not (is_validating and isinstance(training, TitanLoader)):
                raise GrainmixError("TitanLoader needs a mixture. Set its config's dataset_path.")
            self.loader: DataLoader = training.loader
            self._batches = self.loader.validation(rows)
            return
        files = getattr(tokenizer, "tokenizer_path", None)
        options: dict[str, Any] = {
            "global_batch_size": rows * count,
            "micro_batches": count,
            "seq_len": seq_len,
            "data_rank": dp_rank,
            "data_size": dp_world_size,
            "tokenizer": files and os.fspath(files),
            "vocab_size": trainer and getattr(trainer.model_config, "vocab_size", None),
            "seed": (trainer and trainer.config.debug.seed) or 0,
            "complete": one_pass if is_validating else check_fixed_shape,
        }
        self._batches = self.loader = DataLoader(config.dataset_path, **options | config.options)

    def __iter__(self) -> Iterator[tuple[dict[str, Any], Any]]:
        for batch in self._batches:
            inputs = {"input": batch["input_ids"], "positions": batch["position_ids"]}
            yield inputs, batch["shift_labels"]

    def state_dict(self) -> dict[str, Any]:
        """See `DataLoader.state_dict`."""
        return self.loader.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Goes on from a checkpoint.

        Args:
            state_dict: What `state_dict()` gave, on any number of ranks.
        """
        self.loader.load_state_dict(state_dict)
