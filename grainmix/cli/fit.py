"""`grainmix fit`."""

import dataclasses
import os
from typing import TYPE_CHECKING, Annotated

import typer

import grainmix
from grainmix.cli import shared
from grainmix.cli.output import AsJson, print_json, print_table, say
from grainmix.cli.transforms import Transforms, imported
from grainmix.errors import listing, quote
from grainmix.tools.words import count, percent

if TYPE_CHECKING:
    from grainmix.tools.swarm.proposal import Report


def fit(
    runs: Annotated[str, typer.Argument(help="A swarm's folder, or a table of shares.")],
    results: Annotated[str, typer.Argument(help="The runs' losses, as CSV or JSONL.")],
    task: Annotated[
        list[str] | None, shared.option("A column of losses to lower, or a pattern.", "NAME")
    ] = None,
    weight: Annotated[list[str] | None, shared.option("A task's weight.", "NAME=N")] = None,
    fix: Annotated[list[str] | None, shared.option("A share to hold.", "NAME=SHARE")] = None,
    max_epochs: Annotated[float | None, shared.option("A limit for each source.", "N")] = None,
    out: Annotated[str | None, shared.option("By default, FOLDER/proposed.json.", "FILE")] = None,
    overwrite: Annotated[bool, shared.flag("--overwrite", "Replace that file.")] = False,
    plot: Annotated[str | None, shared.option("Draw the fit: .png, .svg or .pdf.", "FILE")] = None,
    mixture: Annotated[str | None, shared.option("With a table: the mixture.", "FILE")] = None,
    target_tokens: Annotated[int | None, shared.count_option("With a table: its budget.")] = None,
    tokenizer: shared.TokenizerName = None,
    transforms: Transforms = None,
    sample: shared.Sample = None,
    top: shared.Top = shared.TOP,
    as_json: AsJson = False,
) -> None:
    """Fit the losses of small runs, and write the mixture that the fit predicts to be best.

    \b
    Examples:
      grainmix fit swarm losses.csv --max-epochs 4 --weight code=2 --plot fit.png
      grainmix fit shares.csv losses.csv --mixture mixture.json --target-tokens 1T --out new.json
    """
    from grainmix.storage import fs
    from grainmix.tools import editing, setup
    from grainmix.tools.figure import check_format
    from grainmix.tools.swarm import folder, proposal
    from grainmix.tools.swarm.results import read_shares
    from grainmix.tools.swarm.tables import read_table
    from grainmix.tools.swarm.target import measure

    weights, fixed = _pairs("--weight", weight), _pairs("--fix", fix)
    is_swarm = fs.is_folder(runs)
    if (mixture is None) != (target_tokens is None) or (is_swarm and mixture):
        raise typer.BadParameter("--mixture and --target-tokens go together, with a table.")
    if not (is_swarm or mixture) and (out or max_epochs is not None):
        raise typer.BadParameter("--out and --max-epochs need --mixture and --target-tokens.")
    if max_epochs is not None and not max_epochs > 0:
        raise typer.BadParameter("give --max-epochs above 0.")
    if out := out or (os.path.join(runs, "proposed.json") if is_swarm else None):
        editing.check_free(out, overwrite)
    if plot:
        check_format(plot)

    target, warnings = None, list[str]()
    if is_swarm:
        swarm = folder.read_swarm(runs)
        target, shares = swarm.target, {run.name: run.shares for run in swarm.runs}
    else:
        shares = read_shares(read_table(runs))
    if mixture and target_tokens:
        large = grainmix.load_mixture(mixture)
        names = proposal.names_in(large, list({n: 0 for run in shares.values() for n in run}))
        shares = {k: {names[n]: share for n, share in run.items()} for k, run in shares.items()}
        groups = [name for name in names.values() if name in large.groups]
        reading = setup.reading_of({"tokenizer": tokenizer, "transforms": imported(transforms)})
        target, _, warnings = measure(large, target_tokens, groups, reading, sample)
    if target:
        proposal.check_known(shares, target)

    study = proposal.Study(shares, read_table(results), target, task or (), weights)
    if plot:
        study.draw(plot)
    try:
        study.propose(max_epochs, fixed)
    finally:  # a refusal comes after the report that explains it
        if as_json:
            print_json(dataclasses.asdict(study.report))
        else:
            _show(study.report, target is not None, top)
    if out and target and study.report.proposed:
        moved = target.moved_to(editing.folder_of(out))
        editing.write(out, proposal.proposed_fields(moved, study.report.proposed, max_epochs))
        if not as_json:
            say(f"Wrote {out}.")
    shared.finish(warnings)


def _pairs(option: str, given: list[str] | None) -> dict[str, float]:
    from grainmix.tools.swarm.runs import is_amount
    from grainmix.tools.swarm.tables import as_number

    pairs = {}
    for text in given or ():
        name, _, value = text.rpartition("=")
        if not name or (number := as_number(value)) is None or not is_amount(number):
            raise typer.BadParameter(f"{option} is {quote(text)}. Write it as in code=0.2.")
        pairs[name] = number
    return pairs


def _show(report: "Report", has_mixture: bool, top: int) -> None:
    say(f"Fitted {count(report.runs, 'run')}.")
    for kind in "missing", "unfinished", "diverged", "unknown":
        if names := getattr(report, kind):
            say(f"Left out as {kind}: {listing(names, top or len(names))}.")
    base = "present" if has_mixture else "runs' mean"
    tasks, rest = shared.largest(report.tasks, lambda row: row["weight"], top)
    losses = [base, "proposed"] * bool(report.proposed)
    rows = [
        [name, f"{weight:g}", *(f"{number:.3f}" for number in numbers)]
        for name, row in tasks.items()
        for weight, *numbers in [row.values()]
    ]
    print_table(["task", "weight", "rank correlation", *losses], rows)
    say(f"Cross-validated rank correlation of the mean loss: {report.rank_correlation:.3f}.")
    if report.noise is not None:
        say(f"Standard deviation among repeats of one mixture: {report.noise:.4f}.")
    if report.proposed and report.gain is not None and report.uncertainty is not None:
        shown, more = shared.largest(report.proposed, float, top)
        rows = [
            [name, percent(report.present[name]), percent(share)]
            + [f"{report.epochs.get(name, 0):,.2f}"] * has_mixture
            for name, share in shown.items()
        ]
        say()
        print_table(["source", base, "proposed", *["epochs"] * has_mixture], rows)
        shared.say_hidden([*rest, *more])
        if report.untried:
            say(f"No run has read {listing(report.untried)}, so the present share is kept.")
        doubt = " The gain may be noise." * (0 <= report.gain < 2 * report.uncertainty)
        say(f"Predicted gain in mean loss: {report.gain:.4f} ± {report.uncertainty:.4f}.{doubt}")
