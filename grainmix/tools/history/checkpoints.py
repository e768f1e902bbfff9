"""Finding the data items in whatever folder a person points at."""

import json
import logging
import os
from typing import NamedTuple

from grainmix.errors import GrainmixError, listing, printable, quote, suggest
from grainmix.loader.saved import RUN_FILE, read_checkpoint
from grainmix.state import codec
from grainmix.state.model import State
from grainmix.storage import fs
from grainmix.storage.listing import matches
from grainmix.storage.paths import expand

log = logging.getLogger("grainmix")

_DEPTH = 3
_UNFINISHED = ".orbax-checkpoint-tmp"
_COMMIT_MARK = "commit_success.txt"
_STEP_MARK = "_CHECKPOINT_METADATA"


class Checkpoint(NamedTuple):
    """A checkpoint's data item: the folder that holds one iterator's state."""

    step: int
    """The iterator's step, which need not be the number in the folder's name."""
    changes: int
    folder: str

    def read(self) -> State:
        return read_checkpoint(self.folder).state


def find_checkpoints(path: str | os.PathLike[str], item: str | None = None) -> list[Checkpoint]:
    """The data items in a run's folder, a step's folder or an item, earliest first.

    Args:
        item: The name under which they were saved, where a step holds several.
    """
    root = expand(path).removesuffix(RUN_FILE).rstrip("/") or "."
    if not fs.is_folder(root):
        raise GrainmixError(f"{printable(root)} is not a folder. Give that of a run or a step.")
    damaged: list[GrainmixError] = []
    for depth in range(_DEPTH + 1):
        series: dict[tuple[str, ...], list[Checkpoint]] = {}
        for file in sorted(matches(root, "*/" * depth + RUN_FILE)):
            parts = tuple(file.split("/")[-1 - depth : -1])
            if not any(_UNFINISHED in part for part in parts):
                try:
                    folder = os.path.join(root, *parts)
                    if _is_committed(folder) and (found := _peek(folder)):
                        series.setdefault(_series(root, parts), []).append(found)
                except GrainmixError as error:
                    damaged.append(error)
        if series:
            for problem in damaged:
                log.warning("warning: a checkpoint is left out: %s", problem)
            return sorted(_choose(root, series, item))
    if damaged:
        raise damaged[-1]
    raise GrainmixError(
        f"{printable(root)} holds no finished grainmix checkpoint (no {RUN_FILE}). Give the folder "
        "of a run, of a step or of the data item. For MaxText's, run `grainmix import-maxtext`."
    )


def latest(path: str | os.PathLike[str], item: str | None = None) -> Checkpoint:
    return find_checkpoints(path, item)[-1]


def _is_committed(item: str) -> bool:
    """Whether Orbax finished the step that holds `item`, if Orbax wrote it.

    In a bucket, and on request elsewhere, Orbax writes a step in place and then adds a file.
    """
    parent = os.path.dirname(fs.absolute(item))
    for step in (item,) if parent.endswith(":") else (parent, item):
        if fs.exists(os.path.join(step, _COMMIT_MARK)):
            return True
        try:
            marks = json.loads(fs.read_bytes(os.path.join(step, _STEP_MARK)))
            return marks.get("commit_timestamp_nsecs") is not None
        except (OSError, ValueError, AttributeError):  # the metadata may come after the item
            if fs.is_remote(step) and step != item and os.path.basename(step).isdecimal():
                return False
    return True


def _peek(folder: str) -> Checkpoint | None:
    """None if the folder's run file is another program's."""
    content = b""
    try:
        data = json.loads(content := fs.read_bytes(os.path.join(folder, RUN_FILE)))
        return Checkpoint(int(data["step"]), len(data["run"]["log"]), folder)
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        if matches(folder, "lane-*.json") or codec.MARKER.encode() in content[:20]:
            read_checkpoint(folder)  # which says what is wrong
        return None


def _series(root: str, parts: tuple[str, ...]) -> tuple[str, ...]:
    """An item's path with a star for the step, which is the same for all items of one iterator."""
    if len(parts) == 1:
        return parts if fs.exists(os.path.join(root, _STEP_MARK)) else ("*",)
    return (*parts[:-2], "*", *parts[-1:])


def _choose(
    root: str, series: dict[tuple[str, ...], list[Checkpoint]], item: str | None
) -> list[Checkpoint]:
    names = {key[-1] for key in series} - {"*"}
    if item is not None and names:
        if item not in names:
            raise GrainmixError(
                f"{printable(root)} has no item {quote(item)}. {suggest(item, names)}"
            )
        series = {key: found for key, found in series.items() if key[-1] == item}
    if len(series) > 1:
        remedy = "Choose with --item." if len(names) > 1 and not item else "Give one run's folder."
        raise GrainmixError(
            f"{printable(root)} holds the checkpoints of several iterators "
            f"({listing('/'.join(key) for key in series)}). {remedy}"
        )
    return next(iter(series.values()))
