"""The forms that a record takes once it is read."""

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

    @property
    def nbytes(self) -> int:
        return self.ids.nbytes + (0 if self.loss is None else self.loss.nbytes)


class Pair(Tokens):
    """A preference pair as one record: the prompt, the chosen answer and the rejected answer.

    Each of the three is a document, and both answers follow on from the prompt.
    """

    __slots__ = ()

    @property
    def prompt(self) -> Ids:
        return self.ids[: self.starts[0]]

    @property
    def chosen(self) -> Ids:
        return self.ids[self.starts[0] : self.starts[1]]

    @property
    def rejected(self) -> Ids:
        return self.ids[self.starts[1] :]


class BadRecord(Exception):
    """What is wrong with one record, and a remedy. The reader adds where it is."""


class Fault(NamedTuple):
    """Stands in for a record that could not be read, until a lane reaches it.

    So where a run fails does not depend on how far it had read ahead.
    """

    message: str
    skippable: bool
    cause: BaseException | None = None
    omitted: str = ""
    """"excluded" or "filtered", for a sound record that the mixture leaves out."""
