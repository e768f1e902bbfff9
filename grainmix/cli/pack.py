"""`grainmix pack`."""

import dataclasses
from typing import Annotated

import typer

import grainmix
from grainmix.cli.output import AsJson, print_json, print_table, say
from grainmix.cli.shared import VocabSize, count_option, flag, option
from grainmix.cli.transforms import Transforms, imported
from grainmix.tools.words import count

_COUNTS = ("records", "tokens", "truncated_records", "dropped_records", "bad_records")


def pack(
    mixture: Annotated[str, typer.Argument(help="A Megatron manifest or a mixture.")],
    seq_len: Annotated[int, option("Tokens in a row.", "N")],
    out: Annotated[str | None, option("The folder. By default, the cache.", "FOLDER")] = None,
    size: Annotated[
        int | None, count_option("Records to draw for --split or train. By default, all.")
    ] = None,
    seed: Annotated[int, option("Decides the records drawn and the rows' order.", "N")] = 0,
    split: Annotated[str | None, option("Pack only train, valid or test.", "NAME")] = None,
    tokenizer: Annotated[str | None, option('For text: "bytes", a file or a hub name.')] = None,
    vocab_size: VocabSize = None,
    transforms: Transforms = None,
    add_bos: Annotated[bool, option("Put the tokenizer's BOS before each text.")] = True,
    add_eos: Annotated[bool, option("Put the tokenizer's EOS after each text.")] = True,
    field: Annotated[str | None, option("The field with the text or tokens.", "NAME")] = None,
    prompt: Annotated[str | None, option("The field with the prompt.", "NAME")] = None,
    completion: Annotated[str | None, option("The field with the completion.", "NAME")] = None,
    messages: Annotated[str | None, option("The field with the chat.", "NAME")] = None,
    overflow: Annotated[str, option("A long record: split, truncate or drop.")] = "split",
    max_segments_per_seq: Annotated[int | None, option("The most pieces in a row.", "N")] = None,
    on_bad_record: Annotated[str, option("For an unreadable record: raise or skip.")] = "raise",
    max_bad_records: Annotated[int, count_option("The most to skip in one source.", 0)] = 1000,
    workers: Annotated[int, option("Processes that read and tokenize.", "N")] = 0,
    overwrite: Annotated[bool, flag("--overwrite", "Replace a file that has other rows.")] = False,
    as_json: AsJson = False,
) -> None:
    """Blend each split, and pack it into one Parquet file that a Loader can read.

    A file that was packed from the same data with the same settings is reused. The options that
    name fields apply to the sources that name none.

    \b
    Example:
      grainmix pack splits.json --out packed --seq-len 4096 --size 100000 \\
        --tokenizer openai-community/gpt2 --prompt question --completion answer
    """
    options = {key: value for key, value in locals().items() if key != "as_json"}
    options["transforms"] = imported(transforms)
    results = grainmix.pack(**options)
    if as_json:
        print_json({name: dataclasses.asdict(packed) for name, packed in results.items()})
        return
    for number, (name, packed) in enumerate(results.items()):
        if number:
            say()
        say(f"{name}: {count(packed.rows, 'row')} of {seq_len:,} tokens, {packed.fill:.2%} full")
        say(f"{'Reused' if packed.reused else 'Wrote'} {packed.path}")
        rows = [
            [source, f"{stats['passes']:.2f}", *(f"{stats[key]:,}" for key in _COUNTS)]
            for source, stats in packed.sources.items()
        ]
        print_table(["source", "passes", *(key.removesuffix("_records") for key in _COUNTS)], rows)
