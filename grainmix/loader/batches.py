"""From the lanes' rows to the batch that a `Loader` delivers."""

import functools
from typing import Any

import numpy as np

from grainmix.engine.arrays import NAMES, assemble
from grainmix.engine.lane import Rows
from grainmix.errors import GrainmixError
from grainmix.hosts.placement import Hosts
from grainmix.state.settings import Settings


def make_batch(
    hosts: Hosts, provenance: bool, layout: Any, lanes: list[Rows], settings: Settings
) -> dict[str, Any]:
    """This host's rows as NumPy arrays, or with a `sharding` the global batch on its devices.

    Args:
        layout: None, or a function that turns the usual six arrays into other arrays.
    """
    names = (*NAMES, "source_ids") if provenance else NAMES
    each, seq_len = len(lanes[0].numbers), settings.seq_len or 0
    hosts, sharding = hosts.resized(each * settings.lanes), hosts.sharding
    block = np.empty((len(names), len(lanes) * each, seq_len), np.int32)
    for number, rows in enumerate(lanes):
        at = assemble(rows.pieces, block, number * each, each, rows.source_ids)
        if at >= 0:
            source, index = rows.feeds[rows.pieces["feed"][at]].window.source, rows.pieces["index"]
            file, local = source.locate(index[at])
            raise GrainmixError(
                f"{source.file(file)}, record {local:,}: it holds a value that is negative or over "
                '2**31 - 1, which is no token id. Check the source\'s "dtype", or mend the record.'
            )
    if block.shape[1] > len(hosts.rows):  # the host shares a lane with another
        numbers = np.concatenate([rows.numbers for rows in lanes])
        block = block.take(numbers.searchsorted(hosts.rows), axis=1)
    arrays = dict(zip(names, block, strict=True))
    if layout:
        arrays = layout(arrays)
    if sharding is None:
        return arrays

    import jax

    def part(array: Any, index: tuple[slice, slice]) -> Any:
        start, stop, _ = index[0].indices(len(hosts.lowest))
        at = int(np.searchsorted(hosts.rows, start))
        return array[at : at + stop - start, index[1]]

    return {
        name: jax.make_array_from_callback(
            (len(hosts.lowest), array.shape[1]), sharding, functools.partial(part, array)
        )
        for name, array in arrays.items()
    }
