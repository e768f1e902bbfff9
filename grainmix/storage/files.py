"""A host's open files: a bounded number, shared by its lanes, read with retries."""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any, NamedTuple, TypeVar

from grainmix.errors import GrainmixError, printable, quote
from grainmix.storage.datafile import opened_files
from grainmix.storage.entries import open_file_limit as open_file_limit
from grainmix.storage.faults import LASTING, RETRY_SECONDS, Unreadable

T = TypeVar("T")
log = logging.getLogger("grainmix")

STALL_SECONDS = 60.0


class RecordError(OSError):
    """A transient read error that knows the index of the record that failed."""

    def __init__(self, cause: str, record: int) -> None:
        super().__init__(cause)
        self.record = record


class FileRef(NamedTuple):
    """One file of a source, and how to open it."""

    source: str
    path: str
    """Empty for a dataset in memory."""
    open: Callable[[str], Any] = str
    """Takes the path. References with an equal path and `open` share one open file."""
    advice: str = ""
    """Ends the message of an error that the file cannot be read."""

    def __str__(self) -> str:
        return f"source {quote(self.source)}" + (self.path and f": {printable(self.path)}")


class _Slot:
    """Lets one thread open a file while others that want it wait."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.opened: Any = None
        self.descriptors = 1
        self.contents: tuple[str, ...] = ()
        """A mark of the content of each file that was opened, such as a .bin and its .idx."""


class Files:
    """Keeps the most recently used files open, and retries reads that fail."""

    def __init__(self) -> None:
        self._slots: OrderedDict[tuple[object, str], _Slot] = OrderedDict()
        self._limit, self._descriptors = open_file_limit(), 0
        self._first_seen: dict[tuple[str, str], tuple[int, tuple[str, ...]]] = {}
        self._lock = threading.RLock()  # the collector may call close() on any thread
        self._closed = threading.Event()
        self._busy: dict[int, tuple[FileRef, float]] = {}
        self._watchdog: threading.Thread | None = None

    def use(self, file: FileRef, action: Callable[[Any], T], record: int | None = None) -> T:
        """Calls `action` on the open file, which is opened anew after any fault."""

        def attempt() -> T:
            try:
                return action(self._open(file))
            except Exception:
                self._forget(file)
                raise

        return self.retry(file, attempt, record)

    def retry(self, file: FileRef, attempt: Callable[[], T], record: int | None = None) -> T:
        """Calls `attempt`, and retries transient errors. Messages name `file` and `record`."""
        if self._watchdog is None:
            self._start_watchdog()
        self._busy[threading.get_ident()] = (file, time.monotonic())
        delays = iter(RETRY_SECONDS)
        try:
            while True:
                try:
                    return attempt()
                except Unreadable as error:
                    needed = "" if record is None else f", needed for record {record:,},"
                    raise GrainmixError(f"{file}{needed} {error}{file.advice}") from error
                except OSError as error:
                    if not file.path and file.open is not str:
                        raise  # from the user's own dataset
                    at = error.record if isinstance(error, RecordError) else record
                    where = str(file) if at is None else f"{file}, record {at:,}"
                    self._back_off(where, error, next(delays, None), file.advice)
        finally:
            del self._busy[threading.get_ident()]

    def clear(self) -> None:
        """Closes every file that no read is using."""
        with self._lock:
            self._slots.clear()
            self._descriptors = 0

    def close(self) -> None:
        self._closed.set()
        self.clear()
        if self._watchdog and self._watchdog is not threading.current_thread():
            self._watchdog.join()

    def _open(self, file: FileRef) -> Any:
        with self._lock:
            if self._closed.is_set():
                raise CancelledError
            if not file.path:
                return file.open("")
            key = (file.open, file.path)
            if (slot := self._slots.get(key)) is None:
                slot = self._slots[key] = _Slot()
                self._count(1)
            else:
                self._slots.move_to_end(key)
        with slot.lock:
            if slot.opened is None:
                with opened_files() as parts:
                    opened = file.open(file.path)
                slot.contents = tuple(part.content_mark() for part in parts)
                slot.opened, more = opened, max(0, sum(part.descriptors for part in parts) - 1)
                with self._lock:
                    if self._slots.get(key) is slot:
                        slot.descriptors += more
                        self._count(more)
        self._check_not_replaced(file, slot)
        return slot.opened

    def _count(self, descriptors: int) -> None:
        """Adds to the descriptors in use, and closes the files that were used longest ago."""
        self._descriptors += descriptors
        while self._descriptors > self._limit and len(self._slots) > 1:
            self._descriptors -= self._slots.popitem(last=False)[1].descriptors

    def _check_not_replaced(self, file: FileRef, slot: _Slot) -> None:
        """Raises if the content changed. The caller reports a changed record count itself."""
        now = (slot.opened.count, slot.contents)
        count, contents = self._first_seen.setdefault((file.source, file.path), now)
        if count == now[0] and contents != slot.contents:
            raise Unreadable(
                "was replaced during the run, so records could be lost or repeated. Restore the "
                "file, or give the source a new name to start it afresh."
            )

    def _forget(self, file: FileRef) -> None:
        with self._lock:
            if file.path and (slot := self._slots.pop((file.open, file.path), None)):
                self._descriptors -= slot.descriptors

    def _back_off(self, where: str, error: OSError, delay: float | None, advice: str) -> None:
        lasting = error.errno in LASTING
        cause = printable(error) or type(error).__name__
        if lasting or delay is None:
            tries = "" if lasting else f" in {len(RETRY_SECONDS) + 1} tries"
            raise GrainmixError(
                f"{where}: could not be read{tries} ({cause}). Check the file and its "
                f"storage, then go on: nothing was lost.{advice}"
            ) from error
        log.warning("%s: a read failed (%s). Trying again in %g s.", where, cause, delay)
        if self._closed.wait(delay):
            raise CancelledError

    def _start_watchdog(self) -> None:
        with self._lock:
            if self._watchdog is None and not self._closed.is_set():
                watchdog = threading.Thread(target=self._watch, name="grainmix-watchdog")
                watchdog.daemon = True
                watchdog.start()
                self._watchdog = watchdog

    def _watch(self) -> None:
        while not self._closed.wait(STALL_SECONDS / 2):
            if busy := list(self._busy.values()):
                file, since = min(busy, key=lambda entry: entry[1])
                if (waited := time.monotonic() - since) >= STALL_SECONDS:
                    log.warning(
                        "%s: a read has stalled for %.0f s. Check the storage.", file, waited
                    )
