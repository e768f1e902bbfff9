"""`grainmix diff`."""

import dataclasses
from typing import Annotated

import typer

from grainmix.cli import shared
from grainmix.cli.output import AsJson, print_json, say
from grainmix.cli.transforms import Transforms
from grainmix.errors import GrainmixError


def diff(
    context: typer.Context,
    checkpoint: shared.CheckpointFolder,
    file: Annotated[
        str, typer.Argument(help="The mixture file or .yml job config to resume with.")
    ],
    hosts: Annotated[int | None, shared.option("The new host count.", "N", min=1)] = None,
    lanes: Annotated[int | None, shared.option("The new lane count.", "N", min=1)] = None,
    global_batch_size: shared.BatchSize = None,
    seq_len: shared.SeqLen = None,
    packing: shared.Packing = None,
    overflow: shared.Overflow = None,
    max_segments_per_seq: shared.Segments = None,
    seed: Annotated[int | None, shared.option("The loader's seed.", "N", min=0)] = None,
    tokenizer: shared.TokenizerName = None,
    vocab_size: shared.VocabSize = None,
    transforms: Transforms = None,
    on_change: shared.OnChange = None,
    devices: shared.Devices = None,
    overrides: shared.Overrides = None,
    split: shared.Split = None,
    item: shared.Item = None,
    strict: Annotated[
        bool, shared.flag("--strict", "Exit with 3 on any change or warning.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show what a resume would change, or why it would be refused. Nothing is written.

    Settings that are not given stay as saved.

    \b
    Examples:
      grainmix diff checkpoints/ grain_mixture.json
      grainmix diff checkpoints/ grain_mixture.json --hosts 64 --batch-size 2048
    """
    from grainmix.tools import setup
    from grainmix.tools.history import checkpoints, rebuild

    found = checkpoints.latest(checkpoint, item)
    changes = shared.loader_arguments(context)
    head = {"checkpoint": found.folder, "step": found.step}
    try:
        mixture, arguments, _ = setup.load_setup(file, split, devices, overrides)
        report = rebuild.preview_resume(found, mixture, hosts, **arguments | changes)
    except GrainmixError as error:
        if as_json:
            print_json({**head, "refused": str(error)})
        shared.complain("refused", str(error).split("\n"))
        raise typer.Exit(1) from None
    if as_json:
        summary = {"refused": None, "changed": report.changed, "summary": str(report)}
        print_json({**head, **summary, **dataclasses.asdict(report)})
    else:
        say(f"A resume from {found.folder} would report, at step {report.step:,}:")
        lines = [*(change.describe() for change in report.sources), *report.settings]
        for line in lines or [str(report)]:
            say(f"  {line}")
    shared.finish(list(report.warnings), strict)
    if strict and report.changed:
        raise typer.Exit(shared.STRICT_EXIT)
