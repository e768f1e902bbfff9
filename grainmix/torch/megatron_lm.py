"""The loaders that the arguments of a Megatron-LM job describe."""

import glob
import os
from collections.abc import Iterator
from typing import Any

import torch

from grainmix.errors import GrainmixError, printable, quote
from grainmix.recipe import lists
from grainmix.recipe.load import load_mixture, load_splits
from grainmix.recipe.mixture import Mixture
from grainmix.torch.evaluation import one_pass
from grainmix.torch.loader import ValidationBatches
from grainmix.torch.megatron import MegatronLoader

_NEEDED = {
    "dataloader_type": ("external", "--dataloader-type external"),
    "dataloader_inter_document_masking": (True, "--dataloader-inter-document-masking"),
    "create_attention_mask_in_dataloader": (False, "--no-create-attention-mask-in-dataloader"),
}
_REFUSED = (
    *("rampup_batch_size", "step_batch_size_schedule", "phase_transition_iterations"),
    *("full_validation", "sft", "fim_data", "eod_mask_loss", "hybrid_context_parallel"),
    "virtual_pipeline_model_parallel_size",
)


def megatron_datasets(args: Any, group: Any, **options: Any) -> tuple[MegatronLoader, Any, Any]:
    """The training, validation and test data of a job, for Megatron-LM's datasets provider.

    The blend comes from `--data-path` and `--split`, or from the other ways that Megatron-LM has
    to give one. `--data-path` may also name a mixture file, which validates on its `holdout`. The
    loader's state is saved with each checkpoint, and a resumed job is restored here.

    Args:
        args: What Megatron-LM's `get_args()` gives.
        group: This rank's data-parallel group.
        **options: More arguments of `MegatronLoader`.

    Examples:
        >>> def provider(num_samples):
        ...     return megatron_datasets(get_args(), mpu.get_data_parallel_group())
    """
    _check(args)
    options = {
        "group": group,
        "micro_batch_size": args.micro_batch_size,
        "seq_len": args.seq_length,
        "context_parallel_size": args.context_parallel_size,
        "seed": args.seed,
        "vocab_size": getattr(args, "padded_vocab_size", None),
    } | options
    splits = _splits(args)
    train = MegatronLoader(splits["train"], global_batch_size=args.global_batch_size, **options)
    folder = getattr(args, "dataloader_save", None)
    if args.iteration:
        train.restore_state(_saved(folder or os.path.join(args.load, "grainmix"), args.iteration))
    args.dataloader_save = folder or (args.save and os.path.join(args.save, "grainmix"))

    def evaluation(split: str) -> Iterator[Any] | None:
        if not args.eval_iters or (split == "test" and split not in splits):
            return None
        if split not in splits:
            return _endless(train.validation())
        rows = args.micro_batch_size * group.size()
        loader = MegatronLoader(one_pass(splits[split]), global_batch_size=rows, **options)
        return _endless(ValidationBatches(loader.loader, loader.collate))

    return train, evaluation("valid"), evaluation("test")


def _endless(batches: ValidationBatches) -> Iterator[Any]:
    """Megatron takes a set number of batches at each evaluation."""
    while True:
        yield from batches


def _check(args: Any) -> None:
    if flags := [flag for key, (value, flag) in _NEEDED.items() if getattr(args, key) != value]:
        raise GrainmixError(f"the job cannot take packed rows. Add {' '.join(flags)}.")
    for key in _REFUSED:
        if getattr(args, key, None):
            raise GrainmixError(
                f"--{key.replace('_', '-')} does not work with a mixture. Remove it."
            )


def _splits(args: Any) -> dict[str, Mixture]:
    """The mixture of each split that has data."""
    if manifest := getattr(args, "per_split_data_args_path", None):
        return load_splits(manifest)
    words = args.data_path or [getattr(args, "data_args_path", None)]
    if not words[0]:
        given = {split: getattr(args, f"{split}_data_path", None) for split in lists.SPLITS}
        if not given["train"]:
            raise GrainmixError("the job names no training data. Give --data-path.")
        return {split: _blend(words) for split, words in given.items() if words}
    mixture = _blend(words)
    try:
        slices = lists.split_slices(args.split or "1")
    except ValueError:
        raise GrainmixError(
            f'--split is {quote(args.split)}. Give shares, as in "99,1,0".'
        ) from None
    if slices[0] and not any(slices[1:]):
        return {"train": mixture}
    if not slices[0] or any(source.slice or source.holdout for source in mixture.leaves.values()):
        raise GrainmixError(
            f"--split {printable(args.split)} leaves nothing to train on, or would cut sources "
            'that have a "slice" or a "holdout" of their own. Give --split 100,0,0.'
        )
    return {
        split: mixture.with_keys({name: {"slice": part} for name in mixture.leaves})
        for split, part in zip(lists.SPLITS, slices, strict=False)
        if part
    }


def _blend(words: list[str]) -> Mixture:
    if len(words) == 1 and os.path.isfile(words[0]):
        return load_mixture(words[0])
    return Mixture.parse(lists.from_blend(" ".join(words), "the blend").value)


def _saved(folder: str, iteration: int) -> Any:
    """The state that Megatron-LM wrote for the first data-parallel rank."""
    step = os.path.join(folder, f"iter_{iteration:07}")
    found = glob.glob(
        os.path.join(glob.escape(step), "mp_rank_00*", "train_dataloader_dprank000.pt")
    )
    if not found:
        raise GrainmixError(
            f"{printable(step)} holds no state of the data, so the run would repeat what it has "
            "trained on. Resume from a checkpoint that was made with grainmix, or add --finetune."
        )
    return torch.load(found[0], weights_only=True)["dataloader_state_dict"]
