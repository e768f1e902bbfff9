"""Many records at once, as they travel from a file to a batch."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from grainmix.formats.records import Fault, Tokens

Int64s = NDArray[np.int64]

_NO_IDS = np.zeros(0, np.int32)


class Chunk(NamedTuple):
    """Records as ranges of one array of token ids, or else as Python `values`.

    Record `k` is `ids[starts[k] : stops[k]]`. The array may hold other tokens too, such as a whole
    block from the cache.
    """

    starts: Int64s
    stops: Int64s
    ids: NDArray[np.integer[Any]] = _NO_IDS
    """Contiguous and in the machine's byte order, of any integer type."""
    loss: NDArray[np.bool_] | None = None
    """For each of `ids`, whether the token is to be predicted. None means all."""
    documents: NDArray[np.bool_] | None = None
    """For each of `ids`, whether a document begins there, inside a record that is packed."""
    values: Sequence[Any] | None = None
    faults: Mapping[int, Fault] = {}
    """The records that could not be read, by their number in the chunk."""

    @classmethod
    def of_values(cls, values: Sequence[Any], lengths: Sequence[int] | None = None) -> "Chunk":
        """A chunk of Python values, any of which may be a `Fault`."""
        starts = np.zeros(len(values), np.int64)
        stops = starts if lengths is None else np.array(lengths, np.int64)
        return cls(starts, stops, values=values, faults=_faults(values))

    @classmethod
    def of_tokens(cls, records: Sequence[Any]) -> "Chunk":
        """Joins records that are each an int32 array, a `Tokens` or a `Fault`."""
        arrays = [r if isinstance(r, np.ndarray) else getattr(r, "ids", _NO_IDS) for r in records]
        edges = np.cumsum([0, *map(len, arrays)])
        ids, loss, documents = np.concatenate([_NO_IDS, *arrays]), None, None
        for start, record in zip(edges.tolist(), records, strict=False):
            if isinstance(record, Tokens) and record.loss is not None:
                loss = np.ones(len(ids), bool) if loss is None else loss
                loss[start : start + len(record)] = record.loss
            if isinstance(record, Tokens) and record.starts:
                documents = np.zeros(len(ids), bool) if documents is None else documents
                documents[np.add(record.starts, start)] = True
        return cls(edges[:-1], edges[1:], ids, loss, documents, faults=_faults(records))

    def records(self) -> list[Any]:
        """Each record as a Python object: its value, a copy of its tokens, or a `Fault`."""
        if self.values is not None:
            return list(self.values)
        spans = map(slice, self.starts.tolist(), self.stops.tolist())
        return [self.faults.get(k) or self._tokens(span) for k, span in enumerate(spans)]

    def _tokens(self, span: slice) -> Any:
        ids: Any = self.ids[span]
        narrow = ids.astype(np.int32)
        ids = narrow if np.can_cast(ids.dtype, np.int32) or (narrow == ids).all() else ids.copy()
        if self.loss is None and self.documents is None:
            return ids
        loss = None if self.loss is None else self.loss[span].astype(bool)
        starts = () if self.documents is None else np.flatnonzero(self.documents[span]).tolist()
        return Tokens(ids, loss, tuple(starts))


def _faults(records: Sequence[Any]) -> dict[int, Fault]:
    if Fault not in set(map(type, records)):
        return {}
    return {k: record for k, record in enumerate(records) if type(record) is Fault}
