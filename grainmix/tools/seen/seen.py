"""`grainmix.seen`."""

import itertools
import logging
import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing
from typing import Any

import numpy as np

from grainmix.recipe.load import MixtureLike, load_mixture
from grainmix.text.tokenizers.load import TokenizerLike, load_tokenizer
from grainmix.tools.history.checkpoints import RunLike, find_checkpoints
from grainmix.tools.seen.counting import COUNTS, Deliveries
from grainmix.tools.seen.lookup import entries_of, find_keys, find_places, shelves_of
from grainmix.tools.seen.spells import Past

log = logging.getLogger("grainmix")


def seen(
    run: RunLike,
    source: str | None,
    records: str | os.PathLike[str] | Iterable[str | int],
    key: str | None = None,
    steps: bool = False,
    *,
    replay: bool = True,
    item: str | None = None,
    mixture: MixtureLike | None = None,
    tokenizer: TokenizerLike | None = None,
    **arguments: Any,
) -> list[dict[str, Any]]:
    """Says how often a run trained on each of some records, up to its last checkpoint.

    Deliveries count whichever source made them. Each dict has these keys:

    - "record": the entry that was asked about. With a `key`, "places" lists the records that
      have it, and the counts are sums over those. "unsearched" names the sources whose keys could
      not be read, and whose deliveries are missing from the counts.
    - "times": how often the record, or a part of it, was in the batches that were not skipped.
    - "partly": how many of those times lack some of its tokens.
    - "skipped": how often it was in skipped batches only.
    - "unsure": further times that it may have been trained on, in steps that were not replayed.
    - With `steps`, "steps" lists the batches that had its tokens, and "between" the ranges of
      steps that had it or may have, and that were not replayed.

    Args:
        run: The folder of a run, of a step or of a data item, or what `get_state()` gave.
        source: A source or a group that has had the records' files. None looks in all sources.
        records: Places such as "part-0.parquet:17", or keys, or the path of a file that lists them.
        key: A field, such as "id". The entries of `records` are then values of this field.
        steps: Finds the steps too, by a replay.
        replay: If False, nothing is replayed.
        item: The name of the data item, if a step holds several iterators.
        mixture: Gives the paths of sources that have moved, and Python objects.
        tokenizer: Replaces the run's own, if that has moved or was a Python object.
        **arguments: Go to the `Loader` or to `mix()`, as `transforms=` and `vocab_size=` do.

    Examples:
        >>> from grainmix import mix
        >>> stream = iter(mix({"letters": {"data": list("abc")}}, shuffle=False))
        >>> _ = [next(stream) for _ in range(4)]
        >>> [record["times"] for record in seen(stream.get_state(), "letters", [0, 1, 2])]
        [2, 1, 1]
    """
    checkpoints, entries = find_checkpoints(run, item), entries_of(records, key)
    given = None if mixture is None else load_mixture(mixture)
    if tokenizer:
        arguments["tokenizer"] = load_tokenizer(tokenizer)
    counts = np.zeros((len(COUNTS), len(entries)), np.int64)
    names = [*["places", "unsearched"] * bool(key), *["steps", "between"] * steps]
    lists = {name: defaultdict[int, list[Any]](list) for name in names}
    with closing(Past(checkpoints[-1].read(), given, arguments)) as past:
        shelves = shelves_of(past, source)
        if key:
            unsearched = find_keys(shelves, entries, key)
            lists["unsearched"].default_factory = unsearched.copy
        else:
            find_places(shelves, entries)
        for shelf in (shelf for shelf in shelves if shelf.entries):
            indices, rows = np.unique(shelf.indices, return_inverse=True)
            found = Deliveries(checkpoints, shelf, indices, given, steps, replay)
            for cause, stretch in itertools.islice(found.refusals.items(), 3):
                log.warning("warning: steps %s:%s are not replayed: %s", *stretch, cause)
            for total, own in zip(counts, found.counts.values(), strict=True):
                np.add.at(total, shelf.entries, own[rows])
            for at, row in zip(shelf.entries, rows.tolist(), strict=True) if names else ():
                if key:
                    lists["places"][at].append(shelf.place(int(indices[row])))
                if steps:
                    lists["steps"][at] = sorted({*lists["steps"][at], *found.steps[row]})
                    lists["between"][at] = sorted([*lists["between"][at], *found.between[row]])
    columns = [
        *counts.tolist(),
        *([own[at] for at in range(len(entries))] for own in lists.values()),
    ]
    keys = ("record", *COUNTS, *names)
    return [dict(zip(keys, values, strict=True)) for values in zip(entries, *columns, strict=True)]
