"""Where pieces wait to be packed: their tokens on disk, and four numbers for each in memory."""

import bisect
import itertools
import os
from array import array
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from grainmix.formats.records import Tokens
from grainmix.tools.pack.fitting import Numbers

CELL = np.dtype([("id", "<i4"), ("loss", "?"), ("begins", "?")])
"""One token: whether it is to be predicted, and whether a segment begins with it."""


class Spill:
    """Buffers pieces in a temporary file. Call `table` after the last `add` and before `read`."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._pieces = array("q")
        self._tokens = 0

    def add(
        self, source: int, index: int, record: Tokens, kept: int, seq_len: int, copies: int
    ) -> None:
        """Stores the first `kept` tokens once, and lists their pieces `copies` times."""
        cells = np.zeros(len(record), CELL)
        cells["id"] = record.ids
        begins, loss = cells["begins"], cells["loss"]
        loss[:] = True if record.loss is None else record.loss
        cuts, starts = [0], [0, *record.starts]
        while cuts[-1] + seq_len < kept:  # between two documents, if the row has room for one
            reach = cuts[-1] + seq_len
            start = starts[bisect.bisect_right(starts, reach) - 1]
            cuts.append(start if start > cuts[-1] else reach)
        firsts = cuts + starts
        begins[firsts], loss[firsts] = True, False  # nothing comes before a first token
        self._file.write(cells[:kept].tobytes())
        for first, stop in itertools.pairwise([*cuts, kept]):
            self._pieces.extend((self._tokens + first, stop - first, source, index) * copies)
        self._tokens += kept

    def table(self) -> dict[str, Numbers]:
        """Columns of each piece's offset in the file, length, source number and record index."""
        self._file.flush()
        columns = np.frombuffer(self._pieces, np.int64).reshape(-1, 4).T
        return dict(zip(("place", "length", "source", "index"), columns, strict=True))

    def read(self, places: Numbers, lengths: Numbers) -> NDArray[Any]:
        """The cells of some pieces, one after another."""
        descriptor, size = self._file.fileno(), CELL.itemsize
        spans = zip((lengths * size).tolist(), (places * size).tolist(), strict=True)
        return np.frombuffer(b"".join([os.pread(descriptor, *span) for span in spans]), CELL)
