"""Everything that one host reads with: its files, threads and worker processes."""

from collections.abc import Sequence

from grainmix.sources.files import Files, open_file_limit
from grainmix.sources.opened import Loaded, OpenSource
from grainmix.sources.threads import Threads
from grainmix.sources.workers import Workers

DEFAULT_THREADS = 128
"""Reads in flight on slow storage. At 20 ms a read, that is 6,400 records a second."""

_PROBE_EVERY = 16


class Reader:
    """None of this affects order or state. Threads and processes start when first needed."""

    def __init__(self, threads: int | None = None, workers: int = 0) -> None:
        if threads is None:
            threads = min(DEFAULT_THREADS, open_file_limit() // 2)
        self.files = Files()
        # Jobs wait for reads, so they cannot share a pool.
        self.reads = Threads(threads, "grainmix-read")
        self.jobs = Threads(max(min(threads, 32), workers), "grainmix-load")
        self.workers = Workers(workers, threads)
        self.slow: set[object] = {"remote"}
        """The storages that kept their last reads waiting."""
        self.has_waited = False
        self._loads = 0

    def load(self, source: OpenSource, indices: Sequence[int]) -> Loaded:
        """Now and then slow storage is read as if it were quick, to see whether it now is."""
        self._loads += 1
        patient = source.is_remote or (
            source.storage in self.slow and self._loads % _PROBE_EVERY > 0
        )
        if self.workers.count:
            loaded = self.workers.load(source, indices, patient)
        else:
            loaded = source.load(indices, self.files, self.reads, patient)
        if not patient and loaded.slow is not None:
            (self.slow.add if loaded.slow else self.slow.discard)(source.storage)
        self.has_waited |= bool(loaded.slow)
        return loaded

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
