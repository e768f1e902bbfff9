"""TRL's `SFTTrainer`, fed from a mixture."""

import copy
from typing import Any

import datasets
import torch
import trl

from grainmix.errors import GrainmixError
from grainmix.recipe.load import load_mixture
from grainmix.recipe.mixture import Mixture
from grainmix.text.chat.messages import is_messages
from grainmix.text.record import CHAT_NAMES
from grainmix.torch.batch import Batch
from grainmix.torch.for_trl import Record, quiet_preparation, row_length, truncating, with_columns
from grainmix.torch.trainer import Trainer


class SFTTrainer(Trainer, trl.SFTTrainer):
    """TRL's `SFTTrainer`, with a mixture in place of `train_dataset` and `data_collator`.

    The mixture decides how records are templated, masked and packed.

    Args:
        model: The model to train, or its name on the Hugging Face hub.
        args: The `SFTConfig`.
        seq_len: Tokens in a row. The default is the config's `max_length`, to which longer
            records are then truncated, as in TRL.
        **options: `mixture`, the other arguments of `grainmix.torch.Trainer`, and those of TRL's
            `SFTTrainer`.

    Examples:
        >>> chats = {"chats": {"path": "chats.jsonl", "messages": "messages"}}
        >>> SFTTrainer(model, trl.SFTConfig(), mixture=chats).train()  # doctest: +SKIP
    """

    def __init__(
        self, model: Any, args: Any = None, *, seq_len: int | None = None, **options: Any
    ) -> None:
        args = args or trl.SFTConfig()
        if options.get("formatting_func") is not None:
            raise GrainmixError(
                'formatting_func would never be called. Give the source a "transform" instead.'
            )
        if getattr(args, "completion_only_loss", None) is False:
            raise GrainmixError(
                "completion_only_loss=False has no effect on a mixture. Give its sources "
                '"train_on": "all" instead.'
            )
        if getattr(args, "dataset_text_field", "text") != "text":
            raise GrainmixError(
                'dataset_text_field has no effect on a mixture. Give its sources a "field" instead.'
            )
        self._example = _example_of(options.get("eval_dataset"))
        if self._example is None and getattr(args, "assistant_only_loss", False):
            args = copy.copy(args)
            args.assistant_only_loss = False  # a mixture's chats are masked that way
        given = options.get("loader_options")
        if seq_len is None and _asks_to_truncate(args, options.get("mixture"), given):
            options["loader_options"] = truncating(args, given)
        with quiet_preparation(options):
            super().__init__(model, args, seq_len=row_length(seq_len, args), **options)

    def training_step(self, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        """TRL's `num_tokens` would count a packed batch's padding."""
        if "attention_mask" not in inputs:
            padding = torch.tensor(inputs.padding, device=self.args.device)
            self._total_train_tokens -= int(self.accelerator.reduce(padding)) // self.get_tp_size()
        return super().training_step(model, inputs, *args, **options)

    def _token_losses(
        self, model: Any, inputs: Batch, targets: Any, needs_logits: bool
    ) -> tuple[Any, Any]:
        """TRL's fused head gives the losses without ever holding all the logits."""
        if needs_logits:
            return super()._token_losses(model, inputs, targets, needs_logits)
        return -model(**inputs, shift_labels=targets, fused_lm_head=True).log_probs, None

    def _unused_dataset(self) -> Any:
        """TRL decides by the training data where the loss of `eval_dataset` falls."""
        return datasets.Dataset.from_list([self._example or {"input_ids": [0, 0]}])

    def _with_columns(self, mixture: Mixture) -> Mixture:
        return with_columns(mixture, _columns, self._loader_options)


def _columns(record: Record) -> Record:
    """As in TRL, ids come before a prompt and completion, those before a chat, and text last."""
    if "input_ids" in record:
        return {}
    if "prompt" in record and "completion" in record:
        return {"prompt": "prompt", "completion": "completion"}
    return next(({"messages": key} for key in CHAT_NAMES if is_messages(record.get(key))), {})


def _example_of(dataset: Any) -> Any:
    """The first record of an `eval_dataset`, which may be a dict of datasets."""
    if isinstance(dataset, dict):
        dataset = next(iter(dataset.values()), None)
    return None if dataset is None else next(iter(dataset), None)


def _asks_to_truncate(args: Any, mixture: Any, loader_options: Any) -> bool:
    """Whether `max_length` means truncation. TRL's default does not cut a corpus of documents."""
    if mixture is None or not getattr(args, "max_length", None):
        return False
    if args.packing and args.packing_strategy != "bfd":  # the other strategies split records
        return False
    named = with_columns(load_mixture(mixture), _columns, loader_options)
    has_answers = any(source.has_answers for source in named.leaves.values())
    return has_answers or args.max_length != trl.SFTConfig.max_length
