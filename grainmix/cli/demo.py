"""`grainmix demo`."""

import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from grainmix.cli.output import AsJson, print_json, print_table, say


def demo(
    folder: Annotated[Path | None, typer.Option("--dir", help="Keep the files here.")] = None,
    mixture: Annotated[
        Path | None, typer.Option(help='The first mixture file, of sources "prose" and "code".')
    ] = None,
    data_only: Annotated[
        bool, typer.Option("--data-only", help="Write the sources and the mixture file, and stop.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an earlier demo's files that were edited.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Stop, edit and resume a run, and audit every token.

    It needs no download: the sources are Python's own help topics and library. Each stage is a
    new process that restores through Orbax. The exit code is 1 if a token was lost or repeated.

    \b
    Example:
      grainmix demo --dir /tmp/demo
    """
    from grainmix.tools.demo import scenario

    if data_only and folder is None:
        raise typer.BadParameter("needs --dir, as a place for the data", param_hint="--data-only")
    tell = (lambda line: None) if as_json else say
    with tempfile.TemporaryDirectory() as scratch:
        folder = folder or Path(scratch)
        sources = scenario.prepare(folder, mixture, overwrite)
        sizes = {name: len(records) for name, records in sources.items()}
        tell(f"Wrote {', '.join(f'{k} ({n:,} records)' for k, n in sizes.items())} in {folder}")
        result: dict[str, Any] = {"records": sizes}
        stages = []
        for stage in () if data_only else scenario.stages(folder):
            tell(f"{stage.name:>12}: {stage.report}")
            if stage.seen:
                tell(f"{'seen':>12}: {stage.seen}")
            stages.append(stage)
    if stages:
        audit = scenario.audit(sources, stages)
        result["stages"] = [
            {
                **stage._asdict(),
                "segments": len(stage.segments),
                "arrived": {name: len(records) for name, records in stage.arrived.items()},
                "gone": {name: len(records) for name, records in stage.gone.items()},
            }
            for stage in stages
        ]
        result["audit"] = {**audit._asdict(), "passed": audit.passed}
    if as_json:
        print_json(result)
    elif stages:
        _print(stages, list(dict.fromkeys(n for stage in stages for n in stage.wanted)), audit)
    if stages and not audit.passed:
        raise typer.Exit(1)


def _print(stages: list[Any], names: list[str], audit: Any) -> None:
    def cell(stage: Any, name: str) -> str:
        return f"{stage.delivered.get(name, 0):.2f} ({stage.wanted.get(name, 0):.2f})"

    say()
    say("Shares of records delivered (and asked for):")
    print_table(["stage", *names], ([s.name, *(cell(s, name) for name in names)] for s in stages))
    say("A share can be off by a point or two, as a stage has only a few hundred records.")
    say()
    say(
        f"Audit {'passed' if audit.passed else 'FAILED'}, after reading on to the end of the pass: "
        f"{audit.delivered:,} of {audit.tokens:,} tokens delivered, {audit.lost:,} lost, "
        f"{audit.repeated:,} repeated."
    )
    if audit.excluded:
        say(f"{audit.excluded:,} more were still to come from the lost shard, and were excluded.")
