"""Packing each split of a manifest, or reusing its packed file."""

import logging
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from grainmix.errors import GrainmixError, listing, one_of, printable, quote, whole_number
from grainmix.recipe.lists import SPLITS
from grainmix.recipe.load import MixtureLike, load_splits
from grainmix.state.settings import OVERFLOWS, Settings
from grainmix.storage import fs
from grainmix.storage.cache import cache_folder, cannot_write
from grainmix.storage.paths import expand
from grainmix.text.reading import Reading
from grainmix.text.tokenizers.load import TokenizerLike, load_tokenizer
from grainmix.text.transform import Transforms, checked_transforms
from grainmix.tools.pack.file import Packed, have_same_rows, read_summary, write_rows
from grainmix.tools.pack.fitting import lay_out
from grainmix.tools.pack.spill import Spill
from grainmix.tools.pack.split import SplitToPack

log = logging.getLogger("grainmix")

_MOST = 1 << 30
_LOSSES = {
    "truncated_records": "longer than a row, and truncated",
    "dropped_records": "empty or too long, and dropped",
    "bad_records": "bad, and skipped",
}


def pack(
    mixture: MixtureLike,
    out: str | os.PathLike[str] | None = None,
    *,
    seq_len: int,
    size: int | None = None,
    seed: int = 0,
    split: str | None = None,
    tokenizer: TokenizerLike | None = None,
    add_bos: bool = True,
    add_eos: bool = True,
    vocab_size: int | None = None,
    transforms: Transforms | None = None,
    field: str | None = None,
    prompt: str | None = None,
    completion: str | None = None,
    messages: str | None = None,
    overflow: str = "split",
    max_segments_per_seq: int | None = None,
    on_bad_record: str = "raise",
    max_bad_records: int = 1000,
    workers: int = 0,
    version: str | None = None,
    overwrite: bool = False,
) -> dict[str, Packed]:
    """Blends each split and packs it into a Parquet file, which a `Loader` takes as a source.

    A file that was packed from the same data in the same way is reused. Many processes may call
    this at once: on a disk, one packs and the others wait.

    Args:
        mixture: A Megatron manifest, or any other mixture, which is then one split.
        out: The folder for train.parquet and the others. By default they go to the cache.
        seq_len: Tokens in a row.
        size: How many records to draw for `split`, or else for "train". Any other split has
            as many records as its sources together.
        seed: Decides which records are drawn, and the order of the rows.
        split: Pack only this one of "train", "valid" and "test".
        tokenizer: For text records, as for `Loader`.
        add_bos: Whether text gets the tokenizer's BOS.
        add_eos: Whether text gets the tokenizer's EOS.
        vocab_size: An id at or above it is a bad record. The default is the tokenizer's size.
        transforms: The functions that sources name as their `transform`, by those names.
        field: The field of text or tokens, for sources that name no fields.
        prompt: The field of the prompt, for sources that name no fields.
        completion: The field that goes with `prompt`.
        messages: The field of a chat, for sources that name no fields.
        overflow: What to do with a record longer than a row: "split", "truncate" or "drop".
            Under "split", a long answer is refused.
        max_segments_per_seq: The most pieces in a row.
        on_bad_record: "raise", or "skip" to skip and count records that cannot be read.
        max_bad_records: How many bad records may be skipped in one source.
        workers: How many processes read, transform and tokenize. With 0, this process does.
        version: Your label for data, transforms and tokenizers that are Python objects. Change it
            when they change. Without it, a mixture with such an object is packed every time.
        overwrite: Lets a packed file in `out` be replaced by one with other rows.

    Examples:
        >>> train = pack("sft.json", seq_len=4096, tokenizer="bytes")["train"]  # doctest: +SKIP
        >>> loader = Loader(train.path, global_batch_size=8, seq_len=4096)  # doctest: +SKIP
    """
    named = {"field": field, "prompt": prompt, "completion": completion, "messages": messages}
    names = {key: name for key, name in named.items() if name is not None}
    if list(names) not in ([], ["field"], ["prompt", "completion"], ["messages"]):
        raise GrainmixError(
            f"got {listing(names)}. Give field, or both prompt and completion, or messages."
        )
    skips = one_of("on_bad_record", on_bad_record, ("raise", "skip")) == "skip"
    bad_records = whole_number("max_bad_records", max_bad_records, 0) * skips
    settings = Settings(
        kind="rows",
        seed=None,
        lanes=1,
        seq_len=_count("seq_len", seq_len),
        overflow=one_of("overflow", overflow, OVERFLOWS),
        max_segments_per_seq=_optional("max_segments_per_seq", max_segments_per_seq),
    )
    workers = whole_number("workers", workers, least=0)
    splits = load_splits(mixture, None if split is None else one_of("split", split, SPLITS))
    sizes = {split or "train": _optional("size", size)}
    if size is not None and not sizes.keys() <= splits.keys():
        raise GrainmixError('size is for split "train", which has no data. Name a split.')
    reading = Reading(
        whole=True,
        tokenizer=load_tokenizer(tokenizer),
        add_bos=bool(add_bos),
        add_eos=bool(add_eos),
        vocab_size=vocab_size,
        transforms=checked_transforms(transforms),
        seed=whole_number("seed", seed, least=0),
        only_tokens=True,
    )
    label = None if version is None else str(version)
    wanted = [
        SplitToPack(
            name, blend.with_fields(names), sizes.get(name), reading, settings, bad_records, label
        )
        for name, blend in splits.items()
    ]
    files = [each.files() for each in wanted]  # a wrong path fails before any work
    results = {}
    for each, found in zip(wanted, files, strict=True):
        results[each.name] = packed = _pack_split(each, found, out, workers, overwrite)
        _warn(each.name, packed)
    return results


def _optional(name: str, value: int | None) -> int | None:
    return None if value is None else _count(name, value)


def _count(name: str, value: int) -> int:
    if (number := whole_number(name, value)) > _MOST:
        raise GrainmixError(f"{name} is {number:,}, over the limit of {_MOST:,}. Lower it.")
    return number


def _pack_split(
    split: SplitToPack,
    files: Mapping[str, Any],
    out: str | os.PathLike[str] | None,
    workers: int,
    overwrite: bool,
) -> Packed:
    key = split.key(files)
    if out is None:
        path = f"{cache_folder()}/packed/{split.name}-{key}.parquet"
    else:
        path = os.path.join(fs.absolute(expand(out)), f"{split.name}.parquet")
    try:
        if (found := read_summary(path)) and found.key == key:
            return found
        with fs.exclusive(path):
            if (found := read_summary(path)) and found.key == key:
                return found
            if out is not None and fs.exists(path):
                _check_is_packed(path, found, files)
            if found and not overwrite:
                return _confirm(found, split, files, workers)
            with fs.replacing(path) as draft:
                return _build(split, files, workers, key, path, draft)
    except OSError as error:
        if out is None:
            raise cannot_write(Path(path).parent, error) from error
        raise GrainmixError(
            f"cannot write {printable(path)} ({printable(error.strerror or error)}). Choose a "
            "folder that you can write and that has room."
        ) from error


def _check_is_packed(path: str, found: Packed | None, files: Mapping[str, Any]) -> None:
    for name, stamps in files.items():
        if fs.resolved(path) in (file for file, _, _ in stamps):
            raise GrainmixError(
                f"{printable(path)} is a file of source {quote(name)}, and would be replaced. "
                "Pack into another folder."
            )
    if found is None:
        raise GrainmixError(
            f"{printable(path)} would be replaced, and is damaged or not from grainmix pack. "
            "Delete it, or pack into another folder."
        )


def _confirm(found: Packed, split: SplitToPack, files: Mapping[str, Any], workers: int) -> Packed:
    """Returns a file with another key if packing gives its rows again, as after data has moved."""
    ours = split.summary()
    if all(found.settings.get(key) == ours[key] for key in ("seq_len", "size", "seed")):
        folder = None if fs.is_remote(found.path) else os.path.dirname(found.path)
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".") as draft:
            _build(split, files, workers, found.key, found.path, Path(draft.name))
            if have_same_rows(found.path, draft.name):
                return found
    raise GrainmixError(
        f"{printable(found.path)} was packed from other data or with other settings, and a run "
        "may need it. Pack into another folder, or replace it with --overwrite (overwrite=True)."
    )


def _build(
    split: SplitToPack, files: Mapping[str, Any], workers: int, key: str, path: str, draft: Path
) -> Packed:
    """Writes the file `draft`, which is meant for `path`."""
    from grainmix.tools.pack.gather import gather  # imports Grain, which reuse need not wait for

    with tempfile.TemporaryFile(buffering=1 << 20, dir=draft.parent) as scratch:
        spill = Spill(scratch)
        sources = gather(split, spill, workers)
        if split.files() != files:
            raise GrainmixError(
                f"split {quote(split.name)}: its files changed while they were read. Pack it "
                "again once they are complete."
            )
        lengths = spill.table()["length"]
        if not len(lengths):
            raise GrainmixError(
                f"split {quote(split.name)}: all records were empty, bad or too long. Check "
                "the fields, or allow longer rows."
            )
        width, most = split.settings.width, split.settings.max_segments_per_seq
        layout = lay_out(lengths, width, most, split.reading.seed)
        tokens = int(lengths.sum())
        fill = tokens / (layout.rows * width)
        packed = Packed(path, False, key, layout.rows, tokens, fill, sources, split.summary())
        write_rows(draft, packed, spill, layout)
    return packed


def _warn(split: str, packed: Packed) -> None:
    """Warns of repeated and lost records, also for a reused file that someone else packed."""
    for name, stats in packed.sources.items():
        who = f"split {quote(split)}, source {quote(name)}"
        if stats["passes"] > 1:
            log.warning("%s makes %.2f passes, repeating its records", who, stats["passes"])
        for key, cause in _LOSSES.items():
            if count := stats[key]:
                records = "1 record was" if count == 1 else f"{count:,} records were"
                log.warning("%s: %s %s (%s)", who, records, cause, key)
