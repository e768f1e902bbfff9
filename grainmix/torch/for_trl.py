"""What the adapters of TRL's trainers share."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import datasets

from grainmix.errors import GrainmixError
from grainmix.loader.mix import mix
from grainmix.recipe.mixture import Mixture
from grainmix.sources.catalog.source_files import AllExcluded
from grainmix.state.model import ENDLESS

Record = Mapping[str, Any]


@contextlib.contextmanager
def quiet_preparation(options: dict[str, Any]) -> Iterator[None]:
    """Hides the progress bars with which TRL prepares the dataset that stands in for a mixture."""
    with contextlib.ExitStack() as undo:
        if options.get("eval_dataset") is None and not datasets.are_progress_bars_disabled():
            datasets.disable_progress_bars()
            undo.callback(datasets.enable_progress_bars)
        yield


def with_columns(
    mixture: Mixture, choose: Callable[[Record], Record], loader_options: Record | None
) -> Mixture:
    """Gives each source that names no field the keys that `choose` finds for its first record.

    A source that the schedule leaves out in the end may have lost its files, and gets no keys then.
    """
    keys, transforms = {}, (loader_options or {}).get("transforms")
    lasting = set(mixture.needed(ENDLESS, ENDLESS))
    for name, source in mixture.leaves.items():
        if source.names_fields:
            continue
        # The loader checks the exclusions, since only it knows which of them the run has accepted.
        excludes = [one.options() | {"shared": True} for one in source.exclude]
        own = {"weight": 1, "holdout": 0, "sample": None, "shuffle": False, "exclude": excludes}
        alone = Mixture.parse({"sources": {name: source.options() | own}}, mixture.file)
        with contextlib.suppress(AllExcluded if name in lasting else GrainmixError):
            record = first_record(alone, transforms)
            keys[name] = choose(record) if isinstance(record, Mapping) else {}
    return mixture.with_keys(keys) if any(keys.values()) else mixture


def first_record(mixture: Mixture, transforms: Any) -> Any:
    """Reads one record without a tokenizer, which TRL may have yet to load."""
    alone: dict[str, Any] = {"host_index": 0, "host_count": 1, "on_bad_record": "skip"}
    with iter(mix(mixture, **alone, transforms=transforms, length=lambda _: 1)) as records:
        return next((record.value for record in records), None)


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
