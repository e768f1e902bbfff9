"""Migrations of older checkpoint formats, which run once when a checkpoint is read.

Nothing else knows those formats. A migration has two parts, since a state's digest is checked
between them: the first renames and adds keys, and the second may change what the digest covers.
"""

import itertools
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from grainmix.credentials import public, redact, without_arguments
from grainmix.state import mixtures
from grainmix.state.cursors import return_pending
from grainmix.state.model import LaneState, SourceState, State
from grainmix.state.settings import Settings

T = TypeVar("T")


def with_current_keys(run: dict[str, Any], format: int) -> dict[str, Any]:
    """The JSON data of a run that was saved in `format`, under the keys of the newest format."""
    if format >= 3:
        return run
    sources = {}
    for name, source in run["sources"].items():
        fingerprint = dict(source["fingerprint"])
        fingerprint["is_compressed"] = fingerprint.pop("compressed", False)
        sources[name] = source | {"fingerprint": fingerprint}
    if run.get("token_offset") is None:
        run = run | {"token_offset": _token_offset(run["log"])}
    return run | {"sources": sources}


def upgraded(state: State, format: int) -> State:
    """A state that was saved in `format` and has passed its checks, with today's meanings."""
    if format >= 3:
        return state
    lanes = {k: _without_pool(lane) for k, lane in state.lanes.items()}
    state = State(replace(state.run, upgraded_from="0.2", upgraded_at=state.step), lanes)
    state = _without_secrets(state)
    log = tuple(replace(entry, settings=_own_length(entry.settings)) for entry in state.run.log)
    settings = _own_length(state.run.settings)
    recipe = mixtures.recipe_digest(log[-1].mixture)  # which held the path of an index
    return State(replace(state.run, settings=settings, log=log, recipe=recipe), state.lanes)


def _without_pool(lane: LaneState) -> LaneState:
    """Older releases charged a piece when it joined a pool of the lane's, not when it was placed.

    The pool goes back to the cursors, and every source starts even.
    """
    lane = return_pending(lane)
    return lane._replace(cursors={n: c._replace(credit=0) for n, c in lane.cursors.items()})


def _own_length(settings: Settings) -> Settings:
    """For preference pairs, format 2 holds the room for a prompt and both answers as `seq_len`."""
    if not (settings.seq_len and settings.max_prompt_length):
        return settings
    return replace(settings, seq_len=(settings.seq_len + settings.max_prompt_length) // 2)


def _without_secrets(state: State) -> State:
    """Older formats hold a URL's password in mixtures, and in names that were made from it."""
    run = state.run

    def named(values: Mapping[str, T]) -> dict[str, T]:
        return {redact(name): value for name, value in values.items()}

    log, file_digest = [], run.file_digest
    for change in run.log:
        text = mixtures.without_secrets(change.mixture)
        for name in (n for n in (*run.sources, *change.renamed) if redact(n) != n):
            text = text.replace(json.dumps(name), json.dumps(redact(name)))
        if text != change.mixture and mixtures.earlier_file_digest(change.mixture) == file_digest:
            file_digest = mixtures.earlier_file_digest(text)
        renamed = {redact(old): redact(new) for old, new in change.renamed.items()}
        change = replace(change, mixture=text, summary=redact(change.summary), renamed=renamed)
        change = replace(change, adopted=named(change.adopted), selected=named(change.selected))
        log.append(replace(change, file=change.file and public(change.file)))
    sources = named({name: _without_arguments(source) for name, source in run.sources.items()})
    lanes = {
        number: lane._replace(
            pending=tuple((redact(p[0]), p[1], p[2], p[3]) for p in lane.pending),
            cursors=named(lane.cursors),
        )
        if sources.keys() != run.sources.keys()
        else lane
        for number, lane in state.lanes.items()
    }
    return State(replace(run, sources=sources, log=tuple(log), file_digest=file_digest), lanes)


def _without_arguments(source: SourceState) -> SourceState:
    """Older formats hold the arguments of a transform, where format 3 holds their digest."""
    reading = source.fingerprint.reading
    if "transform" not in reading:
        return source
    reading = {**reading, "transform": without_arguments(reading["transform"])}
    return replace(source, fingerprint=replace(source.fingerprint, reading=reading))


def _token_offset(log: list[dict[str, Any]]) -> int:
    """Release 0.1 saved no token count, so it is worked out from the batch shapes in the log."""
    sizes = ((entry["step"], Settings(**entry["settings"]).positions) for entry in log)
    known = [(step, size) for step, size in sizes if size]
    return sum(step * (old - new) for (_, old), (step, new) in itertools.pairwise(known))
