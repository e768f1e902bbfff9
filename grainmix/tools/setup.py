"""The mixture and the keyword arguments of a `Loader`, from a job config or a checkpoint."""

from dataclasses import fields
from typing import Any

from grainmix.errors import GrainmixError, printable
from grainmix.formats.records import Ids
from grainmix.maxtext.config import load_config
from grainmix.maxtext.files import names_training_data
from grainmix.recipe.load import load_mixture
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.text import IS_JSON
from grainmix.state.mixtures import outline
from grainmix.state.model import Run
from grainmix.state.settings import CUTTING, Settings
from grainmix.text.reading import Reading
from grainmix.text.tokenizers.interface import Tokenizer
from grainmix.text.tokenizers.load import load_tokenizer
from grainmix.tools.sizes import Fallback

_SHAPE = ("global_batch_size", *CUTTING)
PLANNED = {*_SHAPE, *(f.name for f in fields(Reading))}
"""The arguments of `Loader` that a plan depends on."""


def is_job_config(file: str) -> bool:
    return file.lower().endswith((".yml", ".yaml"))


def load_setup(
    file: str,
    split: str | None = None,
    devices: int | None = None,
    overrides: list[str] | None = None,
    *,
    needs_shapes: bool = True,
) -> tuple[Mixture, dict[str, Any], int | None]:
    """Reads a mixture file, or a job config with its `Loader` arguments and number of steps.

    A job config gives a batch size only if it sets a global one or `devices` is given. A batch
    ramp-up without `devices` is an error if `needs_shapes`, and is otherwise left out.
    """
    if not is_job_config(file):
        if devices or overrides:
            raise GrainmixError(
                f"--devices and --set go with a job config, and {printable(file)} is not a .yml "
                "file. Use --batch-size and the other options."
            )
        return load_mixture(file, split=split), {}, None
    config = load_config(file, *overrides or ())
    if not names_training_data(config):
        raise GrainmixError(
            f"{printable(file)} is YAML, so it is read as a job config, and it names no training "
            f"data. Set grain_train_mixture_config_path or grain_train_files. {IS_JSON}"
        )
    arguments = config.train_arguments()
    if devices or config.global_batch_size:
        arguments["global_batch_size"] = config.batch_sizes(devices or 1)[0]
    elif needs_shapes and config.enable_rampup_batch_size:
        raise config.fault(
            "enable_rampup_batch_size", "the ramp-up is in rows for each device. Add --devices N."
        )
    return config.train_mixture(devices), arguments, config.total_steps


def given(**arguments: Any) -> dict[str, Any]:
    return {key: value for key, value in arguments.items() if value is not None}


def saved_arguments(run: Run, settings: Settings | None = None) -> dict[str, Any]:
    """The `Loader` arguments that a run had under `settings`, except its lanes and hosts."""
    settings = settings or run.arguments
    identity = settings.tokenizer or ""
    entries = outline(run.log[-1].mixture).leaves
    unshuffled = any(
        source.seed is None and source.share and name in entries and entries[name].shuffle
        for name, source in run.sources.items()
    )
    shape = {key: getattr(settings, key) for key in _SHAPE}
    return given(
        seed=settings.seed,
        shuffle=not unshuffled,
        tokenizer=settings.tokenizer_name or (_Unsaved(identity) if identity else None),
        add_bos=settings.add_bos,
        add_eos=settings.add_eos,
        on_change=settings.on_change,
        **shape,
    )


def shape_of(arguments: dict[str, Any], mixture: Mixture | None = None) -> Settings:
    """The settings of a `Loader` with these arguments, as far as they shape its batches."""
    shape = {"packing": "best_fit", "overflow": "split", **arguments}
    settings = Settings("rows", None, 1, **{key: shape[key] for key in _SHAPE if key in shape})
    return settings.for_pairs() if mixture and mixture.has_pairs and settings.seq_len else settings


def reading_of(arguments: dict[str, Any]) -> Reading:
    """How a `Loader` with these arguments reads. With no tokenizer, text counts in bytes."""
    options = {f.name: arguments[f.name] for f in fields(Reading) if f.name in arguments}
    options["tokenizer"] = load_tokenizer(arguments.get("tokenizer")) or Fallback()
    return Reading(whole=False, **options)


class _Unsaved(Tokenizer):
    """Stands in for a run's tokenizer function: the identity matches, but encoding fails."""

    def __init__(self, identity: str) -> None:
        self.identity = identity

    def encode(self, texts: list[str]) -> list[Ids]:
        raise GrainmixError(
            "the run's tokenizer was a Python function, which a checkpoint does not hold. Give "
            "plan a --tokenizer like it, or pass it to grainmix.trace()."
        )
