"""Processes that read and decode chunks, for when a transform or tokenizer is the bottleneck.

They are plain subprocesses. Unlike those of `multiprocessing`, they do not run the user's script
again, need no helper process, and exit when a killed parent's socket closes.
"""

import itertools
import os
import pickle
import queue
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import CancelledError
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np

from grainmix.errors import GrainmixError, printable, quote
from grainmix.sources.files import Files
from grainmix.sources.opened import Loaded, OpenSource
from grainmix.sources.records import Fault
from grainmix.sources.threads import Threads


class Workers:
    def __init__(self, count: int, threads: int) -> None:
        self.count = count
        self._threads = threads
        self._idle: queue.SimpleQueue[_Worker | None] = queue.SimpleQueue()
        self._running: list[_Worker] = []
        self._lock = threading.Lock()
        self._closed = False
        for _ in range(count):
            self._idle.put(None)

    def load(self, source: OpenSource, indices: Sequence[int], patient: bool) -> Loaded:
        """`source.load`, in the next idle worker. One that died is replaced at the next call."""
        worker = self._idle.get()
        try:
            with self._lock:
                if self._closed:
                    raise CancelledError
                if worker is None or worker.process.poll() is not None:
                    worker = _Worker(self._threads)
                    self._running.append(worker)
            return worker.load(source, indices, patient)
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for worker in self._running:
            worker.stop()


class _Worker:
    def __init__(self, threads: int) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            code = f"from {__name__} import serve; serve({theirs.fileno()}, {threads})"
            self.process = subprocess.Popen(
                [sys.executable, "-c", code],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )
        self._connection = Connection(ours.detach())
        self._lock = threading.Lock()
        self._sent: weakref.WeakValueDictionary[str, OpenSource] = weakref.WeakValueDictionary()

    def load(self, source: OpenSource, indices: Sequence[int], patient: bool) -> Loaded:
        known = self._sent.get(source.name) is source
        request = (source.name, None if known else _pickled(source), indices, patient)
        try:
            with self._lock:
                self._connection.send(request)
                reply = self._connection.recv()
        except BaseException as error:
            self.stop()  # after half an exchange, it cannot be asked again
            if not isinstance(error, EOFError | OSError):
                raise
            raise GrainmixError(
                f"source {quote(source.name)}: a worker process died with exit code "
                f"{self.process.returncode}. -9 often means too little memory; with workers=0 "
                "the fault shows in this process. Nothing was lost."
            ) from None
        if isinstance(reply, GrainmixError):
            raise reply
        self._sent[source.name] = source
        loaded, stops = reply
        if stops:
            (ids,) = loaded.records
            loaded = loaded._replace(records=[ids[a:b] for a, b in itertools.pairwise([0, *stops])])
        return loaded  # type: ignore[no-any-return]

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        with self._lock:
            self._connection.close()


def _pickled(source: OpenSource) -> bytes:
    try:
        return bytes(cloudpickle.dumps(source))
    except Exception as error:
        raise GrainmixError(
            f"source {quote(source.name)} cannot be sent to a worker ({printable(error)}). Make "
            "its data, transform and tokenizer picklable, or use workers=0."
        ) from error


def serve(descriptor: int, threads: int) -> None:
    """A worker's whole life."""
    connection = Connection(descriptor)
    files, reads = Files(), Threads(threads, "grainmix-read")
    sources: dict[str, OpenSource] = {}
    try:
        while True:
            name, pickled, indices, patient = connection.recv()
            try:
                if pickled is not None:
                    if name in sources:
                        files.clear()
                    sources[name] = pickle.loads(pickled)
                reply = pickle.dumps(_compact(sources[name].load(indices, files, reads, patient)))
            except GrainmixError as error:
                reply = pickle.dumps(GrainmixError(str(error)))
            except Exception as error:
                cause = f"{type(error).__name__}: {printable(error)}"
                advice = "With workers=0 you get the traceback."
                reply = pickle.dumps(GrainmixError(f"source {quote(name)}: {cause}. {advice}"))
            connection.send_bytes(reply)
    except (EOFError, OSError):
        os._exit(0)


def _compact(loaded: Loaded) -> tuple[Loaded, list[int]]:
    """Many small arrays pickle slowly, so they travel as one, with where each stops."""
    records: list[Any] = loaded.records
    if set(map(type, records)) == {np.ndarray}:
        stops = list(itertools.accumulate(map(len, records)))
        return loaded._replace(records=[np.concatenate(records)]), stops
    records = [r._replace(cause=None) if type(r) is Fault else r for r in records]
    return loaded._replace(records=records), []
