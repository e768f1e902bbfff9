"""`grainmix check`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from grainmix.cli import shared
from grainmix.cli.output import AsJson, print_json, print_table, say
from grainmix.cli.transforms import Transforms
from grainmix.errors import printable, quote
from grainmix.tools.words import amount, count, percent

if TYPE_CHECKING:
    from grainmix.tools.check.show import Shown


def check(
    context: typer.Context,
    file: Annotated[str, typer.Argument(help="A mixture file, or a .yml job config.")],
    tokenizer: shared.TokenizerName = None,
    vocab_size: shared.VocabSize = None,
    transforms: Transforms = None,
    seq_len: shared.SeqLen = None,
    overflow: shared.Overflow = None,
    deep: Annotated[bool, shared.option("Read every record.", None, "--deep")] = False,
    show: Annotated[
        int,
        shared.option("Print the first N records of each source, with loss marked.", "N", min=0),
    ] = 0,
    sample: shared.Sample = None,
    split: shared.Split = None,
    top: shared.Top = shared.TOP,
    strict: shared.Strict = False,
    as_json: AsJson = False,
) -> None:
    """Validate a mixture, open its sources, and report every problem.

    \b
    Examples:
      grainmix check grain_mixture.json
      grainmix check grain_mixture.json --tokenizer openai-community/gpt2 --deep
      grainmix check chats.json --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct --show 2
    """
    from grainmix.tools.check.checks import check_mixture

    found = check_mixture(file, shared.loader_arguments(context), split, sample, deep, show)
    if as_json:
        print_json({"ok": not found.errors, **vars(found)})
    else:
        _show_records(found.records)
        _show(found.sources, top)
        say(f"{count(len(found.errors), 'error')}, {count(len(found.warnings), 'warning')}.")
    shared.complain("error", found.errors)
    shared.finish(found.warnings, strict and not found.errors)
    if found.errors:
        raise typer.Exit(1)


def _show_records(records: "list[Shown]") -> None:
    """Marks the tokens with loss by brackets as well as colour, so that piped output shows them."""
    console = Console(highlight=False, soft_wrap=True)
    opening, closing = ("⟦", "⟧") if console.encoding.startswith("utf") else ("[[", "]]")
    for record in records:
        counts = f"{count(record['tokens'], 'token')}, {record['loss_tokens']:,} with loss"
        say(f"source {quote(record['source'])}, record {record['index']:,}: {counts}")
        for part in record["parts"]:
            text = Text(f"{part['name']}: " if part["name"] else "", "bold")
            for words, has_loss in part["runs"]:
                lines = "\\n\n".join(map(printable, words.split("\n")))
                marked = f"{opening}{lines}{closing}" if has_loss else lines
                legible = marked.encode(console.encoding, "backslashreplace")
                text.append(legible.decode(console.encoding), "not bold" + " green" * has_loss)
            console.print(text, end="" if text.plain.endswith("\n") else "\n")
        say()
    if records:
        say(f"Tokens between {opening} and {closing} carry loss.")
        say()


def _show(sources: dict[str, dict[str, Any]], top: int) -> None:
    def row(name: str, parts: list[dict[str, Any]]) -> list[object]:
        files, records, tokens = (
            sum(p[key] for p in parts) for key in ("files", "records", "tokens")
        )
        about = "~" * any(part["estimated"] for part in parts)
        shares = [
            None if parts[0][key] is None else sum(part[key] for part in parts)
            for key in ("record_share", "token_share")
        ]
        absent = [sum(part[key] for part in parts) for key in left_out]
        mean = tokens / max(records - sum(absent), 1)
        sizes = [*(f"{about}{n:,}" for n in absent), f"{about}{mean:,.1f}", about + amount(tokens)]
        return [name, f"{files:,}", f"{records:,}", *sizes, *map(percent, shares)]

    if not sources:
        return
    left_out = shared.left_out(sources)
    shown, rest = shared.largest(sources, lambda s: (s["token_share"] or 0, s["tokens"]), top)
    rows = [row(name, [source]) for name, source in shown.items()]
    rows += [row(f"({len(rest):,} more)", rest)] if rest else []
    headers = ["source", "files", "records", *(key.removesuffix("_records") for key in left_out)]
    headers += ["mean length", "tokens", "by records", "by tokens"]
    print_table(headers, rows)
    say()
    shared.say_hidden(rest)
    if any(source["estimated"] for source in sources.values()):
        say("~ is estimated from a sample. --deep reads every record.")
