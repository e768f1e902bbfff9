"""`grainmix plan` as a function."""

import inspect
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from grainmix.errors import GrainmixError, suggest, whole_number
from grainmix.recipe.load import MixtureLike, load_mixture
from grainmix.recipe.values import parse_count
from grainmix.tools import setup
from grainmix.tools.chart import chart_of_plan
from grainmix.tools.figure import check_format
from grainmix.tools.forecast.forecast import forecast
from grainmix.tools.history.checkpoints import latest
from grainmix.tools.plot import draw
from grainmix.tools.sizes import Fallback

if TYPE_CHECKING:
    from grainmix.loader.loader import Loader


def plan(
    mixture: "MixtureLike | Loader",
    *,
    tokens: int | str | None = None,
    steps: int | str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    item: str | None = None,
    sample: int | None = None,
    plot: str | os.PathLike[str] | None = None,
    split: str | None = None,
    devices: int | None = None,
    overrides: Sequence[str] | None = None,
    **arguments: Any,
) -> dict[str, Any]:
    """Works out a run's length, and each source's part in it, as `grainmix plan --json` does.

    Without `tokens` or `steps`, the plan goes to the end of the data, and reads enough records
    to give the number of steps within 1%. Every host gets the same result.

    Args:
        mixture: A `Loader`, a job config, or anything that `load_mixture` takes.
        tokens: The run's tokens, such as "1.4T".
        steps: The run's steps.
        checkpoint: Plans the rest of the run that is saved in this folder. The end of a small
            source is then less exact.
        item: The name of the data item, if a step holds several iterators.
        sample: How many records to read of each source.
        plot: A picture to draw, whose name ends in .png, .svg or .pdf.
        split: The split to take from a Megatron manifest.
        devices: For a job config, the number of devices.
        overrides: For a job config, keys as "key=value".
        **arguments: Those of `Loader`, such as `global_batch_size`, `seq_len` and `tokenizer`.

    Examples:
        >>> mixture = {"ids": {"data": [[7] * 64] * 100, "max_epochs": 2}}
        >>> plan(mixture, global_batch_size=4, seq_len=128)["steps"]
        25
    """
    if tokens and steps:
        raise GrainmixError("both tokens and steps are given. Keep one.")
    if plot:
        check_format(os.fspath(plot))
    job, configured, own_steps = getattr(mixture, "job", None), dict[str, Any](), None
    if job:
        if arguments:
            raise GrainmixError(f"a Loader has its own {next(iter(arguments))}. Leave it out.")
        parsed = job.mixture
    elif isinstance(mixture, str | os.PathLike):
        file = os.fspath(mixture)
        parsed, configured, own_steps = setup.load_setup(
            file, split, devices, list(overrides or ())
        )
    else:
        parsed = load_mixture(mixture, split=split)
    state = latest(os.fspath(checkpoint), item).read() if checkpoint else None
    arguments = (
        (setup.saved_arguments(state.run) if state else {}) | configured | _checked(arguments)
    )
    if own_steps is not None and "global_batch_size" not in arguments:
        raise GrainmixError("the job config gives the batch of one device. Add --devices N.")
    if job:
        tokenizer = job.reading.tokenizer or Fallback()
        reading, shape = replace(job.reading, whole=False, tokenizer=tokenizer), job.settings
    else:
        reading, shape = setup.reading_of(arguments), setup.shape_of(arguments, parsed)
    result = forecast(
        parsed,
        reading,
        shape,
        tokens=_count("tokens", tokens),
        steps=None if tokens else _count("steps", steps) or own_steps,
        state=state,
        sample=sample,
    )
    if plot:
        draw(chart_of_plan(result), os.fspath(plot))
    return result.to_dict()


def _count(name: str, value: int | str | None) -> int | None:
    try:
        return None if value is None else parse_count(value)
    except ValueError as error:
        raise GrainmixError(f"{name}: {error}") from None


def _checked(arguments: dict[str, Any]) -> dict[str, Any]:
    """Refuses a misspelt argument. The usual ones need no import of Grain, which takes seconds."""
    arguments = setup.given(**arguments)
    for key in arguments.keys() & {"global_batch_size", "seq_len"}:
        whole_number(key, arguments[key])
    if rare := sorted(arguments.keys() - setup.PLANNED):
        from grainmix.loader.loader import Loader

        known = inspect.signature(Loader).parameters
        if unknown := [key for key in rare if key not in known]:
            raise GrainmixError(f"plan() takes no {unknown[0]}=. {suggest(unknown[0], known)}")
    return arguments
