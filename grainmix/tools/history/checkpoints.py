"""Finding the checkpoints in whatever a person points at: a folder, or the JSON of a state."""

import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from grainmix.errors import GrainmixError, listing, printable, quote, suggest
from grainmix.loader.saved import RUN_FILE, read_checkpoint
from grainmix.state import codec
from grainmix.state.model import State
from grainmix.storage import fs
from grainmix.storage.listing import matches
from grainmix.storage.paths import expand

log = logging.getLogger("grainmix")

RunLike = str | os.PathLike[str] | Mapping[str, Any] | Sequence[Mapping[str, Any]]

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
    state: State | None = None
    """Set for the JSON of a state. `folder` is then the file, or words for the data."""

    def read(self) -> State:
        return self.state or read_checkpoint(self.folder).state


def find_checkpoints(path: RunLike, item: str | None = None) -> list[Checkpoint]:
    """The data items in a run's folder, a step's folder or an item, earliest first.

    Args:
        path: Or what `get_state()` gave, a list of that for all hosts, or a JSON file of either.
        item: The name under which they were saved, where a step holds several.
    """
    if not isinstance(path, str | os.PathLike):
        return [_of_json(path, "the state")]
    root = expand(path)
    if os.path.basename(root) == RUN_FILE:
        root = root.removesuffix(RUN_FILE)
    if not fs.is_folder(root := root.rstrip("/") or "."):
        if fs.exists(root):
            return [_of_json(_parsed(fs.read_bytes(root), root), root)]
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


def latest(path: RunLike, item: str | None = None) -> Checkpoint:
    return find_checkpoints(path, item)[-1]


def _of_json(data: Any, origin: str) -> Checkpoint:
    """The states of the hosts, joined. Each may lie inside the state of a later stage."""
    if not (states := list(_states_in(data, origin))):
        raise GrainmixError(
            f"{printable(origin)} holds no grainmix state. Give the folder of a run, or the JSON "
            "of get_state()."
        )
    try:
        state = codec.load(states[0]) if len(states) == 1 else None
        state = state if state and state.is_whole else codec.load(codec.merge_states(states))
    except GrainmixError as error:
        raise GrainmixError(f"{printable(origin)}: {error}") from None
    return Checkpoint(state.step, len(state.run.log), origin, state)


def _states_in(data: Any, origin: str) -> Iterator[Any]:
    if isinstance(data, str) and data.startswith(f'{{"{codec.MARKER}"'):  # as PyTorch's state has
        data = _parsed(data, origin)
    if isinstance(data, Mapping) and codec.MARKER in data:
        yield data
    elif isinstance(data, Mapping | list | tuple):
        for part in data.values() if isinstance(data, Mapping) else data:
            yield from _states_in(part, origin)


def _parsed(text: str | bytes, origin: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise GrainmixError(
            f"{printable(origin)} is not a folder, and is cut short or is not JSON. Give the "
            "folder of a run or a step, or the JSON of get_state()."
        ) from None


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
