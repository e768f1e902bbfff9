"""Everything that one host reads with: its files, threads and worker processes."""

import functools
import math
from collections.abc import Sequence

from grainmix.errors import quote
from grainmix.formats.chunk import Chunk, Int64s
from grainmix.formats.file import TooMuch
from grainmix.sources.fetching import Fetcher
from grainmix.sources.source import Loaded, OpenSource
from grainmix.storage.files import Files
from grainmix.storage.pool import open_file_limit
from grainmix.storage.threads import READ_THREAD, Threads
from grainmix.storage.workers import Workers, worker_files

DEFAULT_THREADS = 128
"""Reads in flight on slow storage. At 20 ms a read, that is 6,400 records a second."""

_PROBE_EVERY = 16


class Reader:
    """Reads records for one host. It has no effect on order or state.

    Threads and worker processes start when they are first needed.
    """

    def __init__(self, threads: int | None = None, workers: int = 0) -> None:
        if threads is None:
            threads = min(DEFAULT_THREADS, open_file_limit() // 3)
        self.files = Files()
        # Jobs wait for reads, so they cannot share a pool.
        self.reads = Threads(threads, READ_THREAD)
        self.jobs = Threads(max(min(threads, 32), workers), "grainmix-load")
        self.workers = Workers(workers)
        self.slow: dict[object, bool] = {"remote": True}
        """For each storage, whether it kept its last reads waiting."""
        self.has_waited = False
        self._loads = 0

    def load(
        self,
        source: OpenSource,
        indices: Int64s,
        by_blocks: bool = False,
        passes: Int64s | None = None,
        max_bytes: float = math.inf,
    ) -> Loaded:
        """Reads and decodes records, in a worker process if there are any.

        Every 16th load finds out anew whether the storage is slow. `Fetcher` and `OpenSource.read`
        describe the arguments.
        """
        by_blocks = by_blocks and not source.is_scattered
        self._loads += 1
        is_probe = self._loads % _PROBE_EVERY == 0 and not source.is_remote
        known = None if is_probe else self.slow.get(source.storage)
        request = (source, indices, passes, known, by_blocks, max_bytes)
        if self.workers.count:
            who = f"source {quote(source.name)}"
            reply = self.workers.call(who, _load_in_worker, *request, self.reads.limit)
            if isinstance(reply, TooMuch):
                raise reply
            loaded, slow = reply
        else:
            fetcher = Fetcher(source, self.files, self.reads, known, by_blocks, max_bytes)
            loaded, slow = source.read(indices, fetcher, passes), fetcher.slow
        if not known and slow is not None:
            self.slow[source.storage] = slow
        self.has_waited |= bool(slow)
        return loaded

    def stored(
        self, source: OpenSource, indices: Int64s, columns: Sequence[str] | None
    ) -> list[Chunk]:
        """Records as they are stored, whether or not the source leaves them out."""
        fetcher = Fetcher(source, self.files, self.reads, self.slow.get(source.storage))
        return fetcher.fetch(indices, columns)

    def forget_files(self) -> None:
        """Later reads open their files anew."""
        self.files.clear()
        self.workers.forget_files()

    def close(self) -> None:
        self.files.close()
        self.workers.close()
        self.reads.close()
        self.jobs.close()

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_worker_threads = functools.cache(lambda limit: Threads(limit, READ_THREAD))


def _load_in_worker(
    source: OpenSource,
    indices: Int64s,
    passes: Int64s | None,
    slow: bool | None,
    by_blocks: bool,
    max_bytes: float,
    threads: int,
) -> tuple[Loaded, bool | None] | TooMuch:
    fetcher = Fetcher(source, worker_files(), _worker_threads(threads), slow, by_blocks, max_bytes)
    try:
        loaded = source.read(indices, fetcher, passes)
    except TooMuch as error:
        return error.with_traceback(None)
    return loaded._replace(chunks=list(map(_sendable, loaded.chunks))), fetcher.slow


def _sendable(chunk: Chunk) -> Chunk:
    """Leaves out the exceptions of faults, which may not pickle, and the rest of a cached block."""
    faults = {k: fault._replace(cause=None) for k, fault in chunk.faults.items()}
    if chunk.values is not None:
        chunk = chunk._replace(values=[faults.get(k, v) for k, v in enumerate(chunk.values)])
    elif len(chunk.ids) > 2 * (chunk.stops - chunk.starts).sum():
        chunk = Chunk.of_tokens(chunk.records())
    return chunk._replace(faults=faults)
