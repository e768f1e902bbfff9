"""Clocks, memory, and a row of the results."""

import itertools
import operator
import resource
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from typing import Any, NamedTuple

from bench.workloads import Bench

_RELATIONS = {"≥": operator.ge, "≤": operator.le}


class Result(NamedTuple):
    what: str
    value: float
    unit: str
    target: tuple[str, float] | None = None
    detail: str = ""

    @property
    def met(self) -> bool | None:
        return bool(_RELATIONS[self.target[0]](self.value, self.target[1])) if self.target else None


def race(bench: Bench, entrants: Mapping[str, Iterator[int]], turns: int = 15) -> dict[str, float]:
    """Mtok/s of each. They take many short turns, so that a noisy machine slows all alike.

    A turn ends with a pause in which the entrant fills its prefetch queue, and its next begins by
    draining that. So none works in another's turn, or gains from work between its own.
    """
    rates: dict[str, list[float]] = {name: [] for name in entrants}
    for batches in entrants.values():
        _drain(batches, bench.scaled(30, 1))
    for _ in range(bench.scaled(turns, 1)):
        for name, batches in entrants.items():
            _drain(batches, 3)
            rates[name].append(_rate(batches, 0.02 if bench.quick else 0.25))
            time.sleep(0.03)
    for batches in entrants.values():
        batches.close()  # type: ignore[attr-defined]
    return {name: statistics.mean(found) for name, found in rates.items()}


def alone(bench: Bench, batches: Any, warm_up: int, seconds: float) -> float:
    """Mtok/s over one long turn, for an entrant that would go on working during another's."""
    with closing(batches):
        _drain(batches, bench.scaled(warm_up, 1))
        return _rate(batches, 0.05 if bench.quick else seconds)


def timed(action: Callable[[], object], repeats: int = 1) -> float:
    """The least of some timings, in seconds."""
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return min(times)


def peak_mb() -> float:
    """The most memory that this process has held so far."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def speeds(rates: Mapping[str, float], *names: str) -> str:
    return f"{' / '.join(f'{rates[name]:.3g}' for name in names)} Mtok/s"


def _drain(batches: Iterator[int], count: int) -> None:
    assert sum(itertools.islice(batches, count)) > 0, "the batches hold no tokens"


def _rate(batches: Iterator[int], seconds: float) -> float:
    began, tokens = time.perf_counter(), next(batches)
    while time.perf_counter() - began < seconds:
        tokens += next(batches)
    return tokens / (time.perf_counter() - began) / 1e6
