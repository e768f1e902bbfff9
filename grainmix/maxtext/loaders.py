"""From a job config to its loaders."""

from typing import Any

import grain
import jax

from grainmix.errors import GrainmixError
from grainmix.loader.loader import Loader
from grainmix.maxtext.config import ConfigLike, JobConfig, load_config
from grainmix.maxtext.files import train_files, uses_holdout
from grainmix.recipe.mixture import Mixture

_TRAINING_ONLY = ("shuffle", "lanes", "watch", "complete")


def loaders_from_config(
    config: ConfigLike | JobConfig, *overrides: str, sharding: Any = None, **options: Any
) -> tuple[Loader, grain.IterDataset | None]:
    """The training and evaluation loaders of a job config in MaxText's form.

    The second is None without `grain_eval_files`. Each `iter()` of it is one unshuffled pass.

    Args:
        config: A YAML file, or a mapping of its keys such as MaxText's `config.get_keys()`.
            Keys that are not about data are ignored.
        *overrides: Keys that win over the config's, such as `"max_target_length=4096"`.
        sharding: As for `Loader`. Its devices are those that `per_device_batch_size` counts.
        **options: Arguments of `Loader`, which win over the config's. Evaluation takes all but
            `shuffle`, `lanes`, `watch` and `complete`, which runs before the config's own.

    Examples:
        >>> train, evaluation = loaders_from_config("job.yml", "steps=100")  # doctest: +SKIP
        >>> train, evaluation = loaders_from_config(config.get_keys())  # doctest: +SKIP
    """
    if not isinstance(config, JobConfig):
        config = load_config(config, *overrides)
    elif overrides:
        raise GrainmixError("the config is already read. Give the overrides to load_config().")
    devices = len(getattr(sharding, "device_set", None) or jax.devices())
    train = train_loader(config, devices, sharding=sharding, **options)
    options = {key: value for key, value in options.items() if key not in _TRAINING_ONLY}
    return train, eval_loader(config, devices, train, sharding=sharding, **options)


def train_loader(config: JobConfig, devices: int, **options: Any) -> Loader:
    """The training loader of a job with `devices` devices."""
    own = options.pop("complete", None)

    def complete(mixture: Mixture) -> Mixture:
        return config.complete(own(mixture) if own else mixture, devices)

    arguments = config.train_arguments() | {
        "global_batch_size": config.batch_sizes(devices)[0],
        "workers": max(config.grain_worker_count, 0),
        "threads": config.grain_num_threads,
        "watch": config.watch,
        "complete": complete,
    }
    arguments = _with_common(config, "train", arguments, options)
    return Loader(train_files(config), **arguments)


def eval_loader(
    config: JobConfig, devices: int, train: Loader, **options: Any
) -> grain.IterDataset | None:
    """The evaluation loader, or None if the config names nothing to evaluate on."""
    rows = config.batch_size(devices, evaluating=True)
    if uses_holdout(config):
        return train.validation(global_batch_size=options.get("global_batch_size", rows))
    if (mixture := config.eval_mixture()) is None:
        return None
    arguments = config.eval_arguments() | {
        "global_batch_size": rows,
        "workers": max(config.grain_worker_count_eval, 0),
        "threads": config.grain_num_threads_eval,
    }
    return Loader(mixture, **_with_common(config, "eval", arguments, options))


def _with_common(
    config: JobConfig, split: str, arguments: dict[str, Any], options: dict[str, Any]
) -> dict[str, Any]:
    if config.is_text(split) and not arguments["tokenizer"] and "tokenizer" not in options:
        key = f"tokenize_{split}_data"
        raise config.fault(
            key,
            f"{key} is true and tokenizer_path is empty. Name a tokenizer, or set {key}: false "
            "for records that hold token ids.",
        )
    common = {
        key: getattr(config, key) for key in ("on_bad_record", "max_bad_records", "provenance")
    }
    return arguments | common | options
