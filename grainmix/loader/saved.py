"""A checkpoint on disk: `run.json`, and `lane-NNNNN.json` for each lane."""

import asyncio
import contextlib
import gc
import hashlib
import json
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from grainmix.errors import GrainmixError, printable
from grainmix.hosts.messages import Peers, check_alike
from grainmix.hosts.processes import has_coordinator
from grainmix.state import codec, upgrade
from grainmix.state.fingerprint import digest_of
from grainmix.state.lane_codec import at_step, load_lane
from grainmix.state.model import LaneState, Run, State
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
    is_shared: bool = False
    """Whether the job's other processes, if it has any, each write a part too."""

    @classmethod
    def of_host(
        cls,
        state: State,
        owned: Iterable[int],
        is_shared: bool,
        stages: Mapping[int, Any] | None = None,
    ) -> "Saved":
        """Each process writes the lanes that it owns. The owner of lane 0 writes `run.json` too."""
        alone = not has_coordinator()
        lanes = tuple(state.lanes if alone else owned)
        return cls(state, lanes, alone or 0 in lanes, stages or {}, is_shared)

    def write(self, directory: str | os.PathLike[str]) -> None:
        self.writer(directory)(directory)

    def writer(self, directory: str | os.PathLike[str]) -> Callable[[Any], None]:
        """A function that writes the files, later and on any thread.

        It fails on all processes if one cannot write, or if their parts do not make one
        checkpoint. Orbax then commits nothing.
        """
        name = os.path.basename(os.path.normpath(directory))
        peers, (run, lanes) = Peers.of_processes(f"save {name}", self.is_shared), self.state

        def write_and_describe(directory: Any) -> tuple[str, str]:
            self._write_files(directory)
            is_in_step = run.settings.is_in_step and not all(k.ended for k in lanes.values())
            return f"run {run.digest}", f"step {self.state.step:,}" * is_in_step

        def write(directory: Any) -> None:
            heard = peers.gather("a save", lambda: write_and_describe(directory), tuple[str, str])
            for part in zip(*heard, strict=True):
                check_alike(part)
            if peers.agree:
                peers.together("a save", lambda: self._complete(directory))

        return write

    def _complete(self, directory: str | os.PathLike[str]) -> None:
        """Where each host saves to a disk of its own, adds all that this host needs to resume."""
        others = [lane_file(k) for k in self.state.lanes if k not in self.lanes]
        needed = [RUN_FILE] * (not self.with_run) + others[:1] + others[-1:]
        if not all(_is_written(os.path.join(directory, name)) for name in needed):
            replace(self, lanes=tuple(self.state.lanes), with_run=True)._write_files(directory)

    def write_when_created(self, directory: Any) -> Awaitable[None]:
        """For Orbax's v1 protocol."""
        write = self.writer(directory.path)

        async def when_created() -> None:
            await asyncio.to_thread(write, await directory.await_creation())

        return when_created()

    def _write_files(self, directory: str | os.PathLike[str]) -> None:
        run = codec.dump(self.state.only(self.lanes or self.state.lanes))
        files = {lane_file(lane["lane"]): lane for lane in run.pop("lanes") if self.lanes}
        for lane in self.stages.keys() & self.lanes:
            files[lane_file(lane)]["stages"] = self.stages[lane]
        if self.with_run:
            ended = all(lane.ended for lane in self.state.lanes.values())
            files[RUN_FILE] = {**run, "ended": ended}
        for name, content in files.items():
            # With sorted keys the checksum is that of the bytes, which is quick to check. Sources
            # and stages keep their order, and are summed as a reader will get them.
            is_sorted = name != RUN_FILE and "stages" not in content
            text = json.dumps(content, sort_keys=is_sorted)
            checksum = _hash(text.encode()) if is_sorted else digest_of(json.loads(text))
            _write(os.path.join(directory, name), f'{text[:-1]}, "checksum": "{checksum}"}}\n')


def check_unused(directory: str | os.PathLike[str], saved: Saved) -> None:
    """Refuses to write over a checkpoint, which a crash part of the way through would destroy."""
    names = [*map(lane_file, saved.lanes[:1]), *[RUN_FILE] * saved.with_run]
    if any(_is_written(os.path.join(directory, name)) for name in names):
        raise GrainmixError(
            f"{printable(directory)} holds a checkpoint already. Save each step in a folder of "
            "its own, and delete the older folder afterwards."
        )


def on_every_process(restore: Callable[[], None], is_shared: bool = True) -> None:
    """Calls `restore`, and fails on all JAX processes if that fails on one."""
    Peers.of_processes("restore", is_shared).together("a restore", restore)


def read_checkpoint(
    directory: str | os.PathLike[str], wanted: Callable[[Run], Iterable[int]] | None = None
) -> Saved:
    """Reads and checks the run's file, then the lanes that are `wanted`: by default, all."""
    run_file = os.path.join(directory, RUN_FILE)
    (data, text), origin = _read(run_file), printable(run_file)
    run = codec.load_run(data, origin)
    _check_sum(data, text, origin)

    numbers = tuple(wanted(run) if wanted else range(run.settings.lanes))
    paths = {number: os.path.join(directory, lane_file(number)) for number in numbers}
    stages: dict[int, Any] = {}

    def read_lane(number: int) -> LaneState:
        """Keeps only the lane's columns, as its JSON data takes thirty times the memory."""
        (content, text), origin = _read(paths[number]), printable(paths[number])
        found, lane = load_lane(content, run, origin)
        if found != number:
            raise GrainmixError(f"{origin} holds lane {found}, not {number}. {_REMEDY}")
        _check_sum(content, text, origin)
        if "stages" in content:
            stages[number] = content["stages"]
        return lane

    with ThreadPoolExecutor(32 if fs.is_remote(run_file) else 1) as threads, _no_collection():
        lanes = dict(zip(numbers, threads.map(read_lane, numbers), strict=True))
    step = data.get("step")
    if data.get("ended") and isinstance(step, int):  # its host may have ended before the others
        step = max(step, *(lane.step for lane in lanes.values()))
    lanes = {k: at_step(lane, k, run, step, printable(paths[k])) for k, lane in lanes.items()}
    state = upgrade.upgraded(State(run, lanes), data[codec.MARKER])
    return Saved(state, numbers, stages=dict(sorted(stages.items())))


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Pauses the garbage collector, which would double the time that reading lanes takes."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _write(path: str, text: str) -> None:
    with _saving(path, "written"):
        fs.write_bytes(path, text.encode())


def _is_written(path: str) -> bool:
    with _saving(path, "looked up"):
        return fs.exists(path)


@contextlib.contextmanager
def _saving(path: str, action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise GrainmixError(
            f"{printable(path)} cannot be {action} ({printable(error.strerror or error)}). Make "
            "room or mend the storage, and save again. Earlier checkpoints are untouched."
        ) from error


def _read(path: str) -> tuple[Any, bytes]:
    """A file's JSON data, and its bytes."""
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
        return json.loads(data), data
    except (ValueError, RecursionError) as error:
        cause = f"is cut short or is not JSON ({printable(error)})"
        raise GrainmixError(f"{printable(path)} {cause}. {_REMEDY}") from None


def _check_sum(content: dict[str, Any], text: bytes, origin: str) -> None:
    """The checksum is of JSON with sorted keys, which a lane's file need not be written as."""
    checksum, as_written = content.pop("checksum", None), text.rpartition(b', "checksum"')[0] + b"}"
    if checksum != _hash(as_written) and checksum != digest_of(content):
        raise GrainmixError(f"{origin} is damaged: it does not match its checksum. {_REMEDY}")


def _hash(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:16]
