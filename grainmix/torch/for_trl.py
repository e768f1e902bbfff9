"""What the adapters of TRL's trainers share."""

import contextlib
from collections.abc import Iterator
from typing import Any

import datasets

from grainmix.errors import GrainmixError


@contextlib.contextmanager
def quiet_preparation(options: dict[str, Any]) -> Iterator[None]:
    """Hides the progress bars with which TRL prepares the dataset that stands in for a mixture."""
    with contextlib.ExitStack() as undo:
        if options.get("eval_dataset") is None and not datasets.are_progress_bars_disabled():
            datasets.disable_progress_bars()
            undo.callback(datasets.enable_progress_bars)
        yield


def row_length(seq_len: int | None, args: Any) -> int:
    """`seq_len`, or else the `max_length` of a config of TRL."""
    length: int | None = seq_len or getattr(args, "max_length", None)
    if length is None:
        raise GrainmixError("rows need a length. Give seq_len, or max_length in the config.")
    return length


def truncating(args: Any, loader_options: Any) -> dict[str, Any]:
    """The loader's options, where a config's `max_length` asks for long records to be cut."""
    if args.truncation_mode != "keep_start":
        raise GrainmixError(
            f'truncation_mode is "{args.truncation_mode}", and a mixture keeps the start of a long '
            'record. Remove it, and give the source "overflow": "drop" or a "transform".'
        )
    return {"overflow": "truncate", **(loader_options or {})}
