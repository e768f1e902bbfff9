"""A host's open files: a bounded number, shared by its lanes, read with retries."""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any, NamedTuple, TypeVar

from grainmix.errors import GrainmixError, printable, quote
from grainmix.storage.entries import open_file_limit as open_file_limit
from grainmix.storage.faults import LASTING, RETRY_SECONDS, Unreadable
from grainmix.storage.stamp import Opened, Stamp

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
    check: Callable[[Opened], None] | None = None
    """Raises `Unreadable` if the open file is not the one that the source counted."""

    def __str__(self) -> str:
        return f"source {quote(self.source)}" + (self.path and f": {printable(self.path)}")


class _Slot:
    """Lets one thread open a file while others that want it wait."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.opened: Opened | None = None
        self.descriptors = 1
        self.passed: set[str] = set()
        """The sources whose expectations the open file has met."""


class Files:
    """Keeps the most recently used files open, and retries reads that fail."""

    def __init__(self) -> None:
        self._slots: OrderedDict[tuple[object, str], _Slot] = OrderedDict()
        self._limit, self._descriptors = open_file_limit(), 0
        self._first_seen: dict[tuple[str, str], tuple[int, Stamp]] = {}
        self._lock = threading.RLock()  # the collector may call close() on any thread
        self._closed = threading.Event()
        self._busy: dict[int, tuple[FileRef, float]] = {}
        self._watchdog: threading.Thread | None = None

    def use(self, file: FileRef, action: Callable[[Any], T], record: int | None = None) -> T:
        """Calls `action` on the open file, which is opened anew after any fault."""
        return self.inspect(file, lambda opened: action(opened.file), record)

    def inspect(self, file: FileRef, action: Callable[[Opened], T], record: int | None = None) -> T:
        """Like `use`, for an action that needs the file's stamp."""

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

    def _open(self, file: FileRef) -> Opened:
        with self._lock:
            if self._closed.is_set():
                raise CancelledError
            if not file.path:
                return Opened(file.open, "")
            key = (file.open, file.path)
            if (slot := self._slots.get(key)) is None:
                slot = self._slots[key] = _Slot()
                self._count(1)
            else:
                self._slots.move_to_end(key)
        with slot.lock:
            if slot.opened is None:
                slot.opened = opened = Opened(file.open, file.path)
                more = max(0, sum(part.descriptors for part in opened.parts) - 1)
                with self._lock:
                    if self._slots.get(key) is slot:
                        slot.descriptors += more
                        self._count(more)
            if file.source not in slot.passed:
                self._check_not_replaced(file, slot.opened)
                slot.passed.add(file.source)
            if file.check:
                file.check(slot.opened)
        return slot.opened

    def _count(self, descriptors: int) -> None:
        """Adds to the descriptors in use, and closes the files that were used longest ago."""
        self._descriptors += descriptors
        while self._descriptors > self._limit and len(self._slots) > 1:
            self._descriptors -= self._slots.popitem(last=False)[1].descriptors

    def _check_not_replaced(self, file: FileRef, opened: Opened) -> None:
        """Raises if the content changed. The caller reports a changed record count itself."""
        key = file.source, file.path
        if key not in self._first_seen:
            self._first_seen[key] = opened.file.count, opened.stamp
        count, stamp = self._first_seen[key]
        if count == opened.file.count and not opened.fits(stamp):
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
