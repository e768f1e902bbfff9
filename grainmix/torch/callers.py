"""Finding the object of a trainer that is calling a loader, where its interface says too little."""

import inspect
from collections.abc import Iterator
from typing import Any


def callers(*packages: str) -> Iterator[Any]:
    """The `self` of each running method that is defined in one of `packages`, innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        is_theirs = frame.f_globals.get("__name__", "").partition(".")[0] in packages
        if is_theirs and "self" in frame.f_locals:
            yield frame.f_locals["self"]


def is_read_ahead() -> bool:
    """Whether Lightning is calling, and takes each batch one step before it trains on it."""
    found = callers("lightning", "pytorch_lightning")
    fetchers = (caller for caller in found if getattr(caller, "prefetch_batches", 0))
    return any(fetcher.length is None for fetcher in fetchers)  # as with no limit_train_batches
