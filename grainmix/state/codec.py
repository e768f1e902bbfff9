"""A state as plain JSON data, and back. What comes in is checked whole before any of it is used."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError

from grainmix.errors import GrainmixError, listing, printable
from grainmix.state import keys
from grainmix.state.fingerprint import Fingerprint
from grainmix.state.lane_codec import REMEDY, at_step, dump_lane, load_lane
from grainmix.state.mixtures import fits_first_format
from grainmix.state.model import (
    Change,
    Counts,
    LaneState,
    Run,
    SourceState,
    State,
)
from grainmix.state.settings import Settings

FORMAT = 2
"""The newest format. A state that uses nothing of it is written in format 1."""

MARKER = "grainmix"
"""The key that holds the format's version, and marks our state inside another's."""

_CARRIED = ("mixture", "file", "settings")


def _fields(kind: Any, names: Sequence[str], **inner: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Puts a JSON object's values under the names of `kind`'s fields, for pydantic to check."""
    pairs = list(zip(names, inspect.signature(kind).parameters, strict=True))

    def renamed(data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        present = ((key, name) for key, name in pairs if key in data)
        return {name: inner[key](data[key]) if key in inner else data[key] for key, name in present}

    return renamed


def _each(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def converted(data: Any) -> Any:
        if isinstance(data, Mapping):
            return {name: convert(value) for name, value in data.items()}
        return list(map(convert, data)) if isinstance(data, list | tuple) else data

    return converted


_SETTINGS, _COUNTS = _fields(Settings, keys.SETTINGS), _fields(Counts, keys.COUNTS)
_FINGERPRINT = _fields(Fingerprint, keys.FINGERPRINT)
_SOURCES = _each(_fields(SourceState, keys.SOURCE, fingerprint=_FINGERPRINT, totals=_COUNTS))
_LOG = _each(_fields(Change, keys.CHANGE, settings=_SETTINGS))
_RUN_FIELDS = _fields(
    Run, keys.RUN, settings=_SETTINGS, sources=_SOURCES, log=lambda log: _LOG(_filled_in(log))
)
_RUN = TypeAdapter(Run)


def dump(state: State) -> dict[str, Any]:
    """A fresh copy of `state` as JSON data. This may run at every step, so it avoids pydantic."""
    run = _keyed(state.run, keys.RUN)
    run["settings"] = _keyed(state.run.settings, keys.SETTINGS)
    run["sources"] = {name: _dump_source(source) for name, source in state.run.sources.items()}
    run["log"] = list(map(_dump_change, state.run.log))
    parts = (run, run["settings"], *run["sources"].values(), *run["log"])
    is_first_format = (
        all(map(keys.FORMAT_2.isdisjoint, parts))
        and not state.run.has_new_cursors
        and all(fits_first_format(change.mixture) for change in state.run.log)
    )
    if not is_first_format:
        for earlier, entry in reversed(list(itertools.pairwise(run["log"]))):
            for key in (key for key in _CARRIED if entry[key] == earlier[key]):
                del entry[key]
    return {
        MARKER: 1 if is_first_format else FORMAT,
        "step": state.step,
        "digest": state.run.digest,
        "run": run,
        "lanes": [dump_lane(k, lane, state.run.digest) for k, lane in state.lanes.items()],
    }


def _keyed(value: Any, names: Sequence[str]) -> dict[str, Any]:
    """The fields of a class under their JSON keys. Cached properties come after the fields."""
    pairs = zip(names, value if isinstance(value, tuple) else vars(value).values(), strict=False)
    return {
        key: dict(field) if type(field) is dict else field
        for key, field in pairs
        if field or key not in keys.FORMAT_2
    }


def _dump_change(change: Change) -> dict[str, Any]:
    return _keyed(change, keys.CHANGE) | {"settings": _keyed(change.settings, keys.SETTINGS)}


def _dump_source(source: SourceState) -> dict[str, Any]:
    found = source.fingerprint
    lists = {"files": list(found.files), "counts": list(found.counts), "sizes": list(found.sizes)}
    lists["samples"] = list(found.samples)
    fingerprint = _keyed(found, keys.FINGERPRINT) | lists
    data = _keyed(source, keys.SOURCE) | {
        "fingerprint": {k: v for k, v in fingerprint.items() if v or k not in keys.IGNORABLE},
        "totals": _keyed(source.totals, keys.COUNTS),
        "inherited": source.inherited and list(source.inherited),
    }
    return data | {"eras": list(map(list, source.eras))} if source.eras else data


def _filled_in(log: Any) -> Any:
    """A log whose entries have the keys that they left out for being as in the entry before."""
    if not isinstance(log, list) or not all(isinstance(entry, Mapping) for entry in log):
        return log
    filled = log[:1]
    for entry in log[1:]:
        filled.append({key: filled[-1].get(key) for key in _CARRIED} | entry)
    return filled


def load(data: Any, origin: str = "the state") -> State:
    """The inverse of `dump`."""
    run = load_run(data, origin)
    listed = data.get("lanes")
    if not isinstance(listed, list | tuple) or not listed:
        raise GrainmixError(f"{origin} holds no lanes. {REMEDY}")
    lanes: dict[int, LaneState] = {}
    for entry in listed:
        number, lane = load_lane(entry, run, origin)
        lane = at_step(lane, number, run, data.get("step"), origin)
        if lanes.setdefault(number, lane) != lane:
            raise GrainmixError(f"{origin} holds lane {number} twice, and they differ. {REMEDY}")
    return State(run, dict(sorted(lanes.items())))


def load_run(data: Any, origin: str) -> Run:
    """The part of a dumped state that all lanes share."""
    if not isinstance(data, Mapping) or MARKER not in data:
        raise GrainmixError(
            f"{origin} is not a grainmix state. Pass what get_state() gave, or merge_states() of "
            "a list; for a MaxText checkpoint, use import_maxtext()."
        )
    if data[MARKER] not in (1, FORMAT):
        raise GrainmixError(
            f"{origin} has format {printable(data[MARKER])}, and this release reads formats up "
            f"to {FORMAT}. Upgrade grainmix."
        )
    run: Run = _validate(_RUN, _RUN_FIELDS(data.get("run")), origin)
    shares = [source.share for source in run.sources.values()]
    sound = run.log and all(0 <= share <= 1 for share in shares) and abs(sum(shares) - 1) < 1e-6
    if not sound or run.digest != data.get("digest") or not all(map(_sound, run.sources.values())):
        raise GrainmixError(f"{origin} is damaged: it does not match its digest. {REMEDY}")
    return run


def merge_states(states: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Joins all hosts' states into one, from which any number of hosts and lanes can resume.

    Args:
        states: What `get_state()` gave on each host, at the same step.

    Raises:
        GrainmixError: The states are of different runs or steps, or a lane is in none of them.

    Examples:
        >>> from grainmix import mix
        >>> numbers = {"numbers": {"data": range(10)}}
        >>> hosts = [iter(mix(numbers, host_index=k, host_count=2)) for k in range(2)]
        >>> alone = iter(mix(numbers))
        >>> alone.set_state(merge_states(host.get_state() for host in hosts))
    """
    given = list(states)
    if not given:
        raise GrainmixError("merge_states() was given no states. Pass one from each host.")
    steps = [load(data, f"state {index}").step for index, data in enumerate(given)]
    lanes = [lane for data in given for lane in data["lanes"]]
    state = load({**given[steps.index(max(steps))], "lanes": lanes}, "the merged state")
    if not state.is_whole:
        missing = (k for k in range(state.run.settings.lanes) if k not in state.lanes)
        raise GrainmixError(f"no state holds lanes {listing(missing)}. Pass one from each host.")
    return dump(state)


def _validate(adapter: TypeAdapter[Any], data: Any, origin: str) -> Any:
    try:
        return adapter.validate_python(data)
    except ValidationError as error:
        first = error.errors()[0]
        place = printable(".".join(map(str, first["loc"])) or "run")
        raise GrainmixError(f"{origin} is damaged at {place}: {first['msg']}. {REMEDY}") from None


def _sound(source: SourceState) -> bool:
    """Covers what the digest leaves out."""
    fingerprint = source.fingerprint
    return len(fingerprint.sizes) == len(fingerprint.files) and source.started >= (source.share > 0)
