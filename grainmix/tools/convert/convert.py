"""`convert`: plain text, or files of any format, to ArrayRecord shards."""

import dataclasses
import glob
import os
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any

from grainmix.errors import GrainmixError, listing, one_of, printable, whole_number
from grainmix.formats.partitions import fields_of
from grainmix.progress import progress
from grainmix.recipe.source import Source
from grainmix.storage import fs
from grainmix.storage.paths import expand
from grainmix.text.reading import Reading
from grainmix.text.tokenizers.load import TokenizerLike, load_tokenizer
from grainmix.tools.convert.encode import CHAT_NEEDS_MASK, RecordEncoder
from grainmix.tools.convert.folder import PATTERN, Folder
from grainmix.tools.convert.inputs import FORMATS, TEXT_UNITS, Input, find_inputs, read_records
from grainmix.tools.convert.shards import BLOCK_BYTES, Assignment, Sharder
from grainmix.tools.convert.spread import spread

PathLike = str | os.PathLike[str]

_VERSION = 1
"""The version of the record encoding and shard boundaries. A folder never mixes two versions."""


@dataclasses.dataclass(frozen=True)
class Conversion:
    """What this part of a conversion has made, in this run and in earlier ones."""

    entry: dict[str, str]
    """The source's entry for a mixture, without its weight."""
    shards: tuple[str, ...]
    kept: int
    """How many of the shards an earlier run had finished."""
    records: int
    tokens: int | None
    """None where the shards hold text."""
    bad_records: int
    fields: tuple[str, ...]
    """The names of the fields in the first record written."""


def convert(
    inputs: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    format: str | None = None,
    dtype: str | None = None,
    separator: int | None = None,
    field: str | None = None,
    prompt: str | None = None,
    completion: str | None = None,
    messages: str | None = None,
    allow_unused: Sequence[str] | None = None,
    text_unit: str = "line",
    tokenizer: TokenizerLike | None = None,
    add_bos: bool = True,
    add_eos: bool = True,
    raw: bool = False,
    compress: bool = True,
    shard_mb: float = 256,
    part: tuple[int, int] = (0, 1),
    workers: int | None = None,
    on_bad_record: str = "raise",
    max_bad_records: int = 1000,
    overwrite: bool = False,
    executor: Executor | None = None,
) -> Conversion:
    """Converts files to ArrayRecord shards, keeping the records' order, as `grainmix convert` does.

    After a kill, call it again: finished shards are kept.

    Args:
        inputs: A file, a folder or a pattern, or a list of them.
        out: The folder for the shards.
        format: The format of the inputs, where their names do not tell.
        dtype: The type of an id, for token files that do not record it.
        separator: The id that ends each document, for token files without an index.
        field: Keep only this field.
        prompt: Keep only this field and `completion`.
        completion: The field that goes with `prompt`.
        messages: Keep only this field of chats, and their tools.
        allow_unused: As for a source: the parts of a record that tokenizing may leave out.
        text_unit: What a record of a plain text file is: a "line", a "paragraph" or a "file".
        tokenizer: As for `Loader`. With a tokenizer, the shards hold ids in place of text.
        add_bos: Whether text gets the tokenizer's BOS.
        add_eos: Whether text gets the tokenizer's EOS.
        raw: Store bare ids, which are quicker to decode. MaxText cannot read them.
        compress: Whether records are compressed with zstd.
        shard_mb: How many megabytes of input go into each shard.
        part: `(i, n)` does part i of n, counted from 0, for a job array.
        workers: How many processes convert. The default is one for each core.
        on_bad_record: "raise", or "skip" to skip and count records that cannot be read.
        max_bad_records: How many bad records each part may skip.
        overwrite: Delete the shards of another conversion in `out`.
        executor: Makes the shards, for example on a Dask cluster.

    Examples:
        >>> done = convert("crawl/*.jsonl.zst", "data/web", tokenizer="bytes")  # doctest: +SKIP
        >>> mixture = {"web": {**done.entry, "weight": 1}}  # doctest: +SKIP
    """
    patterns = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    _check(shard_mb, part)
    one_of("format", format or FORMATS[0], FORMATS)
    one_of("text_unit", text_unit, TEXT_UNITS)
    skips = one_of("on_bad_record", on_bad_record, ("raise", "skip")) == "skip"
    max_bad_records = whole_number("max_bad_records", max_bad_records, 0) * skips
    named = {"field": field, "prompt": prompt, "completion": completion, "messages": messages}
    _check_fields(named, tokenizer is not None, raw)
    files = find_inputs([os.fspath(pattern) for pattern in patterns], format)
    reading = Reading(False, load_tokenizer(tokenizer), add_bos, add_eos)

    given = {"dtype": dtype, "separator": separator}
    layout = {key: value for key, value in given.items() if value is not None}

    def encoder_for(names: dict[str, Any]) -> RecordEncoder:
        keys = {**names, **layout, "allow_unused": tuple(allow_unused or ())}
        return RecordEncoder(Source(path=(files[0].path,), **keys), reading, raw)

    encoder = encoder_for(named)
    first = _first_record(files, text_unit, encoder.source)
    if encoder.writes_tokens:
        encoder = encoder_for({**named, "field": encoder.default_field(*first)})
    shard_bytes = max(1, int(shard_mb * (1 << 20)))
    plan = {
        "version": _VERSION,
        "inputs": files,
        **named,
        **layout,
        "text_unit": text_unit,
        "tokenizer": reading.tokenizer and [reading.tokenizer.identity, add_bos, add_eos],
        "raw": raw,
        "compress": compress,
        "shard_mb": float(shard_mb),
    }
    assignment = Assignment.of(files, shard_bytes, *part)
    partitions = fields_of([file.path for file in files], files[0].format)
    if workers is None:
        workers = _cores() if assignment.size > BLOCK_BYTES else 0
    path = fs.absolute(expand(out)).removesuffix("/")
    try:
        folder = Folder(path, plan, overwrite)
        sharder = Sharder(
            folder,
            encoder,
            text_unit,
            shard_bytes,
            compress,
            max_bad_records,
            assignment,
            partitions,
        )
        with progress("Converting", assignment.size, in_bytes=True) as advance:
            if executor is None:
                sharder.run(whole_number("workers", workers, 0), advance)
            else:
                spread(sharder, executor, advance)
        folder.mark_finished(Assignment.of(files, shard_bytes, 0, 1).groups)
    except OSError as error:
        raise GrainmixError(
            f"{printable(path)} cannot be written ({printable(error)}). Check the path and the "
            "free space, then run this again: finished shards are kept."
        ) from error

    receipts = dict(sorted(sharder.receipts.items()))
    entry = {key: name for key, name in named.items() if name and not raw}
    return Conversion(
        entry={"path": os.path.join(glob.escape(path), PATTERN), **entry},
        shards=tuple(folder.shard_path(s) for s, r in receipts.items() if r.records),
        kept=sharder.kept,
        records=sum(receipt.records for receipt in receipts.values()),
        tokens=sum(r.tokens for r in receipts.values()) if encoder.writes_tokens else None,
        bad_records=sum(receipt.bad_records for receipt in receipts.values()),
        fields=tuple(encoder.fields(*first)),
    )


def _check(shard_mb: float, part: tuple[int, int]) -> None:
    if not 0 < shard_mb < 1 << 30:
        raise GrainmixError(f"shard_mb is {shard_mb!r}. Give a size above 0, such as 256.")
    index, count = part
    if whole_number("the part's index", index, 0) >= whole_number("the number of parts", count):
        raise GrainmixError(
            f"there is no part {index}/{count}. Parts count from 0: give 0/{count} to "
            f"{count - 1}/{count}."
        )


def _check_fields(named: dict[str, str | None], tokenized: bool, raw: bool) -> None:
    given = [key for key, name in named.items() if name is not None]
    if given not in ([], ["field"], ["prompt", "completion"], ["messages"]):
        raise GrainmixError(
            f"got {' and '.join(f'--{key}' for key in given)}. Give --field, or --prompt with "
            "--completion, or --messages."
        )
    if "messages" in given and (tokenized or raw):
        raise GrainmixError(CHAT_NEEDS_MASK)
    if "prompt" in given and raw:
        raise GrainmixError("a raw record cannot tell a prompt from a completion. Leave out --raw.")


def _first_record(files: Sequence[Input], text_unit: str, keys: Source) -> tuple[str, Any]:
    """The format of the first file that has a record, and that record as stored."""
    for file in files:
        for _, raw, _ in read_records(file, text_unit, lambda _: None, keys):
            return file.format, raw
    where = listing([file.path for file in files], 3) or "the inputs"
    raise GrainmixError(f"there are no records in {where}. Check the paths.")


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
