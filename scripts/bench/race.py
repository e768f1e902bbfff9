"""Measures the speed of entrants, which are generators of the number of tokens in each batch."""

import itertools
import logging
import multiprocessing
import sys
import time
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from bench.measure import Bench

Batches = Generator[int, None, None]

_PAUSE = 0.015
_batches: Batches
"""The entrant of a child process."""


def child(code: Path | None = None) -> ProcessPoolExecutor:
    """A new process on the same cores. It imports grainmix from the folder `code`, if given."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _set_up, (code,))


class InChild:
    """An entrant in a process of its own: the released grainmix, or a peer with heavy imports."""

    def __init__(
        self, code: Path | None, make: Callable[..., Batches], *args: Any, **options: Any
    ) -> None:
        self._process = child(code)
        self._process.submit(_begin, make, args, options).result()

    def turn(self, seconds: float) -> tuple[int, float]:
        return self._process.submit(_turn_in_child, seconds).result()

    def close(self) -> None:
        self._process.submit(_end).result()
        self._process.shutdown()


def race(
    bench: Bench, entrants: Mapping[str, Batches | InChild], turns: int = 12, warm_up: int = 2
) -> dict[str, float]:
    """Millions of tokens a CPU second for each entrant.

    The entrants take short turns, so that a noisy machine slows all alike. The `warm_up` turns come
    first and do not count.
    """
    totals = {name: np.zeros(2) for name in entrants}
    seconds, warm_up = (0.01, 0) if bench.quick else (0.2, warm_up)
    for number in range(warm_up + bench.scaled(turns, 1)):
        for name, one in entrants.items():
            spent = one.turn(seconds) if isinstance(one, InChild) else _turn(one, seconds)
            if number >= warm_up:
                totals[name] += spent
    for one in entrants.values():
        one.close()
    return {name: float(tokens / cpu / 1e6) for name, (tokens, cpu) in totals.items()}


def alone(bench: Bench, batches: Batches, warm_up: int, seconds: float) -> float:
    """Millions of tokens a second by the wall clock, for cases with two cores or slow storage."""
    with closing(batches):
        sum(itertools.islice(batches, bench.scaled(warm_up, 1)))
        began = time.perf_counter()
        tokens = _run(batches, 0.05 if bench.quick else seconds, time.perf_counter)
        return tokens / (time.perf_counter() - began) / 1e6


def _turn(batches: Batches, seconds: float) -> tuple[int, float]:
    """Tokens and CPU seconds. A turn lasts until the entrant's threads stop reading ahead."""
    began = time.process_time()
    tokens = _run(batches, seconds, time.process_time)
    while True:
        before = time.process_time()
        time.sleep(_PAUSE)
        if time.process_time() - before < _PAUSE / 20:
            return tokens, before - began


def _run(batches: Batches, seconds: float, clock: Callable[[], float]) -> int:
    began, tokens = clock(), next(batches)
    while clock() - began < seconds:
        tokens += next(batches)
    assert tokens > 0, "the batches hold no tokens"
    return tokens


def count_links_as_files() -> None:
    """A source reads a file once under all its names, and some workloads are hard links."""
    from grainmix.formats import doubts

    links = doubts.links
    mock.patch.object(doubts, "links", lambda *args: links(*args) and None).start()


def _set_up(code: Path | None) -> None:
    logging.disable(logging.WARNING)
    if not code:
        count_links_as_files()
    else:
        sys.path.insert(0, str(code))
        import grainmix

        assert Path(grainmix.__file__).is_relative_to(code), f"{code} holds no grainmix"


def _begin(make: Callable[..., Batches], args: Any, options: Any) -> None:
    global _batches
    _batches = make(*args, **options)


def _turn_in_child(seconds: float) -> tuple[int, float]:
    return _turn(_batches, seconds)


def _end() -> None:
    _batches.close()
