"""A pool of threads for calls that wait, and a lock for what they must do in turn."""

import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

T = TypeVar("T")

JOIN_SECONDS = 1.0
"""How long closing waits for a thread. A thread that is stuck in a read is left behind."""
READ_THREAD = "grainmix-read"


def is_read_thread() -> bool:
    """Whether this thread reads from slow storage, and so must release the GIL while it waits.

    Other threads keep the GIL, since winning it back from a busy thread takes 5 ms a time.
    """
    return threading.current_thread().name == READ_THREAD


class ModuleLock:
    """A lock that lasts as long as its module, and is free again in a forked process."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


class Threads:
    """A thread pool. Unlike `ThreadPoolExecutor`, it lets Python exit during a stalled read.

    Threads start as they are needed. With a limit of 0, `map` runs in the caller's thread.
    """

    def __init__(self, limit: int, name: str) -> None:
        self.limit = limit
        self._name = name
        self._reset()
        _POOLS.add(self)

    def _reset(self) -> None:
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._threads: list[threading.Thread] = []
        self._lock = threading.RLock()  # the collector may call close() on any thread
        self._closed = threading.Event()

    def submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if self._closed.is_set():
                raise CancelledError
            self._calls.put((future, function, args))
            if not self._idle.acquire(blocking=False) and len(self._threads) < self.limit:
                thread = threading.Thread(target=self._work, name=self._name, daemon=True)
                thread.start()
                self._threads.append(thread)
        return future

    def map(self, function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        items = list(items)
        # Python handles Ctrl-C on the main thread, which therefore must not stall in a read.
        fewest = 1 if threading.current_thread() is threading.main_thread() else 2
        if self.limit < 2 or len(items) < fewest:
            return [function(item) for item in items]
        futures = [self.submit(function, item) for item in items]
        try:
            return [future.result() for future in futures]
        except BaseException:
            for future in futures:
                future.cancel()
            raise

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            threads, self._threads = self._threads, []
            self._calls.put(None)
        deadline = time.monotonic() + JOIN_SECONDS
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))

    def _work(self) -> None:
        while call := self._calls.get():
            future, function, args = call
            if self._closed.is_set():
                future.cancel()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*args))
                except BaseException as error:
                    future.set_exception(error)
            del call, future, function, args  # or an idle thread would keep a chunk alive
            self._idle.release()
        self._calls.put(None)  # for the next thread


def _reset_pools() -> None:
    """A forked process, such as a PyTorch worker, has none of its parent's threads."""
    for pool in _POOLS:
        if not pool._closed.is_set():
            pool._reset()


_POOLS: weakref.WeakSet[Threads] = weakref.WeakSet()
os.register_at_fork(after_in_child=_reset_pools)
