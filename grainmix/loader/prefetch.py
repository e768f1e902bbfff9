"""Running the engine ahead of the caller, on a thread."""

import itertools
import queue
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from typing import Self

from grainmix.engine.steps import Step
from grainmix.storage.threads import JOIN_SECONDS


class Prefetcher:
    """Gives the elements of `steps`, and keeps up to `depth` of them ready.

    Args:
        pause_after: After so many steps, the next is not made until the caller asks for it.
        before: The prefetcher that `steps` come from, if any. It is stopped and joined too.
    """

    def __init__(
        self, steps: Iterator[Step], depth: int, pause_after: int = -1, before: Self | None = None
    ) -> None:
        self._before = before
        self._steps, self._before_pause, self._is_asked = steps, pause_after, threading.Event()
        self._made: queue.SimpleQueue[Step | BaseException] = queue.SimpleQueue()
        self._permits: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self.stopped = False
        if depth:
            self._thread = threading.Thread(
                target=self._run, args=(depth, pause_after), name="grainmix-prefetch", daemon=True
            )
            self._thread.start()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Step:
        if self._thread is None:
            return next(self._steps)
        if self._before_pause <= 0:
            self._is_asked.set()
        made = self._made.get()
        self._before_pause -= 1
        self._permits.put(True)
        if isinstance(made, BaseException):
            raise made
        return made

    def stop(self) -> None:
        """Makes no more steps after the one under way."""
        self.stopped = True
        self._is_asked.set()
        self._permits.put(True)
        if self._before:
            self._before.stop()

    def join(self, to_the_end: bool) -> None:
        """Waits for a stopped thread: `to_the_end`, or else for at most `JOIN_SECONDS`."""
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(None if to_the_end else JOIN_SECONDS)
        if self._before:
            self._before.join(to_the_end)

    def _run(self, depth: int, pause_after: int) -> None:
        try:
            for count in itertools.count():
                if count >= depth:
                    self._permits.get()
                if count == pause_after:
                    self._is_asked.wait()
                if self.stopped:
                    break
                self._made.put(next(self._steps))
            raise CancelledError  # wakes a caller on another thread
        except BaseException as error:
            self._made.put(error)
