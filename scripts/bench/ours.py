"""grainmix as an entrant. Only released names are used here, so the release can run it too."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import grainmix
from bench.race import Batches

ROWS, SEQ_LEN = 32, 2048


def real_tokens(batch: Mapping[str, Any]) -> int:
    return int(np.count_nonzero(batch["inputs_segmentation"]))


def loader(mixture: Any, **options: Any) -> Any:
    shape = {"global_batch_size": ROWS, "seq_len": SEQ_LEN, "host_index": 0, "host_count": 1}
    options = shape | options
    return grainmix.Loader(mixture, **options)


def ours(mixture: Any, with_state: bool = False, **options: Any) -> Batches:
    with iter(loader(mixture, **options)) as batches:
        for batch in batches:
            if with_state:
                batches.get_state()
            yield real_tokens(batch)


def first_batch(dataset: Any, state: Any = None) -> None:
    with iter(dataset) as batches:
        if state:
            batches.set_state(state)
        next(batches)


@contextmanager
def empty_cache() -> Iterator[Path]:
    """A cache folder of its own, as a new host has."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, GRAINMIX_CACHE=folder),
    ):
        yield Path(folder)


def cold_passes(sources: Mapping[str, Any], **keys: Any) -> Batches:
    """Each element is a whole pass, by a new loader with an empty cache."""
    while True:
        with empty_cache():
            tokens = sum(ours({"sources": sources, "max_epochs": 1, **keys}))
        yield tokens
