"""From a job config to its loaders."""

import os
from typing import Any

import jax

from grainmix.errors import GrainmixError
from grainmix.loader.loader import Loader
from grainmix.maxtext.config import JobConfig, load_config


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
        options: Arguments of `Loader`, which win over the config's in both loaders.
    """
    if not isinstance(config, JobConfig):
        config = load_config(config, *overrides)
    elif overrides:
        raise GrainmixError("the config is already read. Give the overrides to load_config().")
    devices = len(getattr(sharding, "device_set", None) or jax.devices())
    shared = {
        "seq_len": config.max_target_length,
        "seed": config.data_shuffle_seed,
        "max_segments_per_seq": max(config.max_segments_per_seq or 0, 0) or None,
        "add_bos": config.add_bos,
        "add_eos": config.add_eos,
        "on_bad_record": config.on_bad_record,
        "provenance": config.provenance,
        "sharding": sharding,
    }
    training = {
        **_reading(config, "tokenize_train_data", options),
        "global_batch_size": config.batch_size(devices),
        "shuffle": config.enable_data_shuffling,
        "workers": max(config.grain_worker_count, 0),
        "threads": config.grain_num_threads,
        "lanes": config.lanes,
        "watch": config.watch,
        "on_change": config.on_change,
        "complete": config.complete,
    }
    train = Loader(config.train_mixture(), **shared | training | options)
    if (held_out := config.eval_mixture()) is None:
        return train, None
    evaluation = {
        **_reading(config, "tokenize_eval_data", options),
        "global_batch_size": config.batch_size(devices, evaluating=True),
        "workers": max(config.grain_worker_count_eval, 0),
        "threads": config.grain_num_threads_eval,
    }
    fixed: dict[str, Any] = {"shuffle": False, "lanes": None, "watch": None}
    return train, Loader(held_out, **shared | evaluation | options | fixed)


def _reading(config: JobConfig, key: str, options: dict[str, Any]) -> dict[str, Any]:
    """How records become pieces, for the data whose `key` says whether it is text."""
    is_text = getattr(config, key)
    packing = "concat" if config.grain_packing_type == "concat_then_split" else "best_fit"
    packing = packing if config.packing else "none"
    # MaxText truncates as it tokenizes, so stored tokens reach its concatenation whole.
    truncates = config.use_truncation and (is_text or packing != "concat")
    reading = {"packing": packing, "overflow": "truncate" if truncates else "split"}
    if not is_text or "tokenizer" in options:
        return reading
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
    return reading | {"tokenizer": config.path("tokenizer_path")}
