"""The limit on the files that a process keeps open, over all its loaders."""

import os
import resource
import threading
import weakref
from collections import OrderedDict

from grainmix.storage.stamp import Opened

MOST_MAPS = 32_768
"""Half of the memory maps that Linux allows a process by default."""
_MAPS_OF_A_FILE = 8
"""What a file counts as if it does not give its `maps`. It may hold a large table in memory."""


def open_file_limit() -> int:
    """The descriptors that open files may hold: 3/8 of what the process may have, up to 4,096.

    Reading threads need one each, and get another eighth.
    """
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 4096 if allowed == resource.RLIM_INFINITY else min(4096, allowed * 3 // 8)


class Slot:
    """Holds an open file until the pool closes it. One thread opens it while others wait."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.opened: Opened | None = None
        self.key = weakref.ref(self)


class _Pool:
    """Closes the files that were used longest ago. A read that is using one keeps it until done."""

    def __init__(self) -> None:
        self.costs: OrderedDict[weakref.ref[Slot], tuple[int, int]] = OrderedDict()
        """The descriptors and maps of each open file."""
        self._descriptors = self._maps = 0
        self._lock = threading.RLock()  # the collector may close a loader on any thread

    def fill(self, slot: Slot, opened: Opened) -> None:
        descriptors = opened.descriptors
        maps, most = getattr(opened.file, "maps", _MAPS_OF_A_FILE), open_file_limit()
        with self._lock:
            self._descriptors += descriptors
            self._maps += maps
            while self.costs and (self._descriptors > most or self._maps > MOST_MAPS):
                self.close(next(iter(self.costs)))
            slot.opened, self.costs[slot.key] = opened, (descriptors, maps)

    def refresh(self, slot: Slot) -> None:
        with self._lock:
            if slot.key in self.costs:
                self.costs.move_to_end(slot.key)

    def close(self, key: weakref.ref[Slot]) -> None:
        with self._lock:
            descriptors, maps = self.costs.pop(key, (0, 0))
            self._descriptors -= descriptors
            self._maps -= maps
            if slot := key():
                slot.opened = None

    def free_descriptors(self) -> None:
        with self._lock:
            for key in [key for key, (descriptors, _) in self.costs.items() if descriptors]:
                self.close(key)

    def after_fork(self) -> None:
        self._lock = threading.RLock()


POOL = _Pool()
os.register_at_fork(after_in_child=POOL.after_fork)
