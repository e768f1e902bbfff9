"""Packed rows of tokens, in MaxText's six arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from grainmix.engine.arrays import NAMES, assemble
from grainmix.engine.lane import Rows
from grainmix.engine.loads import Load
from grainmix.engine.overflow import first_loss, unbroken
from grainmix.engine.tables import PIECE
from grainmix.errors import GrainmixError, quote
from grainmix.formats.chunk import Chunk
from grainmix.hosts.placement import Hosts
from grainmix.loader.collators.repeats import mask_repeats
from grainmix.recipe.mixture import Mixture
from grainmix.state.settings import Settings


@dataclass(frozen=True)
class RowCollator:
    """Copies the tokens of each piece from where the record was read, straight into the batch."""

    hosts: Hosts
    provenance: bool
    pad_documents_to: int = 1

    def check(self, mixture: Mixture) -> None:
        check_one_kind(mixture, has_pairs=False)
        for entry in mixture.schedule:
            check_padding(self.pad_documents_to, entry.seq_len or 0)

    def measure(self, load: Load) -> None:
        """Points each piece at its record's tokens."""
        load.chunks = chunks = list(map(_of_usual_width, load.chunks))
        pieces = load.pieces
        counts = [len(chunk.starts) for chunk in chunks]
        starts = np.concatenate([chunk.starts for chunk in chunks], dtype=np.int64)
        stops = np.concatenate([chunk.stops for chunk in chunks], dtype=np.int64)
        ends, widths, ids, loss, documents = np.repeat(list(map(_addresses, chunks)), counts, 0).T
        assert ((starts >= 0) & (starts <= stops) & (stops <= ends)).all()
        pieces["stop"] = pieces["length"] = lengths = stops - starts
        pieces["id_bytes"], pieces["ids"] = widths, ids + starts * widths
        load.nbytes = int(lengths @ widths)
        if documents.any():
            is_packed = [flag for chunk in chunks for flag in _are_packed(chunk)]
            pieces["documents"] = np.where(is_packed, documents + starts, 0)
        if loss.any():
            pieces["loss"] = np.where(loss, loss + starts, 0)
            masks = [mask for chunk in chunks for mask in _masks(chunk)]
            pieces["first_loss"], pieces["unbroken"] = zip(*masks, strict=True)
        if load.source.decoder.source.has_answers:
            pieces["unbroken"] = lengths

    def collate(self, lanes: list[Rows], settings: Settings) -> dict[str, Any]:
        names = (*NAMES, "source_ids") if self.provenance else NAMES
        each = len(lanes[0].numbers)
        block = np.empty((len(names), len(lanes) * each, settings.width), np.int32)
        pieces, counts = lanes[0].pieces, [len(rows.pieces) for rows in lanes]
        if lanes[1:]:  # as integers, which NumPy joins far quicker than records
            pieces = np.concatenate([rows.pieces.view(np.int64) for rows in lanes]).view(PIECE)
        firsts = np.arange(0, len(lanes) * each, each).repeat(counts)
        ends = np.zeros(block.shape[1], np.int64)
        if (at := assemble(pieces, block, firsts, ends, lanes[0].source_ids)) >= 0:
            load = lanes[firsts[at] // each].loads[pieces[at]["load"]]
            raise GrainmixError(
                f"{load.where(pieces[at])}: it holds a value that is negative or over 2**31 - 1, "
                'which is no token id. Check the source\'s "dtype", or mend the record.'
            )
        for number, rows in enumerate(lanes):
            if rows.masked is not None:
                own = block[:, number * each : (number + 1) * each]
                mask_repeats(
                    rows.pieces, own[0], own[NAMES.index("targets_segmentation")], rows.masked
                )
        arrays = dict(zip(names, block, strict=True))
        for name in ("inputs", "targets") if settings.one_segment else ():
            arrays[f"{name}_segmentation"].clip(max=1, out=arrays[f"{name}_segmentation"])
            arrays[f"{name}_position"][:] = (
                np.arange(settings.width) * arrays["inputs_segmentation"]
            )
        return self.hosts.own_part(arrays, [rows.numbers for rows in lanes], settings.lanes)


def check_padding(multiple: int, seq_len: int) -> None:
    if seq_len % multiple:
        raise GrainmixError(
            f"pad_documents_to is {multiple:,}, which does not divide seq_len {seq_len:,}. Make "
            "seq_len a multiple of it."
        )


def check_one_kind(mixture: Mixture, has_pairs: bool) -> None:
    """Refuses a source of pairs among other sources, or another source among pairs."""
    for name in mixture.needed():
        if (mixture.leaves[name].chosen is not None) != has_pairs:
            raise GrainmixError(
                f"source {quote(name)}: preference pairs have arrays of their own, so they cannot "
                "share a Loader with other sources. Make a Loader for each kind, or use mix()."
            )


def _of_usual_width(chunk: Chunk) -> Chunk:
    """The copy takes uint16 and ids of four bytes. A value that is no id becomes -1."""
    if chunk.ids.dtype == np.uint16 or chunk.ids.itemsize == 4:
        return chunk
    if len(chunk.ids) > 2 * (chunk.stops - chunk.starts).sum():  # the rest may be on a disk
        spans = zip(chunk.starts.tolist(), chunk.stops.tolist(), strict=True)
        kept = np.concatenate([np.arange(*span) for span in spans])
        stops = (chunk.stops - chunk.starts).cumsum()
        parts = [None if a is None else a[kept] for a in (chunk.ids, chunk.loss, chunk.documents)]
        chunk = Chunk(stops - (chunk.stops - chunk.starts), stops, *parts)  # type: ignore[arg-type]
    narrow = chunk.ids.astype(np.int32)
    narrow[narrow != chunk.ids] = -1
    return chunk._replace(ids=narrow)


def _are_packed(chunk: Chunk) -> list[bool]:
    """Whether each record has several documents, whatever the others in its chunk have."""
    flags, spans = chunk.documents, zip(chunk.starts.tolist(), chunk.stops.tolist(), strict=True)
    return [flags is not None and bool(flags[start + 1 : stop].any()) for start, stop in spans]


def _masks(chunk: Chunk) -> list[tuple[int, int]]:
    """`first_loss` and `unbroken` of each record."""
    loss, documents = chunk.loss, chunk.documents
    if loss is None:
        return [(0, 0)] * len(chunk.starts)
    return [
        (
            first_loss(loss[span]),
            unbroken(loss[span], () if documents is None else np.flatnonzero(documents[span])),
        )
        for span in map(slice, chunk.starts.tolist(), chunk.stops.tolist())
    ]


def _addresses(chunk: Chunk) -> list[int]:
    ids, flags = chunk.ids, (chunk.loss, chunk.documents)
    assert ids.flags.c_contiguous
    assert ids.dtype.isnative
    assert all(f is None or (f.flags.c_contiguous and f.nbytes == len(ids)) for f in flags)
    places = [0 if array is None else array.ctypes.data for array in (ids, *flags)]
    return [len(ids), ids.itemsize, *places]
