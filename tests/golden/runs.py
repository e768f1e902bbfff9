"""How a golden run is described, played and digested. Only the public API is used."""

import functools
import hashlib
import json
import lzma
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import grainmix
from tests.support import on_hosts, plain, resumed, take

DIGESTS = Path(__file__).with_name("digests.json")
STATES = Path(__file__).with_name("states.json.xz")

# The keys that the release had. Later releases may add others.
_LOSSES = ("truncated_records", "truncated_tokens", "dropped_records", "dropped_tokens")
_COUNTS = ("records", "tokens", *_LOSSES, "bad_records")
_STATS = (*_COUNTS, "passes", "share", "exhausted")
_LANE = ("lane", "step", "ended", "picks", "pending")
_CURSOR = ("next", "pieces", "strides", "credit")


@dataclass(frozen=True)
class Run:
    """A stretch of a `Loader` or of `mix()`, on one host or several."""

    dataset: Callable
    """Takes `host_index`, `host_count` and `agree`."""
    steps: int | Callable | None
    """How many elements to take, None for all, or a function that takes them from an iterator."""
    hosts: int = 1
    after: str | Callable | None = None
    """The run whose last state, as the release saved it, is resumed; or a function for a state."""

    def play(self, states):
        """The parts of the result that are pinned, and the merged state at the end."""
        start = self.after() if callable(self.after) else self.after and states[self.after]

        def host(index, agree):
            dataset = self.dataset(host_index=index, host_count=self.hosts, agree=agree)
            with resumed(dataset, start) if start else iter(dataset) as it:
                elements = self.steps(it) if callable(self.steps) else take(it, self.steps)
                return elements, it.get_state(), it.stats()

        results = on_hosts(self.hosts, host) if self.hosts > 1 else [host(0, None)]
        elements, ends, stats = zip(*results, strict=True)
        parts = {
            "batches": plain(elements),
            "lanes": [[_released_lane(lane) for lane in end["lanes"]] for end in ends],
            "stats": [{name: _only(_STATS, s) for name, s in each.items()} for each in stats],
            "run": [end["digest"] for end in ends],
        }
        return parts, grainmix.merge_states(ends) if self.hosts > 1 else ends[0]


@dataclass(frozen=True)
class Call:
    """A result that has no iterator, such as the records of a blend."""

    function: Callable
    after = None

    def play(self, states):
        return {"batches": plain(self.function())}, None


def rows(mixture, steps=12, *, hosts=1, after=None, **options):
    """A run of a `Loader`. Unless `options` say otherwise, a batch is 4 rows of 16 tokens."""
    options = {"global_batch_size": 4, "seq_len": 16, "seed": 3, **options}
    return Run(functools.partial(grainmix.Loader, mixture, **options), steps, hosts, after)


def stream(mixture, steps=150, *, hosts=1, after=None, budget=None, **options):
    """A run of `mix()`. `budget` holds the arguments of `batch_by_tokens`."""

    def dataset(agree, **host):
        records = grainmix.mix(mixture, **{"seed": 3, **options}, **host)
        return records.batch_by_tokens(**budget) if budget else records

    return Run(dataset, steps, hosts, after)


def chain(name, kind, *legs):
    """Runs `name/0`, `name/1` and so on, each resumed from the run before it.

    A leg holds the arguments of `kind` that differ from those of the leg before.
    """
    runs, arguments = {}, {}
    for number, leg in enumerate(legs):
        arguments |= leg
        runs[f"{name}/{number}"] = kind(**arguments)
        arguments["after"] = f"{name}/{number}"
    return runs


def outcome(run):
    """The parts of a run's result. A run that would cut an answer unasked is refused."""
    try:
        return run.play(released_states())[0]
    except grainmix.GrainmixError as error:
        if "nothing is cut unless you ask" not in str(error):
            raise
        return {"refused": True}


def digests(parts):
    texts = {key: json.dumps(part, sort_keys=True) for key, part in parts.items()}
    return {key: hashlib.sha256(text.encode()).hexdigest()[:12] for key, text in texts.items()}


@functools.cache
def released_states():
    return json.loads(lzma.decompress(STATES.read_bytes()))


def _released_lane(lane):
    cursors = {
        name: {**_only(_CURSOR, cursor), **{key: cursor["counts"].get(key, 0) for key in _COUNTS}}
        for name, cursor in lane["cursors"].items()
    }
    return {**_only(_LANE, lane), "cursors": cursors}


def _only(keys, values):
    return {key: values[key] for key in keys}
