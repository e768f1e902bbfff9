"""TRL's `SFTTrainer`, fed from a mixture."""

import contextlib
import copy
from typing import Any

import datasets
import trl

from grainmix.errors import GrainmixError
from grainmix.recipe.load import load_mixture
from grainmix.torch.trainer import Trainer


class SFTTrainer(Trainer, trl.SFTTrainer):
    """TRL's `SFTTrainer`, with a mixture in place of `train_dataset` and `data_collator`.

    The mixture decides how records are templated, masked and packed.

    Args:
        model: The model to train, or its name on the Hugging Face hub.
        args: The `SFTConfig`, which must set `max_steps`.
        seq_len: Tokens in a row. The default is the config's `max_length`, to which longer
            records are then truncated, as in TRL.
        **options: `mixture`, the other arguments of `grainmix.torch.Trainer`, and those of TRL's
            `SFTTrainer`.

    Examples:
        >>> chats = {"chats": {"path": "chats.jsonl", "messages": "messages"}}
        >>> SFTTrainer(model, trl.SFTConfig(max_steps=100), mixture=chats).train()  # doctest: +SKIP
    """

    def __init__(
        self, model: Any, args: Any = None, *, seq_len: int | None = None, **options: Any
    ) -> None:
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
        if getattr(args, "assistant_only_loss", False):  # a mixture's chats are masked that way
            args = copy.copy(args)
            args.assistant_only_loss = False
        if seq_len is None and _asks_to_truncate(args, options.get("mixture")):
            given = options.get("loader_options") or {}
            options["loader_options"] = {"overflow": "truncate", **given}
        seq_len = seq_len or getattr(args, "max_length", None)
        if seq_len is None:
            raise GrainmixError("rows need a length. Give seq_len, or max_length in the SFTConfig.")
        with contextlib.ExitStack() as undo:
            if options.get("eval_dataset") is None and not datasets.are_progress_bars_disabled():
                datasets.disable_progress_bars()  # TRL would show itself preparing the stand-in
                undo.callback(datasets.enable_progress_bars)
            super().__init__(model, args, seq_len=seq_len, **options)

    def _unused_dataset(self) -> Any:
        return datasets.Dataset.from_dict({"input_ids": [[0, 0]]})


def _asks_to_truncate(args: Any, mixture: Any) -> bool:
    """Whether `max_length` means truncation. TRL's default does not cut a corpus of documents."""
    if args is None or mixture is None or not getattr(args, "max_length", None):
        return False
    if args.packing and args.packing_strategy != "bfd":  # the other strategies split records
        return False
    has_answers = any(source.has_answers for source in load_mixture(mixture).leaves.values())
    return has_answers or args.max_length != trl.SFTConfig.max_length
