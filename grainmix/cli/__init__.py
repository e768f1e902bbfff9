"""The `grainmix` command. Each subcommand is the function of that name in the module of that name.

Those modules import the loader inside their functions, so that `--help` does not wait for JAX.
"""

import importlib.metadata
import logging
import os
import signal
import sys
import threading
from typing import Annotated, Any

import typer

from grainmix.cli.shared import flag
from grainmix.errors import GrainmixError

COMMANDS = (
    *("demo", "check", "plan", "weights", "diff", "inspect", "trace", "seen"),
    *("index", "convert", "pack", "maxtext", "import_maxtext", "schema"),
    *("swarm", "fit"),
)


def _options(
    context: typer.Context, version: Annotated[bool, flag("--version", "Show the version.")] = False
) -> None:
    if version:
        print(f"grainmix {importlib.metadata.version('grainmix')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        context.fail("Missing command.")


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Weighted dataset mixtures that can change mid-run without losing a token.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback(invoke_without_command=True)(_options)
    for name in COMMANDS:
        app.command()(getattr(importlib.import_module(f"grainmix.cli.{name}"), name))
    return app


def main() -> None:
    """Exits with 0 on success, 1 for a fault in the input, and 2 for a wrong command line."""
    logging.basicConfig(format="%(message)s")
    sys.unraisablehook = _keep_interrupt
    try:
        _run()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        sys.exit(128 + signal.SIGPIPE)
    except GrainmixError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {error}. Check the path, its permissions and the free space.")


def _run() -> None:
    try:
        build_app()(prog_name="grainmix")
    except SystemExit as ending:
        if isinstance(ending.__context__, BrokenPipeError):  # Typer and Rich make it an exit with 1
            raise ending.__context__ from None
        sys.stdout.flush()
        raise


def _keep_interrupt(unraisable: Any) -> None:
    """Python drops a Ctrl-C that lands in a finalizer or in JAX's gc callback. Send it again."""
    if issubclass(unraisable.exc_type, KeyboardInterrupt):
        again = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT))
        again.daemon = True
        again.start()
    else:
        sys.__unraisablehook__(unraisable)
