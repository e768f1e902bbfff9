"""A host's open files: shared by its lanes, read with retries, and checked for changes."""

import errno
import logging
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from typing import Any, NamedTuple, TypeVar

from grainmix.errors import GrainmixError, printable, quote
from grainmix.storage import faults
from grainmix.storage.faults import Corrupt, Unreadable
from grainmix.storage.pool import POOL, Slot
from grainmix.storage.stamp import Opened, Stamp

T = TypeVar("T")
log = logging.getLogger("grainmix")

STALL_SECONDS = 60.0
CHECK_SECONDS = 0.75
"""The most that may pass between a local file's last check for changes and a read of it."""
OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)

_SECONDS_A_CHECK = 75e-6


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


class _Seen(NamedTuple):
    """A file as one source first saw it, and the open file that was last found to be the same."""

    records: int
    stamp: Stamp
    ref: FileRef
    slot: Slot
    opened: Callable[[], Opened | None]


class Files:
    """Opens files as they are needed, retries reads that fail, and refuses files that changed."""

    def __init__(self) -> None:
        self._slots: dict[tuple[object, str], Slot] = {}
        self._seen: dict[tuple[str, str], _Seen] = {}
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
                opened = self._ready(file) or self._open(file)
                try:
                    result = action(opened)
                except (Corrupt, Unreadable):
                    opened.check_reads()  # parts of two versions look like damage
                    raise
                opened.check_reads(self._fresh_since())
                return result
            except Exception:
                if file.path and (slot := self._slots.get((file.open, file.path))):
                    POOL.close(slot.key)
                raise

        return self.retry(file, attempt, record)

    def use_all(self, files: Sequence[FileRef], action: Callable[[list[Any]], T]) -> T | None:
        """Calls `action` on several open files at once, which must be on local disks.

        None means that something failed. `use` then finds out which file, and retries it.
        """
        try:
            opened = [self._ready(file) or self.inspect(file, lambda one: one) for file in files]
            result, since = action([one.file for one in opened]), self._fresh_since()
            for one in opened:
                if one.checked_at <= since:
                    one.check_reads(since)
        except (OSError, GrainmixError):
            return None
        return result

    def retry(self, file: FileRef, attempt: Callable[[], T], record: int | None = None) -> T:
        """Calls `attempt`, and retries transient errors. Messages name `file` and `record`."""
        if self._watchdog is None:
            self._start_watchdog()
        self._busy[thread := threading.get_ident()] = (file, time.monotonic())
        try:
            try:
                return attempt()
            except OSError as error:
                if not file.path and file.open is not str:
                    raise  # from the user's own dataset
                return self._try_again(file, attempt, record, error)
        except Unreadable as error:
            needed = "" if record is None else f", needed for record {record:,},"
            raise GrainmixError(f"{file}{needed} {error}{file.advice}") from error
        finally:
            self._busy.pop(thread, None)

    def clear(self) -> None:
        """Closes every file. One that a read is using closes when the read ends."""
        with self._lock:
            for slot in self._slots.values():
                POOL.close(slot.key)
            self._slots.clear()

    def close(self) -> None:
        self._closed.set()
        self.clear()
        if self._watchdog and self._watchdog is not threading.current_thread():
            self._watchdog.join()

    def _ready(self, file: FileRef) -> Opened | None:
        """The open file, if it has passed its checks. Every read comes through here."""
        seen = self._seen.get((file.source, file.path))
        if seen and seen.ref is file and (opened := seen.slot.opened) and seen.opened() is opened:
            if opened.descriptors:
                POOL.refresh(seen.slot)
            return opened
        return None

    def _open(self, file: FileRef) -> Opened:
        with self._lock:
            if self._closed.is_set():
                raise CancelledError
            slot = self._slots.setdefault((file.open, file.path), Slot()) if file.path else None
        if slot is None:
            dataset = Opened(file.open, "")
            if file.check:
                file.check(dataset)
            return dataset
        with slot.lock:
            if (opened := slot.opened) is None:
                POOL.fill(slot, opened := Opened(file.open, file.path))
            if self._closed.is_set():
                POOL.close(slot.key)
            seen = self._seen.get(key := (file.source, file.path))
            if seen and seen.opened() is not opened and seen.records == opened.file.count:
                _check_not_replaced(opened, seen.stamp)
            if file.check:
                file.check(opened)
            count, stamp = seen[:2] if seen else (opened.file.count, opened.stamp)
            self._seen[key] = _Seen(count, stamp, file, slot, weakref.ref(opened))
        return opened

    def _fresh_since(self) -> float:
        """How recent a local file's last check must be. Among many files, checks are rarer."""
        return time.monotonic() - min(CHECK_SECONDS, len(self._slots) * _SECONDS_A_CHECK)

    def _try_again(
        self, file: FileRef, attempt: Callable[[], T], record: int | None, first: OSError
    ) -> T:
        """Goes on after a first failure. Setting up the retries costs more than most reads do."""
        failed = [first]

        def again() -> T:
            if failed:
                raise failed.pop()
            return attempt()

        def is_transient(error: BaseException) -> bool:
            if getattr(error, "errno", None) in OUT_OF_DESCRIPTORS:
                POOL.free_descriptors()
            return isinstance(error, OSError) and error.errno not in faults.LASTING

        def where(error: OSError) -> str:
            at = error.record if isinstance(error, RecordError) else record
            return str(file) if at is None else f"{file}, record {at:,}"

        def sleep(seconds: float) -> None:
            if self._closed.wait(seconds):
                raise CancelledError

        try:
            return faults.retrying(is_transient, where, sleep)(again)
        except OSError as error:
            tries = f" in {len(faults.RETRY_SECONDS) + 1} tries" * is_transient(error)
            remedy, advice = "Check the file and its storage", file.advice
            if error.errno in OUT_OF_DESCRIPTORS:  # which is no fault of this file
                remedy, advice = "Raise `ulimit -n` or close other files of the process", ""
            raise GrainmixError(
                f"{where(error)}: could not be read{tries} "
                f"({printable(error) or type(error).__name__}). {remedy}, then go on: nothing "
                f"was lost.{advice}"
            ) from error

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


def _check_not_replaced(opened: Opened, first: Stamp) -> None:
    """A new version passes only if it is proved to be a copy, which samples cannot prove."""
    is_same = opened.fits(first)
    if is_same and (opened.version == first.version or opened.is_copy_of(first)):
        return
    if is_same:
        raise Unreadable(
            "was written to or replaced during the run, and is too large to be compared. If its "
            "content is the same, restart the job from a checkpoint. Otherwise restore the file."
        )
    raise Unreadable(
        "was replaced during the run, so records could be lost or repeated. Restore the file, or "
        'change the source\'s "restart" to start it afresh.'
    )
