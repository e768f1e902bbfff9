"""`grainmix trace`."""

import os
from collections import Counter
from typing import Annotated, Any

import grainmix
from grainmix.cli.output import AsJson, print_json, say
from grainmix.cli.shared import Checkpoint, Item, TokenizerName, count_option, finish, flag, option
from grainmix.cli.transforms import Transforms, imported
from grainmix.errors import listing
from grainmix.tools.words import count


def trace(
    checkpoints: Checkpoint,
    step: Annotated[int, count_option("The batch's number, counted from 0.", 0)],
    chars: Annotated[int, option("Characters to show of a piece. 0 is all.", "N", min=0)] = 160,
    tokenizer: TokenizerName = None,
    transforms: Transforms = None,
    mixture: Annotated[str | None, option("Gives new paths, if data has moved.", "FILE")] = None,
    assume_unchanged: Annotated[
        bool, flag("--assume-unchanged", "Allow a step past the last checkpoint.")
    ] = False,
    verify: Annotated[
        bool, flag("--verify", "Replay on to the next checkpoint, and compare.")
    ] = False,
    item: Item = None,
    as_json: AsJson = False,
) -> None:
    """Show the records in one batch of a run, with their sources, files and text.

    Batch N is the one that next() gave when iterator.step was N. It is made again from the
    nearest earlier checkpoint, through the changes that the next checkpoint has logged.

    \b
    Example:
      grainmix trace checkpoints/ --step 41250
    """
    options = {key: value for key, value in locals().items() if key not in ("chars", "as_json")}
    options["transforms"] = imported(transforms)
    found = grainmix.trace(**options)
    if as_json:
        print_json(found)
    else:
        _show(found, chars)
    unlogged = "no checkpoint comes after this batch. It is exact only if nothing was changed."
    finish([unlogged] * found["assumed_unchanged"])


def _show(found: dict[str, Any], chars: int) -> None:
    step, base, pieces = found["step"], found["replayed_from"], found["pieces"]
    say(f"Batch {step:,}, counted from 0: next() gave it when iterator.step was {step:,}.")
    since = f"{base['checkpoint']} (step {base['step']:,})" if base else "the start of the run"
    say(f"Replayed from {since}{', and verified' * found['verified']}.")
    for change in found["changes"]:
        say(f"  step {change['step']:,}, {change['cause']}: {change['summary']}")
    if found["skipped"]:
        say("The run skipped this batch.")
    sources = Counter(piece["source"] for piece in pieces).most_common()
    say(f"{count(len(pieces), 'piece')}: {listing(f'{n:,} of {name}' for name, n in sources)}.")
    for piece in pieces:
        file = piece["file"].removeprefix(os.path.join(os.getcwd(), "")) or "in memory"
        span = f", tokens {piece['first']}:{piece['stop']}" * bool(piece["stop"])
        text = " ".join(map(str, piece["ids"])) if piece["text"] is None else piece["text"]
        say()
        say(
            f"row {piece['row']}, column {piece['column']}: {piece['source']}, {file}, "
            f"record {piece['index_in_file']}{span}, pass {piece['pass_number']}"
        )
        say(f"  {text[: chars or None]}{'…' * (0 < chars < len(text))}")
