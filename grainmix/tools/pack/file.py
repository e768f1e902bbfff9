"""A packed file: its rows, and the summary in its metadata."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from grainmix.formats.parquet import PACKED, is_packed, open_footer
from grainmix.progress import progress
from grainmix.storage.datafile import DataFile
from grainmix.storage.faults import Unreadable
from grainmix.tools.pack.fitting import Layout, Numbers
from grainmix.tools.pack.spill import Spill

SUMMARY = b"grainmix.summary"

_GROUP_TOKENS = 1 << 20
_COLUMNS = {
    "tokens": pa.int32(),
    "loss_mask": pa.bool_(),
    "boundaries": pa.int32(),
    "sources": pa.string(),
    "indices": pa.int64(),
}


@dataclass(frozen=True)
class Packed:
    """What `pack` gives for one split."""

    path: str
    reused: bool
    """Whether the file was there already."""
    key: str
    rows: int
    tokens: int
    fill: float
    """The fraction of `rows × seq_len` that is not padding."""
    sources: dict[str, dict[str, Any]]
    """Each source's records, tokens, passes and losses, named as in a loader's `stats()`."""
    settings: dict[str, Any]


def read_summary(path: str) -> Packed | None:
    """None unless `path` is a packed file. Reads only the footer, which a cut-off file lacks."""
    try:
        file = open_footer(DataFile(path))
        metadata = file.schema_arrow.metadata if is_packed(file) else {}
        return Packed(path, True, **json.loads(metadata[SUMMARY]))
    except (FileNotFoundError, Unreadable, KeyError, TypeError, ValueError):
        return None


def have_same_rows(path: str, other: str) -> bool:
    ours, theirs = (open_footer(DataFile(file)) for file in (path, other))
    return ours.num_row_groups == theirs.num_row_groups and all(
        ours.read_row_group(k).equals(theirs.read_row_group(k)) for k in range(ours.num_row_groups)
    )


def write_rows(draft: Path, packed: Packed, spill: Spill, layout: Layout) -> None:
    summary = dataclasses.asdict(packed)
    del summary["path"], summary["reused"]
    columns = [(name, pa.list_(kind)) for name, kind in _COLUMNS.items()]
    schema = pa.schema(columns, {PACKED: b"1", SUMMARY: json.dumps(summary)})
    table, names = spill.table(), pa.array(list(packed.sources), pa.string())
    step = max(1, _GROUP_TOKENS // packed.settings["seq_len"])
    with (
        progress(f"Writing {packed.settings['split']}", layout.rows) as advance,
        draft.open("wb") as sink,
        pq.ParquetWriter(sink, schema, compression="zstd", write_page_checksum=True) as writer,
    ):
        for first in range(0, layout.rows, step):
            edges = layout.edges[first : first + step + 1]
            chosen = layout.pieces[edges[0] : edges[-1]]
            pieces = {key: column[chosen] for key, column in table.items()}
            writer.write_batch(_batch(pieces, edges - edges[0], spill, names, schema))
            advance(len(edges) - 1)


def _batch(
    pieces: Mapping[str, Numbers], edges: Numbers, spill: Spill, names: Any, schema: Any
) -> Any:
    """Row `r` has the pieces from `edges[r]` to `edges[r + 1]`. Places count over all the rows."""
    cells = spill.read(pieces["place"], pieces["length"])
    piece_places = np.append(0, pieces["length"].cumsum())
    row_places = piece_places[edges]
    segment_places = np.flatnonzero(cells["begins"])
    segment_edges = np.searchsorted(segment_places, row_places)
    owners = np.searchsorted(piece_places, segment_places, side="right") - 1
    boundaries = segment_places - row_places[:-1].repeat(np.diff(segment_edges))
    columns = {
        "tokens": (row_places, cells["id"].copy()),
        "loss_mask": (row_places, cells["loss"].copy()),
        "boundaries": (segment_edges, boundaries.astype(np.int32)),
        "sources": (segment_edges, names.take(pieces["source"][owners])),
        "indices": (segment_edges, pieces["index"][owners]),
    }
    lists = {name: pa.ListArray.from_arrays(*column) for name, column in columns.items()}
    return pa.RecordBatch.from_pydict(lists, schema)
