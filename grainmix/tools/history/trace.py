"""Which records were in some batches of a run."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from grainmix.errors import GrainmixError, listing, quote, suggest, whole_number
from grainmix.formats.records import Record, Tokens
from grainmix.loader.collators.pairs import pair_in
from grainmix.recipe.load import MixtureLike, load_mixture
from grainmix.recipe.selection import Exclude
from grainmix.state.settings import Settings
from grainmix.text.tokenizers.interface import Tokenizer
from grainmix.text.tokenizers.load import TokenizerLike, load_tokenizer
from grainmix.tools.history.checkpoints import RunLike, find_checkpoints
from grainmix.tools.history.lists import write_lists
from grainmix.tools.history.rebuild import quiet
from grainmix.tools.history.replay import Replay
from grainmix.tools.history.route import find_route
from grainmix.tools.history.stored import StoredFields


def trace(
    checkpoints: RunLike,
    step: int | range,
    *,
    ids: bool = False,
    show: str | Sequence[str] = (),
    sources: str | Sequence[str] = (),
    exclude_to: str | os.PathLike[str] | None = None,
    key: str | None = None,
    item: str | None = None,
    mixture: MixtureLike | None = None,
    tokenizer: TokenizerLike | None = None,
    assume_unchanged: bool = False,
    verify: bool = False,
    **arguments: Any,
) -> dict[str, Any]:
    """Replays past batches and lists their pieces as JSON data, as `grainmix trace` does.

    Args:
        checkpoints: The folder of a run, of a step or of a data item, or a state.
        step: The number of a batch, counted from 0, or a `range` of them.
        ids: Gives each piece its token ids, under "ids".
        show: Stored fields or attributes, which each piece then has under "fields".
        sources: Leaves out the pieces of all other sources.
        exclude_to: Adds the records to this file, a list for `exclude.records`. With several
            sources, each gets a file that has the source's name before the ending.
        key: The field by which that list names records. The default is the source's own
            `exclude.key`, or with none the record's place.
        item: The name of the data item, if a step holds several iterators.
        mixture: Gives the paths of sources that have moved, and Python objects.
        tokenizer: Decodes the tokens. By default the run's own.
        assume_unchanged: Allows a step past the last checkpoint, where no log reaches.
        verify: Replays on to the next checkpoint, and compares. A `mix()` is always verified,
            since its checkpoints do not tell whether it had a `length` function.
        **arguments: Go to the `Loader` or to `mix()`, as `transforms=` does.

    Examples:
        >>> pieces = trace("checkpoints", range(30, 35), show="url")["pieces"]  # doctest: +SKIP
        >>> {piece["fields"]["url"] for piece in pieces}  # doctest: +SKIP
    """
    steps = _as_range(step)
    show, sources = (
        [names] if isinstance(names, str) else names or () for names in (show, sources)
    )
    if key and exclude_to is None:
        raise GrainmixError("a key is for the list that is written. Add --exclude-to FILE.")
    route = find_route(find_checkpoints(checkpoints, item), steps, assume_unchanged)
    run = route.next_checkpoint.run
    decoder = load_tokenizer(tokenizer or run.settings.tokenizer_name)
    if decoder:
        arguments["tokenizer"] = decoder
    given = None if mixture is None else load_mixture(mixture)
    is_logged = route.next_checkpoint.step > steps[-1]
    verify = is_logged and (verify or run.settings.kind == "records")
    pieces, keys, listed, entries = [], {}, {}, defaultdict(list)
    with (
        quiet(),
        closing(Replay(route, given, **arguments)) as replay,
        closing(StoredFields(show)) as stored,
    ):
        for name in set(sources) - replay.data.names:
            hint = suggest(name, replay.data.names)
            raise GrainmixError(f"the run has no source {quote(name)}. {hint}")
        has_content = bool(ids or decoder) or run.settings.kind == "records"
        if is_logged and replay.step < steps[0]:  # past the log, a record could be bad by its ids
            replay.go_to(steps[0])
        if has_content or not is_logged:
            replay.read_tokens()
        for number in steps:
            replay.go_to(number)
            for piece, value in _pieces(replay, run.settings, has_content):
                name, entry = replay.data.latest(piece["source"])
                if sources and name not in sources and piece["source"] not in sources:
                    continue
                where = (replay.source(piece["source"]), replay.data.mixture.folder)
                piece |= _content(value, decoder, ids) | {"fields": stored.shown(*where, piece)}
                pieces.append({"step": number, **piece})
                if exclude_to is not None:
                    nearest = next(iter(entry.exclude), Exclude())
                    field = keys[name] = key or nearest.key or None
                    listed[name] = nearest.records
                    entries[name].append(
                        stored.key(*where, piece, field) if field else piece["place"]
                    )
        if verify := verify or (is_logged and replay.data.is_unchecked):
            replay.verify()
        stored.check_all_were_found()
    if exclude_to is not None and not entries:
        raise GrainmixError(f"these batches hold no record of {listing(sources)}. Try other steps.")
    skipped = [n for n in steps if any(0 <= n - c.step < c.skipped for c in run.log)]
    lists = [] if exclude_to is None else write_lists(os.fspath(exclude_to), entries, keys)
    for written in lists:
        own = listed[written["source"]]
        is_same = isinstance(own, str) and os.path.basename(own) == os.path.basename(
            written["file"]
        )
        written["source_has_another"] = bool(own) and not is_same
    return {
        "step": steps.start,
        "stop": steps.stop,
        "replayed_from": route.base and {"step": route.base.step, "checkpoint": route.base.folder},
        "changes": [
            {"step": change.step, "cause": change.cause, "summary": change.summary}
            for change in route.changes[1:]
            if change.step < steps.stop
        ],
        "skipped": bool(skipped),
        "skipped_steps": skipped,
        "assumed_unchanged": not is_logged,
        "verified": verify,
        "pieces": pieces,
        "lists": lists,
    }


def _as_range(step: int | range) -> range:
    if not isinstance(step, range):
        return range(first := whole_number("step", step, least=0), first + 1)
    if not (0 <= step.start < step.stop and step.step == 1):
        raise GrainmixError(
            f"step is {step!r}. Give a first step, and a larger one to stop before: range(30, 35)."
        )
    return step


def _pieces(
    replay: Replay, settings: Settings, has_content: bool
) -> Iterator[tuple[dict[str, Any], Any]]:
    """Takes the next batch, and gives the place and the content of each piece of it."""
    for host, element in zip(replay.hosts, replay.take(), strict=True):
        for at, origin in enumerate(host.origins() if element is not None else ()):
            if not has_content:
                value = None
            elif settings.has_pairs:
                value = pair_in(element, origin.row)
            elif settings.kind == "rows":
                stop = origin.column + origin.stop - origin.first
                value = element["inputs"][origin.row, origin.column : stop]
            else:
                value = (element if isinstance(element, Record) else element[at]).value
            place = replay.data.place(origin.source, origin.index)
            yield origin._asdict() | {"place": place}, value


def _content(value: Any, tokenizer: Tokenizer | None, with_ids: bool) -> dict[str, Any]:
    """Text where there is some to be had, and ids on request."""
    value, ids = value.ids if isinstance(value, Tokens) else value, None
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iu":
        ids = value.tolist()
        value = tokenizer.decode(ids) if tokenizer else None
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    return {"text": None if value is None else str(value)} | ({"ids": ids} if with_ids else {})
