"""Converting the data state of a stock MaxText run to grainmix's.

MaxText divides a source's positions among hosts and workers just as lanes do. So each worker
becomes a lane, and the passes that MaxText had begun keep MaxText's order.
"""

import os
import unicodedata
from dataclasses import replace
from typing import Any

from grainmix.change.planner import plan
from grainmix.errors import GrainmixError, listing, printable, quote, whole_number
from grainmix.formats import array_record
from grainmix.maxtext.iter_files import Read, read_lanes
from grainmix.recipe.load import MixtureLike, load_mixture
from grainmix.recipe.mixture import Mixture
from grainmix.sources.catalog.opening import open_sources
from grainmix.sources.reader import Reader
from grainmix.sources.source import OpenSource
from grainmix.state import codec
from grainmix.state.model import Cause, Counts, Cursor, State
from grainmix.state.settings import Settings
from grainmix.storage import fs
from grainmix.storage.paths import expand
from grainmix.text.reading import Reading
from grainmix.text.tokenizers.load import TokenizerLike, load_tokenizer

_UNEVEN_SIZES = {4**k + 1 for k in range(8, 25)}
"""At these sizes, Grain's shuffle never gives the last record, and gives another twice."""


def import_maxtext(
    iter_dir: str | os.PathLike[str],
    mixture: MixtureLike,
    *,
    seed: int,
    shuffle: bool = True,
    step: int | None = None,
    tokenizer: TokenizerLike | None = None,
) -> dict[str, Any]:
    """A state for `set_state`, from which a `Loader` of any size goes on with a MaxText run.

    MaxText saves neither its seed nor its files, so nothing can check that they are the same.

    Args:
        iter_dir: The folder `<step>/iter` of a checkpoint, or `<step>`.
        mixture: The mixture that MaxText ran with. Edit it afterwards.
        seed: MaxText's `data_shuffle_seed`.
        shuffle: MaxText's `enable_data_shuffling`. Give the `Loader` the same.
        step: The batches delivered. The default is `<step>` + 1, as MaxText counts from 0, and 0
            if the folder has another name.
        tokenizer: The `Loader`'s tokenizer, needed only for a source of chats.

    Raises:
        GrainmixError: The run cannot be continued exactly.

    Examples:
        >>> state = import_maxtext("checkpoints/500/iter", "mixture.json", seed=0)  # doctest: +SKIP
        >>> batches.set_state(state)  # doctest: +SKIP
    """
    seed, mixture = whole_number("seed", seed, least=0), load_mixture(mixture)
    folder = fs.absolute(expand(iter_dir)).rstrip("/")
    folder = f"{folder}/iter" if fs.is_folder(f"{folder}/iter") else folder
    if step is None:
        parent = os.path.basename(os.path.dirname(folder))
        step = int(parent) + 1 if parent.isdecimal() else 0
    step = whole_number("step", step, least=0)
    lanes = [_by_name(read, mixture, printable(folder)) for read in read_lanes(folder)]

    reading = Reading(False, load_tokenizer(tokenizer), shuffle=shuffle)
    with Reader() as reader:
        opened = open_sources(mixture, mixture.needed(0), reading, reader)
    for name in lanes[0]:
        _check_source(opened[name], shuffle)
    state, _ = plan(None, mixture, Settings("rows", seed, len(lanes)), opened, Cause.START)
    return codec.dump(_advanced(state, lanes, seed if shuffle else None, step))


def _by_name(read: Read, mixture: Mixture, origin: str) -> dict[str, int]:
    """MaxText names the sources of a mixture file, and numbers those of a string."""
    names = mixture.shares(0).keys()
    if isinstance(read, dict):
        read = {unicodedata.normalize("NFC", name): count for name, count in read.items()}
        if read.keys() == names:
            return read
        found = f"sources {listing(sorted(read))}"
    else:
        listed = [name for name, source in mixture.sources.items() if source.path == (name,)]
        listed = list(names) if len(names) == 1 else listed
        if len(read) == len(listed) == len(names):
            return dict(zip(listed, read, strict=True))
        found = f"{len(read):,} unnamed, from the string grain_train_files"
    raise GrainmixError(
        f"{origin} has {found}, and the mixture has {listing(names)}. Import with the mixture "
        "that MaxText ran with, and edit it afterwards."
    )


def _check_source(source: OpenSource, shuffle: bool) -> None:
    who, size = f"source {quote(source.name)}", source.fingerprint.size
    if source.decoder.format != array_record.FORMAT.name or size != sum(source.fingerprint.counts):
        raise GrainmixError(
            f"{who} is not what MaxText read, which is whole ArrayRecord files. Give those, and "
            "no slice."
        )
    for key in ("holdout", "exclude", "filter"):
        if getattr(source.decoder.source, key):
            raise GrainmixError(
                f'{who} has "{key}", and MaxText read all of its records. Import without that key.'
            )
    if shuffle and size in _UNEVEN_SIZES:
        raise GrainmixError(
            f"{who} has {size:,} records. At that size Grain's shuffle reads one twice and never "
            "reads the last, so its passes cannot be finished exactly. Start the data afresh."
        )


def _advanced(state: State, read: list[dict[str, int]], seed: int | None, step: int) -> State:
    count, sources = len(read), dict(state.run.sources)
    lanes = {}
    for k, lane in state.lanes.items():
        used = {name: Cursor(k + count * n, counts=Counts(n)) for name, n in read[k].items()}
        lanes[k] = lane._replace(step=step, cursors={**lane.cursors, **used})
    for name in read[0]:
        last = max(lane.cursors[name].next for lane in lanes.values()) - count
        if seed is not None and last >= 0:
            passes = last // sources[name].fingerprint.size + 1
            sources[name] = replace(sources[name], inherited=(seed, passes))
    settings = replace(state.run.settings, seed=None)  # the Loader that resumes may have any
    entry = replace(
        state.run.log[0], step=step, cause=Cause.IMPORT, summary="from MaxText", settings=settings
    )
    return State(replace(state.run, settings=settings, sources=sources, log=(entry,)), lanes)
