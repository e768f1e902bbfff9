"""`grainmix weights`."""

import functools
from typing import Annotated

import typer

import grainmix
from grainmix.cli import shared
from grainmix.cli.index import field_names
from grainmix.cli.output import AsJson, print_json, print_table, say
from grainmix.cli.transforms import Transforms, imported
from grainmix.errors import GrainmixError
from grainmix.tools.words import amount, percent


def weights(
    file: Annotated[str, typer.Argument(help="A mixture file.")],
    by: Annotated[
        list[str] | None, shared.option("Divide a source by these fields' values.", "FIELD,...")
    ] = None,
    source: Annotated[str | None, shared.option("The source that --by divides.", "NAME")] = None,
    temperature: Annotated[float | None, shared.option("Weigh by size ** (1 / T).", "T")] = None,
    unimax: Annotated[
        bool, shared.flag("--unimax", "Weigh as evenly as a budget and a cap allow.")
    ] = False,
    budget: Annotated[int | None, shared.count_option("UniMax's total, such as 1.4T.")] = None,
    max_epochs: Annotated[
        float | None, shared.option("UniMax's cap. By default, the file's max_epochs.", "N")
    ] = None,
    unit: shared.Unit = None,
    out: Annotated[str | None, shared.option("Write here, and show a table.", "FILE")] = None,
    overwrite: Annotated[bool, shared.flag("--overwrite", "Replace the --out file.")] = False,
    tokenizer: shared.TokenizerName = None,
    transforms: Transforms = None,
    sample: shared.Sample = None,
    split: shared.Split = None,
    top: shared.Top = shared.TOP,
    as_json: AsJson = False,
) -> None:
    """Write a mixture with weights that follow from the sizes of its sources.

    Sizes are in the file's unit, unless --unit changes it. With no --out, the mixture is printed.
    --by makes a source a group, whose members follow their sizes unless a rule is given too.

    \b
    Examples:
      grainmix weights languages.json --temperature 3.33 --out mt5.json
      grainmix weights languages.json --unimax --unit tokens --budget 1T --max-epochs 4
      grainmix weights pool.json --by topic,quality --unit tokens --out topics.json
    """
    from grainmix.tools import editing, partition, setup
    from grainmix.tools.forecast import reweigh

    rules = unimax + (temperature is not None)
    if rules > 1 or not (rules or by):
        raise typer.BadParameter("give one of --temperature and --unimax, or --by.")
    if source and not by:
        raise typer.BadParameter("--source goes with --by.")
    if unimax != bool(budget) or (max_epochs is not None and not unimax):
        raise typer.BadParameter("--unimax, --budget and --max-epochs go together.")
    if out:
        editing.check_free(out, overwrite)
    mixture = grainmix.load_mixture(file, split=split)
    cap = mixture.max_epochs if max_epochs is None else max_epochs
    rule: reweigh.Rule | None = None
    if temperature is not None:
        rule = functools.partial(grainmix.temperature_weights, temperature=temperature)
    elif budget and cap is not None:
        rule = functools.partial(grainmix.unimax_weights, budget=budget, max_epochs=cap)
    elif unimax:
        raise GrainmixError('--unimax needs a cap. Give --max-epochs, or "max_epochs" in the file.')
    folder = editing.folder_of(out) if out else None
    reading = setup.reading_of({"tokenizer": tokenizer, "transforms": imported(transforms)})
    if rule and not by:
        done = reweigh.reweigh(mixture, rule, reading, unit, folder, sample)
    else:
        fields = field_names(by)
        done = partition.partition(mixture, source, fields, rule, reading, unit, folder, sample)
    if out:
        editing.write(out, done.fields)
    if as_json or not out:
        print_json(done.fields)
    else:
        shown, rest = shared.largest(done.shares, float, top)
        rows = [
            [name, "~" * (name in done.estimated) + amount(done.sizes[name]), percent(share)]
            for name, share in shown.items()
        ]
        rows += [[f"({len(rest):,} more)", "", percent(sum(rest))]] * bool(rest)
        print_table(["source", done.unit, "share"], rows)
        shared.say_hidden(rest)
        say(f"Wrote {out}.")
    shared.finish(done.warnings)
