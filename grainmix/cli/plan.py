"""`grainmix plan`."""

from typing import Annotated, Any

import typer

from grainmix.cli import shared
from grainmix.cli.output import AsJson, print_json, print_table, say
from grainmix.cli.transforms import Transforms
from grainmix.errors import quote
from grainmix.tools.words import amount, percent


def plan(
    context: typer.Context,
    file: Annotated[str, typer.Argument(help="A mixture file, or a .yml job config.")],
    tokens: Annotated[int | None, shared.count_option("The run's tokens, such as 1.4T.")] = None,
    steps: Annotated[int | None, shared.count_option("The run's steps.")] = None,
    global_batch_size: shared.BatchSize = None,
    seq_len: shared.SeqLen = None,
    checkpoint: Annotated[
        str | None, shared.option("Plan the rest of this run.", "CHECKPOINT", "--from")
    ] = None,
    plot: shared.Plot = None,
    tokenizer: shared.TokenizerName = None,
    vocab_size: shared.VocabSize = None,
    transforms: Transforms = None,
    packing: shared.Packing = None,
    overflow: shared.Overflow = None,
    max_segments_per_seq: shared.Segments = None,
    devices: shared.Devices = None,
    overrides: shared.Overrides = None,
    sample: shared.Sample = None,
    split: shared.Split = None,
    item: shared.Item = None,
    top: shared.Top = shared.TOP,
    strict: shared.Strict = False,
    as_json: AsJson = False,
) -> None:
    """Show the share, tokens and epochs of each source and group by the end of a run, and by stage.

    A source that declares "tokens" needs no files. The others are sampled.

    \b
    Examples:
      grainmix plan grain_mixture.json --tokens 1.4T
      grainmix plan grain_mixture.json --steps 100K --batch-size 1024 --seq-len 4096
      grainmix plan tpu_job.yml --devices 256 --plot plan.png
      grainmix plan edited.json --from checkpoints/ --tokens 2T
    """
    from grainmix.tools.forecast import plan as planning

    if tokens and steps:
        raise typer.BadParameter("give --tokens or --steps, not both.")
    result = planning.plan(
        file,
        tokens=tokens,
        steps=steps,
        checkpoint=checkpoint,
        item=item,
        sample=sample,
        plot=plot,
        split=split,
        devices=devices,
        overrides=overrides,
        **shared.loader_arguments(context),
    )
    if as_json:
        print_json(result)
    else:
        _show(result, top)
    shared.finish(result["warnings"], strict)


def _show_stage(sources: dict[str, Any], top: int) -> None:
    shown, rest = shared.largest(sources, lambda source: source["tokens"], top)
    rows = [
        [name, percent(s["share"]), amount(s["tokens"]), f"{s['epochs']:,.2f}"]
        for name, s in shown.items()
    ]
    if rest:
        share, tokens = (sum(source[key] for source in rest) for key in ("share", "tokens"))
        rows.append([f"({len(rest):,} more)", percent(share), amount(tokens), ""])
    print_table(["source", "share", "tokens", "epochs"], rows)


def _show(result: dict[str, Any], top: int) -> None:
    def when(moment: dict[str, Any] | None) -> str:
        if moment is None:
            return ""
        step, tokens = moment["step"], moment["tokens"]
        return f"{amount(tokens)} tokens" if result["in_tokens"] else f"step {step:,}"

    def row(name: str, parts: list[dict[str, Any]]) -> list[str]:
        size, share, tokens = (
            sum(part[key] for part in parts) for key in ("size", "share", "tokens")
        )
        about = "~" * any(part["estimated"] for part in parts)
        epochs = f"{'≤ ' * (len(parts) > 1)}{about}{max(part['epochs'] for part in parts):,.2f}"
        return [name, about + amount(size), percent(share), amount(tokens), epochs]

    steps = "" if result["steps"] is None else f" in {result['steps']:,} steps"
    done = result["from"]["tokens"]
    since = f", of which {amount(done)} are done" if done else ""
    end = "" if result["ends_by"] == "budget" else " Then the data ends."
    say(f"{amount(result['tokens'])} tokens{steps}{since}.{end}")
    say()
    shown, rest = shared.largest(result["sources"], lambda source: source["tokens"], top)
    rows = [[*row(n, [s]), when(s["repeats_from"]), when(s["runs_out"])] for n, s in shown.items()]
    if rest:
        counts = [sum(bool(s[key]) for s in rest) for key in ("repeats_from", "runs_out")]
        moments = [f"{n:,} of them" if n else "" for n in counts]
        rows.append(row(f"({len(rest):,} more)", rest) + moments)
    print_table(["source", "size", "share", "tokens", "epochs", "repeats from", "runs out"], rows)
    shared.say_hidden(rest)
    if groups := result["groups"]:
        shown, rest = shared.largest(groups, lambda group: group["tokens"], top)
        rows = [
            [*row(name, [group]), f"{len(group['sources']):,}"] for name, group in shown.items()
        ]
        say()
        print_table(["group", "size", "share", "tokens", "epochs", "sources"], rows)
        shared.say_hidden(rest)
    if len(stages := result["stages"]) > 1:
        for stage in stages[: top or None]:
            first, last = stage["from"], stage["to"]
            title = f"Stage {quote(stage['name'])}" if stage["name"] else "Stage"
            say()
            say(f"{title} from {when(first)}: {amount(last['tokens'] - first['tokens'])} tokens.")
            _show_stage(stage["sources"], top)
        if 0 < top < len(stages):
            say(f"{len(stages) - top:,} more stages. --top 0 shows all.")
    if len(shapes := result["shapes"]) > 1:
        rows = [
            [
                f"{s['step']:,}",
                amount(s["tokens"]),
                f"{s['global_batch_size']:,}",
                f"{s['seq_len']:,}",
            ]
            for s in shapes
        ]
        if 0 < top < len(rows):
            rows[top - 1 : -1] = [[f"({len(rows) - top:,} more)", "", "", ""]]
        say()
        print_table(["from step", "tokens", "batch size", "length"], rows, left=0)
    if keys := shared.left_out(result["sources"]):
        absent = {n: s for n, s in result["sources"].items() if any(s[key] for key in keys)}
        shown, rest = shared.largest(absent, lambda source: source["tokens"], top)
        rows = [
            [n, *(f"{'~' * s['estimated']}{s[key]:,}" for key in keys)] for n, s in shown.items()
        ]
        say()
        print_table(["source", *(key.replace("_", " ") for key in keys)], rows)
        shared.say_hidden(rest)
    if errors := [s["error"] for s in result["sources"].values() if s["estimated"]]:
        error = f", to a standard error of {max(errors):.1%}. --sample N reads more"
        say(f"~ is estimated{error * any(errors)}.")
