from typing import Annotated

import typer

import grainmix
from grainmix.cli.output import AsJson, print_json, print_table, say
from grainmix.cli.shared import count_option
from grainmix.errors import GrainmixError, printable


def import_maxtext(
    iter_dir: Annotated[str, typer.Argument(help="The folder <step>/iter of a checkpoint.")],
    mixture: Annotated[
        str, typer.Argument(help="The mixture that MaxText ran with, or its job config (.yml).")
    ],
    out: Annotated[str, typer.Option("--out", "-o", help="A new folder for the checkpoint.")],
    seed: Annotated[
        int | None, typer.Option(help="MaxText's data_shuffle_seed. A job config has its own.")
    ] = None,
    shuffle: Annotated[bool | None, typer.Option(help="MaxText's enable_data_shuffling.")] = None,
    step: Annotated[
        int | None, count_option("Batches delivered. The default is <step> + 1.", 0)
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Turn MaxText's data checkpoint into one that grainmix resumes from.

    The run then goes on, on any number of hosts, with no record lost or repeated. MaxText saves
    neither its seed nor its files, so give the ones that it ran with.

    \b
    Example:
      grainmix import-maxtext checkpoints/5000/iter grain_mixture.json --seed 0 --out data-5000
    """
    from grainmix.loader.saved import Saved
    from grainmix.maxtext.config import load_config
    from grainmix.state import codec
    from grainmix.state.stats import source_stats
    from grainmix.storage import fs
    from grainmix.storage.paths import expand
    from grainmix.tools.setup import is_job_config

    config = load_config(mixture) if is_job_config(mixture) else None
    configured = config.train_arguments() if config else {}
    seed = configured.get("seed") if seed is None else seed
    shuffle = configured.get("shuffle", True) if shuffle is None else shuffle
    if seed is None:
        raise typer.BadParameter("give MaxText's data_shuffle_seed", param_hint="--seed")
    folder = expand(out)
    if fs.exists(folder) and fs.names(folder):
        raise GrainmixError(f"{printable(folder)} is in use. Give --out a new folder.")

    recipe = config.stock_mixture() if config else mixture
    data = grainmix.import_maxtext(iter_dir, recipe, seed=seed, shuffle=shuffle, step=step)
    state = codec.load(data)
    Saved(state, tuple(state.lanes)).write(folder)

    sources = {
        name: {"records": stats["records"], "passes": stats["passes"]}
        for name, stats in source_stats(state).items()
    }
    lanes = len(state.lanes)
    if as_json:
        summary = {"step": state.step, "lanes": lanes, "seed": seed, "shuffle": shuffle}
        print_json({"checkpoint": folder, **summary, "sources": sources})
        return
    say(f"Wrote {folder}: step {state.step:,}, {lanes:,} lanes, seed {seed}.")
    rows = ([name, f"{s['records']:,}", f"{s['passes']:.2f}"] for name, s in sources.items())
    print_table(["source", "records used", "passes"], rows)
