"""From a job config to its loaders."""

import os
from typing import Any

import jax

from grainmix.errors import GrainmixError
from grainmix.loader.loader import Loader
from grainmix.maxtext.config import JobConfig, load_config

_TRAINING_ONLY = ("shuffle", "lanes", "watch", "complete")


def loaders_from_config(
    config: str | os.PathLike[str] | JobConfig,
    *overrides: str,
    sharding: Any = None,
    **options: Any,
) -> tuple[Loader, Loader | None]:
    """The training and evaluation loaders of a job config in MaxText's form.

    The second is None without `grain_eval_files`. Each `iter()` of it is one unshuffled pass.

    Args:
        config: A YAML file. Keys that are not about data are ignored.
        overrides: Such as `"max_target_length=4096"`.
        sharding: As for `Loader`. Its devices are those that `per_device_batch_size` counts.
        options: Arguments of `Loader`, which win over the config's. Evaluation takes all but
            `shuffle`, `lanes` and `watch`.
    """
    if not isinstance(config, JobConfig):
        config = load_config(config, *overrides)
    elif overrides:
        raise GrainmixError("the config is already read. Give the overrides to load_config().")
    devices = len(getattr(sharding, "device_set", None) or jax.devices())
    shared: dict[str, Any] = {
        "sharding": sharding,
        "on_bad_record": config.on_bad_record,
        "provenance": config.provenance,
    }
    _check_tokenizer(config, "tokenize_train_data", options)
    training: dict[str, Any] = config.train_arguments() | {
        "global_batch_size": config.batch_size(devices),
        "workers": max(config.grain_worker_count, 0),
        "threads": config.grain_num_threads,
        "watch": config.watch,
        "complete": config.complete,
    }
    train = Loader(config.train_mixture(), **shared | training | options)
    if (held_out := config.eval_mixture()) is None:
        return train, None

    _check_tokenizer(config, "tokenize_eval_data", options)
    evaluation: dict[str, Any] = config.eval_arguments() | {
        "global_batch_size": config.batch_size(devices, evaluating=True),
        "workers": max(config.grain_worker_count_eval, 0),
        "threads": config.grain_num_threads_eval,
    }
    options = {key: value for key, value in options.items() if key not in _TRAINING_ONLY}
    return train, Loader(held_out, **shared | evaluation | options)


def _check_tokenizer(config: JobConfig, key: str, options: dict[str, Any]) -> None:
    if not getattr(config, key) or "tokenizer" in options:
        return
    if not config.tokenizer_path:
        raise GrainmixError(
            f"{config.where(key)}: {key} is true and tokenizer_path is empty. Name a tokenizer, "
            f"or set {key}: false for records that hold token ids."
        )
    if config.tokenizer_type == "tiktoken":
        raise GrainmixError(
            f'{config.where("tokenizer_type")}: grainmix cannot honour tokenizer_type: "tiktoken". '
            'Use "huggingface", with the same model\'s tokenizer.json.'
        )
