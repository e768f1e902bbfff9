from typing import Annotated

import typer


def maxtext(
    arguments: Annotated[
        list[str],
        typer.Argument(metavar="JOB.yml [KEY=VALUE]...", help="MaxText's own command line."),
    ],
) -> None:
    """Run MaxText's trainer on grainmix's loaders, with no edit to MaxText.

    grainmix's keys begin with "grainmix.": watch, lanes, on_change, on_bad_record,
    max_bad_records, overflow, allow_unused, separator and restart_data. Put flags for MaxText,
    such as --verbosity, after "--".

    A stock MaxText checkpoint in the run's folder is taken over. Stock MaxText cannot resume the
    data state of the checkpoints that are written after that.

    \b
    Example:
      grainmix maxtext job.yml run_name=first grainmix.watch=100
    """
    from grainmix.maxtext.launcher import run

    run(arguments)
