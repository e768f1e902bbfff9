"""How far a MaxText run had read, from the `iter/` item of its checkpoint."""

import os
import re
from typing import Any, NamedTuple

from grainmix.errors import GrainmixError, listing, printable, quote
from grainmix.limits import MAX_RECORDS
from grainmix.recipe.text import parse_json, read_text
from grainmix.storage import fs

Read = dict[str, int] | list[int]
"""The records that one pipeline has used of each source: by name, or else in their order."""

_FILE = re.compile(r"process_(\d{1,6})-of-(\d{1,6})\.json")
_DAMAGED = "Copy the checkpoint again, or import another."
_AFRESH = "Import another checkpoint, or start the data afresh."
_HOLDING = {
    "next_row": "the packer had delivered only some of its rows",
    "next_index_in_buffer": "a long record was only partly delivered",
}


class _Pipeline(NamedTuple):
    read: Read
    rows: int
    """The rows that the pipeline's packer has delivered, or 0 if there is no packer."""


def read_lanes(folder: str) -> list[Read]:
    """What each lane has read. Worker `w` of host `h` becomes lane `h + hosts × w`."""
    paths = _process_files(folder)
    hosts = [_read_host(path) for path in paths]
    traits = {
        "workers": len,
        "packed rows": lambda host: sum(pipeline.rows for pipeline in host),
    }
    for path, host in zip(paths, hosts, strict=True):
        for trait, of in traits.items():
            if of(host) != of(hosts[0]):
                raise GrainmixError(
                    f"{printable(path)} has {of(host):,} {trait} and {os.path.basename(paths[0])} "
                    f"has {of(hosts[0]):,}, so they are not of one step of one run. {_DAMAGED}"
                )
    return [host[worker].read for worker in range(len(hosts[0])) for host in hosts]


def _process_files(folder: str) -> list[str]:
    try:
        names = fs.names(folder)
    except OSError as error:
        raise GrainmixError(
            f"{printable(folder)}: {error.strerror or error}. Give the folder <step>/iter."
        ) from error
    counts = sorted({int(match[2]) for name in names if (match := _FILE.fullmatch(name))})
    if "process_0.json" in names:
        raise GrainmixError(
            f"{printable(folder)} is of Grain's elastic iterator, which cannot be imported. "
            "Start the data afresh."
        )
    if not any(counts):
        raise GrainmixError(
            f"{printable(folder)} holds no process_0-of-N.json. Give the folder <step>/iter of "
            "a run with dataset_type=grain."
        )
    if len(counts) > 1:
        raise GrainmixError(
            f"{printable(folder)} mixes files of {listing(counts)} hosts. Keep those of one run."
        )
    wanted = [f"process_{host}-of-{counts[0]}.json" for host in range(counts[0])]
    if missing := sorted(set(wanted) - set(names)):
        raise GrainmixError(f"{printable(folder)} lacks {listing(missing)}. {_DAMAGED}")
    return [os.path.join(folder, name) for name in wanted]


def _read_host(path: str) -> list[_Pipeline]:
    origin = printable(path)
    state = parse_json(read_text(path), origin).value
    try:
        if "iterators_in_use_states" not in state:
            return [_pipeline(state, origin)]
        states, numbers = state["iterators_in_use_states"], state["iterators_in_use_indices"]
        if any(state["exhausted"]) or state.get("future_states"):
            raise GrainmixError(f"{origin}: a worker had run out of data. Import an earlier step.")
        workers = dict(zip(numbers, states, strict=True))
        return [_pipeline(workers[k], f"{origin}, worker {k}") for k in range(len(states) or 1)]
    except (TypeError, LookupError, ValueError, AttributeError):
        raise GrainmixError(
            f"{origin} is not the state of MaxText's ArrayRecord pipeline. {_DAMAGED}"
        ) from None


def _pipeline(state: Any, origin: str) -> _Pipeline:
    """Unwraps the stages after the mixer, and refuses a stage that still held undelivered data."""
    rows = 0
    while "parent" in state and state.keys() <= {"parent", "counter", *_HOLDING}:
        for key, held in _HOLDING.items():
            if state.get(key):
                raise GrainmixError(
                    f"{origin}: {held} ({key} is {printable(state[key])}), so going on would "
                    f"lose or repeat records. {_AFRESH}"
                )
        rows, state = rows or _count(state.get("counter", 0)), state["parent"]
    if "parent_state" in state:
        raise GrainmixError(
            f"{origin}: concat_then_split or a window shuffle held parts of records, which the "
            "state does not name. Only first_fit, best_fit and no packing can be imported."
        )
    if state.keys() == {"next_index"}:
        return _Pipeline([_count(state["next_index"])], rows)
    if state.keys() != {"parents", "index", "stop"}:
        raise GrainmixError(
            f"{origin}: a stage whose state has {listing(map(quote, sorted(state)))} cannot be "
            "imported. Only runs on ArrayRecord files can."
        )
    if state["stop"]:
        raise GrainmixError(f"{origin}: a source had ended or failed. Import an earlier step.")
    parents = state["parents"]
    if isinstance(parents, list):
        return _Pipeline([_count(parent["next_index"]) for parent in parents], rows)
    return _Pipeline({name: _count(p["next_index"]) for name, p in parents.items()}, rows)


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value <= MAX_RECORDS:
        raise ValueError(value)
    return value
