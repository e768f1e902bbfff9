"""The state that Grain's stages wrap around ours, which we call the *shell*.

Some stages, such as a window shuffle, save an earlier state of their input and read on from it to
refill their buffer. A change of the mixture under such a stage would lose and repeat records.
"""

import inspect
import multiprocessing
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import grain

from grainmix.errors import GrainmixError, listing, quote
from grainmix.state import codec

HOLE = "<grainmix>"
"""Stands in a shell where our state was."""

WORKERS = "iterators_in_use_states"
"""The key under which `mp_prefetch` keeps a state for each worker."""

_COUNTERS = {
    *("parent", "counter", "index_for_rng", "count_elements_read", "epoch"),
    *("next_index_in_cycle", "next_index_in_datasets", "iterators_in_use_indices"),
    *(WORKERS, "exhausted", "future_states"),
}
"""Keys of stages that hold no data."""
_REPLAYS = {
    "next_row": "packing",
    "next_index_in_buffer": "flat_map",
    "batch_idx": "rebatch",
    "pos_in_window": "a window shuffle",
    "parent_state": "concat-then-split packing",
}
"""Keys of stages that refill a buffer."""
_EMPTY_AT_ZERO = {"next_row", "next_index_in_buffer", "batch_idx"}


def take_apart(whole: Any) -> tuple[Any, list[Any]]:
    """The shell of a Grain iterator's state, and our states that were inside it."""
    found: list[Any] = []

    def lift(part: Any) -> Any:
        if not (isinstance(part, Mapping) and codec.MARKER in part):
            return part
        found.append(part)
        return HOLE

    return replaced(whole, lift), found


def replaced(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of JSON data, in which `change` has replaced parts from the top down."""
    if (changed := change(value)) is not value:
        return changed
    if isinstance(value, Mapping):
        return {key: replaced(part, change) for key, part in value.items()}
    return [replaced(part, change) for part in value] if isinstance(value, list | tuple) else value


def stages_of(shell: Any) -> Iterator[dict[str, Any]]:
    """Every dict in the shell that is not empty, at any depth."""
    if isinstance(shell, dict) and shell:
        yield shell
    if isinstance(shell, dict | list):
        for part in shell.values() if isinstance(shell, dict) else shell:
            yield from stages_of(part)


def holds_or_divides(shell: Any) -> bool:
    """Whether some stage has a buffer or workers."""
    return any(WORKERS in stage or stage.keys() - _COUNTERS for stage in stages_of(shell))


def refusal_of_change(shell: Any) -> GrainmixError | None:
    """The error for a change under `shell`, or None if no stage held records."""
    for stage in stages_of(shell):
        keys = {k for k in stage.keys() - _COUNTERS if k not in _EMPTY_AT_ZERO or stage[k]}
        if keys:
            known = [_REPLAYS[key] for key in sorted(keys) if key in _REPLAYS]
            what = known[0] if known else f"one whose state has {listing(map(quote, sorted(keys)))}"
            return GrainmixError(
                f"the mixture, hosts or stages changed, and a later stage ({what}) held records "
                "when saved. It refills by reading them again, so a change would lose or repeat "
                "some. Resume unchanged, with the saved lanes, "
                "or let a Loader or batch_by_tokens() do the buffering."
            )
    return None


def refusal_under_callers() -> GrainmixError | None:
    """`refusal_of_change` for the Grain stages whose `set_state` is calling ours.

    A stage hands on only our part of its state, and Grain does not tell an iterator what is built
    on it. So the shell is read from the arguments of those calls. In a worker of `mp_prefetch`,
    and where a stage restores its input later, the outer stages cannot be seen.
    """
    frame, shell, is_hidden = inspect.currentframe(), None, False
    while frame := frame and frame.f_back:
        is_grain = frame.f_globals.get("__name__", "").partition(".")[0] == "grain"
        names, _, _, values = inspect.getargvalues(frame)
        if not isinstance(values.get("self"), grain.DatasetIterator):
            is_hidden |= is_grain and multiprocessing.parent_process() is not None
        elif frame.f_code.co_name == "set_state":
            shell = values.get(names[-1])
        elif is_grain and frame.f_code.co_name == "__next__":
            is_hidden = True
    if is_hidden:
        return GrainmixError(
            "the mixture or the hosts changed, and set_state() cannot tell whether one of Grain's "
            "stages held records when it was saved. Save with grainmix.MixtureSave and restore "
            "with grainmix.MixtureRestore, or resume unchanged."
        )
    return refusal_of_change(take_apart(shell)[0])
