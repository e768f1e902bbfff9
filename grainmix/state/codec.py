"""A state as plain JSON data, and back. What comes in is checked whole before any of it is used."""

import itertools
import json
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from grainmix.errors import GrainmixError, listing, printable
from grainmix.state import upgrade
from grainmix.state.lane_codec import REMEDY, at_step, dump_lane, load_lane
from grainmix.state.model import Counts, LaneState, Lineage, Run, SourceState, State
from grainmix.state.pruning import lowest_positions, pruned

FORMAT = 3
"""The format that is written. Its keys are the names of the fields in `model`."""

MARKER = "grainmix"
"""The key that holds the format's version, and marks our state inside another's."""

_CARRIED = ("mixture", "file", "settings")
"""The keys that a log entry leaves out if they are as in the entry before."""


_OPTIONAL = {
    *("eras", "blocks", "sample", "selection", "filter", "lineage"),
    *("adopted", "selected", "shares", "at_tokens", "redrawn", "after_end"),
}
"""The keys that a source or a log entry leaves out if they are empty."""

_SHARED = ("fingerprint", "blocks")
"""The keys of a source that are written once. Other sources refer to the first that has them."""


def dump(state: State) -> dict[str, Any]:
    """A fresh copy of `state` as JSON data. This may run at every step."""
    run = state.run
    if run.formers and state.is_whole:
        run = pruned(run, lowest_positions(state))
    return {
        MARKER: FORMAT,
        "step": state.step,
        "digest": state.run.digest,
        "run": json.loads(_text_of(run)),
        "lanes": [dump_lane(k, lane, state.run.digest) for k, lane in state.lanes.items()],
    }


def _text_of(run: Run) -> str:
    """The run as JSON text. A run is immutable, so the text is kept for the steps that follow."""
    if run.written:
        return run.written[0]
    data, defaults = msgspec.to_builtins(run), msgspec.to_builtins(Lineage())
    sources, firsts = _sources_of(data), dict[str, str | int]()
    for place, source in sorted(sources.items(), key=lambda p: (isinstance(p[0], int), p[0])):
        source["totals"] = Counts(*source["totals"]).nonzero()
        source["lineage"] = {k: v for k, v in source.get("lineage", {}).items() if v != defaults[k]}
        for key in filter(source.get, _SHARED):
            if (
                first := firsts.setdefault(json.dumps(source[key], sort_keys=True), place)
            ) != place:
                source[key] = {"as": first}
    for earlier, entry in reversed(list(itertools.pairwise(data["log"]))):
        for key in (key for key in _CARRIED if entry[key] == earlier[key]):
            del entry[key]
    for part in (*sources.values(), *data["log"]):
        for key in [key for key in _OPTIONAL & part.keys() if not part[key]]:
            del part[key]
    run.written.append(json.dumps(data))
    return run.written[0]


def _sources_of(run: Any) -> dict[str | int, Any]:
    """The sources of a dumped run by name, and those of its former views by id."""
    return {**run["sources"], **{view["id"]: view["source"] for view in run.get("formers", ())}}


def _as_fields(run: Any) -> dict[str, Any]:
    """Undoes the abbreviations of `_text_of`."""
    written = _sources_of(run)

    def whole(source: Any) -> dict[str, Any]:
        links = (k for k in _SHARED if isinstance(source.get(k), Mapping) and "as" in source[k])
        shared = {key: written[source[key]["as"]][key] for key in links}
        return {**source, **shared, "totals": Counts(**source["totals"])}

    sources = {name: whole(source) for name, source in run["sources"].items()}
    formers = [{**view, "source": whole(view["source"])} for view in run.get("formers", ())]
    log = itertools.accumulate(run["log"], lambda a, b: {key: a[key] for key in _CARRIED} | b)
    return {**run, "sources": sources, "formers": formers, "log": list(log)}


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
    return upgrade.upgraded(State(run, dict(sorted(lanes.items()))), data[MARKER])


def load_run(data: Any, origin: str) -> Run:
    """The part of a dumped state that all lanes share, as it was saved. See `upgrade`."""
    if not isinstance(data, Mapping) or MARKER not in data:
        raise GrainmixError(
            f"{origin} is not a grainmix state. Pass what get_state() gave, or merge_states() of "
            "a list; for a MaxText checkpoint, use import_maxtext()."
        )
    if data[MARKER] not in range(1, FORMAT + 1):
        raise GrainmixError(
            f"{origin} has format {printable(data[MARKER])}, and this release reads formats up "
            f"to {FORMAT}. Upgrade grainmix."
        )
    try:
        fields = upgrade.with_current_keys(_as_fields(data["run"]), data[MARKER])
        run = msgspec.convert(fields, Run)
    except msgspec.ValidationError as error:
        raise GrainmixError(f"{origin} is damaged: {printable(error)}. {REMEDY}") from None
    except (KeyError, TypeError, AttributeError, UnicodeError) as error:
        cause = f"a part of its run is missing or of another type ({printable(error)})"
        raise GrainmixError(f"{origin} is damaged: {cause}. {REMEDY}") from None
    shares = [source.share for source in run.sources.values()]
    sound = run.log and all(0 <= share <= 1 for share in shares) and abs(sum(shares) - 1) < 1e-6
    sound = sound and _has_sound_formers(run)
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


def _sound(source: SourceState) -> bool:
    """Whether the parts of a source that the digest leaves out agree with the other parts."""
    fingerprint = source.fingerprint
    return len(fingerprint.sizes) == len(fingerprint.files) and source.started >= (source.share > 0)


def _has_sound_formers(run: Run) -> bool:
    """Whether every inherited view is there, with one cursor for each lane that it had."""
    ids = {view.id for view in run.formers}
    sources = (*run.sources.values(), *(view.source for view in run.formers))
    for view in run.formers:
        nexts, strides = view.progress.nexts, view.progress.strides
        if (
            not nexts
            or len({n % len(nexts) for n in nexts}) < len(nexts)
            or not _sound(view.source)
        ):
            return False
        if min(nexts) < 0 or not all(
            0 <= first < stop and step > 0 for first, stop, step in strides
        ):
            return False
    return all(ids.issuperset(source.lineage.inherits) for source in sources)
