"""Running a producer ahead of the caller, and owning everything that must be closed."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError

from grainmix.engine.reader import Reader
from grainmix.loader.job import Job, Plan
from grainmix.loader.producer import Producer, Step, Windows
from grainmix.state.model import State
from grainmix.storage.threads import JOIN_SECONDS


class Prefetcher:
    """Its threads hold no reference to the iterator, so dropping that closes this."""

    def __init__(self, job: Job) -> None:
        self.reader = Reader(job.threads, job.workers)
        self._job = job
        self._windows: Windows = {}
        self._next: Callable[[], Step] | None = None
        self._ahead: _Ahead | None = None
        self._failed = False

    def next(self, plan: Plan, state: State) -> Step:
        """The step after `state`, which is that of the last step unless `restart` was called."""
        if self._next is None:
            if self._ahead:
                self._ahead.thread.join()  # it may be using the windows
            if self._failed:
                self._failed, self._windows = False, {}
                self.reader.forget_files()
            self._next = Producer(self._job, plan, state, self.reader, self._windows).step
            if self._job.prefetch:
                self._ahead = _Ahead(self._next, self._job.prefetch)
                self._next = self._ahead.next
        return self._next()

    def restart(self, failed: bool = False) -> None:
        """Drops the steps made ahead. What was read ahead stays valid, unless a step `failed`.

        Then the files are opened anew too, as they may be mended before the next step.
        """
        self._next = None
        self._failed |= failed
        if self._ahead:
            self._ahead.stop()

    def close(self) -> None:
        self.restart()
        self._windows = {}
        self.reader.close()
        if self._ahead and self._ahead.thread is not threading.current_thread():
            self._ahead.thread.join(JOIN_SECONDS)
        self._ahead = None


class _Ahead:
    def __init__(self, produce: Callable[[], Step], depth: int) -> None:
        self._made: queue.SimpleQueue[Step | BaseException] = queue.SimpleQueue()
        self._room = threading.Semaphore(depth)
        self._stopped = False
        self.thread = threading.Thread(
            target=self._run, args=(produce,), name="grainmix-prefetch", daemon=True
        )
        self.thread.start()

    def next(self) -> Step:
        made = self._made.get()
        self._room.release()
        if isinstance(made, BaseException):
            raise made
        return made

    def stop(self) -> None:
        self._stopped = True
        self._room.release()

    def _run(self, produce: Callable[[], Step]) -> None:
        try:
            while self._room.acquire() and not self._stopped:
                self._made.put(produce())
        except BaseException as error:
            self._made.put(error)
        else:
            self._made.put(CancelledError())  # wakes a caller on another thread
