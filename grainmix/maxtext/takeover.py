"""Restoring the data of a MaxText checkpoint, whether grainmix or stock MaxText wrote it."""

import logging
from typing import Any

from grainmix.errors import GrainmixError, listing, printable
from grainmix.loader.iterator import MixtureIterator
from grainmix.loader.saved import RUN_FILE
from grainmix.maxtext.config import JobConfig
from grainmix.maxtext.importer import import_maxtext
from grainmix.state import codec
from grainmix.storage import fs

log = logging.getLogger("grainmix")

ONE_WAY = (
    "Stock MaxText cannot resume the data state of the checkpoints written from here on. To be "
    "able to go back, keep a copy of this one."
)
_RESTART = "To keep the model and read the data from its start, add grainmix.restart_data=true."


def restore(batches: MixtureIterator, config: JobConfig, folder: str) -> None:
    """Goes on from `folder`, which is the data item of the checkpoint that MaxText resumes."""
    names = fs.names(folder) if fs.is_folder(folder) else []
    if any(name == RUN_FILE or name.startswith("lane-") for name in names):
        return batches.restore(folder)
    if config.restart_data:
        return log.warning(
            "%s is no data state of grainmix, so the data starts afresh, as "
            "grainmix.restart_data asks. Records that were trained on will be read again.",
            printable(folder),
        )
    if not names:
        raise GrainmixError(
            f"{printable(folder)} is missing, so the checkpoint does not say which data was "
            f"trained on. {_RESTART}"
        )
    try:
        state = import_maxtext(
            folder,
            config.stock_mixture(),
            seed=config.data_shuffle_seed,
            shuffle=config.enable_data_shuffling,
            tokenizer=config.train_arguments()["tokenizer"],
        )
    except GrainmixError as error:
        raise GrainmixError(f"{error} {_RESTART}") from error
    batches.set_state(state)
    return log.warning("%s", report(state, config, folder))


def report(state: dict[str, Any], config: JobConfig, folder: str) -> str:
    """What a takeover had to assume, since MaxText saves neither its seed nor its files."""
    loaded = codec.load(state)
    order = "enable_data_shuffling is false"
    if config.enable_data_shuffling:
        order = f"data_shuffle_seed is {config.data_shuffle_seed}"
    lines = [
        f"took over stock MaxText's data state in {printable(folder)}, after {loaded.step:,} "
        "steps. MaxText saves neither its seed nor its files, so these are assumed unchanged:",
        f"  {order}",
    ]
    for name, source in loaded.run.sources.items():
        files, size = source.fingerprint.files, source.fingerprint.size
        used = sum(lane.cursors[name].counts.records for lane in loaded.lanes.values())
        lines.append(
            f"  {printable(name)}: {size:,} records, {used:,} read, in {len(files):,} "
            f"file{'s' * (len(files) != 1)}: {listing(files, 4)}"
        )
    lines.append(f"If any of that has changed, records will be lost and repeated. {ONE_WAY}")
    return "\n".join(lines)
