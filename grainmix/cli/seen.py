"""`grainmix seen`."""

from typing import Annotated, Any

import typer

import grainmix
from grainmix.cli import shared
from grainmix.cli.output import AsJson, print_json, print_table, say
from grainmix.cli.shared import flag, option
from grainmix.cli.transforms import Transforms, imported
from grainmix.errors import listing
from grainmix.tools.words import count


def seen(
    run: shared.CheckpointFolder,
    records: Annotated[
        list[str] | None, typer.Argument(help="Places such as part-0.parquet:17, or keys.")
    ] = None,
    listed: Annotated[
        str | None, option("A file of places or keys, one a line.", "FILE", "--list")
    ] = None,
    source: Annotated[str | None, option("The source that has the files.", "NAME")] = None,
    key: Annotated[str | None, option("The records are values of this field.", "FIELD")] = None,
    steps: Annotated[bool, flag("--steps", "Find the steps too, by a replay.")] = False,
    no_replay: Annotated[
        bool, flag("--no-replay", "Count as unsure what only a replay can tell.")
    ] = False,
    top: Annotated[int, option("Records to list. 0 is all.", "N", min=0)] = shared.TOP,
    tokenizer: shared.TokenizerName = None,
    vocab_size: shared.VocabSize = None,
    transforms: Transforms = None,
    mixture: Annotated[str | None, option("A mixture with moved data's paths.", "FILE")] = None,
    item: shared.Item = None,
    as_json: AsJson = False,
) -> None:
    """Say how often a run trained on some records, up to its last checkpoint.

    \b
    Examples:
      grainmix seen checkpoints/ --source web part-0007.parquet:17 --steps
      grainmix seen checkpoints/ --list benchmark.txt --key url
    """
    if bool(records) == bool(listed):
        raise typer.BadParameter("give either records, or a file of them with --list.")
    found = grainmix.seen(
        run,
        source,
        listed or records or (),
        key,
        steps,
        replay=not no_replay,
        item=item,
        mixture=mixture,
        tokenizer=tokenizer,
        vocab_size=vocab_size,
        transforms=imported(transforms),
    )
    if as_json:
        print_json(found)
    else:
        _show(found, top)


def _show(found: list[dict[str, Any]], top: int) -> None:
    trained = sum(bool(record["times"]) for record in found)
    unsure = sum(bool(record["unsure"] and not record["times"]) for record in found)
    absent = sum(record.get("places") == [] for record in found)
    say(f"The run trained on {trained:,} of {count(len(found), 'record')}.")
    if unsure:
        say(f"It may have trained on {unsure:,} more, in steps that were not replayed.")
    if unsearched := found and found[0].get("unsearched"):
        say(f"It may have trained on more in {listing(unsearched)}, whose keys could not be read.")
    if absent:
        say(f"No record {'that was searched ' * bool(unsearched)}has {absent:,} of the keys.")
    if not found:
        return
    keys = ["times", *(k for k in ("partly", "skipped", "unsure") if any(r[k] for r in found))]
    keys += ["steps"] * ("steps" in found[0])
    ranked = sorted(found, key=lambda record: (-record["times"], -record["unsure"]))
    say()
    print_table(["record", *keys], ([r["record"], *_cells(r, keys)] for r in ranked[: top or None]))
    if 0 < top < len(found):
        say("--top 0 lists every record.")


def _cells(record: dict[str, Any], keys: list[str]) -> list[str]:
    ranges = (f"within {first}:{stop}" for first, stop in record.get("between", ()))
    steps = listing([*map(str, record.get("steps", ())), *ranges])
    return [steps if key == "steps" else f"{record[key]:,}" for key in keys]
