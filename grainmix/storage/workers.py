"""Processes that read and decode chunks, for when a transform or tokenizer is the bottleneck.

They are plain subprocesses. Unlike those of `multiprocessing`, they do not run the user's script
again, need no helper process, and exit when a killed parent's socket closes. loky's pipes take the
GIL for each 64 KB, which makes a large chunk three times slower beside a busy packer.
"""

import contextlib
import functools
import logging
import os
import pickle
import queue
import select
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any, NamedTuple, TypeVar

import cachetools
import cloudpickle

from grainmix import credentials
from grainmix.errors import GrainmixError, printable
from grainmix.storage.files import Files
from grainmix.storage.messages import encode, receive, send

T = TypeVar("T")

_JOB_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)
"""A scheduler sends these to every process of a job. Workers leave them to the trainer."""


class _Logged(NamedTuple):
    """What a worker logged, on its way to the same logger of the job."""

    logger: str
    level: int
    message: str


class Workers:
    """A pool of worker processes, which start when first needed."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._idle: queue.SimpleQueue[_Worker | None] = queue.SimpleQueue()
        self._running: list[_Worker] = []
        self._lock = threading.Lock()
        self._closed = False
        self._first_to_log = cachetools.LRUCache[_Logged, _Worker](1024)
        for _ in range(count):
            self._idle.put(None)

    def call(self, who: str, function: Callable[..., T], job: Any, *args: Any) -> T:
        """`function(job, *args)`, in the next idle worker. A dead worker is replaced first.

        A worker is sent `job` once, and keeps it under the key `who`. Errors begin with `who`.
        """
        worker = self._idle.get()
        try:
            with self._lock:
                if self._closed:
                    raise CancelledError
                if worker is None or worker.process.poll() is not None:
                    worker = _Worker(self._log)
                    self._running.append(worker)
            return worker.call(who, function, job, args)
        finally:
            self._idle.put(worker)

    def forget_files(self) -> None:
        """A worker that is sent a source again opens its files anew."""
        for worker in self._running:
            worker.sent.clear()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for worker in self._running:
            worker.stop()

    def _log(self, worker: "_Worker", logged: _Logged) -> None:
        """A warning that each worker gives once is logged once."""
        with self._lock:
            is_first = self._first_to_log.setdefault(logged, worker) is worker
        if is_first:
            logging.getLogger(logged.logger).log(logged.level, "%s", logged.message)


class _Worker:
    """One worker process, and the socket to it."""

    def __init__(self, log: Callable[["_Worker", _Logged], None]) -> None:
        ours, theirs = socket.socketpair()
        ours.setblocking(True)  # whatever socket.setdefaulttimeout says
        theirs.setblocking(True)
        with theirs, _job_signals_blocked():  # the worker inherits the mask until it has handlers
            code = f"from {__name__} import serve; serve({theirs.fileno()})"
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", code],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )
        self._connection, self._log = ours, log
        self._urls: dict[str, str] = {}
        self._lock = threading.Lock()
        self.sent: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

    def call(self, who: str, function: Callable[..., T], job: Any, args: Sequence[Any]) -> T:
        if (urls := credentials.held()) and urls is not self._urls:
            function, self._urls = credentials.carrying(function), urls
        request = (who, function, None if self.sent.get(who) is job else _pickled(who, job), args)
        self.sent[who] = job
        try:
            with self._lock:
                send(self._connection, encode(request))
                while isinstance(reply := receive(self._connection), _Logged):
                    self._log(self, reply)
        except BaseException as error:
            self.stop()  # after half an exchange, it cannot be asked again
            if not isinstance(error, EOFError | OSError):
                raise
            raise GrainmixError(
                f"{who}: a worker process died with exit code "
                f"{self.process.returncode}. -9 often means too little memory; with workers=0 "
                "the fault shows in this process. Nothing was lost."
            ) from None
        if isinstance(reply, GrainmixError):
            self.sent.pop(who, None)  # it may be what failed
            self._urls = {}
            raise reply
        return reply  # type: ignore[no-any-return]

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        with self._lock:
            self._connection.close()


@contextlib.contextmanager
def _job_signals_blocked() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _JOB_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _pickled(who: str, job: Any) -> bytes:
    try:
        return bytes(cloudpickle.dumps(job))
    except Exception as error:
        raise GrainmixError(
            f"{who} cannot be sent to a worker ({printable(error)}). Make "
            "its data, transform and tokenizer picklable, or use workers=0."
        ) from error


class _ToJob(logging.Handler):
    """A worker's end of the socket, which its replies share with what any of its threads logs."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__()
        self.connection, self._sending = connection, threading.RLock()

    def send(self, message: tuple[memoryview, bytes]) -> None:
        with self._sending:
            send(self.connection, message)

    def emit(self, record: logging.LogRecord) -> None:
        self.send(encode(_Logged(record.name, record.levelno, self.format(record))))


def serve(descriptor: int) -> None:
    """Runs in a worker process: answers calls until the parent closes the socket."""
    for number in _JOB_SIGNALS:
        signal.signal(number, lambda *_: None)  # unlike SIG_IGN, not passed on to its own children
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _JOB_SIGNALS)
    threading.Thread(target=_exit_with_parent, args=(descriptor,), daemon=True).start()
    logging.getLogger().addHandler(to_job := _ToJob(socket.socket(fileno=descriptor)))
    jobs: dict[str, Any] = {}
    try:
        while True:
            who, function, pickled, args = receive(to_job.connection)
            try:
                if pickled is not None:
                    if who in jobs:
                        worker_files().clear()
                    jobs[who] = pickle.loads(pickled)
                reply = encode(function(jobs[who], *args))
            except GrainmixError as error:
                reply = encode(GrainmixError(str(error)))
            except Exception as error:
                cause = f"{type(error).__name__}: {printable(error)}"
                advice = "With workers=0 you get the traceback."
                reply = encode(GrainmixError(f"{who}: {cause}. {advice}"))
            to_job.send(reply)
    except (EOFError, OSError):
        os._exit(0)


def _exit_with_parent(descriptor: int) -> None:
    """Even in the middle of a call, which may have stalled."""
    poll = select.poll()
    poll.register(descriptor, select.POLLHUP)
    poll.poll()
    os._exit(0)


worker_files = functools.cache(Files)
"""The open files of this worker process."""
