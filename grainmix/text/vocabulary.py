"""Making a bad record of each record that has an id beyond the model's vocabulary."""

from typing import Any

import numpy as np

from grainmix.compiled import kernel
from grainmix.formats.chunk import Chunk
from grainmix.formats.records import Fault, Tokens
from grainmix.text.fields import is_ids


def within_vocabulary(chunk: Chunk, size: int | None) -> Chunk:
    """`chunk` with a fault for each record that has an id of `size` or more."""
    if size is None or (chunk.values is None and np.iinfo(chunk.ids.dtype).max < size):
        return chunk
    if chunk.values is None:
        largest = _largest(chunk.ids, chunk.starts, chunk.stops)
    else:
        largest = np.array([_largest_of(value) for value in chunk.values])
    faults = {
        k: Fault(
            f"it has the id {largest[k]:,}, and the vocabulary has {size:,} ids. Check that the "
            'data was made with this tokenizer, and the source\'s "dtype". If the model has more '
            "ids than its tokenizer, pass the model's vocab_size.",
            skippable=True,
        )
        for k in np.flatnonzero(largest >= size).tolist()
    }
    return chunk._replace(faults=faults | dict(chunk.faults)) if faults else chunk


def _largest_of(value: Any) -> int:
    ids = np.asarray(value.ids if isinstance(value, Tokens) else value if is_ids(value) else ())
    return int(ids.max(initial=0)) if ids.dtype.kind in "iu" else 0


@kernel
def _largest(ids: Any, starts: Any, stops: Any) -> Any:
    """The largest id of each record. Ids between the records may be on disk, and are not read."""
    largest = np.zeros(len(starts), ids.dtype)
    for k in range(len(starts)):
        record, most = ids[starts[k] : stops[k]], largest[k]
        for at in range(len(record)):
            most = max(most, record[at])
        largest[k] = most
    return largest
