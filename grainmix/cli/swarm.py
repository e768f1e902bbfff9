"""`grainmix swarm`."""

from typing import Annotated

import typer

import grainmix
from grainmix.cli import shared
from grainmix.cli.output import AsJson, print_json, print_table, say
from grainmix.cli.transforms import Transforms, imported
from grainmix.errors import listing
from grainmix.tools.words import amount, count, percent


def swarm(
    file: Annotated[str, typer.Argument(help="The mixture file of the large run.")],
    runs: Annotated[int, shared.option("How many in all.", "N", min=1, max=100_000)],
    tokens: Annotated[int, shared.count_option("The budget of a small run, such as 1B.")],
    target_tokens: Annotated[int, shared.count_option("The budget of the large run.")],
    out: Annotated[str, shared.option("Write here. Earlier runs are kept.", "FOLDER")],
    group: Annotated[
        list[str] | None, shared.option("Vary this group as a whole. '*' is all.", "NAME")
    ] = None,
    tokenizer: shared.TokenizerName = None,
    transforms: Transforms = None,
    sample: shared.Sample = None,
    split: shared.Split = None,
    top: shared.Top = shared.TOP,
    as_json: AsJson = False,
) -> None:
    """Write the mixtures of many small runs, from whose losses `grainmix fit` finds weights.

    \b
    Example:
      grainmix swarm mixture.json --runs 64 --tokens 1B --target-tokens 1T --out swarm
    """
    from grainmix.tools import setup
    from grainmix.tools.swarm import folder

    mixture = grainmix.load_mixture(file, split=split)
    made, kept, warnings = folder.write_swarm(
        mixture,
        out,
        count=runs,
        tokens=tokens,
        target_tokens=target_tokens,
        groups=group or (),
        reading=setup.reading_of({"tokenizer": tokenizer, "transforms": imported(transforms)}),
        sample=sample,
    )
    if as_json:
        print_json({"runs": [run._asdict() for run in made.runs]})
    else:
        shown, rest = shared.largest(made.small.parts, lambda part: part.present, top)
        rows = []
        for name, part in shown.items():
            least, *_, most = sorted(2 * [run.shares.get(name, 0) for run in made.runs])
            epochs = f"{most * target_tokens / part.epoch:,.2f}"
            shares = map(percent, (part.present, least, most))
            rows.append([name, amount(part.tokens), *shares, epochs])
        print_table(["source", "tokens", "present", "least", "most", "most epochs"], rows)
        shared.say_hidden(rest)
        varied = {name for part in made.small.parts.values() for name in part.members}
        if idle := [name for name in mixture.leaves if name not in varied]:
            say(f"Not varied, for lack of a weight at the start: {listing(idle)}.")
        also = f", beside the {kept:,} there" * bool(kept)
        say(f"Wrote {count(len(made.runs) - kept, 'run')} to {out}{also}.")
        say(f"Train each for {amount(tokens)} tokens, with its seed from {folder.SHARES}.")
    shared.finish(warnings)
