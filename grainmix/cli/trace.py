"""`grainmix trace`."""

import json
import os
from collections import Counter
from typing import Annotated, Any

import typer

import grainmix
from grainmix.cli import shared
from grainmix.cli.output import AsJson, print_json, say
from grainmix.cli.shared import flag, option
from grainmix.cli.transforms import Transforms, imported
from grainmix.errors import listing
from grainmix.tools.words import count


def trace(
    checkpoints: shared.CheckpointFolder,
    step: Annotated[
        str,
        option("A batch, counted from 0, or A:B for those from A up to B.", "N|A:B"),
    ],
    ids: Annotated[bool, flag("--ids", "Add each piece's token ids.")] = False,
    show: Annotated[
        list[str] | None, option("A field to show, such as id or url.", "FIELD")
    ] = None,
    sources: Annotated[
        list[str] | None, option("Keep only this source's records.", "NAME", "--source")
    ] = None,
    exclude_to: Annotated[
        str | None, option("Add the records to this exclusion list.", "FILE")
    ] = None,
    key: Annotated[str | None, option("List records by this field, not by place.", "FIELD")] = None,
    chars: Annotated[int, option("Characters to show of a piece. 0 is all.", "N", min=0)] = 160,
    tokenizer: shared.TokenizerName = None,
    vocab_size: shared.VocabSize = None,
    transforms: Transforms = None,
    mixture: Annotated[str | None, option("A mixture with moved data's paths.", "FILE")] = None,
    assume_unchanged: Annotated[
        bool, flag("--assume-unchanged", "Allow a step past the last checkpoint.")
    ] = False,
    verify: Annotated[
        bool, flag("--verify", "Replay on to the next checkpoint, and compare.")
    ] = False,
    item: shared.Item = None,
    as_json: AsJson = False,
) -> None:
    """Show the records in some batches of a run, with their sources, files and text.

    Batch N is the batch that next() gave when iterator.step was N. It is replayed from the
    nearest earlier checkpoint, with the changes that the next checkpoint has logged.

    \b
    Examples:
      grainmix trace checkpoints/ --step 41250
      grainmix trace checkpoints/ --step 41250:41260 --show url
      grainmix trace checkpoints/ --step 41250:41260 --source web --exclude-to spike.txt
    """
    options = {name: value for name, value in locals().items() if name not in ("chars", "as_json")}
    options |= {"step": _parse_steps(step), "transforms": imported(transforms)}
    found = grainmix.trace(**options)
    if as_json:
        print_json(found)
    else:
        _show_route(found)
        _show_pieces(found, chars)
        _show_lists(found["lists"])
    unlogged = "no checkpoint comes after this batch. It is exact only if nothing was changed."
    shared.finish([unlogged] * found["assumed_unchanged"])


def _parse_steps(text: str) -> range:
    try:
        bounds = [shared.parse_amount(part, 0) for part in text.split(":", 1)]
    except typer.BadParameter:
        bounds = [0, 0]
    if steps := range(bounds[0], bounds[-1] + (len(bounds) == 1)):
        return steps
    raise typer.BadParameter(
        "give a whole number, or a range such as 30:35, which stops before 35.", param_hint="--step"
    )


def _show_route(found: dict[str, Any]) -> None:
    step, last, base = found["step"], found["stop"] - 1, found["replayed_from"]
    if step == last:
        say(f"Batch {step:,}, counted from 0: next() gave it when iterator.step was {step:,}.")
    else:
        say(f"Batches {step:,} to {last:,}, counted from 0.")
    since = f"{base['checkpoint']} (step {base['step']:,})" if base else "the start of the run"
    say(f"Replayed from {since}{', and verified' * found['verified']}.")
    for change in found["changes"]:
        say(f"  step {change['step']:,}, {change['cause']}: {change['summary']}")
    if skipped := found["skipped_steps"]:
        say(f"The run skipped {'this batch' if step == last else f'batches {listing(skipped)}'}.")


def _show_pieces(found: dict[str, Any], chars: int) -> None:
    def cut(text: str) -> str:
        return f"{text[: chars or None]}{'…' * (0 < chars < len(text))}"

    pieces = found["pieces"]
    sources = Counter(piece["source"] for piece in pieces).most_common()
    shares = f": {listing(f'{n:,} of {name}' for name, n in sources)}" * bool(sources)
    say(f"{count(len(pieces), 'piece')}{shares}.")
    for piece in pieces:
        file = piece["file"].removeprefix(os.path.join(os.getcwd(), "")) or "in memory"
        span = f", tokens {piece['first']}:{piece['stop']}" * bool(piece["stop"])
        batch = f"batch {piece['step']}, " * (found["stop"] - found["step"] > 1)
        say()
        say(
            f"{batch}row {piece['row']}, column {piece['column']}: {piece['source']}, {file}, "
            f"record {piece['index_in_file']}{span}, pass {piece['pass_number']}"
        )
        for field, value in piece["fields"].items():
            say(f"  {field}: {cut(str(value))}")
        for text in filter(None, [piece["text"], " ".join(map(str, piece.get("ids") or ()))]):
            say(f"  {cut(text)}")


def _show_lists(lists: list[dict[str, Any]]) -> None:
    for written in lists:
        keys = {"records": written["file"]} | ({"key": written["key"]} if written["key"] else {})
        say()
        say(
            f"Listed {count(written['records'], 'record')} of {written['source']} "
            f"({written['added']:,} new) in {written['file']}."
        )
        if written["source_has_another"]:
            say("The source excludes other records already. Add these entries to that list.")
        else:
            say("Unless the source has this list already, give it:")
            say(f'  "exclude": {json.dumps(keys, ensure_ascii=False)}')
