"""What the planner asks of an open source."""

from collections.abc import Callable
from typing import Protocol

from grainmix.order.eras import Int64s
from grainmix.order.positions import Order
from grainmix.state.fingerprint import Fingerprint


class SourceFacts(Protocol):
    """What opening a source tells the planner."""

    @property
    def fingerprint(self) -> Fingerprint: ...

    @property
    def keeps_records_whole(self) -> bool: ...

    @property
    def is_token_file(self) -> bool: ...

    @property
    def random_access(self) -> bool: ...

    @property
    def is_opaque(self) -> bool:
        """Whether the records are objects whose content the fingerprint cannot hash."""

    @property
    def blocks(self) -> Int64s:
        """The first record of each block. They are needed only where the state lacks them."""

    @property
    def selection(self) -> str:
        """See `SourceState.selection`."""

    def exact_cap(self, order: Order, cap: Callable[[int], int | None]) -> int | None:
        """See `OpenSource.exact_cap`."""
