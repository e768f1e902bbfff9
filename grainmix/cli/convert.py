"""`grainmix convert`."""

import dataclasses
import json
import os
import re
from typing import Annotated

import typer

import grainmix
from grainmix.cli.index import Dtype, FormatName, Scheduler, Separator
from grainmix.cli.output import AsJson, print_json, say
from grainmix.cli.shared import count_option, flag, option
from grainmix.tools.cluster import connect
from grainmix.tools.words import count


def convert(
    inputs: Annotated[list[str], typer.Argument(help="Files, folders or patterns.")],
    out: Annotated[str, option("The folder for the shards.", "FOLDER")],
    format: FormatName = None,
    dtype: Dtype = None,
    separator: Separator = None,
    field: Annotated[str | None, option("Keep only this field.", "NAME")] = None,
    prompt: Annotated[str | None, option("Keep this field as the prompt.", "NAME")] = None,
    completion: Annotated[str | None, option("Keep this field as completion.", "NAME")] = None,
    messages: Annotated[str | None, option("Keep this field as a chat.", "NAME")] = None,
    allow_unused: Annotated[
        list[str] | None, option("With --tokenizer, a part of a record to leave out.", "NAME")
    ] = None,
    text_unit: Annotated[str, option("A record of plain text: line, paragraph or file.")] = "line",
    tokenizer: Annotated[str | None, option('Store tokens: "bytes", a file or a hub name.')] = None,
    add_bos: Annotated[bool, option("Put the tokenizer's BOS before each text.")] = True,
    add_eos: Annotated[bool, option("Put the tokenizer's EOS after each text.")] = True,
    raw: Annotated[bool, flag("--raw", "Store bare tokens: quicker, but not for MaxText.")] = False,
    compress: Annotated[bool, option("Compress each record with zstd.")] = True,
    shard_mb: Annotated[float, option("MB of input for each shard.", "MB")] = 256,
    part: Annotated[str, option("Do part I of N, counting from 0.", "I/N")] = "0/1",
    workers: Annotated[int | None, option("Processes. By default, one per core.", "N")] = None,
    on_bad_record: Annotated[str, option("For an unreadable record: raise or skip.")] = "raise",
    max_bad_records: Annotated[int, count_option("The most bad records to skip.", 0)] = 1000,
    overwrite: Annotated[bool, flag("--overwrite", "Delete another conversion's shards.")] = False,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
) -> None:
    """Convert plain text, or files of any format, to ArrayRecord shards.

    JSON and text may be compressed with gzip, zstd, bzip2 or xz. After a kill, run the same
    command again: finished shards are kept.

    \b
    Examples:
      grainmix convert 'crawl/*.jsonl.zst' --out data/web
      grainmix convert books.parquet --out data/books --tokenizer openai-community/gpt2
    """
    options = {key: value for key, value in locals().items() if key not in ("as_json", "scheduler")}
    if not (numbers := re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", part)):
        raise typer.BadParameter("give it as I/N, such as 0/8.", param_hint="--part")
    options["part"] = _, parts = tuple(map(int, numbers.groups()))
    with connect(scheduler) as executor:
        done = grainmix.convert(**options, executor=executor)
    if as_json:
        print_json(dataclasses.asdict(done))
        return
    tokens = "" if done.tokens is None else f" ({count(done.tokens, 'token')})"
    kept = f", {done.kept:,} of them from an earlier run" if done.kept else ""
    say(f"{count(done.records, 'record')}{tokens} in {count(len(done.shards), 'shard')}{kept}.")
    if done.bad_records:
        say(f"Skipped {count(done.bad_records, 'bad record')}.")
    name = os.path.basename(os.path.abspath(out))
    say(f"Add this to your mixture{f' once all {parts} parts are done' * (parts > 1)}:")
    say(f"  {json.dumps(name)}: {json.dumps({**done.entry, 'weight': 1})}")
    if len(done.entry) == 1 and len(done.fields) > 1 and "text" not in done.fields:
        say(
            f"Its fields are {', '.join(done.fields)}. Name the one to read as "
            '"field" or "messages", or two as "prompt" and "completion".'
        )
