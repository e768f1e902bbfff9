"""The forms that a record takes once it is read."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]
"""Of one dimension, and contiguous."""


class Record(NamedTuple):
    """An element of `mix()` or `blend()`."""

    source: str
    index: int  # type: ignore[assignment]
    """Its place among the source's stored records, before `slice` and shuffling."""
    value: Any

    @property
    def is_padding(self) -> bool:
        """Whether `padded_to` added it. It works on a batch of records too."""
        return self.index < 0


@dataclass(frozen=True, slots=True, eq=False)
class Tokens:
    """A tokenized record that may say where loss falls and where its documents begin."""

    ids: Ids
    loss: NDArray[np.bool_] | None = None
    """True at each token that is to be predicted. None is all of them."""
    starts: tuple[int, ...] = ()
    """Where each document after the first begins, in a record that is already packed."""

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def loss_tokens(self) -> int:
        return len(self.ids) if self.loss is None else int(np.count_nonzero(self.loss))

    def trains_before(self, stop: int) -> bool:
        """Whether it is worth truncating there, or would leave only the prompt."""
        return self.loss is None or bool(self.loss[1:stop].any())

    @property
    def nbytes(self) -> int:
        return self.ids.nbytes + (0 if self.loss is None else self.loss.nbytes)


class Item(NamedTuple):
    """A record of `mix()` on its way through a lane."""

    index: int  # type: ignore[assignment]
    value: Any
    length: int | None
    """None where nothing says how many tokens it has."""

    @property
    def is_filtered_out(self) -> bool:
        return self.value is None or (isinstance(self.value, Tokens) and not len(self.value))

    @property
    def nbytes(self) -> int:
        return _weigh(self.value)


class BadRecord(Exception):
    """What is wrong with one record, and a remedy. The reader adds where it is."""


class Fault(NamedTuple):
    """Stands in for a record that could not be read, until a lane reaches it.

    So where a run fails does not depend on how far it had read ahead.
    """

    message: str
    skippable: bool
    cause: BaseException | None = None

    @property
    def nbytes(self) -> int:
        return 0


def _weigh(value: Any) -> int:
    if isinstance(value, Mapping):
        return sum(map(_weigh, value.values()))
    if isinstance(value, list | tuple):
        return len(value) * _weigh(value[0]) if value else 0
    return getattr(value, "nbytes", None) or sys.getsizeof(value)
