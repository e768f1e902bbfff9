"""The `grainmix` command. Each subcommand is the function of that name in the module of that name.

Those modules import the loader inside their functions, so that `--help` does not wait for JAX.
"""

import importlib
import logging
import sys

import typer

from grainmix.errors import GrainmixError

COMMANDS = (
    *("demo", "check", "plan", "weights", "diff", "inspect", "trace"),
    *("convert", "pack", "import_maxtext", "schema"),
)


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Weighted dataset mixtures that can change mid-run without losing a token.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(lambda: None)
    for name in COMMANDS:
        app.command()(getattr(importlib.import_module(f"grainmix.cli.{name}"), name))
    return app


def main() -> None:
    """Exits with 0 on success, 1 for a fault in the input, and 2 for a wrong command line."""
    logging.basicConfig(format="%(message)s")
    try:
        build_app()(prog_name="grainmix")
    except GrainmixError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {error}. Check the path, its permissions and the free space.")
