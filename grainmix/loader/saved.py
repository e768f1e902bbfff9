"""A checkpoint on disk: `run.json`, and `lane-NNNNN.json` for each lane."""

import asyncio
import json
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from grainmix.errors import GrainmixError, printable
from grainmix.state import codec
from grainmix.state.model import LaneState, Run, State, digest_of
from grainmix.storage import fs

RUN_FILE = "run.json"

_REMEDY = "Restore an earlier checkpoint, or copy this one again."


def lane_file(lane: int) -> str:
    return f"lane-{lane:05}.json"


@dataclass(frozen=True)
class Saved:
    """The files that one process writes or has read."""

    state: State
    lanes: tuple[int, ...]
    with_run: bool = True
    stages: Mapping[int, Any] = field(default_factory=dict)
    """By lane: the state of Grain's stages after ours on the lane's host, if they have any."""

    @classmethod
    def of_host(
        cls, state: State, owned: Iterable[int], stages: Mapping[int, Any] | None = None
    ) -> "Saved":
        """Among several processes each writes the lanes that it owns, and lane 0's the run."""
        import jax

        alone = not jax.distributed.is_initialized() or jax.process_count() == 1
        lanes = tuple(state.lanes if alone else owned)
        return cls(state, lanes, alone or 0 in lanes, stages or {})

    def write(self, directory: str | os.PathLike[str]) -> None:
        run = codec.dump(self.state.only(self.lanes or self.state.lanes))
        files = {lane_file(lane["lane"]): lane for lane in run.pop("lanes") if self.lanes}
        for lane in self.stages.keys() & self.lanes:
            files[lane_file(lane)]["stages"] = self.stages[lane]
        if self.with_run:
            ended = all(lane.ended for lane in self.state.lanes.values())
            files[RUN_FILE] = {**run, "ended": ended}
        for name, content in files.items():
            text = json.dumps(content)
            # The checksum is of what a reader will get, whose keys are all strings.
            text = f'{text[:-1]}, "checksum": "{digest_of(json.loads(text))}"}}\n'
            _write(os.path.join(directory, name), text)

    async def write_when_created(self, directory: Any) -> None:
        await asyncio.to_thread(self.write, await directory.await_creation())


def read_checkpoint(
    directory: str | os.PathLike[str], wanted: Callable[[Run], Iterable[int]] | None = None
) -> Saved:
    """Reads and checks the run's file, then the lanes that are `wanted`: by default, all."""
    run_file = os.path.join(directory, RUN_FILE)
    data, origin = _read(run_file), printable(run_file)
    run = codec.load_run(data, origin)
    _check_sum(data, origin)

    numbers = tuple(wanted(run) if wanted else range(run.settings.lanes))
    paths = [os.path.join(directory, lane_file(number)) for number in numbers]
    with ThreadPoolExecutor(32 if fs.is_remote(run_file) else 1) as threads:
        contents = list(threads.map(_read, paths))
    step = data.get("step")
    if data.get("ended"):  # its host may have ended alone, before the others
        steps = (content.get("step") for content in contents if isinstance(content, dict))
        step = max(found for found in (step, *steps) if isinstance(found, int))
    lanes: dict[int, LaneState] = {}
    stages: dict[int, Any] = {}
    for number, path, content in zip(numbers, paths, contents, strict=True):
        found, lanes[number] = codec.load_lane(content, run, step, printable(path))
        if found != number:
            raise GrainmixError(f"{printable(path)} holds lane {found}, not {number}. {_REMEDY}")
        _check_sum(content, printable(path))
        stages |= {number: content["stages"]} if "stages" in content else {}
    return Saved(State(run, lanes), numbers, stages=stages)


def _write(path: str, text: str) -> None:
    try:
        fs.call("pipe_file", path, text.encode())
    except OSError as error:
        raise GrainmixError(
            f"{printable(path)} cannot be written ({printable(error.strerror or error)}). Make "
            "room or mend the storage, and save again. Earlier checkpoints are untouched."
        ) from error


def _read(path: str) -> Any:
    try:
        data = fs.read_bytes(path)
    except FileNotFoundError:
        remedy = f"Not every host saved, or the copy is incomplete. {_REMEDY}"
        if path.endswith(RUN_FILE):
            remedy = (
                "Give the item that MixtureSave wrote, such as checkpoints/100/data. For "
                "MaxText's, use import_maxtext()."
            )
        raise GrainmixError(f"{printable(path)} is missing. {remedy}") from None
    except OSError as error:
        cause = f"cannot be read ({printable(error)})"
        raise GrainmixError(f"{printable(path)} {cause}. {_REMEDY}") from error
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        cause = f"is cut short or is not JSON ({printable(error)})"
        raise GrainmixError(f"{printable(path)} {cause}. {_REMEDY}") from None


def _check_sum(content: dict[str, Any], origin: str) -> None:
    if content.pop("checksum", None) != digest_of(content):
        raise GrainmixError(f"{origin} is damaged: it does not match its checksum. {_REMEDY}")
