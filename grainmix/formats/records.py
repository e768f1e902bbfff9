"""The forms that a record takes once it is read."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]
"""Of one dimension, and contiguous."""


class Record(NamedTuple):
    """An element of `mix()` or `blend()`.

    Attributes:
        source: The name of its source.
        index: Its place among the source's stored records, before `slice` and shuffling.
        value: The record itself, its `field`, or with a tokenizer its `Tokens`.

    Examples:
        >>> source, index, value = Record("web", 7, "Some text.")
    """

    source: str
    index: int  # type: ignore[assignment]
    value: Any

    @property
    def is_padding(self) -> bool:
        """Whether it only fills a place at the end of the data. It works on a batch too."""
        return self.index < 0


class Draw(NamedTuple):
    """An element of `mix(acknowledge=True)`: a record in one pass.

    Attributes:
        source: The name of its source.
        index: As in `Record`.
        value: As in `Record`.
        pass_number: Counted from 1.

    Examples:
        >>> Draw("math", 7, {"prompt": "1 + 1 ="}, 2).id
        ('math', 7, 2)
    """

    source: str
    index: int  # type: ignore[assignment]
    value: Any
    pass_number: int

    @property
    def id(self) -> tuple[str, int, int]:
        """What `acknowledge()` takes. It is the same after a resume, and on any host."""
        return self.source, self.index, self.pass_number

    @property
    def is_padding(self) -> bool:
        """As in `Record`."""
        return self.index < 0


@dataclass(frozen=True, slots=True, eq=False)
class Tokens:
    """A tokenized record, which may say where loss falls and where its documents begin.

    `mix()` and `blend()` give these, and a `transform` may return one.

    Attributes:
        ids: The token ids.
        loss: True at each token that is to be predicted. None means every token.
        starts: Where each document after the first begins, in a record that is already packed.

    Examples:
        >>> tokens = Tokens(np.array([5, 6, 7], np.int32), loss=np.array([False, True, True]))
        >>> len(tokens), tokens.loss_tokens
        (3, 2)
        >>> tokens.trains_before(1), tokens.trains_before(2)
        (False, True)
    """

    ids: Ids
    loss: NDArray[np.bool_] | None = None
    starts: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def loss_tokens(self) -> int:
        """How many tokens carry loss."""
        return len(self.ids) if self.loss is None else int(np.count_nonzero(self.loss))

    def trains_before(self, stop: int) -> bool:
        """Whether the record would still have a target with loss if it were cut at `stop`."""
        return self.loss is None or bool(self.loss[1:stop].any())

    @property
    def nbytes(self) -> int:
        return self.ids.nbytes + (0 if self.loss is None else self.loss.nbytes)


class Pair(Tokens):
    """A preference pair, as `mix()` and `blend()` give it.

    A pair is also a `Tokens` of three documents end to end: the prompt and the two answers. Each
    answer follows on from the prompt.

    Attributes:
        prompt: The ids of the prompt.
        chosen: The ids of the better answer.
        rejected: The ids of the worse answer.
        ids: The ids of all three.
        loss: True at each token that is to be predicted.
        starts: Where each of the two answers begins in `ids`.

    Examples:
        >>> pair = Pair(np.array([1, 2, 3, 4], np.int32), starts=(2, 3))
        >>> pair.prompt.tolist(), pair.chosen.tolist(), pair.rejected.tolist()
        ([1, 2], [3], [4])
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


class JsonObject(dict[str, Any]):
    """An object from a cell of Arrow's JSON type. Unlike a struct's, its nulls were meant."""


class BadRecord(Exception):
    """What is wrong with one record, and a remedy. The reader adds where it is."""


class Skip(IntEnum):
    """Why a record is not delivered."""

    NONE = 0
    FAULTY = 1
    """The record cannot be read, and stops the run unless it may be skipped."""
    BAD = 2
    """A faulty record that `on_bad_record` lets the run pass over."""
    DROPPED = 3
    EXCLUDED = 4
    FILTERED = 5


class Fault(NamedTuple):
    """Stands in for a record that could not be read, until a lane reaches it.

    The error is raised only then, so the step at which a run fails does not depend on prefetch.
    """

    message: str
    skippable: bool
    cause: BaseException | None = None
    skip: Skip = Skip.FAULTY

    @property
    def omitted(self) -> bool:
        """Whether the record is sound, and the mixture leaves it out."""
        return self.skip >= Skip.EXCLUDED
