"""Options, table helpers and the printing of warnings, which several commands share."""

import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Annotated, Any, TypeVar

import typer

from grainmix.cli.output import say
from grainmix.cli.transforms import imported
from grainmix.errors import printable

T = TypeVar("T")

TOP = 40
STRICT_EXIT = 3


def option(help: str, metavar: str | None = None, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, **more)


def flag(name: str, help: str) -> Any:
    return typer.Option(name, help=help)


def parse_amount(text: str | int, least: int = 1) -> int:
    from grainmix.recipe.values import parse_count

    with suppress(ValueError):
        if (count := parse_count(str(text).upper().replace(",", "").replace("_", ""))) >= least:
            return count
    raise typer.BadParameter(f"give a whole number{' above 0' * least}, such as 5000, 2e9 or 1.4T.")


def count_option(help: str, least: int = 1) -> Any:
    """For records, tokens and steps, which take K, M, B and T. `least` is 0 or 1."""
    return option(help, "N", parser=lambda text: parse_amount(text, least))


def _choice(help: str, *choices: str) -> Any:
    def parse(text: str) -> str:
        if text not in choices:
            raise typer.BadParameter(f"give one of {', '.join(choices)}.")
        return text

    return option(help, "|".join(choices), parser=parse)


CheckpointFolder = Annotated[
    str, typer.Argument(help="The folder of a run, a step or the data item, or a state as JSON.")
]
Item = Annotated[str | None, option("The data item's name, if a step has several.", "NAME")]
Split = Annotated[str | None, option("The split to take from a manifest.", "NAME")]
TokenizerName = Annotated[str | None, option('"bytes", a file or a hub name.', "NAME")]
VocabSize = Annotated[int | None, option("Ids in the model, if not the tokenizer's.", "N", min=1)]
Sample = Annotated[int | None, count_option("Records to sample from each source.")]
Top = Annotated[int, option("Sources in the table, largest first. 0 is all.", "N", min=0)]
Plot = Annotated[str | None, option("Draw shares and epochs: .png, .svg or .pdf.", "FILE")]
Strict = Annotated[bool, flag("--strict", "Exit with 3 if there is a warning.")]
BatchSize = Annotated[int | None, option("Rows in a global batch.", "N", "--batch-size", min=1)]
SeqLen = Annotated[int | None, option("Tokens in a row.", "N", min=1)]
Packing = Annotated[str | None, _choice("How rows are filled.", "best_fit", "concat", "none")]
Overflow = Annotated[str | None, _choice("For long records.", "split", "truncate", "drop")]
Segments = Annotated[int | None, option("The most pieces in a row.", "N", min=1)]
Unit = Annotated[str | None, _choice("What sizes and weights count.", "records", "tokens")]
OnChange = Annotated[str | None, _choice("Changes to accept.", "allow", "add_only", "strict")]
Devices = Annotated[int | None, option("Devices in a job config's run.", "N", min=1)]
Overrides = Annotated[list[str] | None, option("Override a job config.", "KEY=VALUE", "--set")]


def loader_arguments(context: typer.Context) -> dict[str, Any]:
    """The options that were given and that are arguments of `Loader`."""
    shape = ("global_batch_size", "seq_len", "packing", "overflow", "max_segments_per_seq")
    keys = (*shape, "lanes", "seed", "tokenizer", "vocab_size", "on_change")
    given = {key: context.params[key] for key in keys if context.params.get(key) is not None}
    names = context.params.get("transforms")
    return given | ({"transforms": imported(names)} if names else {})


def largest(sources: Mapping[str, T], size: Any, top: int) -> tuple[dict[str, T], list[T]]:
    """The `top` sources by the function `size`, and the rest."""
    ranked = sorted(sources.items(), key=lambda item: size(item[1]), reverse=True)
    return dict(ranked[: top or None]), [source for _, source in ranked[top or len(ranked) :]]


def left_out(sources: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """The keys among "excluded_records" and "filtered_records" that some source has above 0."""
    keys = ("excluded_records", "filtered_records")
    return [key for key in keys if any(source[key] for source in sources.values())]


def say_hidden(rest: list[Any]) -> None:
    if rest:
        say("--top 0 lists every source.")


def complain(kind: str, messages: Iterable[str]) -> None:
    sys.stdout.flush()
    for message in messages:
        print(f"{kind}: {printable(message)}", file=sys.stderr)


def finish(warnings: list[str], strict: bool = False) -> None:
    complain("warning", warnings)
    if strict and warnings:
        raise typer.Exit(STRICT_EXIT)
