"""How commands print. Users' names and records stay text: no markup, no terminal escapes."""

import json
import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from grainmix.errors import printable

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]


def say(line: object = "") -> None:
    print(printable(line))


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> None:
    """The first `left` columns hold text, and the others are aligned as numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for number, header in enumerate(headers):
        justify: Any = "left" if number < left else "right"
        table.add_column(Text(printable(header)), justify=justify, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 200
    Console(width=width, highlight=False).print(table)
