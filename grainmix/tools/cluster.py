"""Running a command's tasks on many machines, through Dask or any `concurrent.futures.Executor`."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import (
    FIRST_COMPLETED,
    BrokenExecutor,
    CancelledError,
    Executor,
    Future,
    wait,
)
from contextlib import contextmanager
from typing import TypeVar

from grainmix import credentials
from grainmix.errors import GrainmixError, printable
from grainmix.extras import Extra
from grainmix.storage.threads import Threads

T = TypeVar("T")
R = TypeVar("R")

CONNECT_SECONDS = 10

_IN_FLIGHT = 1024


@contextmanager
def connect(address: str | None) -> Iterator[Executor | None]:
    """The executor of the Dask scheduler at `address`, or None without an address.

    If a worker dies, Dask gives its tasks to another.
    """
    if address is None:
        yield None
        return
    distributed = Extra("distributed", "dask", "--scheduler").imported()
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise GrainmixError(
            f"no Dask scheduler answers at {printable(address)} ({printable(error)}). Give the "
            "address that `dask scheduler` prints, such as tcp://10.0.0.1:8786."
        ) from error
    with client:
        yield client.get_executor(pure=False)


def run_all(
    executor: Executor | Threads, function: Callable[[T], R], items: Sequence[T]
) -> Iterator[tuple[T, R]]:
    """Each item with its result, as the results come. A task may be run more than once.

    If a task fails or the caller stops early, the tasks that have not started are cancelled.
    """
    function = credentials.carrying(function)
    running: dict[Future[R], T] = {}
    waiting = list(reversed(items))
    try:
        while running or waiting:
            while waiting and len(running) < _IN_FLIGHT:
                running[executor.submit(function, waiting[-1])] = waiting[-1]
                waiting.pop()
            done = wait(running, return_when=FIRST_COMPLETED).done
            for future in sorted(done, key=lambda f: f.cancelled() or f.exception() is not None):
                yield running.pop(future), future.result()
    except Exception as error:
        from_dask = type(error).__module__.startswith("distributed")
        if not (from_dask or isinstance(error, BrokenExecutor | CancelledError)):
            raise
        raise GrainmixError(
            f"the workers could not finish ({type(error).__name__}: {printable(error)}). Check "
            "their memory and their logs, then run this again: finished work is kept."
        ) from error
    finally:
        for future in running:
            future.cancel()
