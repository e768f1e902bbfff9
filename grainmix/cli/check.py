"""`grainmix check`."""

from typing import Annotated, Any

import typer

from grainmix.cli import shared
from grainmix.cli.output import AsJson, print_json, print_table, say
from grainmix.tools.words import amount, count, percent


def check(
    file: Annotated[str, typer.Argument(help="A mixture file, or a .yml job config.")],
    tokenizer: shared.TokenizerName = None,
    deep: Annotated[bool, shared.option("Read every record.", None, "--deep")] = False,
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
    """
    from grainmix.tools.check.checks import check_mixture

    found = check_mixture(file, tokenizer=tokenizer, split=split, sample=sample, deep=deep)
    if as_json:
        print_json({"ok": not found.errors, **vars(found)})
    else:
        _show(found.sources, top)
        say(f"{count(len(found.errors), 'error')}, {count(len(found.warnings), 'warning')}.")
    shared.complain("error", found.errors)
    shared.finish(found.warnings, strict and not found.errors)
    if found.errors:
        raise typer.Exit(1)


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
        sizes = [f"{about}{tokens / records:,.1f}", about + amount(tokens)]
        return [name, f"{files:,}", f"{records:,}", *sizes, *map(percent, shares)]

    if not sources:
        return
    shown, rest = shared.largest(sources, lambda s: (s["token_share"] or 0, s["tokens"]), top)
    rows = [row(name, [source]) for name, source in shown.items()]
    rows += [row(f"({len(rest):,} more)", rest)] if rest else []
    headers = ["source", "files", "records", "mean length", "tokens", "by records", "by tokens"]
    print_table(headers, rows)
    say()
    shared.say_hidden(rest)
    if any(source["estimated"] for source in sources.values()):
        say("~ is estimated from a sample. --deep reads every record.")
