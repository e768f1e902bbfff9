"""Which records were in a batch."""

import os
from contextlib import closing
from typing import Any

import numpy as np

from grainmix.formats.records import Record, Tokens
from grainmix.recipe.load import MixtureLike, load_mixture
from grainmix.text.pairs import pair_in
from grainmix.text.tokenizer import Tokenizer, TokenizerLike, load_tokenizer
from grainmix.tools.history.checkpoints import find_checkpoints
from grainmix.tools.history.rebuild import quiet
from grainmix.tools.history.replay import Replay, find_route


def trace(
    checkpoints: str | os.PathLike[str],
    step: int,
    *,
    item: str | None = None,
    mixture: MixtureLike | None = None,
    tokenizer: TokenizerLike | None = None,
    assume_unchanged: bool = False,
    verify: bool = False,
    **arguments: Any,
) -> dict[str, Any]:
    """Replays a past batch and lists its pieces as JSON data, as `grainmix trace` does.

    Args:
        checkpoints: The folder of a run, of a step or of a data item.
        step: The number of the batch, counted from 0.
        item: The name of the data item, if a step holds several iterators.
        mixture: Gives the paths of sources that have moved, and Python objects.
        tokenizer: Decodes the tokens. By default the run's own.
        assume_unchanged: Allows a step past the last checkpoint, where no log reaches.
        verify: Replays on to the next checkpoint, and compares. A `mix()` is always verified,
            since its checkpoints do not tell whether it had a `length` function.
        **arguments: Go to the `Loader` or to `mix()`.

    Examples:
        >>> pieces = trace("checkpoints", 30)["pieces"]  # doctest: +SKIP
        >>> {(piece["source"], piece["index"]) for piece in pieces}  # doctest: +SKIP
    """
    route = find_route(find_checkpoints(checkpoints, item), step, assume_unchanged)
    settings = route.next_checkpoint.run.settings
    decoder = load_tokenizer(tokenizer or settings.tokenizer_name)
    if decoder:
        arguments["tokenizer"] = decoder
    given = None if mixture is None else load_mixture(mixture)
    is_logged = route.next_checkpoint.step > step
    verify = is_logged and (verify or settings.kind == "records")
    pieces = []
    with quiet(), closing(Replay(route, given, **arguments)) as replay:
        replay.go_to(step)
        for host, element in zip(replay.hosts, replay.take(), strict=True):
            for at, origin in enumerate(host.origins() if element is not None else ()):
                if settings.max_prompt_length:
                    value = pair_in(element, origin.row)
                elif settings.kind == "rows":
                    stop = origin.column + origin.stop - origin.first
                    value = element["inputs"][origin.row, origin.column : stop]
                else:
                    value = (element if isinstance(element, Record) else element[at]).value
                pieces.append(origin._asdict() | _content(value, decoder))
        if verify:
            replay.verify()
    return {
        "step": step,
        "replayed_from": route.base and {"step": route.base.step, "checkpoint": route.base.folder},
        "changes": [
            {"step": change.step, "cause": change.cause, "summary": change.summary}
            for change in route.changes[1:]
            if change.step <= step
        ],
        "skipped": any(0 <= step - c.step < c.skipped for c in route.next_checkpoint.run.log),
        "assumed_unchanged": not is_logged,
        "verified": verify,
        "pieces": pieces,
    }


def _content(value: Any, tokenizer: Tokenizer | None) -> dict[str, Any]:
    """Text where there is some to be had, and otherwise ids."""
    value = value.ids if isinstance(value, Tokens) else value
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iu":
        text = tokenizer.decode(value.tolist()) if tokenizer else None
        return {"text": text, "ids": value.tolist() if text is None else None}
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    return {"text": str(value), "ids": None}
