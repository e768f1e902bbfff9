"""`grainmix inspect`."""

import itertools
from typing import Annotated, Any

from grainmix.cli import shared
from grainmix.cli.output import AsJson, print_json, print_table, say
from grainmix.errors import listing
from grainmix.tools.words import amount, count, percent

_LOSSES = ("truncated_records", "dropped_records", "bad_records")


def inspect(
    checkpoint: shared.CheckpointFolder,
    as_schedule: Annotated[
        bool, shared.flag("--as-schedule", "Print a mixture that replays weights and shapes.")
    ] = False,
    plot: shared.Plot = None,
    item: shared.Item = None,
    top: Annotated[
        int, shared.option("Sources and changes to list. 0 is all.", "N", min=0)
    ] = shared.TOP,
    as_json: AsJson = False,
) -> None:
    """Show a checkpoint: its step, its settings, each source's progress and the log of changes.

    Given a run's folder, it shows the latest checkpoint. No data is read.

    \b
    Examples:
      grainmix inspect checkpoints/ --plot run.png
      grainmix inspect checkpoints/5000 --as-schedule > replay.json
    """
    from grainmix.tools.chart import chart_of_run
    from grainmix.tools.history import as_schedule as schedules
    from grainmix.tools.history import checkpoints, log
    from grainmix.tools.plot import draw

    found = checkpoints.latest(checkpoint, item)
    state = found.read()
    if plot:
        draw(chart_of_run(state), plot)
    if as_schedule:
        fields, warnings = schedules.as_schedule(state.run)
        print_json(fields)
        shared.finish(warnings)
    elif as_json:
        print_json({"checkpoint": found.folder, **log.describe(state)})
    else:
        run = log.describe(state)
        say(f"{found.folder}: step {state.step:,}, {amount(run['tokens'])} tokens")
        _show_settings(run)
        _show_sources(run["sources"], run["groups"], top)
        _show_log(run["log"], top)


def _show_settings(run: dict[str, Any]) -> None:
    settings = run["settings"]
    shape = "mix()" if settings["kind"] == "records" else "Loader"
    if settings["seq_len"]:
        shape = f"batches of {settings['global_batch_size']:,} × {settings['seq_len']:,}"
    keys: tuple[str, ...] = (
        "packing",
        "max_tokens",
        "max_total_tokens",
        "warmup_steps",
        "overflow",
    )
    keys += ("max_segments_per_seq", "seed")
    named = {key: settings[key] for key in keys}
    named["tokenizer"] = settings["tokenizer_name"] or settings["tokenizer"]
    words = [f"{key} {value}" for key, value in named.items() if value is not None]
    say(", ".join([count(settings["lanes"], "lane"), shape, *words]))
    say(f"unit {run['unit']}, stop {run['stop']}, on_change {settings['on_change']}")
    if run["shapes"]:
        later = run["shapes"][1:]
        shapes = (
            f"{s['global_batch_size']:,} × {s['seq_len']:,} at step {s['step']:,}" for s in later
        )
        coming = f", and the schedule goes on to {listing(shapes, 3)}" if later else ""
        say(f"the token count is {run['tokens_with_padding']:,} with padding{coming}")
    if run["fixed_shares"]:
        say("set_shares() overrides the weights")
    if run["extra"]:
        say(f"extra holds {listing(run['extra'])}")
    say()


def _show_sources(sources: dict[str, dict[str, Any]], groups: dict[str, Any], top: int) -> None:
    total = sum(source["tokens"] for source in sources.values()) or 1
    losses = [key for key in _LOSSES if any(source[key] for source in sources.values())]
    losses += shared.left_out(sources)

    def row(name: str, parts: list[dict[str, Any]]) -> list[str]:
        share, records, tokens = (
            sum(p[key] for p in parts) for key in ("share", "records", "tokens")
        )
        states = [part["status"] for part in parts]
        status = ", ".join(f"{states.count(state):,} {state}" for state in sorted(set(states)))
        epochs = f"{'≤ ' * (len(parts) > 1)}{max(part['passes'] for part in parts):,.2f}"
        done = [f"{records:,}", amount(tokens), percent(tokens / total), epochs]
        lost = [f"{sum(part[key] for part in parts):,}" for key in losses]
        return [name, status if len(parts) > 1 else states[0], percent(share), *done, *lost]

    shown, rest = shared.largest(sources, lambda s: (s["tokens"], s["records"]), top)
    rows = [row(name, [source]) for name, source in shown.items()]
    rows += [row(f"({len(rest):,} more)", rest)] if rest else []
    headers = ["source", "status", "weight", "records", "tokens", "of all", "epochs"]
    headers += [key.removesuffix("_records") for key in losses]
    print_table(headers, rows, left=2)
    shared.say_hidden(rest)
    say()
    if groups:
        shown, rest = shared.largest(groups, lambda group: group["tokens"], top)
        rows = [
            [name, f"{len(group['sources']):,}", *row(name, [group | {"status": ""}])[2:]]
            for name, group in shown.items()
        ]
        print_table(["group", "sources", *headers[2:]], rows)
        shared.say_hidden(rest)
        say()


def _show_log(log: list[dict[str, Any]], top: int) -> None:
    log = _folded(log) if top and len(log) > top else log
    rows = [[f"{entry['step']:,}", entry["cause"], entry["summary"]] for entry in log[-top:]]
    print_table(["step", "cause", "change"], rows, left=3)
    if len(rows) < len(log):
        say(f"--top 0 also lists the {count(len(log) - len(rows), 'earlier change')}.")


def _folded(log: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Merges consecutive `set_shares` entries, which would crowd out all other changes."""
    folded = []
    for cause, group in itertools.groupby(log, lambda entry: entry["cause"]):
        entries = list(group)
        if cause == "set_shares" and len(entries) > 1:
            summary = f"{len(entries):,} calls, the last at step {entries[-1]['step']:,}"
            entries = [entries[0] | {"summary": summary}]
        folded += entries
    return folded
